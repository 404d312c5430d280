//! A depthwise causal convolution along the rows of each packed sequence, with its activation.

use std::ops::Range;

use crate::matrix::aligned_scratch;
use crate::simd::{Isa, Lanes, vector_starts, with_simd};
use crate::{Gate, Matrix, MatrixMut, Threads};

/// A task takes these channels through every token, so that the weights' gradients add up in one order.
const CHANNELS_PER_TASK: usize = 256;
/// How many rows ahead to prefetch.
const PREFETCH_ROWS: usize = 4;

/// `activation(bias + Σ taps[tap] input[token - lag])`, where the last tap has no lag.
#[derive(Clone, Copy, Debug)]
pub struct CausalConv<'a> {
    /// `[tokens, channels]`.
    pub input: Matrix<'a>,
    /// `[kernel_size, channels]`.
    pub taps: Matrix<'a>,
    /// One for each channel.
    pub bias: Option<&'a [f32]>,
    /// The sequences' lengths, which add up to the tokens.
    pub seq_lens: &'a [usize],
    /// The function of each result.
    pub activation: Option<Gate>,
}

/// Where a convolution's gradients go.
#[derive(Debug)]
pub struct CausalConvGradients<'a> {
    /// Shaped as the input.
    pub input: MatrixMut<'a>,
    /// Shaped as the taps.
    pub taps: MatrixMut<'a>,
    /// One row, which is written with or without a bias.
    pub bias: MatrixMut<'a>,
}

/// One task's channels.
struct Channels<'a> {
    conv: &'a CausalConv<'a>,
    input: Matrix<'a>,
    taps: Vec<f32>,
    bias: Vec<f32>,
}

#[derive(Default)]
struct Scratch {
    row: Vec<f32>,
    sums: Vec<f32>,
    /// The gradients before the activation for the last `kernel_size` tokens, as a ring.
    grad_sums: Vec<f32>,
}

impl CausalConv<'_> {
    /// Writes the output, which is shaped as the input.
    pub fn forward(&self, threads: Threads, mut output: MatrixMut) {
        assert_eq!(output.shape(), self.input.shape());
        let tasks = self.column_ranges().map(|columns| (output.take_columns(columns.len()), columns));
        self.threads(threads).for_each(tasks, |(mut output, columns), scratch| {
            let channels = self.channels(columns);
            with_simd!(|simd| channels.forward(simd, &mut output, scratch));
        });
    }

    /// Writes `gradients`. It computes the results before the activation again.
    pub fn backward(&self, threads: Threads, grad_output: Matrix, mut gradients: CausalConvGradients) {
        let shape @ [tokens, num_channels] = self.input.shape();
        assert!(grad_output.shape() == shape && gradients.input.shape() == shape);
        assert!(gradients.taps.shape() == self.taps.shape() && gradients.bias.shape() == [1, num_channels]);
        let tasks = self.column_ranges().map(|columns| {
            let input = gradients.input.take_columns(columns.len());
            let taps = gradients.taps.take_columns(columns.len());
            let bias = gradients.bias.take_columns(columns.len());
            (CausalConvGradients { input, taps, bias }, columns)
        });
        self.threads(threads).for_each(tasks, |(gradients, columns), scratch| {
            let grad_output = grad_output.part(0..tokens, columns.clone());
            let channels = self.channels(columns);
            with_simd!(|simd| channels.backward(simd, grad_output, gradients, scratch));
        });
    }

    fn kernel_size(&self) -> usize {
        self.taps.shape()[0]
    }

    fn threads(&self, threads: Threads) -> Threads {
        let [tokens, channels] = self.input.shape();
        threads.for_cycles(2 * tokens * channels)
    }

    fn column_ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let [tokens, channels] = self.input.shape();
        assert!(self.seq_lens.iter().sum::<usize>() == tokens && self.taps.shape()[1] == channels);
        (0..channels).step_by(CHANNELS_PER_TASK).map(move |first| first..channels.min(first + CHANNELS_PER_TASK))
    }

    fn channels(&self, columns: Range<usize>) -> Channels<'_> {
        Channels {
            conv: self,
            input: self.input.part(0..self.input.shape()[0], columns.clone()),
            taps: self.taps.part(0..self.kernel_size(), columns.clone()).to_floats().into_owned(),
            bias: match self.bias {
                Some(bias) => bias[columns].to_vec(),
                None => vec![0.0; columns.len()],
            },
        }
    }
}

impl Channels<'_> {
    /// Where the tap that looks this many tokens back lies among the taps.
    #[inline(always)]
    fn tap(&self, lag: usize) -> Range<usize> {
        let start = (self.conv.kernel_size() - 1 - lag) * self.bias.len();
        start..start + self.bias.len()
    }

    /// The result before the activation, for a token at this position of its sequence.
    #[inline(always)]
    fn convolve<S: Isa>(&self, simd: S, token: usize, position: usize, sums: &mut [f32], row: &mut Vec<f32>) {
        sums.copy_from_slice(&self.bias);
        for lag in 0..self.conv.kernel_size().min(position + 1) {
            add_products(simd, sums, &self.taps[self.tap(lag)], self.input.row(token - lag, row));
        }
    }

    #[inline(always)]
    fn forward<S: Isa>(&self, simd: S, output: &mut MatrixMut, scratch: &mut Scratch) {
        let sums = aligned_scratch(&mut scratch.sums, self.bias.len());
        let positions = self.conv.seq_lens.iter().flat_map(|&length| 0..length);
        for (token, position) in positions.enumerate() {
            self.input.prefetch_row(token + PREFETCH_ROWS);
            self.convolve(simd, token, position, sums, &mut scratch.row);
            if let Some(activation) = self.conv.activation {
                for at in vector_starts(simd, sums.len()) {
                    let sum = Lanes::load(simd, sums, at);
                    (sum * activation.ratio_to_input(sum).0).store(sums, at);
                }
            }
            output.set_row(token, sums);
        }
    }

    /// Goes from the last token to the first, because a token's gradient comes from those after it.
    #[inline(always)]
    fn backward<S: Isa>(
        &self,
        simd: S,
        grad_output: Matrix,
        mut gradients: CausalConvGradients,
        scratch: &mut Scratch,
    ) {
        let width = self.bias.len();
        let kernel_size = self.conv.kernel_size();
        let sums = aligned_scratch(&mut scratch.sums, width);
        let ring = aligned_scratch(&mut scratch.grad_sums, kernel_size * width);
        let mut grad_taps = vec![0.0; kernel_size * width];
        let mut grad_bias = vec![0.0; width];
        let mut token = self.input.shape()[0];
        for &length in self.conv.seq_lens.iter().rev() {
            for position in (0..length).rev() {
                token -= 1;
                self.input.prefetch_row(token.saturating_sub(kernel_size + PREFETCH_ROWS));
                grad_output.prefetch_row(token.saturating_sub(PREFETCH_ROWS));
                let grad_sums = &mut ring[token % kernel_size * width..][..width];
                grad_sums.copy_from_slice(grad_output.row(token, &mut scratch.row));
                if let Some(activation) = self.conv.activation {
                    self.convolve(simd, token, position, sums, &mut scratch.row);
                    for at in vector_starts(simd, width) {
                        let sum = Lanes::load(simd, sums, at);
                        let (ratio, derivative) = activation.ratio_to_input(sum);
                        (Lanes::load(simd, grad_sums, at) * sum.mul_add(derivative, ratio)).store(grad_sums, at);
                    }
                }
                for (sum, term) in grad_bias.iter_mut().zip(&*grad_sums) {
                    *sum += term;
                }
                for lag in 0..kernel_size.min(position + 1) {
                    let input = self.input.row(token - lag, &mut scratch.row);
                    add_products(simd, &mut grad_taps[self.tap(lag)], grad_sums, input);
                }
                sums.fill(0.0);
                for lag in 0..kernel_size.min(length - position) {
                    let grad_sums = &ring[(token + lag) % kernel_size * width..][..width];
                    add_products(simd, sums, &self.taps[self.tap(lag)], grad_sums);
                }
                gradients.input.set_row(token, sums);
            }
        }
        gradients.taps.set(&grad_taps);
        gradients.bias.set(&grad_bias);
    }
}

#[inline(always)]
fn add_products<S: Isa>(simd: S, sums: &mut [f32], first: &[f32], second: &[f32]) {
    for at in vector_starts(simd, sums.len()) {
        Lanes::load(simd, first, at)
            .mul_add(Lanes::load(simd, second, at), Lanes::load(simd, sums, at))
            .store(sums, at);
    }
}
