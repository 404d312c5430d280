//! Updates and norms in operators that take many tensors at once.

use hasten_torch::operator;

use super::{is_float, quirks};
use crate::kernels::{Form, admit};
use crate::optim::rule::{ParamTensors, TensorLists, UpdateArgs};
use crate::{DType, Optimizer, Result, Tensor};

pub(in crate::kernels) fn fused_update(
    optimizer: &Optimizer,
    tensors: &[ParamTensors],
    args: &UpdateArgs,
) -> Result<bool> {
    let device = args.grad_scale.device();
    let Some(rule) = optimizer.rule().as_fused() else { return Ok(false) };
    if !admit(Form::FusedUpdate, device, DType::F32)? {
        return Ok(false);
    }
    let lists = TensorLists::of(tensors);
    if quirks(device).is_some_and(|quirks| quirks.ignores_grad_scale) {
        operator!("aten::_foreach_div_.Tensor", lists.grads, args.grad_scale)?;
        rule.fused_step(&lists, args, None)?;
    } else {
        rule.fused_step(&lists, args, Some(args.grad_scale))?;
    }
    Ok(true)
}

pub(super) fn foreach_update(optimizer: &Optimizer, tensors: &[ParamTensors], args: &UpdateArgs) -> Result<bool> {
    if !admit(Form::ForeachUpdate, args.grad_scale.device(), DType::F32)? {
        return Ok(false);
    }
    let lists = TensorLists::of(tensors);
    operator!("aten::_foreach_div_.Tensor", lists.grads, args.grad_scale)?;
    optimizer.rule().foreach_step(&lists, args)?;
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
