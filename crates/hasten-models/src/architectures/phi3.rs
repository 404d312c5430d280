//! Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and rotary positions on a part of each head.

use hasten::Result;
use serde_json::json;

use super::layer_types::{read_mask_of_all_layers, read_num_layers};
use crate::json_config::JsonConfig;
use crate::nn::{AttentionConfig, DecoderConfig, KvSource, LayerConfig, MlpConfig, MlpInput, RotaryEmbedding};

pub(super) fn read(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &config.with_defaults(&json!({
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 32_000,
    }));
    config.forbid(&["attention_bias", "mlp_bias"])?;
    let attention = AttentionConfig {
        mask_type: read_mask_of_all_layers(config)?,
        kv_source: KvSource::Fused,
        ..AttentionConfig::read_without_rope(config)?
    };
    let rope = RotaryEmbedding::read_partial(config, attention.head_dim)?;
    let mlp = MlpConfig { input: MlpInput::Fused("gate_up_proj"), ..MlpConfig::read(config)? };
    let layers = vec![LayerConfig::new(attention.with_rope(rope), mlp); read_num_layers(config)?];
    let residual_dropout = Some(config.rate("resid_pdrop")?.unwrap_or(0.0));
    Ok(DecoderConfig { residual_dropout, ..DecoderConfig::read(config, layers)? })
}
