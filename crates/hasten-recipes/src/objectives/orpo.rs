//! ORPO: supervised training on the chosen answer, plus a term that raises its odds over the rejected one's. It needs
//! no reference.
//!
//! Hong et al., 2024, "ORPO: Monolithic Preference Optimization without Reference Model".

use std::collections::BTreeMap;

use hasten::torch::operator;
use hasten::{Loss, Pass, Result, Tensor};
use hasten_models::Example;

use super::dpo::positive_beta;
use super::sequences::{add_reward_margin, log_sigmoid, loss_of_pairs, sum_groups, token_rows, unzip, vector};
use super::{Context, Kind, LANGUAGE_MODELS, LearningRates, Objective, Phase, Prepared};
use crate::data::{Item, RecordKind};

pub(super) const KIND: Kind = Kind {
    name: "orpo",
    title: "ORPO",
    tasks: LANGUAGE_MODELS,
    records: RecordKind::Preferences,
    options: &["beta", "rejected"],
    infer: |_| None,
    turns_dropout_off: true,
    batch_size: None,
    learning_rates: Some(LearningRates { lora: 3e-4, full: 2e-5 }),
    new: |setup| {
        Ok(Box::new(Orpo { beta: positive_beta(setup)?, covers_prompt: !setup.pretrained.is_encoder_decoder() }))
    },
};

/// An answer that is learnt by heart would have infinite odds.
const MAX_MEAN_LOG_PROB: f64 = -1e-7;

struct Orpo {
    beta: f64,
    /// Whether the likelihood is of the prompt too, as it is for a causal model in TRL and in the authors' code.
    covers_prompt: bool,
}

impl Orpo {
    /// The chosen sequence with all that the likelihood covers as its target, and where the answer's tokens are in that.
    fn for_likelihood(&self, chosen: &Example) -> (Example, Vec<usize>) {
        if !self.covers_prompt {
            return (chosen.clone(), (0..chosen.trained()).collect());
        }
        let (first, rest) = chosen.source.split_at(1);
        let answer = chosen.trained_positions().map(|position| rest.len() + position).collect();
        (Example::new(first.to_vec(), [rest, &chosen.target].concat()), answer)
    }
}

impl Objective for Orpo {
    fn settings(&self) -> Vec<(&'static str, String)> {
        vec![("beta", self.beta.to_string())]
    }

    /// The step divides by the pairs, and the likelihood is a mean over the whole batch's tokens.
    fn prepare(&self, _: &Context, _: Phase, mut batch: Vec<Item>) -> Result<Prepared> {
        let tokens: usize = batch.iter().map(|pair| self.for_likelihood(&pair.sequences[0]).0.trained()).sum();
        let pairs_per_token = batch.len() as f64 / tokens as f64;
        for pair in &mut batch {
            pair.weight = pairs_per_token;
        }
        Ok(Prepared::of(batch))
    }

    fn loss(&self, context: &Context, pass: &Pass, pairs: &[Item]) -> Result<Loss> {
        let mut sequences = Vec::new();
        let mut answers = Vec::new();
        for pair in pairs {
            let (covered, answer) = self.for_likelihood(&pair.sequences[0]);
            sequences.extend([covered, pair.sequences[1].clone()]);
            answers.push(answer);
        }
        pass.set_sequences_per_example(2);
        let log_probs = context.model.predict_sharing_prompts(pass, &sequences)?.log_probs(1.0)?;

        let mut groups = Vec::new();
        for (rows, answer) in token_rows(&sequences).chunks(2).zip(answers) {
            let chosen = answer.into_iter().map(|position| rows[0][position]).collect();
            groups.extend([rows[0].clone(), chosen, rows[1].clone()]);
        }
        let sums = sum_groups(&log_probs, &groups)?;
        let means = sums.div(&vector(groups.iter().map(|rows| rows.len() as f64), sums.device())?)?;
        let [likelihoods, _, _] = unzip(&sums)?;
        let [_, chosen, rejected] = unzip(&means)?;

        let nll = likelihoods.sum()?.scale(-1.0)?;
        let preference = log_sigmoid(&log_odds(&chosen)?.sub(&log_odds(&rejected)?)?)?.sum()?;
        let sum = nll.scale(pairs[0].weight)?.sub(&preference.scale(self.beta)?)?;
        let covered_tokens = groups.iter().step_by(3).map(Vec::len).sum();
        let loss = loss_of_pairs(sum, &chosen.scale(self.beta)?, &rejected.scale(self.beta)?)?;
        Ok(loss.with_metric("nll", nll, covered_tokens))
    }

    fn derive_metrics(&self, metrics: &mut BTreeMap<String, f64>) {
        add_reward_margin(metrics);
    }
}

/// `log(p / (1 - p))`, from `log p`.
fn log_odds(log_probs: &Tensor) -> Result<Tensor> {
    let below_one = operator!("aten::clamp_max", log_probs, MAX_MEAN_LOG_PROB)?.remove(0);
    log_probs.sub(&operator!("aten::expm1", below_one)?[0].scale(-1.0)?.log()?)
}
