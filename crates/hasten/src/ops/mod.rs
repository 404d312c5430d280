//! Operations on packed batches, where the examples' tokens lie end to end with no padding.
//!
//! Each has a plain definition in ordinary operators, which runs on any device. On a CPU most use a fused kernel instead.

mod activation;
mod attention;
pub(crate) mod dropout;
pub(crate) mod frozen;
mod gather;
mod head_loss;
pub(crate) mod head_score;
pub(crate) mod host;
pub(crate) mod host_attention;
mod host_head_loss;
mod norm;
mod product;
mod rotary;

pub use activation::Activation;
pub use attention::{Attention, Packing, Sight};
pub use frozen::frozen_linear;
pub use head_loss::{IGNORED, biased_linear_cross_entropy, linear_cross_entropy};
pub use head_score::linear_cross_entropy_value;
pub use norm::rms_norm;
pub use product::{add_low_rank, linear};
pub use rotary::Rotation;

use crate::Device;

/// The size to give a dimension that varies from batch to batch: `size` itself, or on a device that compiles each new
/// shape, the next of a few sizes. [`Packing`] takes tokens that are padded so, and a target may be [`IGNORED`].
pub fn padded_size(size: usize, device: Device) -> usize {
    if compiles_shapes(device) { hasten_plan::round_size(size) } else { size }
}

fn compiles_shapes(device: Device) -> bool {
    device.kind().is_some_and(|kind| kind.vendor().quirks.compiles_shapes)
}
