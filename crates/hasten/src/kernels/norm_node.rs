//! RMSNorm and the residual connection before it as one node of the graph, for any device that has a kernel for them.
//!
//! The residual stream leaves through the node too. So its gradient is added by the norm's backward kernel, where
//! autograd would make a pass of its own.

use hasten_torch::{attach_backward, grad_enabled};

use crate::ops::graph::SavedTensors;
use crate::ops::norm::{NormArgs, Normed};
use crate::{Result, Tensor};

/// The outputs are fresh and contiguous.
#[derive(Clone, Copy)]
pub(super) struct NormForward<'a> {
    pub(super) input: &'a Tensor,
    /// The branch, and where its sum with the input goes.
    pub(super) added: Option<(&'a Tensor, &'a Tensor)>,
    pub(super) output: &'a Tensor,
}

#[derive(Clone, Copy)]
pub(super) struct NormBackward<'a> {
    /// What was normalised.
    pub(super) sum: &'a Tensor,
    pub(super) grad_output: &'a Tensor,
    pub(super) grad_sum: Option<&'a Tensor>,
    pub(super) grad_input: &'a Tensor,
    /// Gets the same values as `grad_input`, in the output's type.
    pub(super) grad_branch: Option<&'a Tensor>,
}

pub(super) trait NormKernel {
    fn forward(&self, args: &NormArgs, tensors: NormForward) -> Result<()>;

    /// Gives the weight's gradient in 32 bits, if it needs one.
    fn backward(&self, args: &NormArgs, tensors: NormBackward) -> Result<Option<Tensor>>;
}

pub(super) fn fits(input: &Tensor, branch: Option<&Tensor>, args: &NormArgs) -> bool {
    let shape = input.shape();
    shape.last().is_some_and(|width| args.weight.shape() == [*width])
        && branch.is_none_or(|branch| branch.shape() == shape && branch.dtype() == args.output_dtype)
}

pub(super) fn rms_norm(
    kernel: &'static dyn NormKernel,
    input: &Tensor,
    branch: Option<&Tensor>,
    args: &NormArgs,
) -> Result<Normed> {
    let shape = input.shape();
    let device = input.device();
    let output = Tensor::empty(&shape, args.output_dtype, device)?;
    let sum = if branch.is_some() { Tensor::empty(&shape, input.dtype(), device)? } else { input.clone() };
    kernel.forward(args, NormForward { input, added: branch.map(|branch| (branch, &sum)), output: &output })?;

    let operands = || [input, &args.weight].into_iter().chain(branch);
    if !grad_enabled()? || !operands().any(Tensor::requires_grad) {
        return Ok(Normed { residual: sum, output });
    }
    let inputs: Vec<_> = operands().cloned().collect();
    let outputs = [sum.clone(), output];
    let saved = SavedTensors::new([&sum, &args.weight]);
    let has_branch = branch.is_some();
    let args = args.clone();
    let backward = move |grad_outputs: Vec<Option<Tensor>>| {
        saved.check_unchanged()?;
        let grad_sum = grad_outputs[0].as_ref();
        let mut gradients = vec![grad_sum.cloned(), None, grad_sum.cloned()];
        if let Some(grad_output) = &grad_outputs[1] {
            let grad_input = Tensor::empty(&shape, sum.dtype(), device)?;
            let needs_cast = has_branch && args.output_dtype != sum.dtype();
            let cast = if needs_cast { Some(Tensor::empty(&shape, args.output_dtype, device)?) } else { None };
            let tensors =
                NormBackward { sum: &sum, grad_output, grad_sum, grad_input: &grad_input, grad_branch: cast.as_ref() };
            let grad_weight = kernel.backward(&args, tensors)?;
            let grad_branch = cast.unwrap_or_else(|| grad_input.clone());
            gradients = vec![Some(grad_input), grad_weight, Some(grad_branch)];
        }
        if !has_branch {
            gradients.pop();
        }
        Ok(gradients)
    };
    let mut attached = attach_backward(&inputs, &outputs, backward)?;
    Ok(Normed { residual: attached.remove(0), output: attached.remove(0) })
}
