//! RMSNorm and the residual connection before it as one node of the graph, for any device that has a kernel for them.
//!
//! The residual stream leaves through the node too. So its gradient is added by the norm's backward kernel, where
//! autograd would make a pass of its own.

use std::cell::OnceCell;
use std::rc::Rc;

use hasten_torch::{attach_backward, grad_enabled};

use crate::ops::graph::SavedTensors;
use crate::ops::norm::{NormArgs, Normed};
use crate::{DType, Result, Tensor};

/// The outputs are fresh and contiguous.
#[derive(Clone, Copy)]
pub(super) struct NormForward<'a> {
    pub(super) input: &'a Tensor,
    /// The branch, and where its sum with the input goes.
    pub(super) added: Option<(&'a Tensor, &'a Tensor)>,
    pub(super) output: &'a Tensor,
    /// One for each row, if backward will work from the output.
    pub(super) inverse_rms: Option<&'a Tensor>,
}

#[derive(Clone, Copy)]
pub(super) struct NormBackward<'a> {
    /// What was normalised, or with `inverse_rms` the output.
    pub(super) saved: &'a Tensor,
    pub(super) inverse_rms: Option<&'a Tensor>,
    pub(super) grad_output: &'a Tensor,
    pub(super) grad_sum: Option<&'a Tensor>,
    pub(super) grad_input: &'a Tensor,
    /// Gets the same values as `grad_input`, in the output's type.
    pub(super) grad_branch: Option<&'a Tensor>,
}

pub(super) trait NormKernel {
    /// Whether backward gets the normalised values back from the output, so that the residual stream need not be kept.
    fn works_from_output(&self, _input: &Tensor, _args: &NormArgs) -> bool {
        false
    }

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
    let mut inverse_rms = None;
    if kernel.works_from_output(input, args) {
        inverse_rms = Some(Tensor::empty(&shape[..shape.len() - 1], DType::F32, device)?);
    }
    let added = branch.map(|branch| (branch, &sum));
    kernel.forward(args, NormForward { input, added, output: &output, inverse_rms: inverse_rms.as_ref() })?;

    let operands = || [input, &args.weight].into_iter().chain(branch);
    if !grad_enabled()? || !operands().any(Tensor::requires_grad) {
        return Ok(Normed { residual: sum, output });
    }
    let inputs: Vec<_> = operands().cloned().collect();
    let keeps_output = inverse_rms.is_some();
    let saved = if keeps_output { output.clone() } else { sum.clone() };
    let versions = SavedTensors::new([&saved, &args.weight]);
    // The result shares the output's memory, but has a version counter of its own.
    let result_version = Rc::new(OnceCell::<SavedTensors>::new());
    let result_version_in_backward = Rc::clone(&result_version);
    let sum_dtype = sum.dtype();
    let has_branch = branch.is_some();
    let args = args.clone();
    let backward = move |grad_outputs: Vec<Option<Tensor>>| {
        versions.check_unchanged()?;
        result_version_in_backward.get().map_or(Ok(()), SavedTensors::check_unchanged)?;
        let grad_sum = grad_outputs[0].as_ref();
        let mut gradients = vec![grad_sum.cloned(), None, grad_sum.cloned()];
        if let Some(grad_output) = &grad_outputs[1] {
            let grad_input = Tensor::empty(&shape, sum_dtype, device)?;
            let needs_cast = has_branch && args.output_dtype != sum_dtype;
            let cast = if needs_cast { Some(Tensor::empty(&shape, args.output_dtype, device)?) } else { None };
            let tensors = NormBackward {
                saved: &saved,
                inverse_rms: inverse_rms.as_ref(),
                grad_output,
                grad_sum,
                grad_input: &grad_input,
                grad_branch: cast.as_ref(),
            };
            let grad_weight = kernel.backward(&args, tensors)?;
            let grad_branch = cast.unwrap_or_else(|| grad_input.clone());
            gradients = vec![Some(grad_input), grad_weight, Some(grad_branch)];
        }
        if !has_branch {
            gradients.pop();
        }
        Ok(gradients)
    };
    let mut attached = attach_backward(&inputs, &[sum, output], backward)?;
    if keeps_output {
        // Detached, or the graph would own itself.
        let _ = result_version.set(SavedTensors::new([&attached[1].detach()?]));
    }
    Ok(Normed { residual: attached.remove(0), output: attached.remove(0) })
}
