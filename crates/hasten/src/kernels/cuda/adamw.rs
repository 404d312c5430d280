//! AdamW on all the weights in one launch: in fp32, or in bf16 with stochastic rounding.

use hasten_torch::cuda::Argument::{Addresses, Read};

use super::launch::{THREADS, float, grid, launch, read_if_present, size, type_name};
use crate::kernels::{Form, admit};
use crate::ops::stochastic_rounding::Noise;
use crate::ops::update::CHUNK_ELEMENTS;
use crate::optim::rule::{ParamTensors, UpdateArgs};
use crate::{AdamW, DType, Optimizer, Result, Tensor};

/// The elements of a block. The noise starts again with each chunk, and so never within a tile.
const TILE_LENGTH: usize = 16 << 10;
const _: () = assert!(CHUNK_ELEMENTS.is_multiple_of(TILE_LENGTH));

/// PyTorch's fused kernel also writes the unscaled gradients back, and takes a launch for every few weights.
pub(super) fn update(optimizer: &Optimizer, tensors: &[ParamTensors], args: &UpdateArgs) -> Result<bool> {
    let Optimizer::AdamW(adamw) = optimizer else { return Ok(false) };
    let fits = !tensors.is_empty() && tensors.iter().all(|each| is_flat(each, DType::F32, DType::F32));
    if !fits || !admit(Form::AdamWUpdate, args.grad_scale.device(), DType::F32)? {
        return Ok(false);
    }
    launch_update(adamw, tensors, args, None)?;
    Ok(true)
}

pub(super) fn update_bf16(
    optimizer: &Optimizer,
    tensors: &[ParamTensors],
    args: &UpdateArgs,
    noise: &Noise,
) -> Result<bool> {
    let Optimizer::AdamW(adamw) = optimizer else { return Ok(false) };
    let grad_dtype = tensors[0].grad.dtype();
    let fits = |each: &ParamTensors| {
        is_flat(each, DType::BF16, grad_dtype) && each.param.numel().min(CHUNK_ELEMENTS) <= noise.bits().numel()
    };
    if ![DType::BF16, DType::F32].contains(&grad_dtype)
        || !tensors.iter().all(fits)
        || !admit(Form::RoundedUpdate, args.grad_scale.device(), DType::BF16)?
    {
        return Ok(false);
    }
    launch_update(adamw, tensors, args, Some(noise.bits()))?;
    Ok(true)
}

/// Whether a weight's tensors are arrays of one length and of these types.
fn is_flat(ParamTensors { param, grad, state }: &ParamTensors, dtype: DType, grad_dtype: DType) -> bool {
    let is_like_param = |tensor: &Tensor| tensor.is_contiguous() && tensor.numel() == param.numel();
    param.numel() > 0
        && [param, grad].into_iter().chain(state).all(is_like_param)
        && [param].into_iter().chain(state).all(|tensor| tensor.dtype() == dtype)
        && grad.dtype() == grad_dtype
}

fn launch_update(adamw: &AdamW, tensors: &[ParamTensors], args: &UpdateArgs, noise: Option<&Tensor>) -> Result<()> {
    let device = args.grad_scale.device();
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
        read_if_present(noise),
        size(noise.map_or(0, Tensor::numel)),
        Read(args.grad_scale),
        float(factors.decay),
        float(1.0 - factors.beta1),
        float(factors.beta2),
        float(1.0 - factors.beta2),
        float(factors.bias_correction2_rsqrt),
        float(factors.epsilon),
        float(factors.step_size),
    ];
    let is_rounded = if noise.is_some() { "true" } else { "false" };
    let template_arguments = [type_name(tensors[0].param.dtype())?, type_name(tensors[0].grad.dtype())?, is_rounded];
    launch(device, ("adamw", &template_arguments), grid(tiles, THREADS), &arguments)
}
