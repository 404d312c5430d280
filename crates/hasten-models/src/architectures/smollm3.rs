//! SmolLM3: Llama with no positions in every fourth layer.

use hasten::Result;
use serde_json::json;

use super::layer_types::{all_but_every, read_masks, read_num_layers};
use crate::json_config::JsonConfig;
use crate::nn::{AttentionConfig, DecoderConfig, LayerConfig, MlpConfig};

pub(super) fn read(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &config.with_defaults(&json!({
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "pad_token_id": 128_004,
        "tie_word_embeddings": true,
    }));
    let has_rope = read_rope_layers(config)?;
    let has_window = config.flag("use_sliding_window")? == Some(true) && config.get("sliding_window").is_some();
    let masks = read_masks(config, |layer_idx| has_window && !has_rope[layer_idx])?;
    let with_rope = AttentionConfig::read(config)?;
    let without_rope = AttentionConfig::read_without_rope(config)?;
    let mlp = MlpConfig::read(config)?;

    let mut layers = Vec::new();
    for (mask, has_rope) in masks.into_iter().zip(has_rope) {
        let attention = if has_rope { &with_rope } else { &without_rope };
        layers.push(LayerConfig::new(attention.with_mask(mask), mlp));
    }
    DecoderConfig::read(config, layers)
}

/// Despite its name, `no_rope_layers` has a 1 for each layer that does have positions.
fn read_rope_layers(config: &JsonConfig) -> Result<Vec<bool>> {
    let num_layers = read_num_layers(config)?;
    let Some(flags) = config.parse::<Vec<u8>>("no_rope_layers")? else {
        let interval = config.size("no_rope_layer_interval")?.unwrap_or(4);
        return Ok((0..num_layers).map(all_but_every(interval)).collect());
    };
    if flags.len() < num_layers {
        return Err(config.error(format_args!("no_rope_layers has {} entries for {num_layers} layers", flags.len())));
    }
    Ok(flags.into_iter().map(|flag| flag != 0).collect())
}
