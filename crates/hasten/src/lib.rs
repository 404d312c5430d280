//! Trains PyTorch models from Rust.
//!
//! A model is any code that makes its [`Parameter`]s with a [`Builder`] and returns a [`Loss`]. The
//! [`Accelerator`] chooses the device, and the [`Run`] that it prepares owns the step: micro-batches,
//! accumulation, clipping, the schedule and the update.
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

mod accelerator;
mod device;
pub mod layers;
mod model;
pub mod ops;
mod precision;
mod training;

pub use accelerator::{Accelerator, Settings};
pub use device::{Capabilities, DeviceHandle};
pub use hasten_hardware::DeviceKind;
pub use hasten_plan::{Decay, Schedule};
pub use hasten_torch::{self as torch, DType, Device, Error, MemoryStats, Result, Tensor, refuse};
pub use model::builder::{Builder, Init, WeightSource};
pub use model::parameter::{Parameter, Parameters, Unit};
pub use model::pass::Pass;
pub use model::weight_files::{WeightFiles, save_tensors};
pub use precision::Precision;
pub use training::loader::{Dataset, Loader};
pub use training::optimizer::{AdamW, Optimizer, Sgd};
pub use training::run::{Loss, Run, Step};
