//! Tensors, operators and autograd, from the PyTorch that the user has.
//!
//! Nothing is linked at build time. The first call that needs PyTorch finds or installs it, compiles a small C++
//! bridge against it, caches the result and loads it; see [`Setup`].
//!
//! A [`Tensor`] stays on the thread that made it. PyTorch spreads each operator over its own threads.

#![allow(unsafe_code, reason = "this crate is the boundary to C++")]

mod autograd;
#[doc(hidden)]
pub mod cuda;
mod device;
mod dispatch;
mod dtype;
mod error;
mod ffi;
mod generator;
#[doc(hidden)]
mod group;
#[doc(hidden)]
mod host;
mod interpreter;
mod modes;
#[doc(hidden)]
mod open;
mod operators;
#[doc(hidden)]
mod placement;
mod preload;
#[doc(hidden)]
mod profiler;
#[doc(hidden)]
pub mod python;
mod remedy;
mod scheduling;
mod setup;
mod simulator;
#[doc(hidden)]
mod store;
mod tensor;
mod upload;

pub use autograd::{attach_backward, backward};
pub use device::{Device, MemoryStats, thread_count};
pub use dispatch::{Argument, Operator};
pub use dtype::{DType, Element};
pub use error::{Error, Problem, Result};
pub use generator::Generator;
#[doc(hidden)]
pub use hasten_terminal::{note, note_error, printable};
pub use modes::{autocast_dtype, grad_enabled, with_autocast, with_grad, without_autocast};
pub use remedy::Remedy;
pub use setup::{Installation, Setup, installation};
pub use simulator::SimulationCounts;
pub use tensor::Tensor;

/// What hasten's other crates need. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::group::{ProcessGroup, destroy_dropped_groups};
    pub use crate::host::{keep_freed_blocks, on_threads, unmap_freed_blocks, with_memory};
    pub use crate::open::{Opened, Request, Unusable, open};
    pub use crate::profiler::Profiler;
    pub use crate::scheduling::spawning_batch_threads;
    pub use crate::setup::{HostPython, Install, Inventory, Preloading};
    pub use crate::simulator::simulation_counts;
    pub use crate::store::{Rendezvous, Store};
    pub use crate::tensor::host_transfers;
}
