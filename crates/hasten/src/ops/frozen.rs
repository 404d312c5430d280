//! Matmuls with a frozen weight that is stored in fewer bits than they compute in. The weight is never upcast whole.

use std::ops::Range;

use hasten_torch::{attach_backward, autocast_dtype, grad_enabled, with_grad, without_autocast};

use super::linear;
use crate::precision::quantization::Codebook;
use crate::{DType, Device, Result, Tensor, kernels};

/// The most elements of a weight that are upcast at once.
pub(crate) fn max_upcast_elements(device: Device) -> usize {
    if device == Device::CPU { 1 << 20 } else { 16 << 20 }
}

/// `W`, of `[out_features, in_features]`: floats of any type, or quantised if there is a codebook.
#[derive(Clone)]
pub(crate) struct FrozenWeight {
    pub(crate) stored: Tensor,
    pub(crate) codebook: Option<Codebook>,
}

/// `input Wᵀ`, for a weight that gets no gradient and may be of another type than the matmul.
pub fn frozen_linear(input: &Tensor, weight: &Tensor) -> Result<Tensor> {
    FrozenWeight { stored: weight.clone(), codebook: None }.linear(input)
}

impl FrozenWeight {
    /// `[out_features, in_features]`.
    pub(crate) fn shape(&self) -> [usize; 2] {
        let shape = self.stored.shape();
        [shape[0], self.codebook.as_ref().map_or(shape[1], |codebook| codebook.in_features)]
    }

    /// From `[.., in_features]` to `[.., out_features]`. Backward keeps only the stored matrix.
    pub(crate) fn linear(self, input: &Tensor) -> Result<Tensor> {
        let input = input.to_dtype(autocast_dtype(input.device())?.unwrap_or(input.dtype()))?;
        if self.codebook.is_none() && self.stored.dtype() == input.dtype() {
            return linear(&input, &self.stored, None);
        }
        let output = with_grad(false, || without_autocast(input.device(), || self.matmul(&input)))?;
        if !(input.requires_grad() && grad_enabled()?) {
            return Ok(output);
        }
        let backward = move |mut grad_outputs: Vec<Option<Tensor>>| {
            let Some(grad_output) = grad_outputs.remove(0) else { return Ok(vec![None]) };
            let grad_input = without_autocast(grad_output.device(), || self.matmul_backward(&grad_output))?;
            Ok(vec![grad_input])
        };
        Ok(attach_backward(&[input], &[output], backward)?.remove(0))
    }

    pub(super) fn matmul(&self, input: &Tensor) -> Result<Tensor> {
        if let Some(output) = kernels::of(input.device()).frozen_matmul(input, self)? {
            return Ok(output);
        }
        let mut parts = Vec::new();
        for rows in self.row_chunks() {
            parts.push(input.linear(&self.upcast_rows(&rows, input.dtype())?, None)?);
        }
        if parts.len() == 1 { Ok(parts.remove(0)) } else { Tensor::cat(&parts, -1) }
    }

    /// `grad_output W`.
    pub(super) fn matmul_backward(&self, grad_output: &Tensor) -> Result<Option<Tensor>> {
        if let Some(output) = kernels::of(grad_output.device()).frozen_matmul_backward(grad_output, self)? {
            return Ok(Some(output));
        }
        let dtype = grad_output.dtype();
        let mut sum: Option<Tensor> = None;
        for rows in self.row_chunks() {
            let term = grad_output.narrow(-1, rows.start, rows.len())?.matmul(&self.upcast_rows(&rows, dtype)?)?;
            match &sum {
                Some(sum) => sum.add_(&term)?,
                None => sum = Some(term.to_dtype(DType::F32)?),
            }
        }
        let Some(sum) = sum else { return Ok(None) };
        Ok(Some(sum.to_dtype(dtype)?))
    }

    /// The ranges of rows that are upcast together.
    pub(super) fn row_chunks(&self) -> impl Iterator<Item = Range<usize>> {
        let [out_features, in_features] = self.shape();
        let max_rows = (max_upcast_elements(self.stored.device()) / in_features.max(1)).max(1);
        (0..out_features).step_by(max_rows).map(move |start| start..out_features.min(start + max_rows))
    }

    pub(super) fn upcast_rows(&self, rows: &Range<usize>, dtype: DType) -> Result<Tensor> {
        Self { stored: self.stored.narrow(0, rows.start, rows.len())?, codebook: self.codebook.clone() }.upcast(dtype)
    }

    /// All of `W`, as floats.
    pub(crate) fn upcast(&self, dtype: DType) -> Result<Tensor> {
        let Some(codebook) = &self.codebook else { return self.stored.to_dtype(dtype) };
        if let Some(dequantized) = kernels::of(self.stored.device()).dequantize(self, dtype)? {
            return Ok(dequantized);
        }
        codebook.decode(&self.stored)?.to_dtype(dtype)
    }
}
