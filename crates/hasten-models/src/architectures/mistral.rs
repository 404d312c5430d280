//! Mistral, Ministral, Ministral 3 and Mixtral: Llama with a sliding window.

use hasten::Result;
use serde_json::json;

use super::layer_types::{read_mask_of_all_layers, read_masks, read_num_layers};
use super::llama::SOFT_CAPS;
use crate::checkpoint_layout::CheckpointLayout;
use crate::config_keys::read_activation;
use crate::json_config::JsonConfig;
use crate::nn::{AttentionConfig, DecoderConfig, ExpertsKind, LayerConfig, MlpConfig, MoeConfig, RotaryEmbedding};

fn forbid_other_options(config: &JsonConfig) -> Result<()> {
    config.forbid(SOFT_CAPS)?;
    config.forbid(&["mlp_bias", "attention_bias"])
}

/// Mistral, and Ministral, whose `layer_types` gives the window to some layers only.
pub(super) fn read(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &config.with_defaults(&json!({ "max_position_embeddings": 131_072, "sliding_window": 4096 }));
    forbid_other_options(config)?;
    let attention = AttentionConfig::read(config)?;
    let mlp = MlpConfig::read(config)?;
    let has_window = config.get("sliding_window").is_some();
    let masks = read_masks(config, |_| has_window)?;
    DecoderConfig::read(
        config,
        masks.into_iter().map(|mask| LayerConfig::new(attention.with_mask(mask), mlp)).collect(),
    )
}

/// Ministral 3 scales up the queries of tokens beyond the trained length.
pub(super) fn read_ministral3(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &config.with_defaults(&json!({
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 11,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16_384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    }));
    forbid_other_options(config)?;
    config.forbid(&["layer_types"])?;
    let attention = AttentionConfig::read_without_rope(config)?.with_mask(read_mask_of_all_layers(config)?);
    let rope = RotaryEmbedding::read(config, attention.head_dim)?.with_query_scaling(config, attention.head_dim)?;
    let layer = LayerConfig::new(attention.with_rope(rope), MlpConfig::read(config)?);
    DecoderConfig::read(config, vec![layer; read_num_layers(config)?])
}

/// Mixtral has a mixture of experts in place of each MLP.
pub(super) fn read_mixtral(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &config.with_defaults(&json!({
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }));
    forbid_other_options(config)?;
    config.forbid(&["layer_types"])?;
    let attention = AttentionConfig::read(config)?.with_mask(read_mask_of_all_layers(config)?);
    let experts = ExpertsKind::Gated(read_activation(config, "hidden_act", "silu")?);
    let moe = MoeConfig::read(config, "num_experts_per_tok", "intermediate_size", experts)?;
    let layout = CheckpointLayout {
        renames: vec![(".block_sparse_moe.", ".mlp.")],
        expert_layers: Some(["w1", "w3", "w2"]),
        ..CheckpointLayout::default()
    };
    let layers = vec![LayerConfig::new(attention, moe); read_num_layers(config)?];
    Ok(DecoderConfig { layout, ..DecoderConfig::read(config, layers)? })
}
