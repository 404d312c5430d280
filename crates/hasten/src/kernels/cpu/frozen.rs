//! Matmuls that read a frozen matrix as it is stored, in 16 bits or quantised.

use hasten_kernels::{Format, Matmul, convert};

use super::matmul::{forward, is_faster};
use super::operand::{Operand, run, takes};
use crate::kernels::{Form, admit};
use crate::ops::frozen::FrozenWeight;
use crate::precision::quantization::{Codebook, NF4_LEVELS};
use crate::{DType, Device, Quantization, Result, Tensor};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    /// `input Wᵀ`.
    Forward,
    /// `grad_output W`.
    Backward,
}

pub(super) fn matmul(
    activations: &Tensor,
    FrozenWeight { stored, codebook }: &FrozenWeight,
    direction: Direction,
) -> Result<Option<Tensor>> {
    if stored.device() != Device::CPU || !takes([activations]) {
        return Ok(None);
    }
    let weight = match codebook {
        Some(codebook) => quantized_operand(stored, codebook)?,
        None if takes([stored]) && stored.shape().len() == 2 => Operand::for_matmul(stored)?,
        None => return Ok(None),
    };
    let weight = if direction == Direction::Forward { weight } else { weight.transposed() };
    let [_, depth] = weight.shape();
    if activations.shape().last() != Some(&depth) {
        return Ok(None);
    }
    let rows = activations.numel() / depth;
    if !is_faster(rows, activations.dtype(), stored.dtype())?
        || !admit(Form::FrozenMatmul, Device::CPU, activations.dtype())?
    {
        return Ok(None);
    }
    // Rounding each weight to the matmul's type would cost a few rows as much as their arithmetic.
    let weight = if rows <= Matmul::FEW_ROWS { weight } else { weight.rounded(activations.dtype()) };
    forward(activations, weight, None).map(Some)
}

pub(super) fn dequantize(FrozenWeight { stored, codebook }: &FrozenWeight, dtype: DType) -> Result<Option<Tensor>> {
    let Some(codebook) = codebook else { return Ok(None) };
    let dequantized = Tensor::empty(&[stored.shape()[0], codebook.in_features], dtype, Device::CPU)?;
    if !takes([&dequantized]) || !admit(Form::FrozenMatmul, Device::CPU, dtype)? {
        return Ok(None);
    }
    let stored = quantized_operand(stored, codebook)?;
    run([&stored], [&Operand::rows(&dequantized)?], |threads, [stored], [dequantized]| {
        convert(threads, stored, dequantized);
    })?;
    Ok(Some(dequantized))
}

fn quantized_operand(stored: &Tensor, codebook: &Codebook) -> Result<Operand> {
    let format = match codebook.kind {
        Quantization::Int8 => Format::Int8,
        Quantization::Nf4 => Format::Table4(&NF4_LEVELS),
    };
    Ok(Operand::stored(Some(stored.contiguous()?), format, [stored.shape()[0], codebook.in_features]))
}
