//! RMSNorm (Zhang and Sennrich, 2019, "Root Mean Square Layer Normalization").

use crate::rows::{Row, for_rows};
use crate::simd::{Isa, Lanes, vector_starts, with_simd};
use crate::{Matrix, MatrixMut, Threads};

/// `y = w x / sqrt(mean(x²) + ε)` for each row.
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm<'a> {
    /// `w`, as one row.
    pub weight: Matrix<'a>,
    /// `ε`.
    pub epsilon: f32,
}

impl RmsNorm<'_> {
    /// Computes `y`.
    pub fn forward(&self, threads: Threads, input: Matrix, output: MatrixMut) {
        assert_eq!(self.weight.shape(), [1, input.shape()[1]]);
        let mut scratch = Vec::new();
        let weight = self.weight.row(0, &mut scratch);
        for_rows(threads, [input], [output], 0, |Row { inputs: [input], outputs: [output], .. }| {
            with_simd!(|simd| {
                let inverse_rms = self.inverse_rms(simd, input);
                for at in vector_starts(simd, input.len()) {
                    (Lanes::load(simd, input, at) * inverse_rms * Lanes::load(simd, weight, at)).store(output, at);
                }
            });
        });
    }

    /// From `x` and the gradient of `y`, writes that of `x` and returns that of `w`.
    pub fn backward(&self, threads: Threads, input: Matrix, grad_output: Matrix, grad_input: MatrixMut) -> Vec<f32> {
        assert_eq!(self.weight.shape(), [1, input.shape()[1]]);
        let mut scratch = Vec::new();
        let weight = self.weight.row(0, &mut scratch);
        for_rows(threads, [input, grad_output], [grad_input], weight.len(), |row| {
            let Row { inputs: [input, grad_output], outputs: [grad_input], sums, .. } = row;
            with_simd!(|simd| {
                let inverse_rms = self.inverse_rms(simd, input);
                let mut projection = Lanes::splat(simd, 0.0);
                for at in vector_starts(simd, input.len()) {
                    let grad_weight = Lanes::load(simd, input, at) * inverse_rms * Lanes::load(simd, grad_output, at);
                    (Lanes::load(simd, sums, at) + grad_weight).store(sums, at);
                    projection = grad_weight.mul_add(Lanes::load(simd, weight, at), projection);
                }
                let projection = projection.sum() * inverse_rms / input.len() as f32;
                for at in vector_starts(simd, input.len()) {
                    let direct = Lanes::load(simd, grad_output, at) * Lanes::load(simd, weight, at);
                    ((direct - Lanes::load(simd, input, at) * projection) * inverse_rms).store(grad_input, at);
                }
            });
        })
    }

    #[inline(always)]
    fn inverse_rms<S: Isa>(&self, simd: S, input: &[f32]) -> f32 {
        let mut squares = Lanes::splat(simd, 0.0);
        for at in vector_starts(simd, input.len()) {
            let value = Lanes::load(simd, input, at);
            squares = value.mul_add(value, squares);
        }
        (squares.sum() / input.len() as f32 + self.epsilon).sqrt().recip()
    }
}
