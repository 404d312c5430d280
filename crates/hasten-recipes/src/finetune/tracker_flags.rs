//! The flags of `finetune` that say where its metrics go.

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum TrackerKind {
    Jsonl,
    Tensorboard,
    Mlflow,
    Wandb,
}

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct TrackerFlags {
    /// Log to these too, with commas between. metrics.jsonl is always written
    #[arg(long, value_name = "NAME", value_delimiter = ',', help_heading = "Tracking")]
    tracker: Vec<TrackerKind>,
    /// The run's name in MLflow and W&B [default: the output folder's]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new(), help_heading = "Tracking")]
    pub(crate) run_name: Option<String>,
    /// MLflow's experiment or W&B's project [default: MLFLOW_EXPERIMENT_NAME or Default; WANDB_PROJECT or hasten]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new(), help_heading = "Tracking")]
    pub(crate) tracker_project: Option<String>,
}

impl TrackerFlags {
    pub(super) fn has(&self, kind: TrackerKind) -> bool {
        self.tracker.contains(&kind)
    }
}
