//! 8-bit AdamW on all the weights in one launch.

use hasten_torch::cuda::Argument::{Addresses, Read};

use super::launch::{THREADS, float, grid, launch, size, type_name};
use crate::kernels::{Form, admit};
use crate::ops::update_8bit::{CodedParam, NoiseTable, Positions, dtypes_for_kernels};
use crate::optim::rule::{ParamTensors, UpdateArgs};
use crate::{AdamW8bit, Result, Tensor};

/// The elements of a block.
const TILE_LENGTH: usize = 16 << 10;

pub(super) fn update(rule: &AdamW8bit, params: &[CodedParam], args: &UpdateArgs, noise: &NoiseTable) -> Result<bool> {
    let device = args.grad_scale.device();
    let Some((param_dtype, grad_dtype)) = dtypes_for_kernels(params) else { return Ok(false) };
    if !admit(Form::CodedUpdate, device, param_dtype)? {
        return Ok(false);
    }

    let mut operands = Vec::new();
    let mut layouts = Vec::new();
    let mut first_tiles = vec![0];
    let mut tiles = 0;
    for CodedParam { tensors: ParamTensors { param, grad, state }, positions } in params {
        operands.extend([param, grad, &state[0], &state[1]].map(Tensor::clone));
        let Positions { start, offset, run, gap } = *positions;
        layouts.extend([param.numel(), start, offset, run, gap].map(|count| count as i64));
        tiles += param.numel().div_ceil(TILE_LENGTH);
        first_tiles.push(tiles as i64);
    }
    let factors = rule.factors(args);
    let arguments = [
        Addresses(&operands),
        Read(&Tensor::from_slice(&layouts, &[layouts.len()], device)?),
        Read(&Tensor::from_slice(&first_tiles, &[first_tiles.len()], device)?),
        size(params.len()),
        size(TILE_LENGTH),
        Read(noise.bits()),
        Read(args.grad_scale),
        float(factors.decay),
        float(1.0 - factors.grad_share),
        float(factors.grad_share),
        float(1.0 - factors.square_share),
        float(factors.square_share),
        float(factors.epsilon),
        float(factors.lr),
    ];
    let types = [type_name(param_dtype)?, type_name(grad_dtype)?];
    launch(device, ("adamw_8bit", &types), grid(tiles, THREADS), &arguments)?;
    Ok(true)
}
