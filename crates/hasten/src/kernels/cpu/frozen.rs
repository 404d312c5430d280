//! Products that read a frozen matrix as it is stored, in 16 bits or quantised.

use hasten_kernels::{Format, Product, convert};

use super::matmul::{forward, is_faster};
use super::operand::{Operand, run, takes};
use crate::kernels::{Form, admit};
use crate::ops::frozen::Frozen;
use crate::precision::quantization::{Codebook, NF4_LEVELS};
use crate::{DType, Device, Quantization, Result, Tensor};

/// The dimension of the weight that a product sums over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Inputs,
    Outputs,
}

pub(super) fn matmul(other: &Tensor, Frozen { stored, codebook }: &Frozen, side: Side) -> Result<Option<Tensor>> {
    let weight = match codebook {
        _ if stored.device() != Device::CPU || !takes([other]) => return Ok(None),
        Some(codebook) => quantised(stored, codebook)?,
        None if takes([stored]) && stored.shape().len() == 2 => Operand::factor(stored)?,
        None => return Ok(None),
    };
    let weight = if side == Side::Inputs { weight } else { weight.transposed() };
    let [_, depth] = weight.shape();
    if other.shape().last() != Some(&depth) {
        return Ok(None);
    }
    let rows = other.numel() / depth;
    if !is_faster(rows, other.dtype(), stored.dtype())? || !admit(Form::FrozenMatmul, Device::CPU, other.dtype())? {
        return Ok(None);
    }
    // Rounding each weight to the product's type would cost a few rows as much as their arithmetic.
    let weight = if rows <= Product::FEW_ROWS { weight } else { weight.rounded(other.dtype()) };
    forward(other, weight, None).map(Some)
}

pub(super) fn dequantize(Frozen { stored, codebook }: &Frozen, dtype: DType) -> Result<Option<Tensor>> {
    let Some(codebook) = codebook else { return Ok(None) };
    let wide = Tensor::empty(&[stored.shape()[0], codebook.inputs], dtype, Device::CPU)?;
    if !takes([&wide]) || !admit(Form::FrozenMatmul, Device::CPU, dtype)? {
        return Ok(None);
    }
    let stored = quantised(stored, codebook)?;
    run([&stored], [&Operand::rows(&wide)?], |threads, [stored], [wide]| convert(threads, stored, wide))?;
    Ok(Some(wide))
}

fn quantised(stored: &Tensor, codebook: &Codebook) -> Result<Operand> {
    let format = match codebook.kind {
        Quantization::Int8 => Format::Int8,
        Quantization::Nf4 => Format::Table4(&NF4_LEVELS),
    };
    Ok(Operand::stored(Some(stored.contiguous()?), format, [stored.shape()[0], codebook.inputs]))
}
