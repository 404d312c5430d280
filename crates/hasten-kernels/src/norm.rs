//! The root-mean-square norm.

use crate::rows::{Row, for_rows};
use crate::simd::{Isa, Lanes, steps, with_simd};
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
        for_rows(threads, ([input], [output]), 0, |Row { inputs: [input], outputs: [output], .. }| {
            with_simd!(|simd| {
                let factor = self.factor(simd, input);
                for at in steps(simd, input.len()) {
                    (Lanes::load(simd, input, at) * factor * Lanes::load(simd, weight, at)).store(output, at);
                }
            });
        });
    }

    /// From `x` and the gradient of `y`, writes that of `x` and returns that of `w`.
    pub fn backward(&self, threads: Threads, [input, upstream]: [Matrix; 2], gradient: MatrixMut) -> Vec<f32> {
        assert_eq!(self.weight.shape(), [1, input.shape()[1]]);
        let mut scratch = Vec::new();
        let weight = self.weight.row(0, &mut scratch);
        for_rows(threads, ([input, upstream], [gradient]), weight.len(), |row| {
            let Row { inputs: [input, upstream], outputs: [gradient], sums, .. } = row;
            with_simd!(|simd| {
                let (factor, mut along) = (self.factor(simd, input), Lanes::splat(simd, 0.0));
                for at in steps(simd, input.len()) {
                    let of_weight = Lanes::load(simd, input, at) * factor * Lanes::load(simd, upstream, at);
                    (Lanes::load(simd, sums, at) + of_weight).store(sums, at);
                    along = of_weight.mul_add(Lanes::load(simd, weight, at), along);
                }
                let along = along.sum() * factor / input.len() as f32;
                for at in steps(simd, input.len()) {
                    let direct = Lanes::load(simd, upstream, at) * Lanes::load(simd, weight, at);
                    ((direct - Lanes::load(simd, input, at) * along) * factor).store(gradient, at);
                }
            });
        })
    }

    #[inline(always)]
    fn factor<S: Isa>(&self, simd: S, input: &[f32]) -> f32 {
        let mut squares = Lanes::splat(simd, 0.0);
        for at in steps(simd, input.len()) {
            let value = Lanes::load(simd, input, at);
            squares = value.mul_add(value, squares);
        }
        (squares.sum() / input.len() as f32 + self.epsilon).sqrt().recip()
    }
}
