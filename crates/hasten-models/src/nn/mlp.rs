//! The gated MLP: `down_proj(act_fn(gate_proj(x)) * up_proj(x))`.
//!
//! Shazeer, 2020, "GLU Variants Improve Transformer".

use hasten::ops::sublayer::{FusedMlp, MlpArgs, ResidualArgs, fuse_mlp};
use hasten::ops::{Activation, GatedInput};
use hasten::{Pass, Result, Split, Tensor};

use super::Activations;
use crate::config_keys::read_activation;
use crate::json_config::JsonConfig;
use crate::layer_builder::LayerBuilder;
use crate::projection::Projection;

#[derive(Clone, Copy)]
pub(crate) struct MlpConfig {
    pub(crate) intermediate_size: usize,
    pub(crate) act_fn: Activation,
    pub(crate) bias: bool,
    /// The module's name, and its layers'.
    pub(crate) name: &'static str,
    pub(crate) input: MlpInput,
    pub(crate) down_proj: &'static str,
}

/// The names of the layers that read the MLP's input.
#[derive(Clone, Copy)]
pub(crate) enum MlpInput {
    Separate {
        gate_proj: &'static str,
        up_proj: &'static str,
    },
    /// One layer, whose outputs are the gates and then the values.
    Fused(&'static str),
}

impl MlpConfig {
    /// With Llama's names, and no bias.
    pub(crate) fn new(intermediate_size: usize, act_fn: Activation) -> Self {
        let input = MlpInput::Separate { gate_proj: "gate_proj", up_proj: "up_proj" };
        Self { intermediate_size, act_fn, bias: false, name: "mlp", input, down_proj: "down_proj" }
    }

    /// From Llama's keys.
    pub(crate) fn read(config: &JsonConfig) -> Result<Self> {
        let intermediate_size = config.required("intermediate_size", JsonConfig::size)?;
        let mlp = Self::new(intermediate_size, read_activation(config, "hidden_act", "silu")?);
        Ok(Self { bias: config.flag("mlp_bias")?.unwrap_or(false), ..mlp })
    }

    pub(super) fn activations(&self) -> Activations {
        Activations::new(4 * self.intermediate_size, 3 * self.intermediate_size)
    }
}

enum InputProjections {
    Separate { gate_proj: Projection, up_proj: Projection },
    Fused { gate_up_proj: Projection },
}

pub(super) struct Mlp {
    input: InputProjections,
    down_proj: Projection,
    act_fn: Activation,
    intermediate_size: usize,
}

impl Mlp {
    pub(super) fn new(parent: &LayerBuilder, config: &MlpConfig, hidden_size: usize) -> Result<Self> {
        let &MlpConfig { intermediate_size, act_fn, bias, .. } = config;
        let builder = parent.child(config.name);
        let colwise = builder.split(Split::Outputs);
        let input = match config.input {
            MlpInput::Separate { gate_proj, up_proj } => InputProjections::Separate {
                gate_proj: colwise.projection(gate_proj, hidden_size, intermediate_size, bias)?,
                up_proj: colwise.projection(up_proj, hidden_size, intermediate_size, bias)?,
            },
            MlpInput::Fused(name) => InputProjections::Fused {
                gate_up_proj: colwise.projection(name, hidden_size, 2 * intermediate_size, bias)?,
            },
        };
        let down_proj =
            builder.split(Split::Inputs).projection(config.down_proj, intermediate_size, hidden_size, bias)?;
        Ok(Self { input, down_proj, act_fn, intermediate_size })
    }

    pub(super) fn forward(&self, pass: &Pass, hidden_states: &Tensor) -> Result<Tensor> {
        let [gate, up] = match &self.input {
            InputProjections::Separate { gate_proj, up_proj } => {
                Projection::forward_together(pass, hidden_states, [gate_proj, up_proj])?
            }
            InputProjections::Fused { gate_up_proj } => {
                gate_up_proj.forward_fused(pass, hidden_states, [self.intermediate_size; 2])?
            }
        };
        self.down_proj.forward_gated(pass, GatedInput { activation: self.act_fn, gate: &gate, value: &up })
    }

    /// The MLP in its residual connection as one operation, if the device has that.
    pub(super) fn fuse(&self, residual: &ResidualArgs) -> Result<Option<FusedMlp>> {
        let layers: &[&Projection] = match &self.input {
            InputProjections::Separate { gate_proj, up_proj } => &[gate_proj, up_proj],
            InputProjections::Fused { gate_up_proj } => &[gate_up_proj],
        };
        let Some(gate_up_proj) = Projection::all_for_sublayer(layers)? else { return Ok(None) };
        let Some(down_proj) = self.down_proj.for_sublayer()? else { return Ok(None) };
        fuse_mlp(residual, &MlpArgs { gate_up_proj, activation: self.act_fn, down_proj })
    }
}
