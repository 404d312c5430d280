//! A mixture of experts: a router chooses a few MLPs for each token, and weighs their outputs.
//!
//! Shazeer et al., 2017, "Outrageously Large Neural Networks: The Sparsely-Gated Mixture-of-Experts Layer".
//!
//! There is no loss that balances the experts. It is a statistic of the micro-batch, so it would make the result depend
//! on how the work is split.

mod experts;
mod router;

use hasten::ops::Activation;
use hasten::{Pass, Result, Tensor};

use self::experts::Experts;
use self::router::Router;
use super::mlp::Mlp;
use super::{Activations, MlpConfig};
use crate::json_config::JsonConfig;
use crate::layer_builder::LayerBuilder;
use crate::projection::Projection;

#[derive(Clone, Copy)]
pub(crate) struct MoeConfig {
    pub(crate) num_experts: usize,
    pub(crate) top_k: usize,
    /// Of each expert.
    pub(crate) intermediate_size: usize,
    pub(crate) experts: ExpertsKind,
    pub(crate) router: RouterKind,
    /// Whether a token's weights add up to one over its chosen experts, and not over all.
    pub(crate) norm_topk_prob: bool,
    /// An expert that every token goes through, behind a gate of its own.
    pub(crate) shared_expert: Option<MlpConfig>,
}

#[derive(Clone, Copy)]
pub(crate) enum ExpertsKind {
    /// `act_fn(gate) * up`, with no bias.
    Gated(Activation),
    /// gpt-oss's: transposed weights with biases, gates and values in turn, and both clamped to `limit`.
    ClampedSwiglu { alpha: f64, limit: f64 },
}

#[derive(Clone, Copy)]
pub(crate) enum RouterKind {
    /// A matrix named `gate`.
    Gate,
    /// A matrix and a bias named `router`.
    Biased,
    /// Gemma 4's, which norms and scales its input, and has a scale for each expert's output.
    Scaled { norm_eps: f64 },
}

impl MoeConfig {
    /// A plain router that normalises its weights. The keys give `top_k` and the experts' width.
    pub(crate) fn read(config: &JsonConfig, top_k_key: &str, size_key: &str, experts: ExpertsKind) -> Result<Self> {
        // transformers reads either key, and writes the first.
        let count_key = if config.get("num_local_experts").is_some() { "num_local_experts" } else { "num_experts" };
        let num_experts = config.required(count_key, JsonConfig::size)?;
        let top_k = config.required(top_k_key, JsonConfig::size)?;
        if top_k > num_experts {
            return Err(config.error(format_args!("{top_k_key} ({top_k}) is above {count_key} ({num_experts})")));
        }
        Ok(Self {
            num_experts,
            top_k,
            intermediate_size: config.required(size_key, JsonConfig::size)?,
            experts,
            router: RouterKind::Gate,
            norm_topk_prob: true,
            shared_expert: None,
        })
    }

    pub(super) fn activations(&self, hidden_size: usize) -> Activations {
        let (plain, fused) = match self.experts {
            ExpertsKind::Gated(_) => (5, 4),
            ExpertsKind::ClampedSwiglu { .. } => (8, 8),
        };
        let width = self.top_k * self.intermediate_size;
        let shared = match &self.shared_expert {
            Some(mlp) => mlp.activations() + Activations::new(hidden_size, hidden_size),
            None => Activations::default(),
        };
        Activations::new(plain * width, fused * width) + shared
    }
}

pub(super) struct Moe {
    router: Router,
    experts: Experts,
    /// `shared_expert` and `shared_expert_gate`.
    shared: Option<(Mlp, Projection)>,
}

impl Moe {
    pub(super) fn new(builder: &LayerBuilder, config: &MoeConfig, hidden_size: usize) -> Result<Self> {
        let router = Router::new(builder, config, hidden_size)?;
        let experts = Experts::new(&builder.child("experts"), config, hidden_size)?;
        let shared = match &config.shared_expert {
            Some(mlp) => Some((
                Mlp::new(builder, mlp, hidden_size)?,
                builder.unquantized().projection("shared_expert_gate", hidden_size, 1, false)?,
            )),
            None => None,
        };
        Ok(Self { router, experts, shared })
    }

    /// The router reads `router_input`, which in most families is also `hidden_states`.
    pub(super) fn forward(&self, pass: &Pass, router_input: &Tensor, hidden_states: &Tensor) -> Result<Tensor> {
        let choices = self.router.forward(pass, router_input)?;
        let output = self.experts.forward(pass, hidden_states, &choices)?;
        let Some((shared_expert, shared_expert_gate)) = &self.shared else { return Ok(output) };
        let gate = shared_expert_gate.forward(pass, hidden_states)?.sigmoid()?;
        output.add(&gate.mul(&shared_expert.forward(pass, hidden_states)?)?)
    }
}
