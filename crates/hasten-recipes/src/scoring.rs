//! A model's scores on held-out data. Each example counts once, on any number of processes.

use std::fmt;

use hasten::{Accelerator, Dataset, Pass, Result, bug};
use hasten_data::counted;
use hasten_models::{Example, Generation, Label, Labels, Model, ModelSize, Tokenizer, hub_error, label_loss};
use hasten_report::scores::{BleuTokenizer, accuracy, bleu, chrf, macro_f1, pearson};
use serde::{Deserialize, Serialize};

use crate::data::Data;
use crate::finetune::announce::say;
use crate::placing::Workload;

const SAMPLES: usize = 5;
const SAMPLE_TOKENS: usize = 48;
const MOST_EXAMPLES_AT_ONCE: usize = 32;
const MOST_TOKENS_AT_ONCE: usize = 4096;

pub(crate) struct Scorer<'a> {
    pub(crate) accelerator: &'a Accelerator,
    pub(crate) model: &'a Model,
    pub(crate) tokenizer: &'a Tokenizer,
    pub(crate) data: &'a Data,
    pub(crate) is_encoder_decoder: bool,
    /// `None` for a classifier.
    pub(crate) generation: Option<Generation>,
    /// As [`choose_batches`] gives it.
    pub(crate) batch_size: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Scores {
    pub(crate) examples: usize,
    /// The loss, and then the task's own scores.
    pub(crate) values: Vec<(&'static str, f64)>,
    pub(crate) bleu_tokenizer: Option<BleuTokenizer>,
    /// The outputs for the first examples, or none for a causal model.
    outputs: Vec<String>,
}

pub(crate) struct Sample {
    pub(crate) input: String,
    pub(crate) expected: String,
    pub(crate) output: String,
}

/// What a model made of a batch.
#[derive(Default, Deserialize, Serialize)]
struct BatchResult {
    loss_sum: f64,
    /// The terms of that sum.
    count: usize,
    texts: Vec<String>,
    /// How many of the texts ran to `max_new_tokens`.
    cut_short: usize,
    /// A classifier's predictions. A class is its position.
    predictions: Vec<f64>,
    /// What the predictions should have been.
    labels: Vec<f64>,
}

/// The class with the highest logit, or the one output.
pub(crate) fn predictions(logits: &hasten::Tensor) -> Result<Vec<f64>> {
    let [_, outputs] = logits.dims()?;
    if outputs == 1 { logits.to_vec() } else { logits.argmax(1)?.to_vec() }
}

pub(crate) fn label_name(labels: Option<&Labels>, prediction: f64) -> String {
    match labels {
        Some(Labels::Classes(names)) => names.get(prediction as usize).cloned().unwrap_or_default(),
        _ => format!("{prediction:.4}"),
    }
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
        let Some(scores) = self.score_unless(|| Ok(false))? else { bug!("a scoring that nothing stops was stopped") };
        Ok(scores)
    }

    /// Gives `None` if `must_stop` says so between two batches, which it must on every process alike.
    pub(crate) fn score_unless(&self, mut must_stop: impl FnMut() -> Result<bool>) -> Result<Option<Scores>> {
        let group = self.accelerator.group();
        let batch_size = group.gather_values(&self.batch_size)?.into_iter().fold(self.batch_size, usize::min);
        let replicas = group.size() / self.accelerator.settings().tensor_parallel;
        let positions: Vec<usize> = (0..self.data.examples.count()).collect();

        let mut results = Vec::new();
        for global_batch in positions.chunks(batch_size * replicas) {
            if must_stop()? {
                return Ok(None);
            }
            let of_all_ranks = self.accelerator.evaluate_all(global_batch, batch_size, |pass, positions| {
                Ok(vec![self.score_batch(pass, positions)?])
            })?;
            results.extend(of_all_ranks);
        }

        let cut_short: usize = results.iter().map(|result| result.cut_short).sum();
        if cut_short > 0 {
            say(format_args!(
                "Warning: {cut_short} of {} ran to --max-new-tokens, which may lower their scores",
                counted(positions.len(), "output")
            ));
        }
        Ok(Some(self.add_up(results)))
    }

    fn add_up(&self, results: Vec<BatchResult>) -> Scores {
        let loss_sum: f64 = results.iter().map(|result| result.loss_sum).sum();
        let count: usize = results.iter().map(|result| result.count).sum();
        let loss = loss_sum / count as f64;
        let mut predicted = Vec::new();
        let mut expected = Vec::new();
        let mut outputs = Vec::new();
        for result in results {
            predicted.extend(result.predictions);
            expected.extend(result.labels);
            outputs.extend(result.texts);
        }

        let mut values = vec![("loss", loss)];
        let mut bleu_tokenizer = None;
        match self.data.labels() {
            Some(Labels::Classes(_)) => {
                let predicted: Vec<_> = predicted.iter().map(|class| *class as usize).collect();
                let expected: Vec<_> = expected.iter().map(|class| *class as usize).collect();
                values.push(("accuracy", accuracy(&predicted, &expected)));
                values.push(("f1", macro_f1(&predicted, &expected)));
            }
            Some(_) => values.push(("pearson", pearson(&predicted, &expected))),
            None if self.is_encoder_decoder => {
                let references: Vec<_> = self.data.survey.texts.iter().map(|(_, answer)| answer.clone()).collect();
                bleu_tokenizer = Some(BleuTokenizer::for_references(&references));
                values.push(("bleu", bleu(&outputs, &references)));
                values.push(("chrf", chrf(&outputs, &references)));
            }
            None => values.push(("perplexity", loss.exp())),
        }

        outputs.extend(predicted.iter().take(SAMPLES).map(|prediction| label_name(self.data.labels(), *prediction)));
        outputs.truncate(SAMPLES);
        Scores { examples: self.data.examples.count(), values, bleu_tokenizer, outputs }
    }

    fn score_batch(&self, pass: &Pass, positions: &[usize]) -> Result<BatchResult> {
        let batch =
            positions.iter().map(|position| self.data.examples.example(*position)).collect::<Result<Vec<_>>>()?;
        let Some(generation) = &self.generation else { return self.classify_batch(pass, &batch) };
        let loss = self.model.loss(pass, &batch)?;
        // A causal model is scored by its loss alone.
        let outputs = if self.is_encoder_decoder {
            let prompts: Vec<_> = batch.iter().map(|example| example.source.clone()).collect();
            self.generate(pass, &prompts, generation)?
        } else {
            Vec::new()
        };
        Ok(BatchResult {
            loss_sum: loss.sum.item()?,
            count: loss.count,
            texts: outputs.iter().map(|tokens| self.text(tokens)).collect::<Result<_>>()?,
            cut_short: outputs.iter().filter(|tokens| tokens.len() == generation.max_new_tokens).count(),
            ..BatchResult::default()
        })
    }

    fn classify_batch(&self, pass: &Pass, batch: &[Example]) -> Result<BatchResult> {
        let logits = self.model.logits(pass, batch)?;
        let labels = batch.iter().map(|example| match example.label {
            Some(Label::Class(class)) => class.into(),
            Some(Label::Value(value)) => value.into(),
            _ => f64::NAN,
        });
        Ok(BatchResult {
            predictions: predictions(&logits)?,
            labels: labels.collect(),
            loss_sum: label_loss(&logits, batch)?.item()?,
            count: batch.len(),
            ..BatchResult::default()
        })
    }

    fn generate(&self, pass: &Pass, prompts: &[Vec<u32>], generation: &Generation) -> Result<Vec<Vec<u32>>> {
        if prompts.is_empty() { Ok(Vec::new()) } else { self.model.generate(pass, prompts, generation, |_, _| Ok(())) }
    }

    fn text(&self, tokens: &[u32]) -> Result<String> {
        Ok(self.tokenizer.decode(tokens, true).map_err(hub_error)?.trim().to_owned())
    }

    /// The first examples, with the outputs behind `scores`. A causal model's are generated now, by every process alike.
    pub(crate) fn samples(&self, scores: &Scores) -> Result<Vec<Sample>> {
        if !self.is_encoder_decoder
            && let Some(generation) = &self.generation
        {
            return self.generate_samples(generation.clone());
        }
        let mut samples = Vec::new();
        for ((input, expected), output) in self.data.survey.texts.iter().zip(&scores.outputs) {
            samples.push(Sample { input: input.clone(), expected: expected.clone(), output: output.clone() });
        }
        Ok(samples)
    }

    fn generate_samples(&self, mut generation: Generation) -> Result<Vec<Sample>> {
        generation.max_new_tokens = SAMPLE_TOKENS;
        generation.min_new_tokens = None;
        generation.num_beams = 1;
        let mut samples = Vec::new();
        for (position, (input, _)) in self.data.survey.texts.iter().enumerate().take(SAMPLES) {
            let Example { mut source, mut target, untrained, .. } = self.data.examples.example(position)?;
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
            let outputs = self.accelerator.evaluate(|pass| self.generate(pass, &[source], &generation))?;
            samples.push(Sample { input, expected, output: self.text(&outputs.concat())? });
        }
        Ok(samples)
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
    let decimals = if ["bleu", "chrf", "perplexity"].contains(&name) { 2 } else { 4 };
    format!("{value:.decimals$}")
}
