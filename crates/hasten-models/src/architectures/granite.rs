//! Granite: Llama with four multipliers, which let settings carry over between sizes.

use hasten::Result;
use serde_json::json;

use super::layer_types::{FULL, read_num_layers};
use crate::config_keys::read_activation;
use crate::json_config::JsonConfig;
use crate::nn::{AttentionConfig, DecoderConfig, LayerConfig, MlpConfig, MlpInput};

pub(super) fn read(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &config.with_defaults(&json!({ "max_position_embeddings": 2048 }));
    read_decoder(config, AttentionConfig::read(config)?, MlpConfig::read(config)?)
}

/// Granite 4 has the type `granitemoehybrid`, also where it has neither experts nor Mamba layers. This reads those.
pub(super) fn read_granite4(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &config.with_defaults(&json!({
        "max_position_embeddings": 2048,
        "num_local_experts": 8,
        "shared_intermediate_size": 1024,
        "layer_types": ["mamba"],
    }));
    if config.size_unless_zero("num_local_experts")?.is_some() {
        return Err(config.unsupported("num_local_experts", "0 for this model type"));
    }
    let layer_types = config.strings("layer_types")?.unwrap_or_default();
    if layer_types.is_empty() || layer_types.iter().any(|name| name != "attention" && name != FULL) {
        return Err(config.unsupported("layer_types", "attention in every layer of this model type"));
    }
    let attention = match config.string("position_embedding_type")?.as_deref() {
        Some("rope") => AttentionConfig::read(config)?,
        _ => AttentionConfig::read_without_rope(config)?,
    };
    let intermediate_size = config.required("shared_intermediate_size", JsonConfig::size)?;
    let mlp = MlpConfig {
        name: "shared_mlp",
        input: MlpInput::Fused("input_linear"),
        down_proj: "output_linear",
        ..MlpConfig::new(intermediate_size, read_activation(config, "hidden_act", "silu")?)
    };
    read_decoder(config, attention, mlp)
}

fn read_decoder(config: &JsonConfig, attention: AttentionConfig, mlp: MlpConfig) -> Result<DecoderConfig> {
    let attention = AttentionConfig { scaling: config.positive("attention_multiplier")?.unwrap_or(1.0), ..attention };
    let layers = vec![LayerConfig::new(attention, mlp); read_num_layers(config)?];
    Ok(DecoderConfig {
        embedding_multiplier: config.positive("embedding_multiplier")?,
        residual_multiplier: config.positive("residual_multiplier")?,
        logits_scaling: config.positive("logits_scaling")?,
        ..DecoderConfig::read(config, layers)?
    })
}
