//! Trains PyTorch models from Rust.
//!
//! A model is any code that makes its [`Parameter`]s with a [`Builder`] and returns a [`Loss`]. The
//! [`Accelerator`] chooses the device, and the [`Run`] that it prepares owns the step: micro-batches,
//! accumulation, clipping, the schedule and the update. Under a launcher, the same program trains on many processes.
//!
//! ```
//! use hasten::{Accelerator, Loader, Loss, Sgd, Tensor, layers::Linear};
//!
//! let accelerator = Accelerator::from_env()?;
//! let builder = accelerator.builder();
//! let line = Linear::new(&builder.child("line"), 1, 1, true)?;
//! let points = vec![[0.0_f32, 1.0], [1.0, 3.0], [-1.0, -1.0]];
//! let mut run = accelerator.prepare(builder.parameters(), Sgd::new(0.3), Loader::new(points, 3).epochs(40))?;
//! while let Some(batch) = run.next_batch()? {
//!     run.step(&batch, |pass, points| {
//!         let points = Tensor::from_slice(points.as_flattened(), &[points.len(), 2], pass.device())?;
//!         let errors = line.forward(&points.narrow(1, 0, 1)?)?.sub(&points.narrow(1, 1, 1)?)?;
//!         Ok(Loss::new(errors.square()?.sum()?, errors.numel()))
//!     })?;
//! }
//! assert!((line.weight().tensor().item()? - 2.0).abs() < 1e-3);
//! # Ok::<(), hasten::Error>(())
//! ```

// The modules are in layers, from the bottom up. Each imports only from those before it, and a test checks that.

mod env;

mod device;

mod distributed;

mod launch_config;

mod settings;

mod parallel_config;

mod optim;
mod precision;
mod weights;

mod model;

// An operation asks its kernels first, and a kernel is tried against its operation, so these two are one layer.
mod kernels;
pub mod ops;

pub mod layers;
mod parallel;

mod accelerator;
mod checkpoint;

pub mod dispatch;
mod training;

#[doc(hidden)]
pub mod hosted;

pub use accelerator::Accelerator;
pub use checkpoint::folder::Checkpoints;
pub use checkpoint::read::Checkpoint;
pub use checkpoint::saving::PendingSave;
pub use device::precision::Precision;
pub use device::{Capabilities, DeviceHandle, Simulation};
pub use distributed::group::{Group, Reduction};
pub use hasten_hardware::DeviceKind;
pub use hasten_plan::{Axis, Compression, Decay, Degrees, MeshShape, Offload, Ranks, Schedule, Sharding};
pub use hasten_torch::{
    self as torch, DType, Device, Error, MemoryStats, Problem, Remedy, Result, SimulationCounts, Tensor, bug, refuse,
};
pub use model::builder::{Builder, Init};
pub use model::parameter::{Parameter, save_parameters};
pub use model::pass::Pass;
pub use model::sharding::Split;
pub use model::unit::{Parameters, Unit};
pub use optim::{AdamW, AdamW8bit, Optimizer, Sgd};
pub use precision::quantization::Quantization;
pub use settings::Settings;
pub use training::loader::{Dataset, Loader};
pub use training::loss::{Loss, Metric};
pub use training::run::Run;
pub use training::stats::{Means, Step};
pub use weights::write::save_tensors;
pub use weights::{WeightFiles, WeightSource};

/// What hasten's other crates need. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use hasten_hardware::Host;
    pub use hasten_plan::{
        HeadSplit, balance_stages, configs, derive_seed, divisors, format_bytes, micro_batches_to_fill, most_in_flight,
        parse_bytes, split_by_budget,
    };
    pub use hasten_torch::internal::{HostPython, Install, Inventory};

    pub use crate::checkpoint::contents::set_aside;
    pub use crate::env::parse_seconds;
    pub use crate::kernels::{
        CUDA_SOURCE, Form, KernelCheck, KernelMemory, PrepackedWeights, Verdict, check_kernels, kernel_runs, with_only,
        without_kernels,
    };
    pub use crate::launch_config::import_configs;
    pub use crate::model::parameter::write_parameters;
    pub use crate::model::stage::Stage;
    pub use crate::parallel::context::TokenShare;
    pub use crate::parallel::powersgd::compressed_elements;
    pub use crate::parallel::split_table::{SplitTable, piece_elements};
    pub use crate::precision::quantization::{BLOCK as NF4_BLOCK, NF4_LEVELS, pack_nf4};
    pub use crate::weights::shards::{DEFAULT_MAX_SHARD_SIZE, write_shards};
    pub use crate::weights::write::{Entry, write_tensors};
}
