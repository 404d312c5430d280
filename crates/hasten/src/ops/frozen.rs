//! Products with a frozen matrix that is kept smaller than they are computed in. It is never widened whole.

use std::ops::Range;

use hasten_torch::{attach_backward, autocast_dtype, grad_enabled, with_grad, without_autocast};

use super::linear;
use crate::precision::quantization::Codebook;
use crate::{DType, Device, Result, Tensor, kernels};

/// The weights that are widened at once, on the host and on an accelerator.
pub(crate) const WIDENED_AT_ONCE: [usize; 2] = [1 << 20, 16 << 20];

/// `W`, of `[outputs, inputs]`: floats of any type, or with a codebook quantised.
#[derive(Clone)]
pub(crate) struct Frozen {
    pub(crate) stored: Tensor,
    pub(crate) codebook: Option<Codebook>,
}

/// `input Wᵀ`, for a weight that gets no gradient and may be of another type than the product.
pub fn frozen_linear(input: &Tensor, weight: &Tensor) -> Result<Tensor> {
    Frozen { stored: weight.clone(), codebook: None }.linear(input)
}

impl Frozen {
    /// From `[.., inputs]` to `[.., outputs]`. For backward it keeps only the stored matrix.
    pub(crate) fn linear(self, input: &Tensor) -> Result<Tensor> {
        let input = input.to_dtype(autocast_dtype(input.device())?.unwrap_or(input.dtype()))?;
        if self.codebook.is_none() && self.stored.dtype() == input.dtype() {
            return linear(&input, &self.stored, None);
        }
        let output = with_grad(false, || without_autocast(input.device(), || self.product(&input)))?;
        if !(input.requires_grad() && grad_enabled()?) {
            return Ok(output);
        }
        let backward = move |mut gradients: Vec<Option<Tensor>>| {
            let reverse = |gradient: Tensor| without_autocast(gradient.device(), || self.reverse_product(&gradient));
            Ok(vec![gradients.remove(0).map(reverse).transpose()?.flatten()])
        };
        Ok(attach_backward(&[input], &[output], backward)?.remove(0))
    }

    fn product(&self, input: &Tensor) -> Result<Tensor> {
        if let Some(output) = kernels::of(input.device()).frozen_matmul(input, self)? {
            return Ok(output);
        }
        let part = |rows: Range<usize>| input.linear(&self.rows(&rows, input.dtype())?, None);
        let mut parts = self.runs().map(part).collect::<Result<Vec<_>>>()?;
        if parts.len() == 1 { Ok(parts.remove(0)) } else { Tensor::cat(&parts, -1) }
    }

    /// `gradient W`.
    fn reverse_product(&self, gradient: &Tensor) -> Result<Option<Tensor>> {
        if let Some(output) = kernels::of(gradient.device()).frozen_matmul_backward(gradient, self)? {
            return Ok(Some(output));
        }
        let (dtype, mut sum) = (gradient.dtype(), None::<Tensor>);
        for rows in self.runs() {
            let term = gradient.narrow(-1, rows.start, rows.len())?.matmul(&self.rows(&rows, dtype)?)?;
            match &sum {
                Some(sum) => sum.add_(&term)?,
                None => sum = Some(term.to_dtype(DType::F32)?),
            }
        }
        sum.map(|sum| sum.to_dtype(dtype)).transpose()
    }

    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let shape = self.stored.shape();
        let (outputs, inputs) = (shape[0], self.codebook.as_ref().map_or(shape[1], |codebook| codebook.inputs));
        let most = (WIDENED_AT_ONCE[usize::from(self.stored.device() != Device::CPU)] / inputs.max(1)).max(1);
        (0..outputs).step_by(most).map(move |start| start..outputs.min(start + most))
    }

    fn rows(&self, rows: &Range<usize>, dtype: DType) -> Result<Tensor> {
        Self { stored: self.stored.narrow(0, rows.start, rows.len())?, codebook: self.codebook.clone() }.widened(dtype)
    }

    /// All of `W`, as floats.
    pub(crate) fn widened(&self, dtype: DType) -> Result<Tensor> {
        let Some(codebook) = &self.codebook else { return self.stored.to_dtype(dtype) };
        if let Some(wide) = kernels::of(self.stored.device()).dequantize(self, dtype)? {
            return Ok(wide);
        }
        codebook.decode(&self.stored)?.to_dtype(dtype)
    }
}
