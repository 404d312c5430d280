//! Decisions about a training run that need no tensors: which examples, in what groups, at what learning rate.

mod balance;
mod batch_sharding;
mod batches;
mod buckets;
#[doc(hidden)]
pub mod configs;
mod heads;
mod mesh;
mod micro_batches;
mod pipeline;
pub mod placement;
mod random;
mod ranks;
mod schedule;
mod shards;
mod sizes;
mod strategy;

pub use balance::balance_batch;
#[doc(hidden)]
pub use batch_sharding::{BatchSharding, LastRound, even_range};
pub use batches::BatchPlan;
pub use buckets::{Bucket, MAX_BUCKETS, Rounding, length_buckets, rounded_buckets};
#[doc(hidden)]
pub use heads::HeadSplit;
#[doc(hidden)]
pub use mesh::divisors;
pub use mesh::{Axis, Degrees, MeshShape};
pub use micro_batches::{split_by_budget, split_into_rectangles};
#[doc(hidden)]
pub use pipeline::{Turn, balance_stages, micro_batches_to_fill, most_in_flight, one_forward_one_backward};
pub use random::derive_seed;
pub use ranks::Ranks;
#[doc(hidden)]
pub use schedule::Curve;
pub use schedule::{Decay, Schedule};
#[doc(hidden)]
pub use shards::{Segment, plan_comm_buckets, shard_range};
pub use sizes::{format_bytes, parse_bytes, round_size};
pub use strategy::{Compression, Offload, Sharding};
