//! Decisions about a training run that need no tensors: which examples, in what groups, at what learning rate.

mod batches;
mod buckets;
mod micro_batches;
mod random;
mod schedule;

pub use batches::BatchPlan;
pub use buckets::{Bucket, length_buckets};
pub use micro_batches::split_by_budget;
pub use random::derive_seed;
pub use schedule::{Decay, Schedule};
