//! `hasten evaluate`: a model's scores on a file.

use std::path::PathBuf;

use clap::Args;
use hasten::{Result, refuse};
use serde_json::Value;

use crate::data::{DataFile, Expected};
use crate::finetune::announce;
use crate::finetune::flags::{Task, whole};
use crate::finetune::processes::{job_size, launch_flags};
use crate::model_flags::{ModelFlags, describe, with_remedy};
use crate::placing::Workload;
use crate::scoring::{Scorer, batch_size};

/// With no gradients to keep, a pass may take this many tokens on any device.
const TOKENS_AT_ONCE: usize = 4096;

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct Evaluate {
    /// A file, a folder or a glob, with the answers
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    #[command(flatten)]
    flags: ModelFlags,
    /// [default: the model's]
    #[arg(long, help_heading = "Data")]
    task: Option<Task>,
    /// Processes to share the examples among, one for each card [default: 1]
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Device")]
    num_processes: Option<usize>,
}

impl Evaluate {
    /// If it asks for processes that nothing has started, the flags with which `hasten launch` would.
    pub fn launch_flags(&self) -> Result<Option<Vec<String>>> {
        launch_flags(&self.flags.settings()?, job_size(self.num_processes)?, [&self.data])
    }

    /// Gives what to print, on rank 0.
    pub fn run(&self) -> Result<Option<String>> {
        let flags = &self.flags;
        let file = DataFile::open(&self.data, "--data", &flags.data.file_options(flags.data.split.as_ref()))?;
        let (accelerator, pretrained) = flags.open()?;
        Task::of(&pretrained, self.task)?;
        let reading = flags.data.reading(&pretrained)?;
        let labels = match pretrained.labels() {
            Some(labels) => Expected::Exactly(labels),
            None if pretrained.is_classifier() => {
                refuse!("this model has not been trained to give labels. Fine-tune it on labelled texts first.")
            }
            None => Expected::Any { own: None, as_values: None },
        };
        let generation = flags.search.without_sampling(&pretrained, &reading)?;
        let data = file.read(&pretrained, &reading, labels, true)?;
        announce::data("Data", &data, reading.max_length);

        let accelerator = &accelerator.join()?;
        let is_encoder_decoder = pretrained.is_encoder_decoder();
        let (longest, search) = (data.survey.most_tokens(1), generation.as_ref().filter(|_| is_encoder_decoder));
        let workload = |tokens: usize| {
            let (beams, new_tokens) = search.map_or((0, 0), |search| (search.num_beams, search.max_new_tokens));
            let examples = batch_size(tokens, longest, beams.max(1));
            Workload {
                tokens: data.survey.most_tokens(examples),
                longest,
                texts: examples * beams,
                new_tokens,
                is_scored: true,
            }
        };
        // Most of a budget is left for the weights.
        let budget = flags.places.budgets(accelerator)?.and_then(|budgets| budgets.into_values().next());
        let footprint = pretrained.footprint(&flags.load_options())?;
        let fits = |tokens: &usize| {
            let room = workload(*tokens).room(&footprint, accelerator.precision(), accelerator.device().device());
            budget.is_none_or(|budget| room.activations + room.cache * 2 * footprint.blocks <= budget / 4)
        };
        let tokens_at_once = (0..=TOKENS_AT_ONCE.ilog2()).rev().map(|power| 1 << power).find(fits).unwrap_or(1);
        let (model, plan) = flags.load(&pretrained, accelerator, workload(tokens_at_once))?;
        let scores = Scorer {
            accelerator,
            model: &model,
            tokenizer: pretrained.tokenizer(),
            data: &data,
            is_encoder_decoder,
            generation,
            tokens_at_once,
        }
        .score()
        .map_err(with_remedy)?;
        let counts = [
            ("examples", scores.examples),
            ("skipped", data.survey.counts.skipped),
            ("truncated", data.survey.counts.truncated),
        ];
        let json = counts
            .map(|(name, count)| (name, Value::from(count)))
            .into_iter()
            .chain(scores.values.iter().map(|(name, value)| (*name, Value::from(*value))))
            .chain(plan.map(|plan| describe(&plan, accelerator)).transpose()?.into_iter().flatten());
        let text = if flags.json {
            json.collect::<Value>().to_string()
        } else {
            format!("{} examples: {scores}", scores.examples)
        };
        Ok(accelerator.group().is_main().then_some(text))
    }
}
