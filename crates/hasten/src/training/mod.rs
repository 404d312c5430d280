//! Training. Start at `step.rs`, which is the whole step on one page. Each special case has a file of its own.

mod fp16;
mod gradients;
pub(crate) mod loader;
pub(crate) mod local_sgd;
pub(crate) mod loss;
mod micro_batches;
mod oom_retry;
mod optimizer_in_backward;
pub(crate) mod param_state;
mod resume;
pub(crate) mod run;
mod save;
mod sharded_optimizer;
pub(crate) mod stats;
mod step;
mod user_state;
