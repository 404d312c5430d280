//! Decisions about a training run that need no tensors: which examples, in what groups, at what learning rate.

mod balance;
mod batches;
mod buckets;
#[doc(hidden)]
pub mod configs;
mod micro_batches;
pub mod placement;
mod random;
mod ranks;
mod schedule;
mod shards;
mod sizes;
mod strategy;
mod turns;

pub use balance::balance_batch;
pub use batches::BatchPlan;
pub use buckets::{Bucket, MOST_BUCKETS, Rounding, length_buckets, rounded_buckets};
pub use micro_batches::split_by_budget;
pub use random::derive_seed;
pub use ranks::Ranks;
#[doc(hidden)]
pub use schedule::Curve;
pub use schedule::{Decay, Schedule};
#[doc(hidden)]
pub use shards::{Segment, plan_comm_buckets, shard_range};
pub use sizes::{format_bytes, parse_bytes, round_size};
pub use strategy::{Compression, Offload, Sharding};
#[doc(hidden)]
pub use turns::{Tail, Turns, even_run};
