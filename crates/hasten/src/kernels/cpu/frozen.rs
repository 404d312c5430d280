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

/// `W`, as it is stored.
pub(super) fn stored_operand(FrozenWeight { stored, codebook }: &FrozenWeight) -> Result<Operand> {
    match codebook {
        Some(codebook) => quantized_operand(stored, codebook),
        None => Operand::for_matmul(stored),
    }
}

/// `W`, as a matmul with these activations reads it.
pub(super) fn weight_operand(frozen: &FrozenWeight, activations: &Tensor) -> Result<Operand> {
    let weight = stored_operand(frozen)?;
    let rows: usize = activations.shape().iter().rev().skip(1).product();
    // Rounding each frozen weight to the matmul's type would cost a few rows as much as their arithmetic.
    let is_rounded = rows > Matmul::FEW_ROWS || frozen.stored.requires_grad();
    Ok(if is_rounded { weight.rounded(activations.dtype()) } else { weight })
}

pub(super) fn matmul(activations: &Tensor, frozen: &FrozenWeight, direction: Direction) -> Result<Option<Tensor>> {
    let FrozenWeight { stored, codebook } = frozen;
    let is_readable = codebook.is_some() || (takes([stored]) && stored.shape().len() == 2);
    if stored.device() != Device::CPU || !takes([activations]) || !is_readable {
        return Ok(None);
    }
    let weight = weight_operand(frozen, activations)?;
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
