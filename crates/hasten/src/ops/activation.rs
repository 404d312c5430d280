//! Activation functions, alone and as gates.

use hasten_kernels::Gate;

use super::host::{Operand, empty_like, node, run, takes};
use crate::{Result, Tensor};

/// A function of each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// [`Tensor::relu`].
    Relu,
    /// [`Tensor::silu`].
    Silu,
    /// [`Tensor::gelu`].
    Gelu,
    /// [`Tensor::gelu_tanh`].
    GeluTanh,
}

impl Activation {
    /// `f(input)`.
    pub fn forward(self, input: &Tensor) -> Result<Tensor> {
        match self {
            Self::Relu => input.relu(),
            Self::Silu => input.silu(),
            Self::Gelu => input.gelu(),
            Self::GeluTanh => input.gelu_tanh(),
        }
    }

    /// `f(gate) value`. On a CPU it is one pass, and keeps no `f(gate)` for backward.
    pub fn gate(self, gate: &Tensor, value: &Tensor) -> Result<Tensor> {
        if !takes([gate, value]) || gate.shape() != value.shape() || gate.dtype() != value.dtype() {
            return self.forward(gate)?.mul(value);
        }
        let kernel = match self {
            Self::Relu => Gate::Relu,
            Self::Silu => Gate::Silu,
            Self::Gelu => Gate::Gelu,
            Self::GeluTanh => Gate::GeluTanh,
        };
        let output = empty_like(gate)?;
        run(
            [&Operand::rows(gate)?, &Operand::rows(value)?],
            [&Operand::rows(&output)?],
            |threads, inputs, [output]| {
                kernel.forward(threads, inputs, output);
            },
        )?;
        node(&[gate, value], output, [gate, value], move |[gate, value], upstream| {
            let (of_gate, of_value) = (empty_like(&gate)?, empty_like(&value)?);
            run(
                [&Operand::rows(&gate)?, &Operand::rows(&value)?, &Operand::rows(&upstream)?],
                [&Operand::rows(&of_gate)?, &Operand::rows(&of_value)?],
                |threads, inputs, gradients| kernel.backward(threads, inputs, gradients),
            )?;
            Ok(vec![Some(of_gate), Some(of_value)])
        })
    }
}
