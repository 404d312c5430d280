//! A decoder's sublayers for a few tokens, as in decoding. Their time is that of reading the weights.
//!
//! The other operators are too small to share out on their own. So they are part of the matmuls' tasks: each task
//! normalises the input for itself, and then rotates or gates the outputs that it has computed.

mod attention;
mod linear;
mod mlp;

use std::ops::Range;

pub use self::attention::DecodeAttention;
pub use self::linear::{Linear, LowRank};
pub use self::mlp::DecodeMlp;
use crate::matrix::LINE;
use crate::rows::{Row, for_rows};
use crate::{Float, Matmul, Matrix, MatrixMut, RmsNorm, Threads};

/// `input + multiplier post_norm(sublayer(pre_norm(input)))`.
#[derive(Clone, Copy, Debug)]
pub struct Residual<'a> {
    /// `[tokens, hidden_size]`.
    pub input: Matrix<'a>,
    /// The norm of the sublayer's input.
    pub pre_norm: RmsNorm<'a>,
    /// The norm of its output.
    pub post_norm: Option<RmsNorm<'a>>,
    /// Multiplies what is added to the input.
    pub multiplier: f32,
    /// The type that the matmuls' inputs are rounded to.
    pub compute_type: Float,
}

impl Residual<'_> {
    fn tokens(&self) -> usize {
        self.input.shape()[0]
    }

    fn hidden_size(&self) -> usize {
        self.input.shape()[1]
    }

    /// A row for each token, as the input of a matmul.
    fn operand<'b>(&self, values: &'b [f32]) -> Matrix<'b> {
        let shape = [self.tokens(), values.len() / self.tokens()];
        Matrix::of(values, shape).rounded(self.compute_type).allowing_bf16_dot(self.input.allows_bf16_dot)
    }

    fn normed_input(&self) -> Vec<f32> {
        let mut normed = vec![0.0; self.tokens() * self.hidden_size()];
        self.pre_norm.forward(Threads::ONE, self.input, None, MatrixMut::of(&mut normed, self.input.shape()));
        normed
    }

    /// The outputs in this range of `layers`, which lie side by side, with a row for each token.
    fn project(&self, input: &[f32], layers: &[Linear], columns: Range<usize>) -> Vec<f32> {
        let shape = [self.tokens(), columns.len()];
        let mut outputs = vec![0.0; shape[0] * shape[1]];
        linear::write_columns(self.operand(input), layers, columns, MatrixMut::of(&mut outputs, shape));
        outputs
    }

    /// As many threads as the matmuls of these layers can use.
    fn threads_for(&self, threads: Threads, layers: &[Linear]) -> Threads {
        let cycles = |layer: &Linear| Matmul::cycles_for(self.tokens(), layer.weight.shape());
        threads.for_cycles(layers.iter().map(cycles).sum())
    }

    /// Ends the sublayer with its last linear layer.
    fn finish(&self, threads: Threads, features: &[f32], last: &Linear, output: MatrixMut) {
        let shape = self.input.shape();
        let features = self.operand(features);
        let mut branch = vec![0.0; shape[0] * shape[1]];
        let matmul_threads = self.threads_for(threads, std::slice::from_ref(last));
        share_columns(matmul_threads, MatrixMut::of(&mut branch, shape), LINE, |columns, branch| {
            last.write(features, columns, branch);
        });
        if let Some(post_norm) = &self.post_norm {
            let unnormed = branch.clone();
            post_norm.forward(threads, Matrix::of(&unnormed, shape), None, MatrixMut::of(&mut branch, shape));
        }
        for_rows(threads, [self.input, Matrix::of(&branch, shape)], [output], 0, |row| {
            let Row { inputs: [input, branch], outputs: [output], .. } = row;
            for ((output, input), branch) in output.iter_mut().zip(input).zip(branch) {
                *output = input + self.multiplier * branch;
            }
        });
    }
}

/// Gives each thread a range of `output`'s columns, in multiples of `step`.
fn share_columns(threads: Threads, mut output: MatrixMut, step: usize, work: impl Fn(Range<usize>, MatrixMut) + Sync) {
    let columns = output.shape()[1];
    let share = columns.div_ceil(threads.count).next_multiple_of(step);
    let tasks = (0..columns).step_by(share).map(|first| (first, output.take_columns(share)));
    threads.for_each(tasks, |(first, output), (): &mut ()| work(first..first + output.shape()[1], output));
}
