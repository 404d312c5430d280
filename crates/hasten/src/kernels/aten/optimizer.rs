//! Updates and norms in operators that take many tensors at once.

use hasten_torch::operator;

use super::{is_float, quirks};
use crate::kernels::{Form, admit};
use crate::ops::update::{Lists, Operands, UpdateArgs};
use crate::{AdamW, DType, Optimizer, Result, Sgd, Tensor};

pub(in crate::kernels) fn fused_update(operands: &[Operands], args: &UpdateArgs) -> Result<bool> {
    let &UpdateArgs { lr, divisor, .. } = args;
    if !admit(Form::FusedUpdate, divisor.device(), DType::F32)? {
        return Ok(false);
    }
    let Lists { values, gradients, state } = Lists::of(operands);
    let mut grad_scale = Some(divisor);
    if quirks(divisor.device()).is_some_and(|quirks| quirks.ignores_grad_scale) {
        operator!("aten::_foreach_div_.Tensor", gradients, divisor)?;
        grad_scale = None;
    }
    let maximize = false;
    match args.optimizer {
        Optimizer::AdamW(AdamW { betas: (beta1, beta2), epsilon, weight_decay, .. }) => {
            let steps = vec![Tensor::full(&[], args.step as f64, DType::F32, divisor.device())?; values.len()];
            let (max_exp_avg_sqs, amsgrad) = (Vec::<Tensor>::new(), false);
            operator!(
                "aten::_fused_adamw_",
                values,
                gradients,
                state[0],
                state[1],
                max_exp_avg_sqs,
                steps,
                lr,
                beta1,
                beta2,
                weight_decay,
                epsilon,
                amsgrad,
                maximize,
                grad_scale
            )?;
        }
        Optimizer::Sgd(Sgd { momentum, weight_decay, .. }) => {
            // Without dampening, momentum that starts at zero needs no special first step.
            let (dampening, nesterov, is_first_step) = (0.0, false, false);
            let velocities = state.first().map_or(&[][..], Vec::as_slice);
            operator!(
                "aten::_fused_sgd_",
                values,
                gradients,
                velocities,
                weight_decay,
                momentum,
                lr,
                dampening,
                nesterov,
                maximize,
                is_first_step,
                grad_scale
            )?;
        }
    }
    Ok(true)
}

pub(super) fn foreach_update(operands: &[Operands], args: &UpdateArgs) -> Result<bool> {
    let &UpdateArgs { lr, divisor, .. } = args;
    if !admit(Form::ForeachUpdate, divisor.device(), DType::F32)? {
        return Ok(false);
    }
    let Lists { values, gradients, state } = Lists::of(operands);
    operator!("aten::_foreach_div_.Tensor", gradients, divisor)?;
    match args.optimizer {
        Optimizer::AdamW(AdamW { betas: (beta1, beta2), epsilon, weight_decay, .. }) => {
            let (exp_avgs, exp_avg_sqs) = (&state[0], &state[1]);
            operator!("aten::_foreach_mul_.Scalar", values, 1.0 - lr * weight_decay)?;
            operator!("aten::_foreach_lerp_.Scalar", exp_avgs, gradients, 1.0 - beta1)?;
            operator!("aten::_foreach_mul_.Scalar", exp_avg_sqs, beta2)?;
            operator!("aten::_foreach_addcmul_.Scalar", exp_avg_sqs, gradients, gradients, 1.0 - beta2)?;
            let denominators = operator!("aten::_foreach_sqrt", exp_avg_sqs)?;
            operator!("aten::_foreach_mul_.Scalar", denominators, args.bias_correction(beta2).sqrt().recip())?;
            operator!("aten::_foreach_add_.Scalar", denominators, epsilon)?;
            let step_size = lr / args.bias_correction(beta1);
            operator!("aten::_foreach_addcdiv_.Scalar", values, exp_avgs, denominators, -step_size)?;
        }
        Optimizer::Sgd(Sgd { momentum, weight_decay, .. }) => {
            operator!("aten::_foreach_add_.List", gradients, values, weight_decay)?;
            if let Some(velocities) = state.first() {
                operator!("aten::_foreach_mul_.Scalar", velocities, momentum)?;
                operator!("aten::_foreach_add_.List", velocities, gradients)?;
            }
            operator!("aten::_foreach_add_.List", values, state.first().unwrap_or(&gradients), -lr)?;
        }
    }
    Ok(true)
}

pub(super) fn foreach_copy(destinations: &[Tensor], sources: &[Tensor]) -> Result<bool> {
    if !admit(Form::ForeachUpdate, destinations[0].device(), DType::F32)? {
        return Ok(false);
    }
    operator!("aten::_foreach_copy_", destinations, sources)?;
    Ok(true)
}

pub(super) fn foreach_norm(tensors: &[Tensor]) -> Result<Option<Tensor>> {
    // A process's shard of a small weight may be empty, and would send the whole list down the slow path.
    let tensors: Vec<_> = tensors.iter().filter(|tensor| tensor.numel() > 0).cloned().collect();
    let Some(first) = tensors.first() else { return Ok(None) };
    if !is_float(first.dtype()) || !admit(Form::ForeachNorm, first.device(), first.dtype())? {
        return Ok(None);
    }
    let norms = operator!("aten::_foreach_norm.Scalar", tensors, 2_i64, DType::F32)?;
    Tensor::stack(&norms, 0).map(Some)
}
