//! RMSNorm.

use crate::{Result, Tensor, kernels};

/// As [`Tensor::rms_norm`].
pub fn rms_norm(input: &Tensor, weight: &Tensor, epsilon: f64) -> Result<Tensor> {
    if let Some(output) = kernels::of(input.device()).rms_norm(input, weight, epsilon)? {
        return Ok(output);
    }
    input.rms_norm(weight, epsilon)
}
