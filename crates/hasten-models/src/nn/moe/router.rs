//! The router of a mixture of experts.

use hasten::torch::{operator, without_autocast};
use hasten::{DType, Init, Parameter, Pass, Result, Tensor};

use super::{MoeConfig, RouterKind};
use crate::layer_builder::LayerBuilder;
use crate::nn::norm::unweighted_rms_norm;
use crate::projection::Projection;

/// Each token's experts and their weights, both `[tokens, top_k]`.
pub(super) struct Choices {
    pub(super) top_k_index: Tensor,
    pub(super) top_k_weights: Tensor,
}

pub(super) struct Router {
    proj: Projection,
    scales: Option<Scales>,
    top_k: usize,
    norm_topk_prob: bool,
}

struct Scales {
    scale: Parameter,
    per_expert_scale: Parameter,
    norm_eps: f64,
}

impl Router {
    pub(super) fn new(parent: &LayerBuilder, config: &MoeConfig, hidden_size: usize) -> Result<Self> {
        let &MoeConfig { num_experts, top_k, norm_topk_prob, .. } = config;
        let parent = parent.routing();
        let mut scales = None;
        let proj = match config.router {
            RouterKind::Gate => parent.router("gate", hidden_size, num_experts, false)?,
            RouterKind::Biased => parent.router("router", hidden_size, num_experts, true)?,
            RouterKind::Scaled { norm_eps } => {
                let builder = parent.child("router");
                scales = Some(Scales {
                    scale: builder.parameter("scale", &[hidden_size], Init::Constant(1.0))?,
                    per_expert_scale: builder.parameter("per_expert_scale", &[num_experts], Init::Constant(1.0))?,
                    norm_eps,
                });
                builder.projection("proj", hidden_size, num_experts, false)?
            }
        };
        Ok(Self { proj, scales, top_k, norm_topk_prob })
    }

    pub(super) fn forward(&self, pass: &Pass, hidden_states: &Tensor) -> Result<Choices> {
        let mut input = hidden_states.clone();
        if let Some(Scales { scale, norm_eps, .. }) = &self.scales {
            let [_, hidden_size] = input.dims()?;
            let scale = scale.fetch()?.scale((hidden_size as f64).sqrt().recip())?;
            input = unweighted_rms_norm(&input, *norm_eps)?.mul(&scale)?;
        }
        let logits = self.proj.forward(pass, &input)?;
        without_autocast(logits.device(), || self.choose(&logits.to_dtype(DType::F32)?))
    }

    fn choose(&self, logits: &Tensor) -> Result<Choices> {
        let top_k_index = operator!("aten::topk", logits.detach()?, self.top_k)?.remove(1);
        let mut top_k_weights = if self.norm_topk_prob {
            logits.gather(1, &top_k_index)?.softmax(1)?
        } else {
            logits.softmax(1)?.gather(1, &top_k_index)?
        };
        if let Some(Scales { per_expert_scale, .. }) = &self.scales {
            let by_token = operator!("aten::expand_as", per_expert_scale.fetch()?, logits)?.remove(0);
            top_k_weights = top_k_weights.mul(&by_token.gather(1, &top_k_index)?)?;
        }
        Ok(Choices { top_k_index, top_k_weights })
    }
}
