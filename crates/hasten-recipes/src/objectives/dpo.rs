//! DPO: the chosen answer is to gain more probability over the reference than the rejected one.
//!
//! Rafailov et al., 2023, "Direct Preference Optimization: Your Language Model is Secretly a Reward Model".

use std::collections::BTreeMap;

use hasten::{Loss, Pass, Result, Run, refuse};

use super::reference::Reference;
use super::sequences::{add_reward_margin, log_sigmoid, loss_of_pairs, sequence_log_probs, unzip, vector};
use super::{Clues, Context, Kind, LANGUAGE_MODELS, LearningRates, Objective, Phase, Prepared, Setup};
use crate::data::{Item, Items, RecordKind, preference_columns};

pub(super) const KIND: Kind = Kind {
    name: "dpo",
    title: "DPO",
    tasks: LANGUAGE_MODELS,
    records: RecordKind::Preferences,
    options: &["beta", "rejected"],
    infer,
    turns_dropout_off: true,
    batch_size: None,
    learning_rates: Some(LearningRates { lora: 1e-4, full: 2e-6 }),
    new: |setup| Ok(Box::new(Dpo { beta: positive_beta(setup)?, reference: Reference::default() })),
};

struct Dpo {
    beta: f64,
    reference: Reference,
}

fn infer(clues: &Clues) -> Option<String> {
    if clues.flags.rejected.is_some() {
        return Some("--rejected is given".to_owned());
    }
    let (chosen, rejected) = preference_columns(clues.record)?;
    // Naming an answer asks to learn that one, where naming the prompt does not.
    let is_answer = |source: &String| source.eq_ignore_ascii_case(&chosen) || source.eq_ignore_ascii_case(&rejected);
    if clues.columns.target.is_some() || clues.columns.source.iter().any(is_answer) {
        return None;
    }
    Some(format!("the records have `{chosen}` and `{rejected}`"))
}

/// The `--beta` of a preference objective, which would learn nothing with 0.
pub(super) fn positive_beta(setup: &Setup) -> Result<f64> {
    let beta = setup.flags.objective.beta.unwrap_or(0.1);
    if beta <= 0.0 {
        refuse!("with --beta 0 the preferences would change nothing. Leave it out, or pass one above 0.");
    }
    Ok(beta)
}

impl Objective for Dpo {
    fn settings(&self) -> Vec<(&'static str, String)> {
        vec![("beta", self.beta.to_string())]
    }

    fn attach_to(&self, _: &Context, run: &mut Run<Items>) -> Result<()> {
        self.reference.attach_to(run);
        Ok(())
    }

    fn begin(&self, context: &Context, run: &Run<Items>, items: &Items, earlier_steps: usize) -> Result<()> {
        self.reference.begin(context, run, items, earlier_steps, Ok)
    }

    fn prepare(&self, context: &Context, phase: Phase, mut batch: Vec<Item>) -> Result<Prepared> {
        self.reference.fill(context, phase, &mut batch)?;
        Ok(Prepared::of(batch))
    }

    fn loss(&self, context: &Context, pass: &Pass, pairs: &[Item]) -> Result<Loss> {
        let log_probs = sequence_log_probs(context.model, pass, pairs)?;
        let reference = pairs.iter().flat_map(|pair| [pair.reference_at(0), pair.reference_at(1)]);
        let rewards = log_probs.sub(&vector(reference, log_probs.device())?)?.scale(self.beta)?;
        let [chosen, rejected] = unzip(&rewards)?;
        let sum = log_sigmoid(&chosen.sub(&rejected)?)?.sum()?.scale(-1.0)?;
        loss_of_pairs(sum, &chosen, &rejected)
    }

    fn derive_metrics(&self, metrics: &mut BTreeMap<String, f64>) {
        add_reward_margin(metrics);
    }
}
