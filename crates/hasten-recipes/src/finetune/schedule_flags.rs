//! The flags of `finetune` that go by the run's length or by its epochs, which only the data decides.

use clap::{ArgAction, Args};

use super::flags::whole;

const DEFAULT_WARMUP_PERCENT: usize = 3;
const AXOLOTLS_LONGEST_DEFAULT_WARMUP: usize = 100;

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct ScheduleFlags {
    /// The warm-up as a share of the run, rounded up
    #[arg(long, value_name = "SHARE", value_parser = share, help_heading = "Optimising")]
    warmup_ratio: Option<f64>,
    /// Raise the rate with the square of the step during the warm-up, and not along a line
    #[arg(long, action = ArgAction::Set, help_heading = "Optimising")]
    pub(super) quadratic_warmup: bool,
    /// Work the warm-up out as Axolotl does, for its configs
    #[arg(long, action = ArgAction::Set, hide = true)]
    axolotl_warmup: bool,
    /// The share of the peak rate at which the decay ends
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = share, help_heading = "Optimising")]
    pub(crate) min_lr_ratio: f64,
    /// Shorten a longer run to this many updates
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Optimising")]
    pub(crate) step_limit: Option<usize>,
    /// Score the held-out data this often in each epoch
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Safety")]
    pub(crate) evals_per_epoch: Option<usize>,
    /// Save a checkpoint this often in each epoch
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Safety")]
    pub(crate) saves_per_epoch: Option<usize>,
}

impl ScheduleFlags {
    /// The warm-up of a run of `steps`. `asked` is that of `--warmup-steps`, or of a DeepSpeed JSON.
    pub(super) fn warmup_steps(&self, asked: Option<usize>, steps: usize) -> usize {
        // It is rounded down, because a warm-up's first update has a rate of zero and a short run cannot spare one.
        let default = steps.saturating_mul(DEFAULT_WARMUP_PERCENT) / 100;
        // Axolotl rounds down too, and turns one step into two.
        let as_axolotl = |warmup: usize| if warmup == 1 { 2 } else { warmup };
        match (self.warmup_ratio, asked) {
            (Some(ratio), _) if self.axolotl_warmup => as_axolotl((ratio * steps as f64) as usize),
            (Some(ratio), _) => (ratio * steps as f64).ceil() as usize,
            (None, Some(asked)) => asked,
            (None, None) if self.axolotl_warmup => as_axolotl(default.min(AXOLOTLS_LONGEST_DEFAULT_WARMUP)),
            (None, None) => default,
        }
    }
}

fn share(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or_else(|| "it must be from 0 to 1".to_owned())
}
