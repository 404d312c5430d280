//! The usual layers, with PyTorch's parameter names and starting values. A clone shares its parameters.
//!
//! Dropout has no parameters, and is [`Pass::dropout`](crate::Pass::dropout).

use crate::{Builder, Init, Parameter, Result, Tensor};

/// `y = x Wᵀ + b`, with `W` of shape `[outputs, inputs]`.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Parameter,
    bias: Option<Parameter>,
}

impl Linear {
    /// Makes `weight`, and `bias` if asked.
    pub fn new(builder: &Builder, inputs: usize, outputs: usize, bias: bool) -> Result<Self> {
        let init = Init::Uniform((inputs as f64).sqrt().recip());
        let weight = builder.parameter("weight", &[outputs, inputs], init)?;
        let bias = bias.then(|| builder.parameter("bias", &[outputs], init)).transpose()?;
        Ok(Self { weight, bias })
    }

    /// `W`.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// From `[.., inputs]` to `[.., outputs]`.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.linear(&self.weight.tensor(), self.bias.as_ref().map(Parameter::tensor).as_ref())
    }
}

/// A table with a row for each id.
#[derive(Clone, Debug)]
pub struct Embedding {
    weight: Parameter,
    padding: Option<usize>,
}

impl Embedding {
    /// Makes `weight`, of shape `[rows, width]`.
    pub fn new(builder: &Builder, rows: usize, width: usize) -> Result<Self> {
        Ok(Self { weight: builder.parameter("weight", &[rows, width], Init::Normal(1.0))?, padding: None })
    }

    /// Names a row that looking up gives no gradient.
    #[must_use]
    pub fn with_padding(self, padding: Option<usize>) -> Self {
        Self { padding, ..self }
    }

    /// The table.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// From ids `[..]` to `[.., width]`.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.weight.tensor().embedding(ids, self.padding)
    }
}

/// `y = w x / sqrt(mean(x²) + ε)` over the last dimension.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Parameter,
    epsilon: f64,
}

impl RmsNorm {
    /// Makes `weight`.
    pub fn new(builder: &Builder, width: usize, epsilon: f64) -> Result<Self> {
        Ok(Self { weight: builder.parameter("weight", &[width], Init::Constant(1.0))?, epsilon })
    }

    /// Keeps the shape `[.., width]`.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.rms_norm(&self.weight.tensor(), self.epsilon)
    }
}

/// `y = w (x - mean(x)) / sqrt(variance(x) + ε) + b` over the last dimension.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Parameter,
    bias: Parameter,
    epsilon: f64,
}

impl LayerNorm {
    /// Makes `weight` and `bias`.
    pub fn new(builder: &Builder, width: usize, epsilon: f64) -> Result<Self> {
        let weight = builder.parameter("weight", &[width], Init::Constant(1.0))?;
        Ok(Self { weight, bias: builder.parameter("bias", &[width], Init::Constant(0.0))?, epsilon })
    }

    /// Keeps the shape `[.., width]`.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.layer_norm(&self.weight.tensor(), &self.bias.tensor(), self.epsilon)
    }
}
