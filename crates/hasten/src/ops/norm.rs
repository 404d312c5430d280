//! The root-mean-square norm, which PyTorch composes of many operators on a CPU.

use hasten_kernels::RmsNorm;

use super::host::{Operand, empty_like, node, run, takes};
use crate::{Device, Result, Tensor};

/// As [`Tensor::rms_norm`].
pub fn rms_norm(input: &Tensor, weight: &Tensor, epsilon: f64) -> Result<Tensor> {
    if !takes([input, weight]) || !input.shape().ends_with(&weight.shape()) || weight.shape().len() != 1 {
        return input.rms_norm(weight, epsilon);
    }
    let (output, epsilon) = (empty_like(input)?, epsilon as f32);
    let operands = [&Operand::rows(input)?, &Operand::rows(weight)?];
    run(operands, [&Operand::rows(&output)?], |threads, [input, weight], [output]| {
        RmsNorm { weight, epsilon }.forward(threads, input, output);
    })?;
    node(&[input, weight], output, [input, weight], move |[input, weight], upstream| {
        let gradient = empty_like(&input)?;
        let operands = [&Operand::rows(&input)?, &Operand::rows(&weight)?, &Operand::rows(&upstream)?];
        let sums = run(operands, [&Operand::rows(&gradient)?], |threads, [input, weight, upstream], [gradient]| {
            RmsNorm { weight, epsilon }.backward(threads, [input, upstream], gradient)
        })?;
        let of_weight = weight.requires_grad().then(|| Tensor::from_slice(&sums, &[sums.len()], Device::CPU));
        Ok(vec![Some(gradient), of_weight.transpose()?])
    })
}
