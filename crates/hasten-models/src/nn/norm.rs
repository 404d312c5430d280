//! The RMSNorms of a decoder.

use hasten::layers::RmsNorm;
use hasten::ops::rms_norm;
use hasten::torch::without_autocast;
use hasten::{Result, Tensor};

use crate::layer_builder::LayerBuilder;

#[derive(Clone, Copy)]
pub(crate) struct NormConfig {
    pub(crate) eps: f64,
    /// Whether the weight is stored less one.
    pub(crate) is_zero_centered: bool,
}

impl NormConfig {
    pub(super) fn build(self, builder: &LayerBuilder, name: &str, size: usize) -> Result<RmsNorm> {
        if self.is_zero_centered {
            builder.zero_centered_rms_norm(name, size, self.eps)
        } else {
            builder.rms_norm(name, size, self.eps)
        }
    }
}

/// RMSNorm over the last dimension, with no weight.
pub(super) fn unweighted_rms_norm(input: &Tensor, eps: f64) -> Result<Tensor> {
    let shape = input.shape();
    let ones = Tensor::full(&shape[shape.len() - 1..], 1.0, input.dtype(), input.device())?;
    without_autocast(input.device(), || rms_norm(input, &ones, eps))
}

pub(super) fn apply_if_present(norm: Option<&RmsNorm>, input: &Tensor) -> Result<Tensor> {
    match norm {
        Some(norm) => norm.forward(input),
        None => Ok(input.clone()),
    }
}
