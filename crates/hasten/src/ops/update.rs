//! One step of an optimizer on 32-bit tensors, in the fastest form that the device has.

use crate::optim::rule::{ParamTensors, UpdateArgs};
use crate::{Optimizer, Result, Tensor, kernels};

/// Updates each parameter and its state. The gradients may be overwritten.
pub(crate) fn update(optimizer: &Optimizer, tensors: &[ParamTensors], args: &UpdateArgs) -> Result<()> {
    if kernels::of(args.grad_scale.device()).update(optimizer, tensors, args)? {
        return Ok(());
    }
    for ParamTensors { param, grad, state } in tensors {
        optimizer.rule().single_tensor_step(param, &grad.div(args.grad_scale)?, state, args)?;
    }
    Ok(())
}

/// Copies each source to its destination, which may have another type.
pub(crate) fn copy_each(destinations: &[Tensor], sources: &[Tensor]) -> Result<()> {
    let Some(first) = destinations.first() else { return Ok(()) };
    if kernels::of(first.device()).copy_each(destinations, sources)? {
        return Ok(());
    }
    for (destination, source) in destinations.iter().zip(sources) {
        destination.copy_(source)?;
    }
    Ok(())
}
