//! The gate of SwiGLU and its relatives: an activation of one operand, times another.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::rows::{Row, for_rows};
use crate::simd::{Isa, Lanes, vector_starts, with_simd};
use crate::{Matrix, MatrixMut, Threads};

/// The `f` of `f(gate) value`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// `max(x, 0)`.
    Relu,
    /// `x sigmoid(x)`.
    Silu,
    /// `x Φ(x)`.
    Gelu,
    /// GELU, approximated with tanh.
    GeluTanh,
}

impl Gate {
    /// Computes `f(gate) value`. `inputs` are the gate and the value.
    pub fn forward(self, threads: Threads, inputs: [Matrix; 2], output: MatrixMut) {
        for_rows(threads, inputs, [output], 0, |Row { inputs: [gates, values], outputs: [output], .. }| {
            with_simd!(|simd| for at in vector_starts(simd, output.len()) {
                let gate = Lanes::load(simd, gates, at);
                (gate * self.ratio_to_input(gate).0 * Lanes::load(simd, values, at)).store(output, at);
            });
        });
    }

    /// From the gate, the value and the output's gradient to the gradients of the first two.
    pub fn backward(self, threads: Threads, inputs: [Matrix; 3], gradients: [MatrixMut; 2]) {
        for_rows(threads, inputs, gradients, 0, |row| {
            let Row { inputs: [gates, values, grad_output], outputs: [grad_gates, grad_values], .. } = row;
            with_simd!(|simd| for at in vector_starts(simd, gates.len()) {
                let gate = Lanes::load(simd, gates, at);
                let grad_output = Lanes::load(simd, grad_output, at);
                let (ratio, derivative) = self.ratio_to_input(gate);
                (grad_output * Lanes::load(simd, values, at) * gate.mul_add(derivative, ratio)).store(grad_gates, at);
                (grad_output * gate * ratio).store(grad_values, at);
            });
        });
    }

    /// `f(x) / x`, and its derivative.
    #[inline(always)]
    pub(crate) fn ratio_to_input<S: Isa>(self, x: Lanes<S>) -> (Lanes<S>, Lanes<S>) {
        const SQRT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
        let zero = Lanes::splat(x.0, 0.0);
        let one = Lanes::splat(x.0, 1.0);
        match self {
            Self::Relu => (x.select_below(f32::MIN_POSITIVE, zero, one), zero),
            Self::Silu => sigmoid(x),
            Self::GeluTanh => {
                const COEFFICIENTS: [f32; 2] = [2.0 * SQRT_2_OVER_PI * 0.044_715, 2.0 * SQRT_2_OVER_PI];
                let (ratio, derivative) = sigmoid(x * (x * x).polynomial(COEFFICIENTS));
                (ratio, derivative * (x * x).polynomial([3.0 * COEFFICIENTS[0], COEFFICIENTS[1]]))
            }
            Self::Gelu => {
                // Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of erf.
                const COEFFICIENTS: [f32; 6] =
                    [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0];
                let gaussian = (x * x * -0.5).exp();
                let tail = (one / x.abs().polynomial([0.327_591_1 * FRAC_1_SQRT_2, 1.0])).polynomial(COEFFICIENTS)
                    * gaussian
                    * 0.5;
                (x.select_below(0.0, tail, one - tail), gaussian * (0.5 * SQRT_2_OVER_PI))
            }
        }
    }
}

/// The sigmoid, and its derivative.
#[inline(always)]
fn sigmoid<S: Isa>(x: Lanes<S>) -> (Lanes<S>, Lanes<S>) {
    let exp = (x.abs() * -1.0).exp();
    let larger = Lanes::splat(x.0, 1.0) / (exp + 1.0);
    let smaller = exp * larger;
    (x.select_below(0.0, smaller, larger), smaller * larger)
}
