//! The gated MLP of a few tokens.

use super::{Linear, Residual, share_columns};
use crate::matrix::LINE;
use crate::{Gate, Matrix, MatrixMut, Threads};

/// `down_proj(f(gate) value)`.
#[derive(Clone, Copy, Debug)]
pub struct DecodeMlp<'a> {
    /// The layers whose outputs, side by side, are the gates and then the values.
    pub gate_up_proj: &'a [Linear<'a>],
    /// `f`.
    pub gate: Gate,
    /// The last layer.
    pub down_proj: Linear<'a>,
}

impl DecodeMlp<'_> {
    /// Computes the residual stream after the MLP.
    pub fn forward(&self, threads: Threads, residual: &Residual, output: MatrixMut) {
        let tokens = residual.tokens();
        let intermediate_size = self.down_proj.weight.shape()[1];
        let mut features = vec![0.0; tokens * intermediate_size];
        let all_features = MatrixMut::of(&mut features, [tokens, intermediate_size]);
        let matmul_threads = residual.threads_for(threads, self.gate_up_proj);
        share_columns(matmul_threads, all_features, LINE, |columns, features| {
            let input = residual.normed_input();
            let value_columns = intermediate_size + columns.start..intermediate_size + columns.end;
            let gates = residual.project(&input, self.gate_up_proj, columns);
            let values = residual.project(&input, self.gate_up_proj, value_columns);
            let shape = features.shape();
            self.gate.forward(Threads::ONE, [Matrix::of(&gates, shape), Matrix::of(&values, shape)], features);
        });
        residual.finish(threads, &features, &self.down_proj, output);
    }
}
