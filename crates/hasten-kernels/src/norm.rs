//! RMSNorm (Zhang and Sennrich, 2019, "Root Mean Square Layer Normalization"), with the residual connection before it.

use std::borrow::Cow;

use crate::rows::{Row, for_rows};
use crate::simd::{Isa, Lanes, vector_starts, with_simd};
use crate::{Matrix, MatrixMut, Threads};

/// `y = (w + weight_offset) x / sqrt(mean(x²) + ε)` for each row.
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm<'a> {
    /// `w`, as one row.
    pub weight: Matrix<'a>,
    /// 1 for a weight that is stored less one.
    pub weight_offset: f32,
    /// `ε`.
    pub epsilon: f32,
}

impl RmsNorm<'_> {
    /// Computes `y`. `x` is the input, or with `added` its sum with the first matrix, which is written to the second.
    pub fn forward(&self, threads: Threads, input: Matrix, added: Option<(Matrix, MatrixMut)>, output: MatrixMut) {
        let weight = &self.full_weight(&input);
        let Some((branch, sum)) = added else {
            for_rows(threads, [input], [output], 0, |Row { inputs: [input], outputs: [output], .. }| {
                self.normalise(input, weight, output);
            });
            return;
        };
        let sum_type = sum.float;
        for_rows(threads, [input, branch], [sum, output], 0, |row| {
            let Row { inputs: [input, branch], outputs: [sum, output], .. } = row;
            with_simd!(|simd| for at in vector_starts(simd, input.len()) {
                (Lanes::load(simd, input, at) + Lanes::load(simd, branch, at)).store(sum, at);
            });
            sum_type.round(sum);
            self.normalise(sum, weight, output);
        });
    }

    /// From `x` and the gradient of `y`, writes that of `x` and returns that of `w`.
    ///
    /// Any `grad_sum`, which reached `x` another way, is added. Any `grad_branch` gets the result too.
    pub fn backward(
        &self,
        threads: Threads,
        sum: Matrix,
        grad_output: Matrix,
        grad_sum: Option<Matrix>,
        grad_input: MatrixMut,
        grad_branch: Option<MatrixMut>,
    ) -> Vec<f32> {
        match (grad_sum, grad_branch) {
            (None, None) => self.backward_over(threads, [sum, grad_output], [grad_input]),
            (None, Some(copy)) => self.backward_over(threads, [sum, grad_output], [grad_input, copy]),
            (Some(added), None) => self.backward_over(threads, [sum, grad_output, added], [grad_input]),
            (Some(added), Some(copy)) => self.backward_over(threads, [sum, grad_output, added], [grad_input, copy]),
        }
    }

    fn backward_over<const N: usize, const M: usize>(
        &self,
        threads: Threads,
        inputs: [Matrix; N],
        outputs: [MatrixMut; M],
    ) -> Vec<f32> {
        let weight = &self.full_weight(&inputs[0]);
        for_rows(threads, inputs, outputs, weight.len(), |Row { inputs, mut outputs, sums, .. }| {
            let (grad_input, copies) = outputs.split_first_mut().expect("there is an output");
            self.backward_row([inputs[0], inputs[1]], inputs.get(2).copied(), weight, grad_input, sums);
            for copy in copies {
                copy.copy_from_slice(grad_input);
            }
        })
    }

    fn full_weight(&self, input: &Matrix) -> Cow<'_, [f32]> {
        assert_eq!(self.weight.shape(), [1, input.shape()[1]]);
        let mut weights = self.weight.to_floats();
        if self.weight_offset != 0.0 {
            for weight in weights.to_mut() {
                *weight += self.weight_offset;
            }
        }
        weights
    }

    fn normalise(&self, input: &[f32], weight: &[f32], output: &mut [f32]) {
        with_simd!(|simd| {
            let inverse_rms = self.inverse_rms(simd, input);
            for at in vector_starts(simd, input.len()) {
                (Lanes::load(simd, input, at) * inverse_rms * Lanes::load(simd, weight, at)).store(output, at);
            }
        });
    }

    fn backward_row(
        &self,
        [input, grad_output]: [&[f32]; 2],
        grad_sum: Option<&[f32]>,
        weight: &[f32],
        grad_input: &mut [f32],
        grad_weight: &mut [f32],
    ) {
        with_simd!(|simd| {
            let inverse_rms = self.inverse_rms(simd, input);
            let mut projection = Lanes::splat(simd, 0.0);
            for at in vector_starts(simd, input.len()) {
                let term = Lanes::load(simd, input, at) * inverse_rms * Lanes::load(simd, grad_output, at);
                (Lanes::load(simd, grad_weight, at) + term).store(grad_weight, at);
                projection = term.mul_add(Lanes::load(simd, weight, at), projection);
            }
            let projection = projection.sum() * inverse_rms / input.len() as f32;
            for at in vector_starts(simd, input.len()) {
                let direct = Lanes::load(simd, grad_output, at) * Lanes::load(simd, weight, at);
                let mut gradient = (direct - Lanes::load(simd, input, at) * projection) * inverse_rms;
                if let Some(grad_sum) = grad_sum {
                    gradient = gradient + Lanes::load(simd, grad_sum, at);
                }
                gradient.store(grad_input, at);
            }
        });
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
