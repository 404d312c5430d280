//! The causal convolution with its activation, in one pass each way.

use hasten_kernels::{CausalConv, CausalConvGradients};

use super::elementwise::gate_kernel;
use super::operand::{Operand, empty_like, run, takes};
use crate::kernels::{Form, admit};
use crate::ops::Activation;
use crate::ops::graph::with_backward;
use crate::{Device, Result, Tensor};

pub(super) fn causal_conv1d(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    seq_lens: &[usize],
    activation: Option<Activation>,
) -> Result<Option<Tensor>> {
    let inputs: Vec<_> = [input, weight].into_iter().chain(bias).collect();
    // A CPU's tokens are not padded.
    let fits = takes(inputs.iter().copied()) && seq_lens.iter().sum::<usize>() == input.shape()[0];
    if !fits || !admit(Form::CausalConv, Device::CPU, input.dtype())? {
        return Ok(None);
    }
    let activation = activation.map(gate_kernel);
    let has_bias = bias.is_some();
    let output = empty_like(input)?;
    let operands = [&Operand::rows(input)?, &taps_of(weight)?, &Operand::optional(bias)?];
    run(operands, [&Operand::rows(&output)?], |threads, [input, taps, bias], [output]| {
        let bias = bias.to_floats();
        CausalConv { input, taps, bias: has_bias.then_some(&bias), seq_lens, activation }.forward(threads, output);
    })?;

    let seq_lens = seq_lens.to_vec();
    let saved = [input, weight, bias.unwrap_or(weight)];
    with_backward(&inputs, output, saved, move |[input, weight, bias], grad_output| {
        let [channels, kernel_size] = weight.dims()?;
        let grad_input = empty_like(&input)?;
        let grad_taps = Tensor::empty(&[kernel_size, channels], weight.dtype(), Device::CPU)?;
        let grad_bias = Tensor::empty(&[channels], bias.dtype(), Device::CPU)?;
        let bias = Operand::optional(has_bias.then_some(&bias))?;
        run(
            [&Operand::rows(&input)?, &taps_of(&weight)?, &bias, &Operand::rows(&grad_output)?],
            [&Operand::rows(&grad_input)?, &Operand::rows(&grad_taps)?, &Operand::rows(&grad_bias)?],
            |threads, [input, taps, bias, grad_output], [grad_input, grad_taps, grad_bias]| {
                let bias = bias.to_floats();
                let conv = CausalConv { input, taps, bias: has_bias.then_some(&bias), seq_lens: &seq_lens, activation };
                let gradients = CausalConvGradients { input: grad_input, taps: grad_taps, bias: grad_bias };
                conv.backward(threads, grad_output, gradients);
            },
        )?;
        let mut gradients = vec![Some(grad_input), Some(grad_taps.transpose(0, 1)?.contiguous()?)];
        if has_bias {
            gradients.push(Some(grad_bias));
        }
        Ok(gradients)
    })
    .map(Some)
}

/// The weight with a row for each tap, so that a vector holds several channels.
fn taps_of(weight: &Tensor) -> Result<Operand> {
    Operand::rows(&weight.detach()?.transpose(0, 1)?)
}
