//! LFM2. Most layers have a short gated convolution in place of attention.

use hasten::Result;
use hasten::ops::Activation;
use serde_json::json;

use super::layer_types::read_layer_types;
use crate::json_config::JsonConfig;
use crate::nn::{
    AttentionConfig, AttentionNames, DecoderConfig, LayerConfig, MixerConfig, MlpConfig, MlpInput, QkNorm,
    ShortConvConfig, SublayerNorms,
};

pub(super) fn read(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &config.with_defaults(&json!({
        "num_key_value_heads": 8,
        "max_position_embeddings": 128_000,
        "rope_theta": 1e6,
        "pad_token_id": 0,
        "tie_word_embeddings": true,
        "block_ffn_dim_multiplier": 1.0,
    }));
    config.forbid(&["attention_bias"])?;
    let attention = AttentionConfig {
        qk_norm: Some(QkNorm::EachHead),
        names: AttentionNames { o_proj: "out_proj", q_norm: "q_layernorm", k_norm: "k_layernorm" },
        ..AttentionConfig::read(config)?
    };
    let conv = ShortConvConfig {
        kernel_size: config.size("conv_L_cache")?.unwrap_or(3),
        bias: config.flag("conv_bias")?.unwrap_or(false),
    };
    let mlp = MlpConfig {
        name: "feed_forward",
        input: MlpInput::Separate { gate_proj: "w1", up_proj: "w3" },
        down_proj: "w2",
        ..MlpConfig::new(read_intermediate_size(config)?, Activation::Silu)
    };

    let full_attn_idxs: Option<Vec<usize>> = config.parse("full_attn_idxs")?;
    let is_conv_by_default = |layer_idx| full_attn_idxs.as_ref().is_some_and(|full| !full.contains(&layer_idx));
    let mut layers = Vec::new();
    for is_conv in read_layer_types(config, "conv", is_conv_by_default)? {
        let mixer = if is_conv { MixerConfig::ShortConv(conv) } else { attention.clone().into() };
        layers.push(
            LayerConfig::new(mixer, mlp)
                .with_norms(SublayerNorms::pre("operator_norm"), SublayerNorms::pre("ffn_norm")),
        );
    }
    let mut decoder = DecoderConfig::read(config, layers)?;
    decoder.norm.eps = config.positive("norm_eps")?.unwrap_or(1e-5);
    decoder.final_norm = "embedding_norm";
    decoder.tie_word_embeddings = config.flag("tie_embedding")?.unwrap_or(decoder.tie_word_embeddings);
    Ok(decoder)
}

/// The config states a plain MLP's width. A gated one of two thirds of that has as many weights.
fn read_intermediate_size(config: &JsonConfig) -> Result<usize> {
    let stated = config.size("block_ff_dim")?.or(config.size("intermediate_size")?).unwrap_or(12_288);
    if config.flag("block_auto_adjust_ff_dim")? == Some(false) {
        return Ok(stated);
    }
    let gated = 2 * stated / 3;
    let Some(multiplier) = config.positive("block_ffn_dim_multiplier")? else { return Ok(gated) };
    let scaled = multiplier * gated as f64;
    if !(1.0..=f64::from(1 << 24)).contains(&scaled) {
        return Err(config.error(format_args!("block_ffn_dim_multiplier ({multiplier}) gives an MLP {scaled} wide")));
    }
    Ok((scaled as usize).next_multiple_of(config.size("block_multiple_of")?.unwrap_or(256)))
}
