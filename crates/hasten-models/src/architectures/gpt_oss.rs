//! gpt-oss: a mixture of experts with biases throughout, attention sinks, and a window in every other layer.

use hasten::Result;
use serde_json::json;

use super::layer_types::{all_but_every, read_masks};
use crate::json_config::JsonConfig;
use crate::nn::{AttentionConfig, DecoderConfig, ExpertsKind, LayerConfig, MoeConfig, RouterKind};

pub(super) fn read(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &config.with_defaults(&json!({
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": true,
        "sliding_window": 128,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "rope_theta": 150_000.0,
        "rope_parameters": { "rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096 },
    }));
    let attention = AttentionConfig { has_sinks: true, ..AttentionConfig::read(config)? };
    let experts = ExpertsKind::ClampedSwiglu {
        alpha: config.positive("swiglu_alpha")?.unwrap_or(1.702),
        limit: config.positive("swiglu_limit")?.unwrap_or(7.0),
    };
    let moe = MoeConfig {
        router: RouterKind::Biased,
        ..MoeConfig::read(config, "num_experts_per_tok", "intermediate_size", experts)?
    };
    let masks = read_masks(config, all_but_every(2))?;
    DecoderConfig::read(
        config,
        masks.into_iter().map(|mask| LayerConfig::new(attention.with_mask(mask), moe)).collect(),
    )
}
