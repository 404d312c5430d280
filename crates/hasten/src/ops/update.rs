//! One step of an optimizer on 32-bit tensors, in the fastest form that the device has.

use crate::optim::rule::{ParamTensors, UpdateArgs};
use crate::{Device, Optimizer, Result, Tensor, kernels};

/// What needs temporary tensors goes in chunks of this many elements, so that an update needs almost no memory.
pub(crate) const CHUNK_ELEMENTS: usize = 4 << 20;
/// On an accelerator, chunks share their launches in groups of up to this many elements.
const LAUNCH_ELEMENTS: usize = 4 * CHUNK_ELEMENTS;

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

/// Flat chunks of the tensors, in groups of one type that are updated together.
///
/// The host gains nothing from fewer calls, and works on each chunk where it lies.
pub(crate) fn chunk_groups(tensors: &[ParamTensors]) -> Result<Vec<Vec<ParamTensors>>> {
    let mut groups: Vec<Vec<ParamTensors>> = Vec::new();
    let mut elements = 0;
    for whole in tensors {
        let capacity = if whole.param.device() != Device::CPU && kernels::are_on() { LAUNCH_ELEMENTS } else { 0 };
        let numel = whole.param.numel();
        let flat = whole.map(|tensor| tensor.reshape(&[numel]))?;
        for start in (0..numel).step_by(CHUNK_ELEMENTS) {
            let length = CHUNK_ELEMENTS.min(numel - start);
            let chunk = flat.map(|tensor| tensor.narrow(0, start, length))?;
            if let Some(group) = groups.last_mut()
                && group[0].param.dtype() == chunk.param.dtype()
                && elements + length <= capacity
            {
                group.push(chunk);
                elements += length;
            } else {
                groups.push(vec![chunk]);
                elements = length;
            }
        }
    }
    Ok(groups)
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
