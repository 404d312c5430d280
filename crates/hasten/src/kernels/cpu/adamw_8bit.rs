//! 8-bit AdamW on the CPU, in one pass with no temporaries.

use hasten_kernels::{Float, Threads};
use hasten_torch::internal::{on_threads, with_memory};
use hasten_torch::thread_count;

use crate::kernels::{Form, admit};
use crate::ops::update_8bit::{CodedParam, NoiseTable, Positions, dtypes_for_kernels};
use crate::optim::rule::{ParamTensors, UpdateArgs};
use crate::{AdamW8bit, DType, Device, Result};

pub(super) fn update(rule: &AdamW8bit, params: &[CodedParam], args: &UpdateArgs, noise: &NoiseTable) -> Result<bool> {
    let Some((param_dtype, grad_dtype)) = dtypes_for_kernels(params) else { return Ok(false) };
    if !admit(Form::CodedUpdate, Device::CPU, param_dtype)? {
        return Ok(false);
    }
    let factors = rule.factors(args);
    let kernel = hasten_kernels::AdamW8bit {
        grad_scale: args.grad_scale.item()? as f32,
        decay: factors.decay as f32,
        mean_shares: [(1.0 - factors.grad_share) as f32, factors.grad_share as f32],
        square_shares: [(1.0 - factors.square_share) as f32, factors.square_share as f32],
        epsilon: factors.epsilon as f32,
        lr: factors.lr as f32,
    };
    let floats = [param_dtype, grad_dtype].map(|dtype| if dtype == DType::BF16 { Float::Bf16 } else { Float::F32 });
    let threads = Threads { count: thread_count()?, run: on_threads };
    for CodedParam { tensors: ParamTensors { param, grad, state }, positions } in params {
        let Positions { start, offset, run, gap } = *positions;
        let positions = hasten_kernels::Positions { start, offset, run, gap };
        with_memory([grad, noise.bits()].map(Some), [param, &state[0], &state[1]].map(Some), |read, written| {
            kernel.step(threads, floats, positions, read, written);
        })?;
    }
    Ok(true)
}
