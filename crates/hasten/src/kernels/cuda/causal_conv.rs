//! The causal convolution with its activation. Backward keeps only the input.

use hasten_torch::cuda::Argument::{Read, Written};
use hasten_torch::operator;

use super::launch::{
    activation_name, contiguous, empty_like, grid_over_vectors, launch, read_if_present, size, takes, type_name,
};
use crate::kernels::{Form, admit};
use crate::ops::Activation;
use crate::ops::graph::with_backward;
use crate::{DType, Result, Tensor};

/// The rows over which one thread adds up a tap's gradient.
const ROWS_PER_STRETCH: usize = 128;

pub(super) fn causal_conv1d(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    seq_lens: &[usize],
    activation: Option<Activation>,
) -> Result<Option<Tensor>> {
    let device = input.device();
    let inputs: Vec<_> = [input, weight].into_iter().chain(bias).collect();
    let is_unpadded = seq_lens.iter().sum::<usize>() == input.shape()[0];
    if !takes(device, inputs.iter().copied()) || !is_unpadded || !admit(Form::CausalConv, device, input.dtype())? {
        return Ok(None);
    }
    let positions: Vec<i64> = seq_lens.iter().flat_map(|&length| 0..length as i64).collect();
    let conv = Convolution {
        taps: weight.detach()?.transpose(0, 1)?.to_dtype(DType::F32)?.contiguous()?,
        bias: bias.map(|bias| bias.detach()?.to_dtype(DType::F32)?.contiguous()).transpose()?,
        positions: Tensor::from_slice(&positions, &[positions.len()], device)?,
        activation: activation.map_or("Identity", activation_name),
    };
    let rows = contiguous(input)?;
    let output = conv.activate(&rows, None)?;

    let trains_weight = weight.requires_grad();
    let trains_bias = bias.map(Tensor::requires_grad);
    let backward = move |[rows]: [Tensor; 1], grad_output: Tensor| {
        let grad_sum = conv.activate(&rows, Some(&contiguous(&grad_output)?))?;
        let mut gradients = vec![Some(conv.input_gradient(&grad_sum)?)];
        gradients.push(if trains_weight { Some(conv.weight_gradient(&rows, &grad_sum)?) } else { None });
        if let Some(is_trained) = trains_bias {
            let keepdim = false;
            let sum = || operator!("aten::sum.dim_IntList", grad_sum, [0_i64], keepdim, DType::F32);
            gradients.push(if is_trained { sum()?.pop() } else { None });
        }
        Ok(gradients)
    };
    with_backward(&inputs, output, [&rows], backward).map(Some)
}

/// What the kernels of one call share. Its floats are in 32 bits.
struct Convolution {
    /// `[kernel_size, channels]`.
    taps: Tensor,
    bias: Option<Tensor>,
    positions: Tensor,
    activation: &'static str,
}

impl Convolution {
    /// The output. Given its gradient, that of the sums before their activation.
    fn activate(&self, input: &Tensor, grad_output: Option<&Tensor>) -> Result<Tensor> {
        let [rows, channels] = input.dims()?;
        let result = empty_like(input)?;
        let arguments = [
            Read(input),
            Read(&self.taps),
            read_if_present(self.bias.as_ref()),
            Read(&self.positions),
            read_if_present(grad_output),
            Written(&result),
            size(rows),
            size(channels),
            size(self.taps.shape()[0]),
        ];
        let kernel = ("causal_conv", &[type_name(input.dtype())?, self.activation][..]);
        launch(input.device(), kernel, grid_over_vectors(rows, channels), &arguments)?;
        Ok(result)
    }

    fn input_gradient(&self, grad_sum: &Tensor) -> Result<Tensor> {
        let [rows, channels] = grad_sum.dims()?;
        let grad_input = empty_like(grad_sum)?;
        let arguments = [
            Read(grad_sum),
            Read(&self.taps),
            Read(&self.positions),
            Written(&grad_input),
            size(rows),
            size(channels),
            size(self.taps.shape()[0]),
        ];
        let kernel = ("causal_conv_input_gradient", &[type_name(grad_sum.dtype())?][..]);
        launch(grad_sum.device(), kernel, grid_over_vectors(rows, channels), &arguments)?;
        Ok(grad_input)
    }

    /// `[channels, kernel_size]`.
    fn weight_gradient(&self, input: &Tensor, grad_sum: &Tensor) -> Result<Tensor> {
        let [rows, channels] = input.dims()?;
        let kernel_size = self.taps.shape()[0];
        let stretches = rows.div_ceil(ROWS_PER_STRETCH);
        let by_stretch = Tensor::empty(&[stretches, kernel_size, channels], DType::F32, input.device())?;
        let arguments = [
            Read(input),
            Read(grad_sum),
            Read(&self.positions),
            Written(&by_stretch),
            size(rows),
            size(channels),
            size(kernel_size),
            size(stretches),
            size(ROWS_PER_STRETCH),
        ];
        let kernel = ("causal_conv_taps_gradient", &[type_name(input.dtype())?][..]);
        launch(input.device(), kernel, grid_over_vectors(stretches * kernel_size, channels), &arguments)?;
        by_stretch.sum_over(&[0], false)?.transpose(0, 1)?.contiguous()
    }
}
