//! Dynamic fine-tuning: supervised training in which each token's loss is weighted by its probability.
//!
//! Wu et al., 2025, "On the Generalization of SFT: A Reinforcement Learning Perspective with Reward Rectification".

use hasten::{Loss, Pass, Result};

use super::sft::{self, Sft};
use super::{Context, Kind, Objective};
use crate::data::{Item, sequences_of};
use crate::scoring::{MustStop, Sample, Scorer, Scores};

pub(super) const KIND: Kind =
    Kind { name: "dft", title: "dynamic fine-tuning", infer: |_| None, new: |_| Ok(Box::new(Dft)), ..sft::KIND };

struct Dft;

impl Objective for Dft {
    fn loss(&self, context: &Context, pass: &Pass, items: &[Item]) -> Result<Loss> {
        let predictions = context.model.predict(pass, &sequences_of(items))?;
        let log_probs = predictions.log_probs(1.0)?;
        let probabilities = log_probs.detach()?.exp()?;
        Ok(Loss::new(log_probs.mul(&probabilities)?.sum()?.scale(-1.0)?, predictions.count()))
    }

    /// By the plain cross-entropy. The weighted loss is also low for a model that gets every token wrong.
    fn score(&self, scorer: &Scorer, must_stop: MustStop) -> Result<Option<Scores>> {
        Sft.score(scorer, must_stop)
    }

    fn samples(&self, scorer: &Scorer, held_out: &Scores) -> Result<Vec<Sample>> {
        Sft.samples(scorer, held_out)
    }
}
