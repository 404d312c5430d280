//! Gemma, Gemma 2 and Gemma 3. Each scales its embeddings, and stores its norms' weights less one.

use hasten::Result;
use hasten::ops::{Activation, MaskType};
use serde_json::json;

use super::layer_types::{FULL, SLIDING, all_but_every, read_masks, read_num_layers};
use crate::config_keys::read_activation;
use crate::json_config::JsonConfig;
use crate::nn::{
    AttentionConfig, DecoderConfig, LayerConfig, MlpConfig, OlderRopeKeys, QkNorm, RotaryEmbedding, SublayerNorms,
};

pub(super) fn read_gemma(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &with_gemma2_defaults(&config.with_defaults(&json!({
        "hidden_size": 3072,
        "intermediate_size": 24_576,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
    })));
    let act_fn = match read_activation(config, "hidden_act", "gelu_pytorch_tanh")? {
        // The published configs say "gelu", and mean its approximation.
        Activation::Gelu => Activation::GeluTanh,
        other => other,
    };
    let mlp = MlpConfig::new(config.required("intermediate_size", JsonConfig::size)?, act_fn);
    let layer = LayerConfig::new(AttentionConfig::read(config)?, mlp);
    read_decoder(config, vec![layer; read_num_layers(config)?])
}

/// Gemma 2 has a window in every other layer, a norm on each side of a sublayer, and caps on scores and logits.
pub(super) fn read_gemma2(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &with_gemma2_defaults(config)
        .with_defaults(&json!({ "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0 }));
    let attention = AttentionConfig {
        scaling: read_scaling(config)?,
        softcap: config.positive("attn_logit_softcapping")?,
        ..AttentionConfig::read(config)?
    };
    let mlp = read_mlp(config)?;
    let masks = read_masks(config, all_but_every(2))?;
    let layers = masks.into_iter().map(|mask| with_four_norms(LayerConfig::new(attention.with_mask(mask), mlp)));
    let final_logit_softcapping = config.positive("final_logit_softcapping")?;
    Ok(DecoderConfig { final_logit_softcapping, ..read_decoder(config, layers.collect())? })
}

/// Gemma 3 norms queries and keys in place of capping the scores, and its layers with a window turn faster.
pub(super) fn read_gemma3(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &with_gemma2_defaults(&config.with_defaults(&json!({
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    })));
    let attention = AttentionConfig {
        scaling: read_scaling(config)?,
        qk_norm: Some(QkNorm::EachHead),
        ..AttentionConfig::read_without_rope(config)?
    };
    let with_rope = |layer_type, theta, is_scaled| -> Result<AttentionConfig> {
        let older = OlderRopeKeys { theta, is_scaled };
        Ok(attention.with_rope(RotaryEmbedding::read_for_layer_type(config, layer_type, older, attention.head_dim)?))
    };
    let full = with_rope(FULL, "rope_theta", true)?;
    let sliding = with_rope(SLIDING, "rope_local_base_freq", false)?;
    let mlp = read_mlp(config)?;

    let mut layers = Vec::new();
    for mask in read_masks(config, all_but_every(config.size("sliding_window_pattern")?.unwrap_or(6)))? {
        let attention = if mask == MaskType::Causal { &full } else { &sliding };
        layers.push(with_four_norms(LayerConfig::new(attention.with_mask(mask), mlp)));
    }
    let final_logit_softcapping = config.positive("final_logit_softcapping")?;
    Ok(DecoderConfig { final_logit_softcapping, ..read_decoder(config, layers)? })
}

/// The published `text_config`s state only what differs from these.
pub(super) fn with_gemma2_defaults(config: &JsonConfig) -> JsonConfig {
    config.with_defaults(&json!({
        "vocab_size": 256_000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "pad_token_id": 0,
        "tie_word_embeddings": true,
    }))
}

fn read_scaling(config: &JsonConfig) -> Result<f64> {
    Ok(config.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip())
}

pub(super) fn read_mlp(config: &JsonConfig) -> Result<MlpConfig> {
    let act_fn = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")?;
    Ok(MlpConfig::new(config.required("intermediate_size", JsonConfig::size)?, act_fn))
}

pub(super) fn with_four_norms(layer: LayerConfig) -> LayerConfig {
    layer.with_norms(
        SublayerNorms::both("input_layernorm", "post_attention_layernorm"),
        SublayerNorms::both("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )
}

fn read_decoder(config: &JsonConfig, layers: Vec<LayerConfig>) -> Result<DecoderConfig> {
    config.forbid(&["use_bidirectional_attention"])?;
    let mut decoder = DecoderConfig::read(config, layers)?;
    decoder.norm.is_zero_centered = true;
    decoder.embedding_multiplier = Some((decoder.hidden_size as f64).sqrt());
    Ok(decoder)
}
