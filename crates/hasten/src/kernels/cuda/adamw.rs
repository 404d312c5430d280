//! AdamW with stochastic rounding, on all the bf16 weights in one launch.

use hasten_torch::cuda::Argument::{Addresses, Read};

use super::launch::{THREADS, float, grid, launch, size, type_name};
use crate::kernels::{Form, admit};
use crate::ops::stochastic_rounding::Noise;
use crate::ops::update::CHUNK_ELEMENTS;
use crate::optim::rule::{ParamTensors, UpdateArgs};
use crate::{DType, Optimizer, Result, Tensor};

/// The elements of a block. The noise starts again with each chunk, and so never within a tile.
const TILE_LENGTH: usize = 16 << 10;
const _: () = assert!(CHUNK_ELEMENTS.is_multiple_of(TILE_LENGTH));

pub(super) fn update_bf16(
    optimizer: &Optimizer,
    tensors: &[ParamTensors],
    args: &UpdateArgs,
    noise: &Noise,
) -> Result<bool> {
    let Optimizer::AdamW(adamw) = optimizer else { return Ok(false) };
    let device = args.grad_scale.device();
    let grad_dtype = tensors[0].grad.dtype();
    let fits = |ParamTensors { param, grad, state }: &ParamTensors| {
        let is_like_param = |tensor: &Tensor| tensor.is_contiguous() && tensor.numel() == param.numel();
        [param, grad].into_iter().chain(state).all(is_like_param)
            && [param].into_iter().chain(state).all(|tensor| tensor.dtype() == DType::BF16)
            && grad.dtype() == grad_dtype
            && (1..=noise.bits().numel()).contains(&param.numel().min(CHUNK_ELEMENTS))
    };
    if ![DType::BF16, DType::F32].contains(&grad_dtype)
        || !tensors.iter().all(fits)
        || !admit(Form::RoundedUpdate, device, DType::BF16)?
    {
        return Ok(false);
    }

    let mut operands = Vec::new();
    let mut lengths = Vec::new();
    let mut first_tiles = vec![0];
    let mut tiles = 0;
    for ParamTensors { param, grad, state } in tensors {
        operands.extend([param, grad, &state[0], &state[1]].map(Tensor::clone));
        lengths.push(param.numel() as i64);
        tiles += param.numel().div_ceil(TILE_LENGTH);
        first_tiles.push(tiles as i64);
    }
    let factors = adamw.factors(args);
    let arguments = [
        Addresses(&operands),
        Read(&Tensor::from_slice(&lengths, &[lengths.len()], device)?),
        Read(&Tensor::from_slice(&first_tiles, &[first_tiles.len()], device)?),
        size(tensors.len()),
        size(TILE_LENGTH),
        Read(noise.bits()),
        size(noise.bits().numel()),
        Read(args.grad_scale),
        float(factors.decay),
        float(1.0 - factors.beta1),
        float(factors.beta2),
        float(1.0 - factors.beta2),
        float(factors.bias_correction2_rsqrt),
        float(factors.epsilon),
        float(factors.step_size),
    ];
    launch(device, ("adamw_bf16", &[type_name(grad_dtype)?]), grid(tiles, THREADS), &arguments)?;
    Ok(true)
}
