//! Supervised training of a language model: the cross-entropy of the trained tokens.

use hasten::{Loss, Pass, Result};
use hasten_data::counted;
use hasten_models::{Example, Generation};
use hasten_report::scores::{BleuTokenizer, bleu, chrf};
use serde::{Deserialize, Serialize};

use super::{Context, Kind, LANGUAGE_MODELS, Objective};
use crate::data::{Item, RecordKind, sequences_of};
use crate::finetune::announce::say;
use crate::scoring::{MustStop, Sample, Scorer, Scores};

pub(super) const KIND: Kind = Kind {
    name: "sft",
    title: "supervised training",
    tasks: LANGUAGE_MODELS,
    records: RecordKind::Answers,
    options: &[],
    infer: |_| Some("the records are texts or answers to learn".to_owned()),
    turns_dropout_off: false,
    batch_size: None,
    learning_rates: None,
    new: |_| Ok(Box::new(Sft)),
};

pub(super) struct Sft;

/// What a model made of a held-out batch.
#[derive(Deserialize, Serialize)]
struct BatchResult {
    loss_sum: f64,
    count: usize,
    outputs: Vec<Vec<u32>>,
}

impl Objective for Sft {
    fn loss(&self, context: &Context, pass: &Pass, items: &[Item]) -> Result<Loss> {
        let predictions = context.model.predict(pass, &sequences_of(items))?;
        Ok(Loss::new(predictions.cross_entropy()?, predictions.count()))
    }

    /// An encoder-decoder is also scored on what it generates. A causal model is scored by its loss alone.
    fn score(&self, scorer: &Scorer, must_stop: MustStop) -> Result<Option<Scores>> {
        let generation = scored_generation(scorer);
        let results = scorer.map_batches(must_stop, |pass, items| {
            let loss = self.loss(&scorer.context, pass, items)?;
            let mut outputs = Vec::new();
            if let Some(generation) = generation {
                let prompts: Vec<_> = sequences_of(items).into_iter().map(|Example { source, .. }| source).collect();
                outputs = scorer.context.model.generate(pass, &prompts, generation, |_, _| Ok(()))?;
            }
            Ok(BatchResult { loss_sum: loss.sum.item()?, count: loss.count, outputs })
        })?;
        let Some(results) = results else { return Ok(None) };

        let loss_sum: f64 = results.iter().map(|result| result.loss_sum).sum();
        let loss = loss_sum / results.iter().map(|result| result.count).sum::<usize>() as f64;
        let Some(generation) = generation else {
            return Ok(Some(scorer.scores([("loss", loss), ("perplexity", loss.exp())])));
        };
        let outputs: Vec<_> = results.into_iter().flat_map(|result| result.outputs).collect();
        let cut_short = outputs.iter().filter(|tokens| tokens.len() == generation.max_new_tokens).count();
        if cut_short > 0 {
            say(format_args!(
                "Warning: {cut_short} of {} ran to --max-new-tokens, which may lower their scores",
                counted(outputs.len(), "output")
            ));
        }
        let texts = outputs.iter().map(|tokens| scorer.text(tokens)).collect::<Result<Vec<_>>>()?;
        let references: Vec<_> = scorer.data.survey.texts.iter().map(|(_, answer)| answer.clone()).collect();
        let values = [("loss", loss), ("bleu", bleu(&texts, &references)), ("chrf", chrf(&texts, &references))];
        let mut results = scorer.scores(values).with_outputs(texts);
        results.bleu_tokenizer = Some(BleuTokenizer::for_references(&references));
        Ok(Some(results))
    }

    fn samples(&self, scorer: &Scorer, results: &Scores) -> Result<Vec<Sample>> {
        if scored_generation(scorer).is_some() { Ok(scorer.samples_of(results)) } else { scorer.generate_samples() }
    }
}

fn scored_generation<'a>(scorer: &'a Scorer) -> Option<&'a Generation> {
    if scorer.context.pretrained.is_encoder_decoder() { scorer.generation.as_ref() } else { None }
}
