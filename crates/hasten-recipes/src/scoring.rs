//! A model's scores on held-out data. Each example counts once, on any number of processes.

use std::fmt;

use hasten::{Accelerator, Dataset, Pass, Result};
use hasten_models::{Example, Footprint, Generation, Label, Labels, Model, Tokenizer, hub_error, label_loss};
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
    /// As [`size`] gives it.
    pub(crate) batch_size: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Scores {
    pub(crate) examples: usize,
    /// The loss, and then the task's own.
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
struct Outcome {
    loss: f64,
    count: usize,
    texts: Vec<String>,
    /// Those of the texts that reached the limit.
    cut: usize,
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

/// The most examples to score together for which the job needs only `spare` bytes, or else one; and that work.
pub(crate) fn size(
    data: &Data,
    search: Option<&Generation>,
    model: &Footprint,
    accelerator: &Accelerator,
    spare: Option<u64>,
) -> (usize, Workload) {
    let longest = data.survey.most_tokens(1);
    let (beams, new_tokens) = search.map_or((0, 0), |search| (search.num_beams, search.max_new_tokens));
    let workload = |examples: usize| Workload {
        tokens: data.survey.most_tokens(examples),
        longest,
        texts: examples * beams,
        new_tokens,
        is_scored: true,
    };
    let fits = |examples: &usize| spare.is_none_or(|spare| workload(*examples).bytes(model, accelerator) <= spare);
    let most = (MOST_TOKENS_AT_ONCE / (longest * beams.max(1))).min(MOST_EXAMPLES_AT_ONCE);
    let examples = (1..=most).rev().find(fits).unwrap_or(1);
    (examples, workload(examples))
}

impl Scorer<'_> {
    pub(crate) fn score(&self) -> Result<Scores> {
        self.score_unless(|| Ok(false))?.map_or_else(|| hasten::refuse!("scoring was stopped"), Ok)
    }

    /// Gives `None` if `must_stop` says so between two batches, which it must on every process alike.
    pub(crate) fn score_unless(&self, mut must_stop: impl FnMut() -> Result<bool>) -> Result<Option<Scores>> {
        let (examples, world) = (self.data.examples.count(), self.accelerator.group());
        let batch_size = world.gather_values(&self.batch_size)?.into_iter().fold(self.batch_size, usize::min);
        let (replicas, mut outcomes) = (world.size() / self.accelerator.settings().tensor_parallel, Vec::new());
        for round in (0..examples).collect::<Vec<_>>().chunks(batch_size * replicas) {
            if must_stop()? {
                return Ok(None);
            }
            outcomes.extend(self.accelerator.evaluate_all(round, batch_size, |pass, positions| {
                let batch = positions.iter().map(|position| self.data.examples.example(*position));
                Ok(vec![self.outcome(pass, &batch.collect::<Result<Vec<_>>>()?)?])
            })?);
        }
        let cut: usize = outcomes.iter().map(|outcome| outcome.cut).sum();
        if cut > 0 {
            say(format_args!(
                "Warning: {cut} of {examples} outputs ran to --max-new-tokens, which may lower their scores"
            ));
        }
        Ok(Some(self.add_up(outcomes)))
    }

    fn add_up(&self, outcomes: Vec<Outcome>) -> Scores {
        let loss =
            outcomes.iter().map(|it| it.loss).sum::<f64>() / outcomes.iter().map(|it| it.count).sum::<usize>() as f64;
        let (predicted, expected): (Vec<f64>, Vec<f64>) =
            outcomes.iter().flat_map(|outcome| outcome.predictions.clone()).unzip();
        let mut outputs: Vec<String> = outcomes.into_iter().flat_map(|outcome| outcome.texts).collect();
        let classes = |values: &[f64]| values.iter().map(|value| *value as usize).collect::<Vec<_>>();
        let mut bleu_tokenizer = None;
        let own = match self.data.labels() {
            Some(Labels::Classes(_)) => {
                let (predicted, expected) = (classes(&predicted), classes(&expected));
                vec![("accuracy", accuracy(&predicted, &expected)), ("f1", macro_f1(&predicted, &expected))]
            }
            Some(_) => vec![("pearson", pearson(&predicted, &expected))],
            None if self.is_encoder_decoder => {
                let references: Vec<_> = self.data.survey.texts.iter().map(|(_, answer)| answer.clone()).collect();
                bleu_tokenizer = Some(BleuTokenizer::for_references(&references));
                vec![("bleu", bleu(&outputs, &references)), ("chrf", chrf(&outputs, &references))]
            }
            None => vec![("perplexity", loss.exp())],
        };
        outputs.extend(predicted.iter().take(SAMPLES).map(|prediction| label_name(self.data.labels(), *prediction)));
        outputs.truncate(SAMPLES);
        Scores {
            examples: self.data.examples.count(),
            values: [vec![("loss", loss)], own].concat(),
            bleu_tokenizer,
            outputs,
        }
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
        let outputs = self.outputs(pass, &prompts, options)?;
        Ok(Outcome {
            loss: loss.sum.item()?,
            count: loss.count,
            texts: outputs.iter().map(|tokens| self.text(tokens)).collect::<Result<_>>()?,
            cut: outputs.iter().filter(|tokens| tokens.len() == options.max_new_tokens).count(),
            ..Outcome::default()
        })
    }

    fn outputs(&self, pass: &Pass, prompts: &[Vec<u32>], options: &Generation) -> Result<Vec<Vec<u32>>> {
        if prompts.is_empty() { Ok(Vec::new()) } else { self.model.generate(pass, prompts, options, |_, _| Ok(())) }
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
            source.extend(target.drain(..if self.data.is_text { (target.len() / 2).min(SAMPLE_TOKENS) } else { 0 }));
            target.truncate(untrained.first().map_or(usize::MAX, |stretch| stretch.start));
            let input = if input.is_empty() { self.text(&source)? } else { input.clone() };
            samples.push(Sample { input, expected: self.text(&target)?, output: String::new() });
            prompts.push(source);
        }
        for (sample, prompt) in samples.iter_mut().zip(prompts) {
            sample.output =
                self.text(&self.accelerator.evaluate(|pass| self.outputs(pass, &[prompt], &options))?.concat())?;
        }
        Ok(samples)
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values: Vec<_> = self.values.iter().map(|(name, value)| format!("{name} {}", show(name, *value))).collect();
        formatter.write_str(&values.join(", "))?;
        self.bleu_tokenizer.map_or(Ok(()), |tokenizer| write!(formatter, " (BLEU tokenizer: {tokenizer})"))
    }
}

pub(crate) fn show(name: &str, value: f64) -> String {
    format!("{value:.*}", if ["bleu", "chrf", "perplexity"].contains(&name) { 2 } else { 4 })
}
