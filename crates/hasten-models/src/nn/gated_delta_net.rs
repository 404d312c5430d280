//! Gated DeltaNet: a linear attention, whose state has a fixed size.
//!
//! Yang et al., 2024, "Gated Delta Networks: Improving Mamba2 with Delta Rule".

use hasten::layers::RmsNorm;
use hasten::ops::{Activation, GatedDelta};
use hasten::torch::{operator, without_autocast};
use hasten::{DType, Init, Parameter, Pass, Result, Tensor};

use super::Activations;
use super::attention::to_heads;
use super::short_conv::CausalConv1d;
use crate::layer_builder::LayerBuilder;
use crate::projection::Projection;
use crate::recurrence::Recurrence;

#[derive(Clone, Copy)]
pub(crate) struct GatedDeltaNetConfig {
    pub(crate) num_k_heads: usize,
    pub(crate) num_v_heads: usize,
    pub(crate) head_k_dim: usize,
    pub(crate) head_v_dim: usize,
    pub(crate) conv_kernel_size: usize,
}

impl GatedDeltaNetConfig {
    fn key_dim(&self) -> usize {
        self.num_k_heads * self.head_k_dim
    }

    fn value_dim(&self) -> usize {
        self.num_v_heads * self.head_v_dim
    }

    fn conv_dim(&self) -> usize {
        2 * self.key_dim() + self.value_dim()
    }

    /// The floats that generation keeps for a sequence.
    pub(super) fn state_size(&self) -> usize {
        self.value_dim()
            .saturating_mul(self.head_k_dim)
            .saturating_add(self.conv_dim().saturating_mul(self.conv_kernel_size))
    }

    pub(super) fn activations(&self) -> Activations {
        Activations::new(4 * self.conv_dim() + 6 * self.value_dim(), 2 * self.conv_dim() + 4 * self.value_dim())
    }
}

pub(super) struct GatedDeltaNet {
    config: GatedDeltaNetConfig,
    layer_idx: usize,
    in_proj_qkv: Projection,
    /// The output's gate.
    in_proj_z: Projection,
    /// How strongly a token writes to the state.
    in_proj_b: Projection,
    /// How fast the state decays.
    in_proj_a: Projection,
    conv1d: CausalConv1d,
    dt_bias: Parameter,
    a_log: Parameter,
    norm: RmsNorm,
    out_proj: Projection,
}

impl GatedDeltaNet {
    pub(super) fn new(
        builder: &LayerBuilder,
        config: GatedDeltaNetConfig,
        layer_idx: usize,
        hidden_size: usize,
        norm_eps: f64,
    ) -> Result<Self> {
        let num_v_heads = config.num_v_heads;
        Ok(Self {
            config,
            layer_idx,
            in_proj_qkv: builder.projection("in_proj_qkv", hidden_size, config.conv_dim(), false)?,
            in_proj_z: builder.projection("in_proj_z", hidden_size, config.value_dim(), false)?,
            in_proj_b: builder.projection("in_proj_b", hidden_size, num_v_heads, false)?,
            in_proj_a: builder.projection("in_proj_a", hidden_size, num_v_heads, false)?,
            conv1d: CausalConv1d::new(
                &builder.child("conv1d"),
                layer_idx,
                config.conv_dim(),
                config.conv_kernel_size,
                false,
            )?,
            dt_bias: builder.parameter("dt_bias", &[num_v_heads], Init::Constant(1.0))?,
            a_log: builder.parameter("A_log", &[num_v_heads], Init::Constant(0.0))?,
            norm: builder.rms_norm("norm", config.head_v_dim, norm_eps)?,
            out_proj: builder.projection("out_proj", config.value_dim(), hidden_size, false)?,
        })
    }

    pub(super) fn forward(&self, pass: &Pass, hidden_states: &Tensor, recurrence: &Recurrence) -> Result<Tensor> {
        let config = &self.config;
        let projections = [&self.in_proj_qkv, &self.in_proj_z, &self.in_proj_b, &self.in_proj_a];
        let [qkv, z, b, a] = Projection::forward_together(pass, hidden_states, projections)?;
        let qkv = self.conv1d.forward(&qkv, Some(Activation::Silu), recurrence)?;
        let qkv = qkv.split(&[config.key_dim(), config.key_dim(), config.value_dim()], 1)?;

        let inputs = GatedDelta {
            query: &to_heads(&qkv[0], config.head_k_dim)?,
            key: &to_heads(&qkv[1], config.head_k_dim)?,
            value: &to_heads(&qkv[2], config.head_v_dim)?,
            log_decay: &self.log_decay(&a)?,
            beta: &b.sigmoid()?,
        };
        let output = recurrence.gated_delta_rule(self.layer_idx, &inputs)?;

        let normed = self.norm.forward(&output)?.flatten(1, 2)?.to_dtype(z.dtype())?;
        self.out_proj.forward(pass, &Activation::Silu.gate(&z, &normed)?)
    }

    /// `-exp(A_log) * softplus(a + dt_bias)`, in 32 bits.
    fn log_decay(&self, a: &Tensor) -> Result<Tensor> {
        without_autocast(a.device(), || {
            let rate = self.a_log.fetch()?.to_dtype(DType::F32)?.exp()?.scale(-1.0)?;
            let shifted = a.to_dtype(DType::F32)?.add(&self.dt_bias.fetch()?)?;
            operator!("aten::softplus", shifted)?.remove(0).mul(&rate)
        })
    }
}
