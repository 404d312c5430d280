//! The experts of a mixture, whose weights are stacked as transformers stacks them.

use hasten::ops::{ExpertInput, Routing};
use hasten::torch::operator;
use hasten::{Init, Parameter, Pass, Result, Tensor};

use super::router::Choices;
use super::{ExpertsKind, MoeConfig};
use crate::layer_builder::LayerBuilder;
use crate::projection::ExpertProjection;

pub(super) struct Experts {
    gate_up_proj: ExpertProjection,
    down_proj: ExpertProjection,
    gate_up_proj_bias: Option<Parameter>,
    down_proj_bias: Option<Parameter>,
    kind: ExpertsKind,
    count: usize,
    intermediate_size: usize,
}

impl Experts {
    pub(super) fn new(builder: &LayerBuilder, config: &MoeConfig, hidden_size: usize) -> Result<Self> {
        let &MoeConfig { num_experts, intermediate_size, experts: kind, .. } = config;
        let is_clamped = matches!(kind, ExpertsKind::ClampedSwiglu { .. });
        let [gate_up_proj, down_proj] =
            builder.expert_projections(num_experts, hidden_size, intermediate_size, is_clamped)?;
        let mut experts = Self {
            gate_up_proj,
            down_proj,
            gate_up_proj_bias: None,
            down_proj_bias: None,
            kind,
            count: num_experts,
            intermediate_size,
        };
        if is_clamped {
            let bias = |name, features| builder.parameter(name, &[num_experts, features], Init::Constant(0.0));
            experts.gate_up_proj_bias = Some(bias("gate_up_proj_bias", 2 * intermediate_size)?);
            experts.down_proj_bias = Some(bias("down_proj_bias", hidden_size)?);
        }
        Ok(experts)
    }

    pub(super) fn forward(&self, pass: &Pass, hidden_states: &Tensor, choices: &Choices) -> Result<Tensor> {
        let routing = Routing::new(&choices.top_k_index, self.count)?;
        let mut gate_up = self.gate_up_proj.forward(pass, ExpertInput::Tokens(hidden_states), &routing)?;
        let dtype = gate_up.dtype();
        if let Some(bias) = &self.gate_up_proj_bias {
            gate_up = gate_up.add(&routing.rows_by_slot(&bias.fetch()?.to_dtype(dtype)?)?)?;
        }

        // Weighing the input of `down_proj`, and not its output, spares backward a row of hidden states for each slot.
        let weights = routing.weights_by_slot(&choices.top_k_weights)?.to_dtype(dtype)?;
        let intermediate = self.gate(&gate_up)?.mul(&weights)?;
        let output = routing.combine(&self.down_proj.forward(pass, ExpertInput::Slots(&intermediate), &routing)?)?;
        match &self.down_proj_bias {
            Some(bias) => {
                output.add(&self.weights_by_expert(choices)?.to_dtype(dtype)?.matmul(&bias.fetch()?.to_dtype(dtype)?)?)
            }
            None => Ok(output),
        }
    }

    fn gate(&self, gate_up: &Tensor) -> Result<Tensor> {
        match self.kind {
            ExpertsKind::Gated(act_fn) => {
                let halves = gate_up.split(&[self.intermediate_size; 2], 1)?;
                act_fn.gate(&halves[0], &halves[1])
            }
            ExpertsKind::ClampedSwiglu { alpha, limit } => {
                let pairs = operator!("aten::unbind.int", gate_up.unflatten(1, &[self.intermediate_size, 2])?, 2_i64)?;
                let gate = operator!("aten::clamp_max", pairs[0], limit)?.remove(0);
                let up = operator!("aten::clamp", pairs[1], -limit, limit)?.remove(0);
                gate.mul(&gate.scale(alpha)?.sigmoid()?)?.mul(&up.add_scalar(1.0)?)
            }
        }
    }

    /// `[tokens, num_experts]`, with zeros for the experts that a token did not choose.
    fn weights_by_expert(&self, Choices { top_k_index, top_k_weights }: &Choices) -> Result<Tensor> {
        let [tokens, _] = top_k_index.dims()?;
        let zeros = Tensor::full(&[tokens, self.count], 0.0, top_k_weights.dtype(), top_k_weights.device())?;
        Ok(operator!("aten::scatter.src", zeros, 1_i64, top_k_index, top_k_weights)?.remove(0))
    }
}
