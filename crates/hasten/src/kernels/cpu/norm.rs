//! RMSNorm with its residual connection and its cast, in one pass each way.

use hasten_kernels::RmsNorm;

use super::operand::{Operand, run, takes};
use crate::kernels::norm_node::{self, NormBackward, NormForward, NormKernel};
use crate::kernels::{Form, admit};
use crate::ops::norm::{NormArgs, Normed};
use crate::{Device, Result, Tensor};

pub(super) fn rms_norm(input: &Tensor, branch: Option<&Tensor>, args: &NormArgs) -> Result<Option<Normed>> {
    let fits = takes([input, &args.weight].into_iter().chain(branch)) && norm_node::fits(input, branch, args);
    if !fits || !admit(Form::RmsNorm, Device::CPU, args.narrowest_dtype(input))? {
        return Ok(None);
    }
    norm_node::rms_norm(&Norm, input, branch, args).map(Some)
}

struct Norm;

impl NormKernel for Norm {
    fn forward(&self, args: &NormArgs, NormForward { input, added, output, .. }: NormForward) -> Result<()> {
        let epsilon = args.epsilon as f32;
        let weight_offset = args.weight_offset() as f32;
        let (branch, sum) = added.unzip();
        let has_branch = branch.is_some();
        run(
            [&Operand::rows(&args.weight)?, &Operand::rows(input)?, &Operand::optional(branch)?],
            [&Operand::optional(sum)?, &Operand::rows(output)?],
            |threads, [weight, input, branch], [sum, output]| {
                let norm = RmsNorm { weight, weight_offset, epsilon };
                norm.forward(threads, input, has_branch.then_some((branch, sum)), output);
            },
        )
    }

    fn backward(&self, args: &NormArgs, tensors: NormBackward) -> Result<Option<Tensor>> {
        let NormBackward { saved: sum, grad_output, grad_sum, grad_input, grad_branch, .. } = tensors;
        let epsilon = args.epsilon as f32;
        let weight_offset = args.weight_offset() as f32;
        let has_grad_sum = grad_sum.is_some();
        let has_grad_branch = grad_branch.is_some();
        let weight = Operand::rows(&args.weight)?;
        let grad_weight = run(
            [&weight, &Operand::rows(sum)?, &Operand::rows(grad_output)?, &Operand::optional(grad_sum)?],
            [&Operand::rows(grad_input)?, &Operand::optional(grad_branch)?],
            |threads, [weight, sum, grad_output, grad_sum], [grad_input, grad_branch]| {
                let grad_sum = has_grad_sum.then_some(grad_sum);
                let grad_branch = has_grad_branch.then_some(grad_branch);
                let norm = RmsNorm { weight, weight_offset, epsilon };
                norm.backward(threads, sum, grad_output, grad_sum, grad_input, grad_branch)
            },
        )?;
        if !args.weight.requires_grad() {
            return Ok(None);
        }
        Tensor::from_slice(&grad_weight, &[grad_weight.len()], Device::CPU).map(Some)
    }
}
