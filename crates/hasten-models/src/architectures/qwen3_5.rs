//! Qwen3.5 and Qwen3.6. Three of every four layers have a Gated DeltaNet in place of attention.

use hasten::Result;
use hasten::ops::Activation;
use serde_json::json;

use super::layer_types::{all_but_every, read_layer_types};
use super::qwen::EXPERT_LAYERS;
use crate::checkpoint_layout::CheckpointLayout;
use crate::config_keys::read_activation;
use crate::json_config::JsonConfig;
use crate::nn::{
    AttentionConfig, DecoderConfig, ExpertsKind, FeedForwardConfig, GatedDeltaNetConfig, LayerConfig, MixerConfig,
    MlpConfig, MoeConfig, QkNorm, RotaryEmbedding,
};

pub(super) fn read(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &config.with_defaults(&json!({ "num_key_value_heads": 4 }));
    read_decoder(config, MlpConfig::read(config)?.into())
}

pub(super) fn read_moe(config: &JsonConfig) -> Result<DecoderConfig> {
    let config = &config.with_defaults(&json!({
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
    }));
    let shared_size = config.size("shared_expert_intermediate_size")?.unwrap_or(512);
    let moe = MoeConfig {
        shared_expert: Some(MlpConfig { name: "shared_expert", ..MlpConfig::new(shared_size, Activation::Silu) }),
        ..MoeConfig::read(config, "num_experts_per_tok", "moe_intermediate_size", ExpertsKind::Gated(Activation::Silu))?
    };
    read_decoder(config, moe.into())
}

fn read_decoder(config: &JsonConfig, feed_forward: FeedForwardConfig) -> Result<DecoderConfig> {
    let config = &config
        .with_defaults(&json!({ "head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25 }));
    config.forbid(&["mlp_bias"])?;
    if read_activation(config, "hidden_act", "silu")? != Activation::Silu {
        return Err(config.unsupported("hidden_act", "silu for this model type"));
    }
    let attention = AttentionConfig {
        qk_norm: Some(QkNorm::EachHead),
        has_output_gate: true,
        ..AttentionConfig::read_without_rope(config)?
    };
    // Images have positions on three axes. A text's are the same on all, which makes them the usual ones.
    let attention = attention.with_rope(RotaryEmbedding::read_partial(config, attention.head_dim)?);
    let delta_net = read_delta_net(config)?;

    let interval = config.size("full_attention_interval")?.unwrap_or(4);
    let mut layers = Vec::new();
    for is_linear in read_layer_types(config, "linear_attention", all_but_every(interval))? {
        let mixer = if is_linear { MixerConfig::GatedDeltaNet(delta_net) } else { attention.clone().into() };
        layers.push(LayerConfig::new(mixer, feed_forward));
    }
    let mut decoder = DecoderConfig::read(config, layers)?;
    decoder.norm.is_zero_centered = true;
    decoder.layout = CheckpointLayout {
        // transformers saves the text model alone under the names that it has beside its tower.
        renames: vec![("model.language_model.", "model.")],
        expert_layers: Some(EXPERT_LAYERS),
        // The layers for multi-token prediction, which servers use for speculative decoding.
        unused: vec!["mtp.".to_owned(), "model.visual.".to_owned()],
        has_towers: false,
    };
    Ok(decoder)
}

#[expect(clippy::similar_names, reason = "they are transformers' names")]
fn read_delta_net(config: &JsonConfig) -> Result<GatedDeltaNetConfig> {
    let num_k_heads = config.size("linear_num_key_heads")?.unwrap_or(16);
    let num_v_heads = config.size("linear_num_value_heads")?.unwrap_or(32);
    if !num_v_heads.is_multiple_of(num_k_heads) {
        return Err(config.error(format_args!(
            "linear_num_value_heads ({num_v_heads}) is not a multiple of linear_num_key_heads ({num_k_heads})"
        )));
    }
    Ok(GatedDeltaNetConfig {
        num_k_heads,
        num_v_heads,
        head_k_dim: config.size("linear_key_head_dim")?.unwrap_or(128),
        head_v_dim: config.size("linear_value_head_dim")?.unwrap_or(128),
        conv_kernel_size: config.size("linear_conv_kernel_dim")?.unwrap_or(4),
    })
}
