//! Naming a kernel, sizing its grid, and passing it tensors.

use hasten_torch::cuda::{Argument, Grid, Kernel};

use crate::ops::Activation;
use crate::{DType, Device, Result, Tensor, bug};

macro_rules! joined {
    ($($file:literal),*) => { concat!($("#line 1 \"", $file, "\"\n", include_str!($file)),*) };
}

/// The text of all the kernels. They are templates, so a compiler builds only the one that it is asked for.
pub const SOURCE: &str = joined!(
    "common.cu",
    "activations.cu",
    "adamw.cu",
    "adamw_8bit.cu",
    "causal_conv.cu",
    "cross_entropy.cu",
    "dequantize.cu",
    "elementwise.cu",
    "fp8.cu",
    "gate.cu",
    "gated_delta.cu",
    "norm.cu"
);

/// `kLanes`: the numbers that a thread takes at once.
pub(super) const LANES: usize = 8;
pub(super) const WARP_SIZE: usize = 32;
/// The threads of most blocks. Eight such blocks fill a multiprocessor.
pub(super) const THREADS: usize = 256;
/// `kMaxThreads`.
pub(super) const MAX_THREADS: usize = 512;
/// Enough to fill the largest card. It is the same on all, so that partial sums are too.
pub(super) const FULL_GRID: usize = 1024;
/// Kernels count their items in 32 bits.
const MAX_ELEMENTS: usize = 1 << 31;

/// The kernels' name for a type.
pub(super) fn type_name(dtype: DType) -> Result<&'static str> {
    Ok(match dtype {
        DType::F32 => "float",
        DType::BF16 => "bf16",
        DType::F16 => "f16",
        DType::F8_E4M3 => "e4m3",
        DType::F8_E5M2 => "e5m2",
        _ => bug!("no kernel takes {dtype:?}"),
    })
}

/// The kernels' name for an activation.
pub(super) fn activation_name(activation: Activation) -> &'static str {
    match activation {
        Activation::Relu => "Relu",
        Activation::Silu => "Silu",
        Activation::Gelu => "Gelu",
        Activation::GeluTanh => "GeluTanh",
    }
}

pub(super) fn is_float(dtype: DType) -> bool {
    [DType::F32, DType::BF16, DType::F16].contains(&dtype)
}

/// Whether the kernels can take these tensors together. What they cannot goes to the plain definition, errors included.
pub(super) fn takes<'a>(device: Device, tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
    let suits = |tensor: &Tensor| {
        let has_usual_size = !tensor.shape().is_empty() && (1..MAX_ELEMENTS).contains(&tensor.numel());
        tensor.device() == device && is_float(tensor.dtype()) && has_usual_size && tensor.strides().is_some()
    };
    tensors.into_iter().all(suits)
}

/// Launches `name<template_arguments>`.
pub(super) fn launch(
    device: Device,
    (name, template_arguments): (&str, &[&str]),
    grid: Grid,
    arguments: &[Argument],
) -> Result<()> {
    let kernel = Kernel { source: SOURCE, name: format!("{name}<{}>", template_arguments.join(", ")) };
    kernel.launch(device, grid, arguments)
}

pub(super) fn grid(blocks: usize, threads: usize) -> Grid {
    Grid { blocks: blocks as u32, threads: threads as u32 }
}

/// A thread for each vector of a matrix.
pub(super) fn grid_over_vectors(rows: usize, width: usize) -> Grid {
    grid((rows * width.div_ceil(LANES)).div_ceil(THREADS), THREADS)
}

/// The whole warps that take a row in one turn, up to a limit.
pub(super) fn threads_for_row(width: usize, limit: usize) -> usize {
    width.div_ceil(LANES).next_multiple_of(WARP_SIZE).min(limit)
}

pub(super) fn size(count: usize) -> Argument<'static> {
    Argument::Integer(count as i64)
}

pub(super) fn float(value: f64) -> Argument<'static> {
    Argument::Float(value as f32)
}

pub(super) fn read_if_present(tensor: Option<&Tensor>) -> Argument<'_> {
    tensor.map_or(Argument::Absent, Argument::Read)
}

pub(super) fn written_if_present(tensor: Option<&Tensor>) -> Argument<'_> {
    tensor.map_or(Argument::Absent, Argument::Written)
}

/// The tensor outside the graph, with its elements in order.
pub(super) fn contiguous(tensor: &Tensor) -> Result<Tensor> {
    if tensor.is_contiguous() { Ok(tensor.clone()) } else { tensor.detach()?.contiguous() }
}

/// A tensor whose slices along the first dimension are each contiguous, and the elements from one to the next.
///
/// So a part of a fused projection's output is read where it lies.
pub(super) fn strided(tensor: &Tensor) -> Result<(Tensor, usize)> {
    let shape = tensor.shape();
    if !tensor.is_contiguous()
        && let Some(strides) = tensor.strides()
        && tensor.detach()?.narrow(0, 0, 1)?.is_contiguous()
    {
        return Ok((tensor.clone(), strides[0]));
    }
    Ok((contiguous(tensor)?, shape[1..].iter().product()))
}

pub(super) fn empty_like(tensor: &Tensor) -> Result<Tensor> {
    Tensor::empty(&tensor.shape(), tensor.dtype(), tensor.device())
}

/// The rows, and the width, of a tensor whose rows are its last dimension.
pub(super) fn rows_and_width(tensor: &Tensor) -> (usize, usize) {
    let width = tensor.shape().last().copied().unwrap_or(1);
    (tensor.numel() / width, width)
}
