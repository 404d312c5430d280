//! Olmo 3. It norms each sublayer's output in place of its input, and the queries and keys of all heads together.

use hasten::Result;
use hasten::ops::MaskType;
use serde_json::json;

use super::layer_types::{FULL, SLIDING, all_but_every, read_masks};
use crate::json_config::JsonConfig;
use crate::nn::{
    AttentionConfig, DecoderConfig, LayerConfig, MlpConfig, OlderRopeKeys, QkNorm, RotaryEmbedding, SublayerNorms,
};

pub(super) fn read(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &config.with_defaults(&json!({
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "sliding_window": 4096,
        "pad_token_id": 1,
    }));
    config.forbid(&["mlp_bias"])?;
    let attention = AttentionConfig { qk_norm: Some(QkNorm::AllHeads), ..AttentionConfig::read_without_rope(config)? };
    let with_rope = |layer_type, is_scaled| -> Result<AttentionConfig> {
        let older = OlderRopeKeys { theta: "rope_theta", is_scaled };
        Ok(attention.with_rope(RotaryEmbedding::read_for_layer_type(config, layer_type, older, attention.head_dim)?))
    };
    let full = with_rope(FULL, true)?;
    let sliding = with_rope(SLIDING, false)?;
    let mlp = MlpConfig::read(config)?;

    let mut layers = Vec::new();
    for mask in read_masks(config, all_but_every(4))? {
        let attention = if mask == MaskType::Causal { &full } else { &sliding };
        layers.push(LayerConfig::new(attention.with_mask(mask), mlp).with_norms(
            SublayerNorms::post("post_attention_layernorm"),
            SublayerNorms::post("post_feedforward_layernorm"),
        ));
    }
    DecoderConfig::read(config, layers)
}
