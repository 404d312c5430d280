//! Products with a frozen matrix that is kept smaller than they are computed in. It is never widened whole.

use std::ops::Range;

use hasten_kernels::{Format, Product, convert};
use hasten_torch::{attach_backward, autocast_dtype, grad_enabled, with_grad, without_autocast};

use super::host::{Operand, run, takes};
use super::product::{forward, is_faster, linear};
use crate::precision::quantization::{Codebook, NF4_LEVELS};
use crate::{DType, Device, Quantization, Result, Tensor};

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
        if let Some(weight) = self.for_kernel(input, 1)? {
            return forward(input, weight, None);
        }
        let part = |rows: Range<usize>| input.linear(&self.rows(&rows, input.dtype())?, None);
        let mut parts = self.runs().map(part).collect::<Result<Vec<_>>>()?;
        if parts.len() == 1 { Ok(parts.remove(0)) } else { Tensor::cat(&parts, -1) }
    }

    /// `gradient W`.
    fn reverse_product(&self, gradient: &Tensor) -> Result<Option<Tensor>> {
        if let Some(weight) = self.for_kernel(gradient, 0)? {
            return forward(gradient, weight.transposed(), None).map(Some);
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
        let stored = self.stored.narrow(0, rows.start, rows.len())?;
        let Some(codebook) = &self.codebook else { return stored.to_dtype(dtype) };
        if stored.device() == Device::CPU {
            let wide = Tensor::empty(&[rows.len(), codebook.inputs], dtype, Device::CPU)?;
            if takes([&wide]) {
                let operands = (quantised(&stored, codebook)?, Operand::rows(&wide)?);
                run([&operands.0], [&operands.1], |threads, [stored], [wide]| convert(threads, stored, wide))?;
                return Ok(wide);
            }
        }
        codebook.decode(&stored)?.to_dtype(dtype)
    }

    /// `W` as it is stored, if the CPU's kernel is to multiply `other` with that `side` of it.
    fn for_kernel(&self, other: &Tensor, side: usize) -> Result<Option<Operand>> {
        let Self { stored, codebook } = self;
        let weight = match codebook {
            _ if stored.device() != Device::CPU || !takes([other]) => return Ok(None),
            Some(codebook) => quantised(stored, codebook)?,
            None if takes([stored]) && stored.shape().len() == 2 => Operand::factor(stored)?,
            None => return Ok(None),
        };
        let depth = weight.shape()[side];
        if other.shape().last() != Some(&depth) {
            return Ok(None);
        }
        // Rounding each weight to the product's type would cost a few rows as much as their arithmetic.
        let rows = other.numel() / depth;
        let weight = if rows <= Product::FEW_ROWS { weight } else { weight.rounded(other.dtype()) };
        Ok(is_faster(rows, other.dtype(), stored.dtype())?.then_some(weight))
    }
}

fn quantised(stored: &Tensor, codebook: &Codebook) -> Result<Operand> {
    let format = match codebook.kind {
        Quantization::Int8 => Format::Int8,
        Quantization::Nf4 => Format::Table4(&NF4_LEVELS),
    };
    Ok(Operand::stored(Some(stored.contiguous()?), format, [stored.shape()[0], codebook.inputs]))
}
