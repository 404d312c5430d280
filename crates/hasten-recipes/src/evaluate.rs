//! `hasten evaluate`: a model's scores on a file.

use std::path::PathBuf;

use clap::Args;
use hasten::{Result, refuse};
use serde_json::Value;

use crate::data::{DataFile, Expected, FileFlag};
use crate::finetune::announce;
use crate::finetune::flags::{Task, whole};
use crate::finetune::held_out::check_finite;
use crate::finetune::output::output_filter;
use crate::finetune::processes::{job_size, launch_flags};
use crate::model_flags::{ModelFlags, describe, with_remedy};
use crate::scoring::{Scorer, size};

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
        let (accelerator, pretrained) = flags.open()?;
        let mut file_options = flags.data.file_options_for(&pretrained);
        file_options.is_output = Some(output_filter(None));
        let file = DataFile::open(&self.data, FileFlag::Data, &file_options)?;
        Task::of(&pretrained, self.task)?;
        let reading = flags.data.reading(&pretrained)?;
        let labels = match pretrained.labels() {
            Some(labels) => Expected::Exactly(labels),
            None if pretrained.is_classifier() => {
                refuse!("this model has not been trained to give labels. Fine-tune it on labelled texts first.")
            }
            None => Expected::Any { own: None, as_values: None },
        };
        let data = file.read(&pretrained, &reading, labels, true)?;
        announce::data("Data", &data, reading.max_length);
        let generation = flags.search.for_scores(&pretrained, &reading, &data)?;

        let accelerator = &accelerator.join()?;
        let is_encoder_decoder = pretrained.is_encoder_decoder();
        // Most of the memory is left for the weights.
        let budget = flags.places.budgets(accelerator)?.and_then(|budgets| budgets.into_values().next());
        let spare = budget.or(accelerator.device().capabilities().memory).map(|bytes| bytes / 4);
        let (search, footprint) = (
            generation.as_ref().filter(|_| is_encoder_decoder),
            pretrained.footprint(&flags.load_options(&pretrained))?,
        );
        let (batch_size, workload) = size(&data, search, &footprint, accelerator, spare);
        let (model, plan) = flags.load(&pretrained, accelerator, workload)?;
        let scores = Scorer {
            accelerator,
            model: &model,
            tokenizer: pretrained.tokenizer(),
            data: &data,
            is_encoder_decoder,
            generation,
            batch_size,
        }
        .score()
        .map_err(with_remedy)?;
        check_finite(&scores)?;
        let counts = [
            ("examples", scores.examples),
            ("skipped", data.survey.counts.skipped),
            ("truncated", data.survey.counts.truncated),
        ];
        let json = counts
            .map(|(name, count)| (name, Value::from(count)))
            .into_iter()
            .chain(scores.values.iter().map(|(name, value)| (*name, Value::from(*value))))
            .chain(scores.bleu_tokenizer.map(|tokenizer| ("bleu_tokenizer", Value::from(tokenizer.to_string()))))
            .chain(plan.map(|plan| describe(&plan, accelerator)).transpose()?.into_iter().flatten());
        let text = if flags.json {
            json.collect::<Value>().to_string()
        } else {
            format!("{} examples: {scores}", scores.examples)
        };
        Ok(accelerator.group().is_main().then_some(text))
    }
}
