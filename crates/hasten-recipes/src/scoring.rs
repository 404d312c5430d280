//! Going through held-out data for an objective's scores. Each item counts once, on any number of processes.

use std::collections::BTreeMap;
use std::fmt;

use hasten::{Accelerator, Axis, Dataset, Means, Pass, Result, bug};
use hasten_models::{Example, Generation, ModelSize, hub_error};
use hasten_report::scores::{BleuTokenizer, ClassScores};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::data::{Data, Item};
use crate::objectives::{Context, Objective, Phase, Prepared};
use crate::placing::Workload;
use crate::rewards::Progress;

const SAMPLES: usize = 5;
const SAMPLE_TOKENS: usize = 48;
const MOST_EXAMPLES_AT_ONCE: usize = 32;
pub(crate) const MOST_TOKENS_AT_ONCE: usize = 4096;

pub(crate) struct Scorer<'a> {
    pub(crate) context: Context<'a>,
    pub(crate) objective: &'a dyn Objective,
    pub(crate) data: &'a Data,
    /// How to generate the outputs that are scored or shown. `None` for a classifier.
    pub(crate) generation: Option<Generation>,
    /// As [`choose_batches`] gives it.
    pub(crate) batch_size: usize,
    /// How far the model has been trained, which rewards are told.
    pub(crate) progress: Progress,
}

/// Says between two batches whether a scoring is to stop, which it must on every process alike.
pub(crate) type MustStop<'a> = &'a mut dyn FnMut() -> Result<bool>;

#[derive(Clone, Debug)]
pub(crate) struct Scores {
    pub(crate) examples: usize,
    /// The main one first.
    pub(crate) values: Vec<(String, f64)>,
    pub(crate) bleu_tokenizer: Option<BleuTokenizer>,
    /// A classifier's scores for each class.
    pub(crate) classes: Option<ClassScores>,
    /// The outputs for the first items, if the scoring made any.
    outputs: Vec<String>,
}

pub(crate) struct Sample {
    pub(crate) input: String,
    pub(crate) expected: String,
    pub(crate) output: String,
}

pub(crate) struct Batches {
    pub(crate) batch_size: usize,
    /// The work of the largest batch.
    pub(crate) workload: Workload,
}

/// The largest batches that need only `spare` bytes, or else single examples.
pub(crate) fn choose_batches(
    data: &Data,
    generation: Option<&Generation>,
    model: &ModelSize,
    accelerator: &Accelerator,
    spare: Option<u64>,
) -> Batches {
    let longest = data.survey.most_tokens(1);
    let num_beams = generation.map_or(0, |generation| generation.num_beams);
    let workload = |batch_size: usize| Workload {
        tokens: data.survey.most_tokens(batch_size),
        longest,
        sequences: batch_size * num_beams,
        max_new_tokens: generation.map_or(0, |generation| generation.max_new_tokens),
        top_k: None,
        is_scored: true,
    };
    let fits = |batch_size: &usize| spare.is_none_or(|spare| workload(*batch_size).bytes(model, accelerator) <= spare);
    let largest = (MOST_TOKENS_AT_ONCE / (longest * num_beams.max(1))).min(MOST_EXAMPLES_AT_ONCE);
    let batch_size = (1..=largest).rev().find(fits).unwrap_or(1);
    Batches { batch_size, workload: workload(batch_size) }
}

impl Scorer<'_> {
    pub(crate) fn score(&self) -> Result<Scores> {
        let Some(scores) = self.objective.score(self, &mut || Ok(false))? else {
            bug!("a scoring that nothing stops was stopped");
        };
        Ok(scores)
    }

    pub(crate) fn replicas(&self) -> usize {
        self.context.accelerator.mesh().size(Axis::Data)
    }

    /// Gives every process each batch of `size` items, and says whether it has come to the end.
    pub(crate) fn for_each_batch(
        &self,
        size: usize,
        must_stop: MustStop,
        mut body: impl FnMut(Vec<Item>) -> Result<()>,
    ) -> Result<bool> {
        let count = self.data.items.count();
        for start in (0..count).step_by(size) {
            if must_stop()? {
                return Ok(false);
            }
            let indices = start..count.min(start.saturating_add(size));
            body(indices.map(|index| self.data.items.example(index)).collect::<Result<_>>()?)?;
        }
        Ok(true)
    }

    /// What `body` makes of each batch, which one of the processes runs. `None` if the scoring was stopped.
    pub(crate) fn map_batches<T: Serialize + DeserializeOwned>(
        &self,
        must_stop: MustStop,
        mut body: impl FnMut(&Pass, &[Item]) -> Result<T>,
    ) -> Result<Option<Vec<T>>> {
        let accelerator = self.context.accelerator;
        let batch_size =
            accelerator.group().gather_values(&self.batch_size)?.into_iter().fold(self.batch_size, usize::min);
        let mut results = Vec::new();
        // A pipeline's stages each work on another batch.
        let at_once = self.replicas() * accelerator.mesh().size(Axis::Pipeline);
        let is_whole = self.for_each_batch(batch_size * at_once, must_stop, |items| {
            results.extend(accelerator.evaluate_all(&items, batch_size, |pass, items| Ok(vec![body(pass, items)?]))?);
            Ok(())
        })?;
        Ok(is_whole.then_some(results))
    }

    /// The objective's own loss and metrics, on batches of the size that it trains on.
    pub(crate) fn loss_and_metrics(&self, must_stop: MustStop) -> Result<Option<Scores>> {
        let context = &self.context;
        let mut means = Means::default();
        let is_whole = self.for_each_batch(context.batch_size, must_stop, |batch| {
            let Prepared { items, metrics, .. } = self.objective.prepare(context, Phase::HeldOut, batch)?;
            means.merge(&metrics);
            let parts = context.evaluate(&items, |pass, items| {
                let loss = self.objective.loss(context, pass, items)?;
                let mut part = Means::default();
                part.add("loss", loss.sum.item()?, loss.count);
                for metric in &loss.metrics {
                    part.add(metric.name, metric.sum.item()?, metric.count);
                }
                Ok(vec![part])
            })?;
            for part in &parts {
                means.merge(part);
            }
            Ok(())
        })?;
        let mut values = means.values();
        self.objective.derive_metrics(&mut values);
        Ok(is_whole.then(|| self.scores_with_first("loss", values)))
    }

    pub(crate) fn scores<S: Into<String>>(&self, values: impl IntoIterator<Item = (S, f64)>) -> Scores {
        let values = values.into_iter().map(|(name, value)| (name.into(), value)).collect();
        Scores { examples: self.data.items.count(), values, bleu_tokenizer: None, classes: None, outputs: Vec::new() }
    }

    pub(crate) fn scores_with_first(&self, main: &str, mut values: BTreeMap<String, f64>) -> Scores {
        let first = values.remove_entry(main);
        self.scores(first.into_iter().chain(values))
    }

    pub(crate) fn text(&self, tokens: &[u32]) -> Result<String> {
        Ok(self.context.pretrained.tokenizer().decode(tokens, true).map_err(hub_error)?.trim().to_owned())
    }

    /// The first items, with the outputs behind `scores`.
    pub(crate) fn samples_of(&self, scores: &Scores) -> Vec<Sample> {
        let mut samples = Vec::new();
        for ((input, expected), output) in self.data.survey.texts.iter().zip(&scores.outputs) {
            samples.push(Sample { input: input.clone(), expected: expected.clone(), output: output.clone() });
        }
        samples
    }

    /// The first items, with outputs that every process generates now.
    pub(crate) fn generate_samples(&self) -> Result<Vec<Sample>> {
        let Some(mut generation) = self.generation.clone() else { return Ok(Vec::new()) };
        generation.max_new_tokens = SAMPLE_TOKENS;
        generation.min_new_tokens = None;
        generation.num_beams = 1;
        let mut samples = Vec::new();
        for (position, (input, _)) in self.data.survey.texts.iter().enumerate().take(SAMPLES) {
            let Example { mut source, mut target, untrained, .. } =
                self.data.items.example(position)?.sequences.remove(0);
            if self.data.is_text {
                // A plain text has no prompt, so its beginning serves.
                let prompt_length = (target.len() / 2).min(SAMPLE_TOKENS);
                source.extend(target.drain(..prompt_length));
            }
            if let Some(first_masked) = untrained.first() {
                target.truncate(first_masked.start);
            }
            let input = if input.is_empty() { self.text(&source)? } else { input.clone() };
            let expected = self.text(&target)?;
            let generate = |pass: &Pass| self.context.model.generate(pass, &[source], &generation, |_, _| Ok(()));
            let outputs = self.context.accelerator.evaluate(generate)?;
            samples.push(Sample { input, expected, output: self.text(&outputs.concat())? });
        }
        Ok(samples)
    }
}

impl Scores {
    pub(crate) fn get(&self, name: &str) -> Option<f64> {
        self.values.iter().find(|(own, _)| own == name).map(|(_, value)| *value)
    }

    /// Keeps the first of the items' outputs.
    pub(crate) fn with_outputs(self, outputs: impl IntoIterator<Item = String>) -> Self {
        Self { outputs: outputs.into_iter().take(SAMPLES).collect(), ..self }
    }

    pub(crate) fn with_classes(self, classes: Option<ClassScores>) -> Self {
        Self { classes, ..self }
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values: Vec<_> =
            self.values.iter().map(|(name, value)| format!("{name} {}", format_score(name, *value))).collect();
        formatter.write_str(&values.join(", "))?;
        if let Some(tokenizer) = self.bleu_tokenizer {
            write!(formatter, " (BLEU tokenizer: {tokenizer})")?;
        }
        Ok(())
    }
}

pub(crate) fn format_score(name: &str, value: f64) -> String {
    let decimals = if ["bleu", "chrf", "perplexity", "completion_length"].contains(&name) { 2 } else { 4 };
    format!("{value:.decimals$}")
}
