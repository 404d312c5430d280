//! GRPO: several completions are sampled for each prompt, and each is made likelier by how far its reward is above its
//! group's.
//!
//! Shao et al., 2024, "DeepSeekMath". The loss is a mean over the whole batch's tokens, as in DAPO and by default in TRL.
//! Each batch is used for one update, so the ratio to the sampling policy is 1 and is never clipped.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use hasten::internal::derive_seed;
use hasten::{Dataset, Loss, Means, Pass, Result, Run, bug, refuse};
use hasten_models::{Example, Generation};
use hasten_report::Values;
use serde_json::json;

use super::reference::is_model_without_adapter;
use super::sequences::vector;
use super::{
    Completions, Context, Kind, LANGUAGE_MODELS, LearningRates, Needs, Objective, Phase, Prepared, Setup, rollouts,
};
use crate::data::{Data, Item, Items, PromptRecord, RecordKind, sequences_of};
use crate::finetune::announce::say;
use crate::frozen_model::FrozenModel;
use crate::rewards::{Completion, Group, Progress, Rewards};
use crate::scoring::{MustStop, Sample, Scorer, Scores};

pub(super) const KIND: Kind = Kind {
    name: "grpo",
    title: "GRPO",
    tasks: LANGUAGE_MODELS,
    records: RecordKind::Prompts,
    options: &["beta", "reward", "reward_weights", "reward_timeout", "group_size", "temperature"],
    infer: |clues| (!clues.flags.reward.is_empty()).then(|| "--reward is given".to_owned()),
    turns_dropout_off: true,
    batch_size: Some(8),
    learning_rates: Some(LearningRates { lora: 1e-4, full: 3e-6 }),
    new,
};

/// What TRL adds to a group's standard deviation.
const EPSILON: f64 = 1e-4;
/// The stream of the run's seed that samples come from. The engine's own are small numbers.
const SAMPLING_STREAM: u64 = 1 << 32;
const HELD_OUT_BATCH: usize = 64;
/// After so many steps in a row with nothing to learn from, the user is told.
const IDLE_STEPS: usize = 5;

struct Grpo {
    beta: f64,
    sampling: Generation,
    rewards: Rewards,
    /// A frozen copy of the start, where the KL term needs a reference that turning the adapter off does not give.
    /// Nothing can be computed ahead for completions that do not exist yet.
    reference: Option<FrozenModel>,
    /// Of the training data and the held-out data.
    numeric_columns: RefCell<BTreeSet<String>>,
    idle_steps: Cell<usize>,
}

/// A batch's completions, with a group's next to each other.
struct Rollouts {
    completions: Vec<Completion>,
    rewards: Vec<Option<f64>>,
    records: Vec<PromptRecord>,
}

fn new(setup: &Setup) -> Result<Box<dyn Objective>> {
    let flags = &setup.flags.objective;
    if flags.reward.is_empty() {
        refuse!("GRPO needs a --reward, such as exact_answer, last_number or FILE.py:FUNCTION.");
    }
    let beta = flags.beta.unwrap_or(0.0);
    let needs_copy = beta > 0.0 && !is_model_without_adapter(setup.pretrained, setup.load_options);
    if needs_copy && !setup.flags.add_tokens.is_empty() {
        refuse!("GRPO's reference would not know the tokens of --add-tokens. Teach them in supervised training first.");
    }
    Ok(Box::new(Grpo {
        beta,
        sampling: rollouts::sampling(setup, flags.temperature.unwrap_or(1.0), flags.group_size.unwrap_or(8))?,
        rewards: Rewards::open(setup, &flags.reward, &flags.reward_weights, flags.reward_timeout)?,
        reference: if needs_copy { Some(FrozenModel::copy_of_start(setup)?) } else { None },
        numeric_columns: RefCell::default(),
        idle_steps: Cell::new(0),
    }))
}

/// Each reward's distance from its group's mean, in standard deviations. A completion with no reward has none.
fn advantages(group: &[Option<f64>]) -> Vec<f64> {
    let rewards: Vec<f64> = group.iter().flatten().copied().collect();
    // The mean of equal numbers may differ from them in its last bit.
    if rewards.iter().all(|reward| reward.to_bits() == rewards[0].to_bits()) {
        return vec![0.0; group.len()];
    }
    let mean = rewards.iter().sum::<f64>() / rewards.len() as f64;
    let variance = rewards.iter().map(|reward| (reward - mean).powi(2)).sum::<f64>() / (rewards.len() - 1) as f64;
    group.iter().map(|reward| reward.map_or(0.0, |reward| (reward - mean) / (variance.sqrt() + EPSILON))).collect()
}

impl Grpo {
    fn group_size(&self) -> usize {
        self.sampling.num_return_sequences
    }

    fn roll_out(
        &self,
        context: &Context,
        batch: &[Item],
        generation: &Generation,
        progress: Progress,
        metrics: &mut Means,
    ) -> Result<Rollouts> {
        let completions = rollouts::generate(context, batch, generation)?;
        let records = batch.iter().map(|item| PromptRecord::parse(&item.note)).collect::<Result<Vec<_>>>()?;
        let numeric_columns = &*self.numeric_columns.borrow();
        let mut groups = Vec::new();
        for ((item, record), completions) in
            batch.iter().zip(&records).zip(completions.chunks(generation.num_return_sequences))
        {
            let PromptRecord { prompt, columns } = record;
            groups.push(Group { place: &item.place, prompt, columns, numeric_columns, completions });
        }
        let rewards = self.rewards.score(context, &groups, progress, metrics)?;

        for reward in rewards.iter().flatten() {
            metrics.add("reward", *reward, 1);
        }
        for Completion { ids, .. } in &completions {
            let is_cut_short = !ids.last().is_some_and(|last| generation.stops_at(*last));
            metrics.add("completion_length", ids.len() as f64, 1);
            metrics.add("cut_short", f64::from(is_cut_short), 1);
        }
        Ok(Rollouts { completions, rewards, records })
    }

    /// The first prompt's best completion and its worst.
    fn samples_to_keep(&self, first: &Item, rollouts: &Rollouts) -> Vec<Values> {
        let mut by_reward: Vec<usize> = (0..self.group_size()).collect();
        let reward = |sample: &usize| rollouts.rewards[*sample].unwrap_or(f64::NEG_INFINITY);
        by_reward.sort_by(|first, second| reward(second).total_cmp(&reward(first)));
        let line = |sample: usize| {
            Values::from_iter([
                ("record".to_owned(), json!(first.place)),
                ("prompt".to_owned(), rollouts.records[0].prompt.clone()),
                ("completion".to_owned(), json!(rollouts.completions[sample].text)),
                ("reward".to_owned(), json!(rollouts.rewards[sample])),
            ])
        };
        vec![line(by_reward[0]), line(by_reward[self.group_size() - 1])]
    }

    fn warn_if_idle(&self, has_signal: bool) {
        self.idle_steps.set(if has_signal { 0 } else { self.idle_steps.get() + 1 });
        if self.idle_steps.get() == IDLE_STEPS {
            say(format_args!(
                "Warning: for {IDLE_STEPS} steps, each prompt's completions have all had the same reward, so there is \
                 nothing to learn. Try other prompts, a reward with degrees, or a larger --group-size or --max-new-tokens."
            ));
        }
    }

    fn fill_reference(&self, context: &Context, items: &mut [Item]) -> Result<()> {
        let by_item = context.evaluate(items, |pass, items| {
            let sequences = sequences_of(items);
            let predictions = match &self.reference {
                Some(copy) => copy.model()?.predict_sharing_prompts(pass, &sequences)?,
                None => context.model.predict_sharing_prompts(&pass.without_adapters(), &sequences)?,
            };
            let mut log_probs = predictions.log_probs(self.sampling.temperature)?.to_vec::<f32>()?.into_iter();
            Ok(items.iter().map(|item| log_probs.by_ref().take(item.trained_tokens()).collect::<Vec<_>>()).collect())
        })?;
        for (item, reference) in items.iter_mut().zip(by_item) {
            item.reference = reference;
        }
        Ok(())
    }
}

/// Without a KL term, a completion with no advantage has no gradient and needs no pass. Its tokens still count in the
/// mean. One is always kept, so that the optimizer steps as it would with all of them.
fn leave_out_idle_completions(prepared: &mut Prepared) {
    let has_gradient = |item: &Item| item.weight.abs() > 0.0;
    if prepared.items.iter().any(has_gradient) {
        prepared.items.retain(has_gradient);
    } else {
        prepared.items.truncate(1);
    }
    let kept_tokens: usize = prepared.items.iter().map(Item::trained_tokens).sum();
    for item in &mut prepared.items {
        item.weight *= kept_tokens as f64 / prepared.trained_tokens as f64;
    }
}

impl Objective for Grpo {
    fn settings(&self) -> Vec<(&'static str, String)> {
        vec![
            ("reward", self.rewards.describe()),
            ("group size", self.group_size().to_string()),
            ("longest completion", self.sampling.max_new_tokens.to_string()),
            ("temperature", self.sampling.temperature.to_string()),
            ("beta", self.beta.to_string()),
        ]
    }

    fn check_data(&self, data: &Data) -> Result<()> {
        self.numeric_columns.borrow_mut().extend(data.numeric_columns.iter().cloned());
        for index in 0..data.items.count() {
            let item = data.items.example(index)?;
            if let Err(problem) = self.rewards.check(&PromptRecord::parse(&item.note)?.columns) {
                refuse!("{} {problem}", item.place);
            }
        }
        Ok(())
    }

    fn needs(&self) -> Needs {
        let mut frozen_models = self.rewards.model_sizes();
        frozen_models.extend(self.reference.as_ref().map(|copy| copy.size));
        let completions = Completions { per_prompt: self.group_size(), max_tokens: self.sampling.max_new_tokens };
        Needs { frozen_models, completions: Some(completions) }
    }

    fn attach_to(&self, context: &Context, _: &mut Run<Items>) -> Result<()> {
        if let Some(copy) = &self.reference {
            say("Reference: a frozen copy of the model, for the KL term of --beta");
            copy.load(context.accelerator)?;
        }
        self.rewards.load_models(context.accelerator)
    }

    fn at_its_largest(&self, context: &Context, mut item: Item) -> Item {
        let prompt = &mut item.sequences[0];
        let used = if context.pretrained.is_encoder_decoder() { 0 } else { prompt.source.len() - 1 };
        let room = context.pretrained.length_limit().map_or(usize::MAX, |limit| limit - used);
        prompt.target = vec![prompt.source[0]; self.sampling.max_new_tokens.min(room)];
        item
    }

    /// Gives an item for each completion, whose weight is its advantage.
    fn prepare(&self, context: &Context, phase: Phase, batch: Vec<Item>) -> Result<Prepared> {
        let Phase::Training(progress) = phase else { bug!("GRPO scores held-out prompts by itself") };
        let mut sampling = self.sampling.clone();
        let sampling_seed = derive_seed(context.accelerator.settings().seed, SAMPLING_STREAM);
        sampling.seed = derive_seed(sampling_seed, progress.step as u64);
        let mut metrics = Means::default();
        let rollouts = self.roll_out(context, &batch, &sampling, progress, &mut metrics)?;

        let mut items = Vec::new();
        let groups = rollouts.completions.chunks(self.group_size()).zip(rollouts.rewards.chunks(self.group_size()));
        for (prompt, (completions, rewards)) in batch.iter().zip(groups) {
            let advantages = advantages(rewards);
            metrics.add("idle_groups", f64::from(advantages.iter().all(|advantage| advantage.abs() <= 0.0)), 1);
            for (completion, weight) in completions.iter().zip(advantages) {
                let sequence = Example::new(prompt.sequences[0].source.clone(), completion.ids.clone());
                items.push(Item { index: prompt.index, sequences: vec![sequence], weight, ..Item::default() });
            }
        }
        self.warn_if_idle(items.iter().any(|item| item.weight.abs() > 0.0));

        let completions = self.samples_to_keep(&batch[0], &rollouts);
        let mut prepared = Prepared { metrics, completions, ..Prepared::of(items) };
        if self.beta > 0.0 {
            self.fill_reference(context, &mut prepared.items)?;
        } else {
            leave_out_idle_completions(&mut prepared);
        }
        Ok(prepared)
    }

    fn loss(&self, context: &Context, pass: &Pass, items: &[Item]) -> Result<Loss> {
        let mut sequences = sequences_of(items);
        // A bare prompt comes only to keep pace with other ranks.
        for bare in sequences.iter_mut().filter(|sequence| sequence.target.is_empty()) {
            bare.target.push(bare.source[0]);
        }
        let predictions = context.model.predict_sharing_prompts(pass, &sequences)?;
        let log_probs = predictions.log_probs(self.sampling.temperature)?;
        let by_token = |value: fn(&Item, usize) -> f64| {
            let values = items.iter().flat_map(|item| (0..item.trained_tokens()).map(move |token| value(item, token)));
            vector(values.chain(std::iter::repeat(0.0)).take(log_probs.numel()), log_probs.device())
        };

        // Its value is 1, and its gradient is that of the log-probability.
        let ratios = log_probs.sub(&log_probs.detach()?)?.exp()?;
        let policy_loss = ratios.mul(&by_token(|item, _| -item.weight)?)?.sum()?;
        let tokens = predictions.count();
        if self.beta <= 0.0 {
            return Ok(Loss::new(policy_loss, tokens));
        }
        // Schulman's k3 estimate. The ratio makes its gradient an unbiased one too.
        let log_ratios = by_token(Item::reference_at)?.sub(&log_probs)?;
        let kl = log_ratios.exp()?.sub(&log_ratios)?.add_scalar(-1.0)?.mul(&ratios)?.sum()?;
        Ok(Loss::new(policy_loss.add(&kl.scale(self.beta)?)?, tokens).with_metric("kl", kl, tokens))
    }

    /// Each held-out prompt gets its likeliest completion, so that the scores do not depend on chance.
    fn score(&self, scorer: &Scorer, must_stop: MustStop) -> Result<Option<Scores>> {
        let mut greedy = self.sampling.clone();
        greedy.temperature = 0.0;
        greedy.num_return_sequences = 1;
        let mut metrics = Means::default();
        let mut outputs = Vec::new();
        let is_whole = scorer.for_each_batch(HELD_OUT_BATCH * scorer.replicas(), must_stop, |batch| {
            let rollouts = self.roll_out(&scorer.context, &batch, &greedy, scorer.progress, &mut metrics)?;
            outputs.extend(rollouts.completions.into_iter().map(|completion| completion.text));
            Ok(())
        })?;
        Ok(is_whole.then(|| scorer.scores_with_first("reward", metrics.values()).with_outputs(outputs)))
    }

    fn samples(&self, scorer: &Scorer, results: &Scores) -> Result<Vec<Sample>> {
        let mut samples = scorer.samples_of(results);
        for (index, sample) in samples.iter_mut().enumerate() {
            sample.input = scorer.text(&scorer.data.items.example(index)?.sequences[0].source)?;
        }
        Ok(samples)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_completion_with_no_reward_is_left_out_of_its_group() {
        let scaled = 1.0 / (2_f64.sqrt() + EPSILON);
        assert_eq!(advantages(&[Some(3.0), None, Some(1.0)]), [scaled, 0.0, -scaled]);
        assert_eq!(advantages(&[None, Some(1.0)]), [0.0; 2]);
        assert_eq!(advantages(&[None, None]), [0.0; 2]);
        assert_eq!(advantages(&[Some(0.1); 3]), [0.0; 3]);
    }
}
