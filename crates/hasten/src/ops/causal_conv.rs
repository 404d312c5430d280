//! The short depthwise convolution of recurrent and hybrid models, within each sequence of a packed batch.

use hasten_torch::operator;

use super::Activation;
use super::graph::recomputed;
use crate::{DType, Device, Result, Tensor, bug, kernels};

/// `activation(conv1d(input) + bias)` for each channel by itself, as PyTorch's `Conv1d` with `kernel_size - 1` zeros
/// before each sequence.
///
/// `input` is `[tokens, channels]`, and `weight` is `[channels, kernel_size]` with the current token's tap last. The
/// arithmetic is in 32 bits, and the result has the input's shape and type. Rows beyond the sequences are padding:
/// they are not read, and their results are zeros. Backward keeps only the input.
pub fn causal_conv1d(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    seq_lens: &[usize],
    activation: Option<Activation>,
) -> Result<Tensor> {
    let [rows, channels] = input.dims()?;
    let [weight_channels, kernel_size] = weight.dims()?;
    if weight_channels != channels || kernel_size == 0 || bias.is_some_and(|bias| bias.shape() != [channels]) {
        bug!("a convolution of {channels} channels got the weight {weight:?} and the bias {bias:?}");
    }
    let tokens: usize = seq_lens.iter().sum();
    if tokens > rows {
        bug!("a convolution got {rows} tokens, but the sequences' lengths add up to {tokens}");
    }
    if let Some(output) = kernels::of(input.device()).causal_conv1d(input, weight, bias, seq_lens, activation)? {
        return Ok(output);
    }

    let is_hidden = hidden_taps(seq_lens, rows, kernel_size, input.device())?;
    let inputs: Vec<_> = [input, weight].into_iter().chain(bias).collect();
    recomputed(&inputs, move |inputs| {
        let input = &inputs[0];
        let padded = operator!("aten::constant_pad_nd", input, [0, 0, kernel_size - 1, 0])?.remove(0);
        let taps = inputs[1].to_dtype(DType::F32)?.transpose(0, 1)?.contiguous()?;
        let mut sum = match inputs.get(2) {
            Some(bias) => bias.to_dtype(DType::F32)?,
            None => Tensor::full(&[channels], 0.0, DType::F32, input.device())?,
        };
        for (tap, is_hidden) in is_hidden.iter().enumerate() {
            let shifted = padded.narrow(0, tap, rows)?.masked_fill(is_hidden, 0.0)?;
            sum = sum.addcmul(&shifted.to_dtype(DType::F32)?, &taps.narrow(0, tap, 1)?, 1.0)?;
        }
        if let Some(activation) = activation {
            sum = activation.forward(&sum)?;
        }
        if tokens < rows {
            // The last tap is hidden from the padding alone.
            sum = sum.masked_fill(&is_hidden[kernel_size - 1], 0.0)?;
        }
        sum.to_dtype(input.dtype())
    })
}

/// For each tap, a `[rows, 1]` mask of the rows for which it would read outside their sequence.
fn hidden_taps(seq_lens: &[usize], rows: usize, kernel_size: usize, device: Device) -> Result<Vec<Tensor>> {
    let mut is_hidden = Vec::with_capacity(kernel_size * rows);
    for tap in 0..kernel_size {
        let lag = kernel_size - 1 - tap;
        for &length in seq_lens {
            is_hidden.extend((0..length).map(|position| u8::from(position < lag)));
        }
        is_hidden.resize((tap + 1) * rows, 1);
    }
    let is_hidden = Tensor::from_bytes(&is_hidden, &[kernel_size * rows, 1], DType::BOOL, device)?;
    is_hidden.split(&vec![rows; kernel_size], 0)
}
