//! Qwen2 and Qwen2.5, and Qwen3 with its mixtures of experts.

use hasten::Result;
use hasten::ops::MaskType;
use serde_json::json;

use super::layer_types::{read_mask_of_all_layers, read_masks, read_num_layers};
use super::llama::SOFT_CAPS;
use crate::checkpoint_layout::CheckpointLayout;
use crate::json_config::JsonConfig;
use crate::nn::{AttentionConfig, DecoderConfig, ExpertsKind, LayerConfig, MlpConfig, MoeConfig, QkNorm};

/// What Qwen's files call each expert's layers.
pub(super) const EXPERT_LAYERS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// Qwen2 adds biases to the queries, keys and values.
pub(super) fn read_qwen2(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &with_defaults(config)?;
    read_dense(config, &AttentionConfig { qkv_bias: true, o_bias: false, ..AttentionConfig::read(config)? })
}

/// Qwen3 norms each head's queries and keys.
pub(super) fn read_qwen3(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &with_defaults(config)?.with_defaults(&json!({ "head_dim": 128 }));
    read_dense(config, &read_qwen3_attention(config)?)
}

pub(super) fn read_qwen3_moe(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &with_defaults(config)?.with_defaults(&json!({
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }));
    let attention = read_qwen3_attention(config)?.with_mask(read_window(config)?);
    let mlp = MlpConfig::read(config)?;
    let moe = MoeConfig {
        norm_topk_prob: config.flag("norm_topk_prob")?.unwrap_or(false),
        ..MoeConfig::read(config, "num_experts_per_tok", "moe_intermediate_size", ExpertsKind::Gated(mlp.act_fn))?
    };
    let mlp_only_layers: Vec<usize> = config.parse("mlp_only_layers")?.unwrap_or_default();
    let sparse_step = config.size("decoder_sparse_step")?.unwrap_or(1);

    let mut layers = Vec::new();
    for layer_idx in 0..read_num_layers(config)? {
        let is_sparse = (layer_idx + 1).is_multiple_of(sparse_step) && !mlp_only_layers.contains(&layer_idx);
        let attention = attention.clone();
        layers.push(if is_sparse { LayerConfig::new(attention, moe) } else { LayerConfig::new(attention, mlp) });
    }
    let layout = CheckpointLayout { expert_layers: Some(EXPERT_LAYERS), ..CheckpointLayout::default() };
    Ok(DecoderConfig { layout, ..DecoderConfig::read(config, layers)? })
}

fn with_defaults(config: &JsonConfig) -> Result<JsonConfig> {
    config.forbid(SOFT_CAPS)?;
    config.forbid(&["mlp_bias"])?;
    Ok(config.with_defaults(&json!({ "max_position_embeddings": 32_768, "sliding_window": 4096 })))
}

fn read_qwen3_attention(config: &JsonConfig) -> Result<AttentionConfig> {
    Ok(AttentionConfig { qk_norm: Some(QkNorm::EachHead), ..AttentionConfig::read(config)? })
}

/// The published configs state a `sliding_window` that they do not use.
fn read_window(config: &JsonConfig) -> Result<MaskType> {
    if config.flag("use_sliding_window")? == Some(true) {
        read_mask_of_all_layers(config)
    } else {
        Ok(MaskType::Causal)
    }
}

/// Without `layer_types`, the layers from `max_window_layers` on have the window.
fn read_dense(config: &JsonConfig, attention: &AttentionConfig) -> Result<DecoderConfig> {
    let has_window = read_window(config)? != MaskType::Causal;
    let max_window_layers = config.integer("max_window_layers")?.unwrap_or(28);
    let masks = read_masks(config, |layer_idx| has_window && layer_idx as i64 >= max_window_layers)?;
    if !has_window && masks.iter().any(|mask| *mask != MaskType::Causal) {
        return Err(config.unsupported("layer_types", "full_attention, and sliding_attention with use_sliding_window"));
    }
    let mlp = MlpConfig::read(config)?;
    DecoderConfig::read(
        config,
        masks.into_iter().map(|mask| LayerConfig::new(attention.with_mask(mask), mlp)).collect(),
    )
}
