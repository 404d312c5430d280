//! An activation of one operand, times another.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::rows::{Row, for_rows};
use crate::simd::{Isa, Lanes, steps, with_simd};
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
    /// From the gate and the value.
    pub fn forward(self, threads: Threads, inputs: [Matrix; 2], output: MatrixMut) {
        for_rows(threads, (inputs, [output]), 0, |Row { inputs: [gates, values], outputs: [output], .. }| {
            with_simd!(|simd| for at in steps(simd, output.len()) {
                let gate = Lanes::load(simd, gates, at);
                (gate * self.opening(gate).0 * Lanes::load(simd, values, at)).store(output, at);
            });
        });
    }

    /// From the gate, the value and the output's gradient to the gradients of the first two.
    pub fn backward(self, threads: Threads, inputs: [Matrix; 3], gradients: [MatrixMut; 2]) {
        for_rows(threads, (inputs, gradients), 0, |row| {
            let Row { inputs: [gates, values, upstream], outputs: [of_gates, of_values], .. } = row;
            with_simd!(|simd| for at in steps(simd, gates.len()) {
                let (gate, upstream) = (Lanes::load(simd, gates, at), Lanes::load(simd, upstream, at));
                let (opening, slope) = self.opening(gate);
                (upstream * Lanes::load(simd, values, at) * gate.mul_add(slope, opening)).store(of_gates, at);
                (upstream * gate * opening).store(of_values, at);
            });
        });
    }

    /// `f(x) / x`, and its derivative.
    #[inline(always)]
    fn opening<S: Isa>(self, x: Lanes<S>) -> (Lanes<S>, Lanes<S>) {
        const SQRT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
        let (zero, one) = (Lanes::splat(x.0, 0.0), Lanes::splat(x.0, 1.0));
        match self {
            Self::Relu => (x.select_below(f32::MIN_POSITIVE, zero, one), zero),
            Self::Silu => sigmoid(x),
            Self::GeluTanh => {
                const TERMS: [f32; 2] = [2.0 * SQRT_2_OVER_PI * 0.044_715, 2.0 * SQRT_2_OVER_PI];
                let (opening, slope) = sigmoid(x * (x * x).polynomial(TERMS));
                (opening, slope * (x * x).polynomial([3.0 * TERMS[0], TERMS[1]]))
            }
            Self::Gelu => {
                // Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of erf.
                const TERMS: [f32; 6] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0];
                let bell = (x * x * -0.5).exp();
                let tail =
                    (one / x.abs().polynomial([0.327_591_1 * FRAC_1_SQRT_2, 1.0])).polynomial(TERMS) * bell * 0.5;
                (x.select_below(0.0, tail, one - tail), bell * (0.5 * SQRT_2_OVER_PI))
            }
        }
    }
}

/// With its derivative.
#[inline(always)]
fn sigmoid<S: Isa>(x: Lanes<S>) -> (Lanes<S>, Lanes<S>) {
    let odds = (x.abs() * -1.0).exp();
    let larger = Lanes::splat(x.0, 1.0) / (odds + 1.0);
    let smaller = odds * larger;
    (x.select_below(0.0, smaller, larger), smaller * larger)
}
