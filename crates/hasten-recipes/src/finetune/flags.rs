//! Every option of `finetune`, declared once. Config files and overrides go through the same parser as flags.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use clap::builder::{NonEmptyStringValueParser, PathBufValueParser, PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Parser, ValueEnum};
use hasten::internal::configs::Scheduler;
use hasten::internal::parse_bytes;
use hasten_models::{Pretrained, Task};

use super::best_step::BestStepFlags;
use super::engine_flags::EngineFlags;
use super::optimizer_flags::OptimizerFlags;
use super::qat_flags::QatFlags;
use super::schedule_flags::ScheduleFlags;
use super::tracker_flags::TrackerFlags;
use crate::data::flags::DataFlags;
use crate::data::{DatasetFlags, DivisionFlags};
use crate::device_flags::{OrAuto, or_auto};
use crate::implementation_flags::ImplementationFlags;
use crate::model_flags::SearchFlags;
use crate::objectives::ObjectiveFlags;
use crate::placing::PlaceFlags;
use crate::push::PushFlags;

#[derive(Debug, Parser)]
#[command(no_binary_name = true, about = None, long_about = None)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent switches")]
pub(crate) struct Flags {
    /// A Hub id or a folder. An adapter is continued
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub(crate) model: Option<String>,
    #[command(flatten)]
    pub(crate) implementation: ImplementationFlags,
    /// A file, a folder, a glob or a dataset on the Hub (OWNER/NAME) to train on. It may be repeated, and each may have
    /// its own keys: `NAME,config=..,split=..,revision=..,files=..,source=..,target=..`
    #[arg(long, value_name = "SOURCE", value_parser = PathBufValueParser::new().map(expand_home))]
    pub(crate) data: Vec<PathBuf>,
    /// Held-out data, to score the model on before, during and after training
    #[arg(long, value_name = "SOURCE", value_parser = PathBufValueParser::new().map(expand_home))]
    pub(crate) eval_data: Vec<PathBuf>,
    /// The folder for the model and its metrics
    #[arg(long, value_name = "FOLDER", value_parser = PathBufValueParser::new().map(expand_home))]
    pub(crate) output: Option<PathBuf>,
    /// Replace a model that is in the output folder, once training has succeeded
    #[arg(long, action = ArgAction::Set)]
    pub(crate) overwrite: bool,
    /// Write a larger model in shards of this size, with an index [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    pub(crate) max_shard_size: Option<u64>,
    #[command(flatten)]
    pub(crate) push: PushFlags,
    /// Check the options and the data, and count tokens; read no weights
    #[arg(long, action = ArgAction::Set)]
    pub(crate) dry_run: bool,
    /// Print the result as one JSON object
    #[arg(long, action = ArgAction::Set)]
    pub(crate) json: bool,

    /// [default: the model's]
    #[arg(long, value_parser = task_parser(), help_heading = "Data")]
    pub(crate) task: Option<Task>,
    #[command(flatten)]
    pub(crate) rows: DataFlags,
    #[command(flatten)]
    pub(crate) datasets: DatasetFlags,
    #[command(flatten)]
    pub(crate) division: DivisionFlags,
    /// The split to score on, of --eval-data or else of --data
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    pub(crate) eval_split: Option<String>,
    /// Whether a classifier learns a number, and not a class [default: if a label has a fraction]
    #[arg(long, action = ArgAction::Set, help_heading = "Data")]
    pub(crate) regression: Option<bool>,
    /// New tokens for the tokenizer, with commas between. Their rows are trained, also with LoRA
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', value_parser = token, help_heading = "Data")]
    pub(crate) add_tokens: Vec<String>,
    /// Take the rows in the file's order
    #[arg(long, action = ArgAction::Set, help_heading = "Data")]
    pub(crate) no_shuffle: bool,

    #[command(flatten)]
    pub(crate) objective: ObjectiveFlags,

    /// Examples per update, over all processes; pairs for DPO and ORPO, and prompts for GRPO
    /// [default: from 4 to 64, by the number of examples]
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Optimising")]
    pub(crate) batch_size: Option<usize>,
    /// Examples per forward pass. It changes memory and speed, and not the update [default: auto]
    #[arg(long, value_name = "N", value_parser = |text: &str| or_auto(text, whole::<1>), help_heading = "Optimising")]
    pub(crate) micro_batch_size: Option<OrAuto<usize>>,
    /// Keep frozen weights packed for a CPU's bf16 matmuls, which is faster and takes memory: auto, true or false [default: auto]
    #[arg(long, value_name = "CHOICE", value_parser = |text: &str| or_auto(text, true_or_false), help_heading = "Device")]
    pub(crate) prepack_weights: Option<OrAuto<bool>>,
    /// Passes over the data [default: enough for 100 updates, and at most 10]
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Optimising")]
    pub(crate) epochs: Option<usize>,
    /// Run this many updates, whatever the epochs
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Optimising")]
    pub(crate) max_steps: Option<usize>,
    /// The peak learning rate [default: by the kind of training and the number of examples]
    #[arg(long, value_name = "RATE", value_parser = not_negative, help_heading = "Optimising")]
    pub(crate) lr: Option<f64>,
    /// How the rate falls after the warm-up
    #[arg(long, value_name = "SHAPE", default_value = "linear", help_heading = "Optimising")]
    pub(crate) lr_schedule: LrSchedule,
    /// Updates over which the rate rises from zero [default: 3% of the run]
    #[arg(long, value_name = "N", value_parser = whole::<0>, help_heading = "Optimising")]
    pub(crate) warmup_steps: Option<usize>,
    #[command(flatten)]
    pub(crate) timing: ScheduleFlags,
    #[command(flatten)]
    pub(crate) optim: OptimizerFlags,
    /// Decay norms and biases too
    #[arg(long, action = ArgAction::Set, help_heading = "Optimising")]
    pub(crate) decay_all: Option<bool>,
    /// Clip the gradient to this norm; 0 is off
    #[arg(long, value_name = "NORM", default_value = "1", value_parser = not_negative, help_heading = "Optimising")]
    pub(crate) max_grad_norm: f64,
    /// Replace every dropout rate [default: the model's; 0 for preferences and GRPO]
    #[arg(long, value_name = "RATE", value_parser = rate, help_heading = "Optimising")]
    pub(crate) dropout: Option<f64>,
    /// Train only the last N blocks, or with -N the first, and freeze the rest
    #[arg(long, value_name = "N", help_heading = "Optimising")]
    pub(crate) train_layers: Option<isize>,
    /// Train only these and any --train-layers, with commas between: modules, or regular expressions for parameters
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "Optimising")]
    pub(crate) train_only: Vec<String>,
    #[command(flatten)]
    pub(crate) best: BestStepFlags,

    /// Train an adapter of this rank [default: train the whole model]
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "LoRA")]
    pub(crate) lora_rank: Option<usize>,
    /// The adapter's scale times its rank [default: twice the rank]
    #[arg(long, value_name = "ALPHA", value_parser = not_negative, help_heading = "LoRA")]
    pub(crate) lora_alpha: Option<f64>,
    /// Layers to adapt, with commas between: names, or regular expressions for whole paths
    /// [default: every linear layer but the head]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "LoRA")]
    pub(crate) lora_targets: Vec<String>,
    /// Pass over the targets that the model lacks, as PEFT does, for a config that was written for another model
    #[arg(long, action = ArgAction::Set, hide = true)]
    pub(crate) skip_absent_lora_targets: bool,
    /// Have the targets reach a mixture's experts only where they do in PEFT, for the configs of tools that use it
    #[arg(long, action = ArgAction::Set, hide = true)]
    pub(crate) lora_targets_as_in_peft: bool,
    /// Dropout on the adapter's input [default: 0]
    #[arg(long, value_name = "RATE", value_parser = rate, help_heading = "LoRA")]
    pub(crate) lora_dropout: Option<f64>,
    /// Modules to train whole beside the adapter, with commas between, such as `embed_tokens,lm_head`
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "LoRA")]
    pub(crate) lora_modules_to_save: Vec<String>,
    /// Divide alpha by the rank's square root, and not by the rank (rsLoRA)
    #[arg(long, action = ArgAction::Set, help_heading = "LoRA")]
    pub(crate) lora_rslora: Option<bool>,
    /// Keep a tied model's head and embedding table one, when either is trained whole [default: true]
    #[arg(long, action = ArgAction::Set, help_heading = "LoRA")]
    pub(crate) lora_ensure_weight_tying: Option<bool>,
    /// Also train the length of each adapted row (DoRA)
    #[arg(long, action = ArgAction::Set, help_heading = "LoRA")]
    pub(crate) lora_dora: Option<bool>,
    /// Train the B matrices at this many times the learning rate (LoRA+) [default: 1]
    #[arg(long, value_name = "RATIO", value_parser = positive, help_heading = "LoRA")]
    pub(crate) loraplus_lr_ratio: Option<f64>,

    #[command(flatten)]
    pub(crate) rounding: QatFlags,

    #[command(flatten)]
    pub(crate) engine: EngineFlags,
    #[command(flatten)]
    pub(crate) places: PlaceFlags,
    /// A DeepSpeed JSON to take options from. Flags and --config win over it
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().map(expand_home), help_heading = "Scale")]
    pub(crate) deepspeed: Option<PathBuf>,

    /// Save a checkpoint after this many steps; 0 is only at a signal [default: every 15 minutes]
    #[arg(long, value_name = "STEPS", value_parser = whole::<0>, help_heading = "Safety")]
    pub(crate) save_every: Option<usize>,
    /// How many of the newest checkpoints to keep
    #[arg(long, value_name = "N", default_value = "2", value_parser = whole::<1>, help_heading = "Safety")]
    pub(crate) keep_checkpoints: usize,
    /// Go on from the newest whole checkpoint in the output folder, on any number of processes
    #[arg(long, action = ArgAction::Set, help_heading = "Safety")]
    pub(crate) resume: bool,

    /// Score the held-out data after this many steps [default: each epoch]
    #[arg(long, value_name = "STEPS", value_parser = whole::<1>, help_heading = "Safety")]
    pub(crate) eval_every: Option<usize>,
    #[command(flatten)]
    pub(crate) trackers: TrackerFlags,
    #[command(flatten)]
    pub(crate) search: SearchFlags,

    /// DeepSpeed's scheduler, unless a schedule was named.
    #[arg(skip)]
    pub(crate) scheduler: Option<Scheduler>,
    /// What other tools' configs ask for to no effect.
    #[arg(skip)]
    pub(crate) notices: Vec<String>,
    /// For each option that another tool's config has set, that tool's key.
    #[arg(skip)]
    pub(crate) config_keys: BTreeMap<&'static str, String>,

    // transformers' names, taken only to answer with the batch size that they mean.
    #[arg(long, hide = true, value_parser = whole::<1>)]
    pub(crate) gradient_accumulation_steps: Option<usize>,
    #[arg(long, hide = true, value_parser = whole::<1>)]
    pub(crate) per_device_train_batch_size: Option<usize>,
}

pub(crate) fn task_parser() -> impl TypedValueParser<Value = Task> {
    let named = |name: String| Task::ALL.into_iter().find(|task| task.name() == name).ok_or("there is no such task");
    PossibleValuesParser::new(Task::ALL.map(Task::name)).try_map(named)
}

/// Refuses a `--task` that is not the model's.
pub(crate) fn check_task(model: &Pretrained, asked: Option<Task>) -> hasten::Result<()> {
    if asked.is_some_and(|asked| asked != model.task()) {
        hasten::refuse!("this model's task is {}. Leave out --task, or choose another model.", model.task());
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum LrSchedule {
    Linear,
    Cosine,
    Constant,
}

/// No shell has expanded a path in a config.
fn expand_home(path: PathBuf) -> PathBuf {
    if let Ok(rest) = path.strip_prefix("~")
        && let Some(home) = std::env::home_dir()
    {
        return home.join(rest);
    }
    path
}

pub(crate) fn whole<const LEAST: usize>(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|number| *number >= LEAST)
        .ok_or_else(|| format!("it must be a whole number, {LEAST} or more"))
}

pub(crate) fn not_negative(text: &str) -> Result<f64, String> {
    number_in(text, 0.0..f64::INFINITY).ok_or_else(|| "it must be a finite number, 0 or more".to_owned())
}

/// A list may have a space after each comma.
fn token(text: &str) -> Result<String, String> {
    match text.trim() {
        "" => Err("a token must not be empty or only spaces".to_owned()),
        token => Ok(token.to_owned()),
    }
}

pub(crate) fn positive(text: &str) -> Result<f64, String> {
    not_negative(text)
        .ok()
        .filter(|number| *number > 0.0)
        .ok_or_else(|| "it must be a finite number above 0".to_owned())
}

pub(super) fn rate(text: &str) -> Result<f64, String> {
    number_in(text, 0.0..1.0).ok_or_else(|| "it must be at least 0 and below 1".to_owned())
}

fn number_in(text: &str, range: Range<f64>) -> Option<f64> {
    text.parse().ok().filter(|number| range.contains(number))
}

fn true_or_false(text: &str) -> Result<bool, String> {
    text.parse().map_err(|_| "expected auto, true or false".to_owned())
}
