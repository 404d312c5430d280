//! The flags of `finetune` that choose an [`Optimizer`] and its settings.

use clap::{Args, ValueEnum};
use hasten::{AdamW, AdamW8bit, Optimizer, Result, Sgd, refuse};

use super::flags::{not_negative, rate};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum OptimizerName {
    Adamw,
    // The aliases are Trainer's and Axolotl's names for other 8-bit AdamWs. A paged one would promise more.
    #[value(name = "adamw-8bit", aliases = ["adamw_8bit", "adamw8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "ao_adamw_8bit"])]
    Adamw8bit,
    Sgd,
}

impl OptimizerName {
    /// With its default settings, for an estimate of memory.
    pub(crate) fn with_defaults(self) -> Optimizer {
        match self {
            Self::Adamw => AdamW::new(0.0).into(),
            Self::Adamw8bit => AdamW8bit::new(0.0).into(),
            Self::Sgd => Sgd::new(0.0).into(),
        }
    }

    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Adamw => "AdamW",
            Self::Adamw8bit => "8-bit AdamW",
            Self::Sgd => "SGD without momentum",
        }
    }
}

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct OptimizerFlags {
    /// The update rule. adamw-8bit keeps a quarter of AdamW's state
    #[arg(long, default_value = "adamw", help_heading = "Optimising")]
    pub(crate) optimizer: OptimizerName,
    /// It spares norms and biases
    #[arg(long, value_name = "RATE", default_value = "0", value_parser = not_negative, help_heading = "Optimising")]
    pub(crate) weight_decay: f64,
    /// How slowly AdamW's mean of the gradient forgets [default: 0.9]
    #[arg(long, value_name = "BETA", value_parser = rate, help_heading = "Optimising")]
    pub(crate) adam_beta1: Option<f64>,
    /// How slowly its mean of the square forgets [default: 0.999]
    #[arg(long, value_name = "BETA", value_parser = rate, help_heading = "Optimising")]
    pub(crate) adam_beta2: Option<f64>,
    /// What keeps its denominator from zero [default: 1e-8]
    #[arg(long, value_name = "EPSILON", value_parser = not_negative, help_heading = "Optimising")]
    pub(crate) adam_epsilon: Option<f64>,
    /// SGD's momentum [default: 0]
    #[arg(long, value_name = "SHARE", value_parser = rate, help_heading = "Optimising")]
    pub(crate) momentum: Option<f64>,
}

impl OptimizerFlags {
    /// Refuses a setting that the chosen optimizer does not have.
    pub(super) fn check(&self) -> Result<()> {
        let has_adam_settings = self.adam_beta1.is_some() || self.adam_beta2.is_some() || self.adam_epsilon.is_some();
        match self.optimizer {
            OptimizerName::Adamw | OptimizerName::Adamw8bit if self.momentum.is_some() => {
                refuse!("--momentum is SGD's. Pass --optimizer sgd, or use --adam-beta1.")
            }
            OptimizerName::Sgd if has_adam_settings => refuse!("the --adam options do nothing to SGD. Leave them out."),
            OptimizerName::Adamw | OptimizerName::Adamw8bit | OptimizerName::Sgd => Ok(()),
        }
    }

    pub(super) fn build(&self, lr: f64) -> Optimizer {
        let adamw = AdamW::new(lr)
            .betas(self.adam_beta1.unwrap_or(0.9), self.adam_beta2.unwrap_or(0.999))
            .epsilon(self.adam_epsilon.unwrap_or(1e-8))
            .weight_decay(self.weight_decay);
        match self.optimizer {
            OptimizerName::Adamw => adamw.into(),
            OptimizerName::Adamw8bit => AdamW8bit::from(adamw).into(),
            OptimizerName::Sgd => {
                Sgd::new(lr).momentum(self.momentum.unwrap_or(0.0)).weight_decay(self.weight_decay).into()
            }
        }
    }
}
