//! `hasten evaluate`: a model's scores on a file.

use std::path::PathBuf;

use clap::Args;
use hasten::{Result, refuse};
use hasten_data::counted;
use hasten_models::Task;
use hasten_report::scores::ClassScores;
use serde_json::{Value, json};

use crate::data::{Counts, DatasetFlags, Expected, FileFlag, RecordKind, Source, Sources};
use crate::finetune::announce;
use crate::finetune::flags::{check_task, task_parser, whole};
use crate::finetune::held_out::check_finite;
use crate::finetune::output::output_filter;
use crate::finetune::processes::{job_size, launch_flags};
use crate::model_flags::{LoadedModel, ModelFlags, add_placement, suggest_offload};
use crate::objectives::{Context, InferenceBudget, supervised};
use crate::rewards::Progress;
use crate::scoring::{MOST_TOKENS_AT_ONCE, Scorer, Scores, choose_batches};

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct Evaluate {
    /// A file, a folder, a glob or a dataset on the Hub, with the answers. It may be repeated
    #[arg(long, value_name = "SOURCE", required = true)]
    data: Vec<PathBuf>,
    #[command(flatten)]
    datasets: DatasetFlags,
    #[command(flatten)]
    flags: ModelFlags,
    /// [default: the model's]
    #[arg(long, value_parser = task_parser(), help_heading = "Data")]
    task: Option<Task>,
    /// Processes to share the examples among, one for each card [default: 1]
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Device")]
    num_processes: Option<usize>,
}

impl Evaluate {
    /// If the command asks for processes that nothing has started, the flags with which `hasten launch` would.
    pub fn launch_flags(&self) -> Result<Option<Vec<String>>> {
        launch_flags(
            &self.flags.settings()?,
            job_size(self.num_processes)?,
            self.sources()?.iter().filter_map(Source::path),
        )
    }

    fn sources(&self) -> Result<Vec<Source>> {
        let sources = self.datasets.sources(&self.data, self.flags.data.split.as_ref())?;
        self.datasets.check_apply_to(sources.iter())?;
        Ok(sources)
    }

    /// Gives what to print, on rank 0.
    pub fn run(&self) -> Result<Option<String>> {
        let flags = &self.flags;
        let (accelerator, pretrained) = flags.open()?;
        let mut file_options = flags.data.file_options_for(&pretrained);
        file_options.is_output = Some(output_filter(None));
        let sources = Sources::open(&self.sources()?, &flags.data.columns(), FileFlag::Scored, &file_options)?;
        check_task(&pretrained, self.task)?;
        let (records, objective) = supervised(pretrained.task());
        let reading = flags.data.reading(&pretrained, records)?;
        let labels = match pretrained.labels() {
            Some(labels) => Expected::Exactly(labels),
            None if records == RecordKind::Labelled => {
                refuse!("this model has not been trained to give labels. Fine-tune it on labelled texts first.")
            }
            None => Expected::NO_LABELS,
        };
        let data = sources.read(&pretrained, &reading, labels, true)?;
        announce::data("Data", &data, reading.max_length);
        let generation = flags.search.for_scores(&pretrained, &reading, &data)?;

        let accelerator = &accelerator.join()?;
        let is_encoder_decoder = pretrained.is_encoder_decoder();
        // Most of the memory is left for the weights.
        let budget = flags.places.budgets(accelerator)?.and_then(|budgets| budgets.into_values().next());
        let spare = budget.or(accelerator.device().capabilities().memory).map(|bytes| bytes / 4);
        let model_size = pretrained.model_size(&flags.load_options(&pretrained))?;
        // A causal model is scored by its loss alone.
        let scored_generation = if is_encoder_decoder { generation.as_ref() } else { None };
        let batches = choose_batches(&data, scored_generation, &model_size, accelerator, spare);
        let LoadedModel { model, placement } = flags.load(&pretrained, accelerator, batches.workload)?;

        let context = Context {
            accelerator,
            pretrained: &pretrained,
            load_options: &flags.load_options(&pretrained),
            model: &model,
            batch_size: batches.batch_size,
            budget: InferenceBudget { tokens: MOST_TOKENS_AT_ONCE, bytes: spare },
        };
        let evaluator = Scorer {
            context,
            objective,
            data: &data,
            generation,
            batch_size: batches.batch_size,
            progress: Progress::default(),
        };
        let scores = evaluator.score().map_err(suggest_offload)?;
        check_finite(&scores)?;

        let mut result = as_json(&scores, &data.survey.counts);
        result["model_impl"] = json!(pretrained.implementation().model_impl());
        if let Some(placement) = &placement {
            add_placement(&mut result, placement, accelerator)?;
        }
        if !accelerator.group().is_main() {
            return Ok(None);
        }
        if flags.json {
            return Ok(Some(result.to_string()));
        }
        let classes = scores.classes.as_ref().map(|classes| format!("\n\n{classes}")).unwrap_or_default();
        Ok(Some(format!("{}: {scores}{classes}", counted(scores.examples, "example"))))
    }
}

fn as_json(scores: &Scores, counts: &Counts) -> Value {
    let mut result = json!({ "examples": scores.examples, "skipped": counts.skipped, "truncated": counts.truncated });
    for (name, value) in &scores.values {
        result[name] = json!(value);
    }
    if let Some(tokenizer) = scores.bleu_tokenizer {
        result["bleu_tokenizer"] = tokenizer.to_string().into();
    }
    for (name, value) in scores.classes.iter().flat_map(ClassScores::to_json) {
        result[name] = value;
    }
    result
}
