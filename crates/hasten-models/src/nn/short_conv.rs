//! A short causal convolution of each channel by itself, and LFM2's gated one, which takes the place of attention.

use hasten::ops::Activation;
use hasten::{Init, Parameter, Pass, Result, Tensor};

use super::Activations;
use crate::layer_builder::LayerBuilder;
use crate::projection::Projection;
use crate::recurrence::Recurrence;

/// PyTorch's `Conv1d` with a group for each channel.
pub(super) struct CausalConv1d {
    layer_idx: usize,
    weight: Parameter,
    bias: Option<Parameter>,
}

impl CausalConv1d {
    pub(super) fn new(
        builder: &LayerBuilder,
        layer_idx: usize,
        channels: usize,
        kernel_size: usize,
        bias: bool,
    ) -> Result<Self> {
        let init = Init::Uniform((kernel_size as f64).sqrt().recip());
        let weight = builder.parameter("weight", &[channels, 1, kernel_size], init)?;
        let bias = if bias { Some(builder.parameter("bias", &[channels], init)?) } else { None };
        Ok(Self { layer_idx, weight, bias })
    }

    /// Keeps the shape `[tokens, channels]`.
    pub(super) fn forward(
        &self,
        input: &Tensor,
        activation: Option<Activation>,
        recurrence: &Recurrence,
    ) -> Result<Tensor> {
        let weight = self.weight.fetch()?.flatten(1, 2)?;
        let bias = self.bias.as_ref().map(Parameter::fetch).transpose()?;
        recurrence.conv1d(self.layer_idx, input, &weight, bias.as_ref(), activation)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ShortConvConfig {
    pub(crate) kernel_size: usize,
    pub(crate) bias: bool,
}

impl ShortConvConfig {
    pub(super) fn activations(hidden_size: usize) -> Activations {
        Activations::new(7 * hidden_size, 6 * hidden_size)
    }
}

/// `out_proj(C * conv(B * x))`, where `in_proj` gives `B`, `C` and `x`.
pub(super) struct ShortConv {
    conv: CausalConv1d,
    in_proj: Projection,
    out_proj: Projection,
}

impl ShortConv {
    pub(super) fn new(
        builder: &LayerBuilder,
        config: ShortConvConfig,
        layer_idx: usize,
        hidden_size: usize,
    ) -> Result<Self> {
        let ShortConvConfig { kernel_size, bias } = config;
        Ok(Self {
            conv: CausalConv1d::new(&builder.child("conv"), layer_idx, hidden_size, kernel_size, bias)?,
            in_proj: builder.projection("in_proj", hidden_size, 3 * hidden_size, bias)?,
            out_proj: builder.projection("out_proj", hidden_size, hidden_size, bias)?,
        })
    }

    pub(super) fn forward(&self, pass: &Pass, hidden_states: &Tensor, recurrence: &Recurrence) -> Result<Tensor> {
        let [_, hidden_size] = hidden_states.dims()?;
        let [input_gate, output_gate, x] = self.in_proj.forward_fused(pass, hidden_states, [hidden_size; 3])?;
        let convolved = self.conv.forward(&input_gate.mul(&x)?, None, recurrence)?;
        self.out_proj.forward(pass, &output_gate.mul(&convolved)?)
    }
}
