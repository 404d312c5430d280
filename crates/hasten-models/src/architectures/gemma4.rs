//! Gemma 4. Beyond Gemma 3 it may have embeddings for each layer, layers that reuse earlier keys and values, keys that
//! also serve as values, and experts beside each MLP. Its layers with full attention have wider heads.

use hasten::Result;
use hasten::ops::MaskType;
use serde_json::json;

use super::gemma::{read_mlp, with_four_norms, with_gemma2_defaults};
use super::layer_types::{FULL, SLIDING, all_but_every, read_masks};
use crate::json_config::JsonConfig;
use crate::nn::{
    AttentionConfig, DecoderConfig, ExpertsKind, FeedForwardConfig, KvSource, LayerConfig, MlpConfig, MoeConfig,
    OlderRopeKeys, PerLayerInputsConfig, QkNorm, RotaryEmbedding, RouterKind,
};

pub(super) fn read(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &with_gemma2_defaults(&config.with_defaults(&json!({
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        "global_head_dim": 512,
        "vocab_size_per_layer_input": 262_144,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            SLIDING: { "rope_type": "default", "rope_theta": 1e4 },
            FULL: { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 },
        },
    })));
    if config.get("use_bidirectional_attention").is_some_and(|tokens| tokens == "all") {
        return Err(config.unsupported("use_bidirectional_attention", "causal attention among text tokens"));
    }
    let mut masks = read_masks(config, all_but_every(6))?;
    // transformers overrules the config here.
    masks.pop();
    masks.push(MaskType::Causal);
    let num_shared = config.size_unless_zero("num_kv_shared_layers")?.unwrap_or(0);
    let first_shared = masks.len().saturating_sub(num_shared);

    let mut layers = Vec::new();
    let mut unused = Vec::new();
    for (layer_idx, &mask) in masks.iter().enumerate() {
        let mut attention = read_attention(config, layer_idx, mask)?;
        let is_shared = layer_idx >= first_shared;
        if is_shared {
            let Some(source) = masks[..first_shared].iter().rposition(|earlier| *earlier == mask) else {
                return Err(config.error(format_args!(
                    "with num_kv_shared_layers ({num_shared}), layer {layer_idx} has no earlier layer of its type"
                )));
            };
            attention.kv_source = KvSource::Layer(source);
            // The published files hold these all the same.
            unused.extend(["k_", "v_"].map(|start| format!(".layers.{layer_idx}.self_attn.{start}")));
        }
        layers.push(with_four_norms(LayerConfig::new(attention, read_feed_forward(config, is_shared)?)));
    }

    let mut decoder = DecoderConfig::read(config, layers)?;
    decoder.embedding_multiplier = Some((decoder.hidden_size as f64).sqrt());
    decoder.final_logit_softcapping = config.positive("final_logit_softcapping")?;
    decoder.per_layer_inputs = read_per_layer_inputs(config)?;
    decoder.has_layer_scalars = true;
    decoder.layout.unused = unused;
    Ok(decoder)
}

fn read_attention(config: &JsonConfig, layer_idx: usize, mask: MaskType) -> Result<AttentionConfig> {
    let is_full = mask == MaskType::Causal;
    let has_keys_as_values = is_full && config.flag("attention_k_eq_v")? == Some(true);
    let config = &layer_config(config, layer_idx, is_full, has_keys_as_values)?;
    let attention = AttentionConfig {
        mask_type: mask,
        scaling: 1.0,
        kv_source: if has_keys_as_values { KvSource::KeysAsValues } else { KvSource::Separate },
        qk_norm: Some(QkNorm::EachHead),
        has_v_norm: true,
        ..AttentionConfig::read_without_rope(config)?
    };
    let layer_type = if is_full { FULL } else { SLIDING };
    let older = OlderRopeKeys { theta: "rope_theta", is_scaled: false };
    Ok(attention.with_rope(RotaryEmbedding::read_for_layer_type(config, layer_type, older, attention.head_dim)?))
}

/// The config with one layer's own sizes. transformers writes those in `per_layer_config`, and Google as `global_` keys.
fn layer_config(config: &JsonConfig, layer_idx: usize, is_full: bool, has_keys_as_values: bool) -> Result<JsonConfig> {
    let mut layer = config.clone();
    if let Some(per_layer) = config.object("per_layer_config")? {
        let Some(key) = per_layer.map.keys().find(|key| key.parse() == Ok(layer_idx)) else { return Ok(layer) };
        let overrides = per_layer.required(key, JsonConfig::object)?;
        if overrides.map.keys().any(|key| key != "head_dim" && key != "num_key_value_heads") {
            return Err(config.unsupported("per_layer_config", "head_dim and num_key_value_heads for each layer"));
        }
        layer.map.extend(overrides.map);
    } else if is_full {
        layer.map.insert("head_dim".to_owned(), config.required("global_head_dim", JsonConfig::size)?.into());
        if has_keys_as_values && let Some(num_kv_heads) = config.size("num_global_key_value_heads")? {
            layer.map.insert("num_key_value_heads".to_owned(), num_kv_heads.into());
        }
    }
    Ok(layer)
}

fn read_feed_forward(config: &JsonConfig, is_shared: bool) -> Result<FeedForwardConfig> {
    let mut mlp: MlpConfig = read_mlp(config)?;
    if is_shared && config.flag("use_double_wide_mlp")? == Some(true) {
        mlp.intermediate_size *= 2;
    }
    if config.flag("enable_moe_block")? != Some(true) {
        return Ok(FeedForwardConfig::Mlp(mlp));
    }
    let moe = MoeConfig {
        router: RouterKind::Scaled { norm_eps: config.positive("rms_norm_eps")?.unwrap_or(1e-6) },
        ..MoeConfig::read(config, "top_k_experts", "moe_intermediate_size", ExpertsKind::Gated(mlp.act_fn))?
    };
    Ok(FeedForwardConfig::MlpAndMoe(mlp, moe))
}

fn read_per_layer_inputs(config: &JsonConfig) -> Result<Option<PerLayerInputsConfig>> {
    let Some(size) = config.size_unless_zero("hidden_size_per_layer_input")? else { return Ok(None) };
    let vocab_size = config.required("vocab_size_per_layer_input", JsonConfig::size)?;
    Ok(Some(PerLayerInputsConfig { vocab_size, size, act_fn: read_mlp(config)?.act_fn }))
}
