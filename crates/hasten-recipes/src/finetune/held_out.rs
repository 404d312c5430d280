//! Scoring a model on a run's held-out data, before training and after it.

use hasten::{Error, Result, bug};
use hasten_models::Model;

use super::plan::{HeldOutData, TrainingPlan};
use super::signals::Signals;
use crate::objectives::InferenceBudget;
use crate::scoring::{Sample, Scorer, Scores};

pub(super) struct HeldOut<'a> {
    plan: &'a TrainingPlan<'a>,
    dataset: &'a HeldOutData,
    batch_size: usize,
    budget: InferenceBudget,
}

/// The scores and samples at one moment.
pub(super) struct Evaluation {
    pub(super) scores: Scores,
    pub(super) samples: Vec<Sample>,
}

/// The outcome of a scoring that a signal can stop.
pub(super) enum Scored<T> {
    Whole(T),
    CutShortBy(i32),
}

impl<'a> HeldOut<'a> {
    /// `None` for a run without held-out data.
    pub(super) fn new(plan: &'a TrainingPlan<'a>, batch_size: usize, budget: InferenceBudget) -> Option<Self> {
        Some(Self { plan, dataset: plan.held_out.as_ref()?, batch_size, budget })
    }

    /// The digest of the held-out tokens.
    pub(super) fn digest(&self) -> String {
        self.dataset.data.survey.digest()
    }

    /// For a model that has been trained for so many `steps`.
    pub(super) fn scorer(&self, model: &'a Model, steps: usize) -> Scorer<'a> {
        Scorer {
            context: self.plan.context(model, self.budget),
            objective: &*self.plan.objective,
            data: &self.dataset.data,
            generation: self.dataset.generation.clone(),
            batch_size: self.batch_size,
            progress: self.plan.hyperparameters.progress_after(steps),
        }
    }

    /// Before training.
    pub(super) fn evaluate(&self, model: &'a Model) -> Result<Evaluation> {
        match self.evaluate_until_signal(model, 0, &Signals::default())? {
            Scored::Whole(evaluation) => Ok(evaluation),
            Scored::CutShortBy(signal) => bug!("signal {signal} stopped a scoring that catches none"),
        }
    }

    pub(super) fn evaluate_until_signal(
        &self,
        model: &'a Model,
        steps: usize,
        signals: &Signals,
    ) -> Result<Scored<Evaluation>> {
        let scorer = self.scorer(model, steps);
        let results = match score_until_signal(&scorer, signals)? {
            Scored::Whole(results) => results,
            Scored::CutShortBy(signal) => return Ok(Scored::CutShortBy(signal)),
        };
        check_finite(&results)?;
        let samples = self.plan.objective.samples(&scorer, &results)?;
        Ok(Scored::Whole(Evaluation { scores: results, samples }))
    }
}

/// A signal that has reached any rank stops all of them, between two batches.
pub(super) fn score_until_signal(scorer: &Scorer, signals: &Signals) -> Result<Scored<Scores>> {
    let group = scorer.context.accelerator.group();
    let mut signal = None;
    let whole = scorer.objective.score(scorer, &mut || {
        let by_rank = group.all_gather_object("the check for a stop in scoring", &signals.caught())?;
        signal = by_rank.into_iter().flatten().next();
        Ok(signal.is_some())
    })?;
    match whole {
        Some(whole) => Ok(Scored::Whole(whole)),
        None => Ok(Scored::CutShortBy(signal.unwrap_or_default())),
    }
}

/// JSON would show a score that is not finite as `null`, and a script would take the job for a success.
pub(crate) fn check_finite(scores: &Scores) -> Result<()> {
    let Some((name, _)) = scores.values.iter().find(|(_, value)| !value.is_finite()) else { return Ok(()) };
    let remedy = if name == "pearson" {
        "A correlation needs labels that differ, and predictions that do. Check the scored data and the model."
    } else {
        "The model's outputs overflow or are not numbers. Check its weights, or pass --precision fp32."
    };
    Err(Error::Other(format!("the {name} score is not finite ({scores}). {remedy}").into()))
}
