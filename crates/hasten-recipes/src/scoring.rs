//! A model's scores on held-out data. Each example counts once, on any number of processes.

use std::fmt;

use hasten::{Accelerator, Dataset, Pass, Result};
use hasten_models::{Example, Generation, Label, Labels, Model, Tokenizer, hub_error, label_loss};
use hasten_report::scores::{accuracy, bleu, chrf, macro_f1, pearson};
use serde::{Deserialize, Serialize};

use crate::data::Data;

const SAMPLES: usize = 5;
const SAMPLE_TOKENS: usize = 48;
const MOST_EXAMPLES_AT_ONCE: usize = 32;

pub(crate) struct Scorer<'a> {
    pub(crate) accelerator: &'a Accelerator,
    pub(crate) model: &'a Model,
    pub(crate) tokenizer: &'a Tokenizer,
    pub(crate) data: &'a Data,
    pub(crate) is_encoder_decoder: bool,
    /// `None` for a classifier.
    pub(crate) generation: Option<Generation>,
    /// The most that one pass may take.
    pub(crate) tokens_at_once: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Scores {
    pub(crate) examples: usize,
    /// The loss, and then the task's own.
    pub(crate) values: Vec<(&'static str, f64)>,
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
struct Outcome {
    loss: f64,
    count: usize,
    texts: Vec<String>,
    /// A classifier's, each with the label. A class is its position.
    predictions: Vec<(f64, f64)>,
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

/// The examples that are scored together.
pub(crate) fn batch_size(tokens_at_once: usize, longest: usize, beams: usize) -> usize {
    (tokens_at_once / longest.saturating_mul(beams)).clamp(1, MOST_EXAMPLES_AT_ONCE)
}

impl Scorer<'_> {
    pub(crate) fn score(&self) -> Result<Scores> {
        let (examples, beams) =
            (self.data.examples.count(), self.generation.as_ref().map_or(1, |options| options.num_beams));
        let own = batch_size(
            self.tokens_at_once,
            self.data.survey.most_tokens(1),
            if self.is_encoder_decoder { beams } else { 1 },
        );
        let batch_size = self.accelerator.group().gather_values(&own)?.into_iter().fold(own, usize::min);
        let outcomes =
            self.accelerator.evaluate_all(&(0..examples).collect::<Vec<_>>(), batch_size, |pass, positions| {
                let batch = positions
                    .iter()
                    .map(|position| self.data.examples.example(*position))
                    .collect::<Result<Vec<_>>>()?;
                Ok(vec![self.outcome(pass, &batch)?])
            })?;

        let loss =
            outcomes.iter().map(|it| it.loss).sum::<f64>() / outcomes.iter().map(|it| it.count).sum::<usize>() as f64;
        let (predicted, expected): (Vec<f64>, Vec<f64>) =
            outcomes.iter().flat_map(|outcome| outcome.predictions.clone()).unzip();
        let mut outputs: Vec<String> = outcomes.into_iter().flat_map(|outcome| outcome.texts).collect();
        let classes = |values: &[f64]| values.iter().map(|value| *value as usize).collect::<Vec<_>>();
        let own = match self.data.labels() {
            Some(Labels::Classes(_)) => {
                let (predicted, expected) = (classes(&predicted), classes(&expected));
                vec![("accuracy", accuracy(&predicted, &expected)), ("f1", macro_f1(&predicted, &expected))]
            }
            Some(_) => vec![("pearson", pearson(&predicted, &expected))],
            None if self.is_encoder_decoder => {
                let references: Vec<_> = self.data.survey.texts.iter().map(|(_, answer)| answer.clone()).collect();
                vec![("bleu", bleu(&outputs, &references)), ("chrf", chrf(&outputs, &references))]
            }
            None => vec![("perplexity", loss.exp())],
        };
        outputs.extend(predicted.iter().take(SAMPLES).map(|prediction| label_name(self.data.labels(), *prediction)));
        outputs.truncate(SAMPLES);
        Ok(Scores { examples, values: [vec![("loss", loss)], own].concat(), outputs })
    }

    fn outcome(&self, pass: &Pass, batch: &[Example]) -> Result<Outcome> {
        let Some(options) = &self.generation else {
            let logits = self.model.logits(pass, batch)?;
            let labels = batch.iter().map(|example| match example.label {
                Some(Label::Class(class)) => class.into(),
                Some(Label::Value(value)) => value.into(),
                _ => f64::NAN,
            });
            let predictions = predictions(&logits)?.into_iter().zip(labels).collect();
            return Ok(Outcome {
                loss: label_loss(&logits, batch)?.item()?,
                count: batch.len(),
                predictions,
                ..Outcome::default()
            });
        };
        let loss = self.model.loss(pass, batch)?;
        let prompts: Vec<_> =
            batch.iter().filter(|_| self.is_encoder_decoder).map(|example| example.source.clone()).collect();
        Ok(Outcome {
            loss: loss.sum.item()?,
            count: loss.count,
            texts: self.answers(pass, &prompts, options)?,
            ..Outcome::default()
        })
    }

    fn answers(&self, pass: &Pass, prompts: &[Vec<u32>], options: &Generation) -> Result<Vec<String>> {
        let outputs =
            if prompts.is_empty() { Vec::new() } else { self.model.generate(pass, prompts, options, |_, _| Ok(()))? };
        outputs.iter().map(|tokens| self.text(tokens)).collect()
    }

    fn text(&self, tokens: &[u32]) -> Result<String> {
        Ok(self.tokenizer.decode(tokens, true).map_err(hub_error)?.trim().to_owned())
    }

    /// The first examples, with the outputs behind `scores`. A causal model's are generated now, by every process alike.
    pub(crate) fn samples(&self, scores: &Scores) -> Result<Vec<Sample>> {
        let Some(mut options) = self.generation.clone().filter(|_| !self.is_encoder_decoder) else {
            let sample = |((input, expected), output): (&(String, String), &String)| Sample {
                input: input.clone(),
                expected: expected.clone(),
                output: output.clone(),
            };
            return Ok(self.data.survey.texts.iter().zip(&scores.outputs).map(sample).collect());
        };
        (options.max_new_tokens, options.min_new_tokens, options.num_beams) = (SAMPLE_TOKENS, None, 1);
        let (mut prompts, mut samples) = (Vec::new(), Vec::new());
        for (position, (input, _)) in self.data.survey.texts.iter().enumerate().take(SAMPLES) {
            let Example { mut source, mut target, untrained, .. } = self.data.examples.example(position)?;
            // A plain text has no prompt, so its beginning serves.
            source.extend(target.drain(..if input.is_empty() { (target.len() / 2).min(SAMPLE_TOKENS) } else { 0 }));
            target.truncate(untrained.first().map_or(usize::MAX, |stretch| stretch.start));
            let input = if input.is_empty() || !untrained.is_empty() { self.text(&source)? } else { input.clone() };
            samples.push(Sample { input, expected: self.text(&target)?, output: String::new() });
            prompts.push(source);
        }
        for (sample, prompt) in samples.iter_mut().zip(prompts) {
            sample.output = self.accelerator.evaluate(|pass| self.answers(pass, &[prompt], &options))?.concat();
        }
        Ok(samples)
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values: Vec<_> = self.values.iter().map(|(name, value)| format!("{name} {}", show(name, *value))).collect();
        formatter.write_str(&values.join(", "))
    }
}

pub(crate) fn show(name: &str, value: f64) -> String {
    format!("{value:.*}", if ["bleu", "chrf", "perplexity"].contains(&name) { 2 } else { 4 })
}
