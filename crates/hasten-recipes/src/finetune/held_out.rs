//! Scoring a model on a run's held-out data, before training and after it.

use hasten::{Accelerator, Error, Result};
use hasten_models::{Generation, Model, Pretrained};

use super::signals::Signals;
use crate::data::Data;
use crate::scoring::{Sample, Scorer, Scores};

pub(super) struct HeldOut<'a> {
    pub(super) accelerator: &'a Accelerator,
    pub(super) pretrained: &'a Pretrained,
    pub(super) data: &'a Data,
    /// `None` for a classifier.
    pub(super) generation: Option<&'a Generation>,
    pub(super) batch_size: usize,
}

/// The scores and samples at one moment.
pub(super) struct Evaluation {
    pub(super) scores: Scores,
    pub(super) samples: Vec<Sample>,
}

impl<'a> HeldOut<'a> {
    pub(super) fn scorer(&self, model: &'a Model) -> Scorer<'a> {
        Scorer {
            accelerator: self.accelerator,
            model,
            tokenizer: self.pretrained.tokenizer(),
            data: self.data,
            is_encoder_decoder: self.pretrained.is_encoder_decoder(),
            generation: self.generation.cloned(),
            batch_size: self.batch_size,
        }
    }

    pub(super) fn evaluate(&self, model: &'a Model) -> Result<Evaluation> {
        self.evaluate_until(model, &Signals::default())
    }

    /// A signal that has reached any process interrupts it.
    pub(super) fn evaluate_until(&self, model: &'a Model, signals: &Signals) -> Result<Evaluation> {
        let scores = match score_until(&self.scorer(model), signals)? {
            Scored::Whole(scores) => scores,
            Scored::CutShortBy(signal) => return Err(Error::Interrupted { signal, message: String::new() }),
        };
        check_finite(&scores)?;
        Ok(Evaluation { samples: self.scorer(model).samples(&scores)?, scores })
    }
}

pub(super) enum Scored {
    Whole(Scores),
    CutShortBy(i32),
}

pub(super) fn score_until(scorer: &Scorer, signals: &Signals) -> Result<Scored> {
    let mut signal = None;
    let whole = scorer.score_unless(|| {
        let caught =
            scorer.accelerator.group().all_gather_object("the check for a stop in scoring", &signals.caught())?;
        signal = caught.into_iter().flatten().next();
        Ok(signal.is_some())
    })?;
    Ok(whole.map_or(Scored::CutShortBy(signal.unwrap_or_default()), Scored::Whole))
}

/// JSON would show such a score as `null`, and a script would take the job for a success.
pub(crate) fn check_finite(scores: &Scores) -> Result<()> {
    let Some((name, _)) = scores.values.iter().find(|(_, value)| !value.is_finite()) else { return Ok(()) };
    let remedy = if *name == "pearson" {
        "A correlation needs labels that differ, and predictions that do. Check the scored data and the model."
    } else {
        "The model's outputs overflow or are not numbers. Check its weights, or pass --precision fp32."
    };
    Err(Error::Other(format!("the {name} score is not finite ({scores}). {remedy}").into()))
}
