//! Activation functions, alone and as gates.

use crate::{Result, Tensor, kernels};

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

/// `activation(gate) value`, not yet computed, as the input of a linear layer.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the formula names them")]
pub struct GatedInput<'a> {
    pub activation: Activation,
    pub gate: &'a Tensor,
    pub value: &'a Tensor,
}

impl GatedInput<'_> {
    /// As [`Activation::gate`].
    pub fn compute(self) -> Result<Tensor> {
        self.activation.gate(self.gate, self.value)
    }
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

    /// `f(gate) value`, as in SwiGLU. Where the device has a kernel this is one pass, and keeps no `f(gate)` for backward.
    pub fn gate(self, gate: &Tensor, value: &Tensor) -> Result<Tensor> {
        if let Some(output) = kernels::of(gate.device()).gate(self, gate, value)? {
            return Ok(output);
        }
        self.forward(gate)?.mul(value)
    }
}
