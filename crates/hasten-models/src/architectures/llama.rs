//! Llama 2 and 3, and SmolLM2. It is the plainest family, and the others say how they differ from it.

use hasten::Result;
use serde_json::json;

use super::layer_types::read_num_layers;
use crate::json_config::JsonConfig;
use crate::nn::{AttentionConfig, DecoderConfig, LayerConfig, MlpConfig};

/// Gemma 2's options. transformers ignores them for Llama's relatives, but the config's author may mean them.
pub(super) const SOFT_CAPS: &[&str] = &["attn_logit_softcapping", "final_logit_softcapping"];

pub(super) fn read(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &config.with_defaults(&json!({ "max_position_embeddings": 2048 }));
    config.forbid(SOFT_CAPS)?;
    config.forbid(&["sliding_window", "layer_types"])?;
    let layer = LayerConfig::new(AttentionConfig::read(config)?, MlpConfig::read(config)?);
    DecoderConfig::read(config, vec![layer; read_num_layers(config)?])
}
