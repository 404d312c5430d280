//! AdamW on the CPU. Unlike PyTorch's fused one, it writes neither the gradients nor state that stays zero.

use hasten_kernels::MatrixMut;

use super::operand::{Operand, run};
use crate::kernels::{Form, admit};
use crate::optim::rule::{ParamTensors, UpdateArgs};
use crate::{AdamW, DType, Device, Result, Tensor};

pub(super) fn update(adamw: &AdamW, tensors: &[ParamTensors], args: &UpdateArgs) -> Result<bool> {
    if !tensors.iter().all(fits) || !admit(Form::FusedUpdate, Device::CPU, DType::F32)? {
        return Ok(false);
    }
    let factors = adamw.factors(args);
    let kernel = hasten_kernels::AdamW {
        grad_scale: args.grad_scale.item()? as f32,
        decay: factors.decay as f32,
        one_minus_beta1: (1.0 - factors.beta1) as f32,
        beta2: factors.beta2 as f32,
        one_minus_beta2: (1.0 - factors.beta2) as f32,
        bias_correction2_rsqrt: factors.bias_correction2_rsqrt as f32,
        epsilon: factors.epsilon as f32,
        step_size: factors.step_size as f32,
    };
    // A process's shard of a small weight may be empty.
    for ParamTensors { param, grad, state } in tensors.iter().filter(|tensors| tensors.param.numel() > 0) {
        let updated = [&flat(param)?, &flat(&state[0])?, &flat(&state[1])?];
        run([&flat(grad)?], updated, |threads, [grad], updated| {
            kernel.step(threads, &grad.to_floats(), updated.map(MatrixMut::into_floats));
        })?;
    }
    Ok(true)
}

fn fits(ParamTensors { param, grad, state }: &ParamTensors) -> bool {
    let is_like_param =
        |tensor: &Tensor| tensor.dtype() == DType::F32 && tensor.is_contiguous() && tensor.numel() == param.numel();
    [param, grad].into_iter().chain(state).all(is_like_param)
}

fn flat(tensor: &Tensor) -> Result<Operand> {
    Operand::rows_of(tensor, usize::MAX)
}
