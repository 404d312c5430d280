//! RMSNorm with its residual connection and its cast.

use hasten_torch::cuda::Argument::{Read, Written};

use super::launch::{
    FULL_GRID, THREADS, contiguous, float, grid, launch, read_if_present, rows_and_width, size, takes, threads_for_row,
    type_name, written_if_present,
};
use crate::kernels::norm_node::{self, NormBackward, NormForward, NormKernel};
use crate::kernels::{Form, admit};
use crate::ops::norm::{NormArgs, Normed};
use crate::{DType, Result, Tensor};

pub(super) fn rms_norm(input: &Tensor, branch: Option<&Tensor>, args: &NormArgs) -> Result<Option<Normed>> {
    let device = input.device();
    let dtype = args.narrowest_dtype(input);
    // These are the mixtures of types that the trial runs.
    let has_usual_types = if args.weight.dtype() == DType::F32 {
        [input.dtype(), args.output_dtype].iter().all(|each| [DType::F32, dtype].contains(each))
    } else {
        [input.dtype(), args.output_dtype] == [args.weight.dtype(); 2]
    };
    let fits = takes(device, [input, &args.weight].into_iter().chain(branch)) && has_usual_types;
    if !fits || !norm_node::fits(input, branch, args) || !admit(Form::RmsNorm, device, dtype)? {
        return Ok(None);
    }
    norm_node::rms_norm(&Norm, input, branch, args).map(Some)
}

struct Norm;

fn type_names(input: &Tensor, args: &NormArgs) -> Result<[&'static str; 3]> {
    Ok([type_name(input.dtype())?, type_name(args.weight.dtype())?, type_name(args.output_dtype)?])
}

impl NormKernel for Norm {
    /// Such an output is for matmuls, which keep it anyway. In fp16 a small weight would take it out of range.
    fn works_from_output(&self, input: &Tensor, args: &NormArgs) -> bool {
        input.dtype() == DType::F32 && args.output_dtype == DType::BF16
    }

    fn forward(&self, args: &NormArgs, NormForward { input, added, output, inverse_rms }: NormForward) -> Result<()> {
        let (rows, width) = rows_and_width(input);
        let branch = added.map(|(branch, _)| contiguous(branch)).transpose()?;
        launch(
            input.device(),
            ("rms_norm_forward", &type_names(input, args)?),
            grid(rows, threads_for_row(width, THREADS)),
            &[
                Read(&contiguous(input)?),
                read_if_present(branch.as_ref()),
                Read(&contiguous(&args.weight)?),
                written_if_present(added.map(|(_, sum)| sum)),
                Written(output),
                written_if_present(inverse_rms),
                size(rows),
                size(width),
                float(args.weight_offset()),
                float(args.epsilon),
            ],
        )
    }

    fn backward(&self, args: &NormArgs, tensors: NormBackward) -> Result<Option<Tensor>> {
        let NormBackward { saved, inverse_rms, grad_output, grad_sum, grad_input, grad_branch } = tensors;
        let (rows, width) = rows_and_width(saved);
        let threads = threads_for_row(width, THREADS);
        let mut blocks = rows;
        let mut grad_weight_by_block = None;
        if args.weight.requires_grad() {
            blocks = rows.min(FULL_GRID * THREADS / threads);
            grad_weight_by_block = Some(Tensor::empty(&[blocks, width], DType::F32, saved.device())?);
        }
        let grad_sum = grad_sum.map(contiguous).transpose()?;
        let [input, weight, output] = type_names(grad_input, args)?;
        let from_output = if inverse_rms.is_some() { "true" } else { "false" };
        launch(
            saved.device(),
            ("rms_norm_backward", &[input, weight, output, type_name(saved.dtype())?, from_output]),
            grid(blocks, threads),
            &[
                Read(&contiguous(saved)?),
                read_if_present(inverse_rms),
                Read(&contiguous(&args.weight)?),
                Read(&contiguous(grad_output)?),
                read_if_present(grad_sum.as_ref()),
                Written(grad_input),
                written_if_present(grad_branch),
                written_if_present(grad_weight_by_block.as_ref()),
                size(rows),
                size(width),
                float(args.weight_offset()),
                float(args.epsilon),
            ],
        )?;
        grad_weight_by_block.map(|by_block| by_block.sum_over(&[0], false)).transpose()
    }
}
