//! T5's config. Absent keys take transformers' defaults.

use hasten::Result;
use hasten::ops::{Activation, AttentionShape, MaskType};

use super::position_bias::RelativeBuckets;
use crate::architectures::ModelSpec;
use crate::config_keys::{activation_named, require_class};
use crate::json_config::JsonConfig;

pub(crate) struct Config {
    pub(super) vocab_size: usize,
    pub(super) d_model: usize,
    pub(super) num_heads: usize,
    pub(super) d_kv: usize,
    pub(super) num_layers: usize,
    pub(super) num_decoder_layers: usize,
    pub(super) relative_buckets: RelativeBuckets,
    pub(super) dense_act_fn: Activation,
    pub(super) is_gated_act: bool,
    pub(super) layer_norm_epsilon: f64,
    pub(super) dropout_rate: f64,
    pub(super) scale_decoder_outputs: bool,
    decoder_start_token_id: u32,
    pub(super) d_ff: usize,
    n_positions: Option<usize>,
    tie_word_embeddings: bool,
}

impl Config {
    pub(crate) fn read(config: &JsonConfig) -> Result<Self> {
        require_class(config, &["ForConditionalGeneration", "WithLMHeadModel"])?;
        if config.flag("is_encoder_decoder")? == Some(false) {
            return Err(config.unsupported("is_encoder_decoder", "T5 with its decoder"));
        }
        let vocab_size = config.required("vocab_size", JsonConfig::size)?;
        let num_layers = config.required("num_layers", JsonConfig::layer_count)?;
        let (dense_act_fn, is_gated_act) = read_feed_forward_proj(config)?;
        let start_token = config.integer("decoder_start_token_id")?.or(config.integer("pad_token_id")?).unwrap_or(0);
        if !(0..vocab_size as i64).contains(&start_token) {
            return Err(config
                .error(format_args!("decoder_start_token_id ({start_token}) is outside vocab_size ({vocab_size})")));
        }
        let tie_word_embeddings = config.flag("tie_word_embeddings")?.unwrap_or(true);
        Ok(Self {
            vocab_size,
            d_model: config.required("d_model", JsonConfig::size)?,
            num_heads: config.required("num_heads", JsonConfig::size)?,
            d_kv: config.required("d_kv", JsonConfig::size)?,
            num_layers,
            num_decoder_layers: config.layer_count("num_decoder_layers")?.unwrap_or(num_layers),
            relative_buckets: RelativeBuckets::read(config)?,
            dense_act_fn,
            is_gated_act,
            layer_norm_epsilon: config.positive("layer_norm_epsilon")?.unwrap_or(1e-6),
            dropout_rate: config.rate("dropout_rate")?.unwrap_or(0.1),
            // transformers 5 always writes that the head is tied, and states the scaling apart.
            scale_decoder_outputs: config.flag("scale_decoder_outputs")?.unwrap_or(tie_word_embeddings),
            decoder_start_token_id: start_token as u32,
            d_ff: config.required("d_ff", JsonConfig::size)?,
            n_positions: config.size("n_positions")?,
            tie_word_embeddings,
        })
    }

    pub(super) fn model_spec(&self) -> ModelSpec {
        let Self { d_model, d_ff, .. } = *self;
        let inner_dim = self.inner_dim();
        let num_wi = if self.is_gated_act { 2 } else { 1 };
        ModelSpec {
            is_encoder_decoder: true,
            vocab_size: self.vocab_size,
            hidden_size: d_model,
            num_layers: self.num_layers.max(self.num_decoder_layers),
            num_heads: self.num_heads,
            kv_dim: Some(inner_dim),
            max_position_embeddings: self.n_positions,
            decoder_start_token_id: self.decoder_start_token_id,
            tie_word_embeddings: self.tie_word_embeddings,
            embedding_names: &["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"],
            unused_suffixes: &["EncDecAttention.relative_attention_bias.weight"],
            layer_activations: 12 * d_model + 12 * inner_dim + (2 + 2 * num_wi) * d_ff,
            fused_layer_activations: 5 * d_model + 6 * inner_dim + (1 + num_wi) * d_ff,
            attention: AttentionShape::new(self.d_kv, MaskType::Bidirectional)
                .with_bias(true)
                .with_dropout(self.dropout_rate > 0.0),
            ..ModelSpec::default()
        }
    }

    pub(super) fn inner_dim(&self) -> usize {
        self.num_heads * self.d_kv
    }
}

/// `feed_forward_proj` implies `dense_act_fn` and `is_gated_act`, which win where a config states them.
fn read_feed_forward_proj(config: &JsonConfig) -> Result<(Activation, bool)> {
    let feed_forward_proj = config.string("feed_forward_proj")?.unwrap_or_else(|| "relu".to_owned());
    let (implied_name, is_gated) = match feed_forward_proj.strip_prefix("gated-") {
        Some("gelu") => ("gelu_new", true),
        Some(name) => (name, true),
        None => (feed_forward_proj.as_str(), false),
    };
    let mut dense_act_fn = activation_named(implied_name, config, "feed_forward_proj")?;
    if let Some(name) = config.string("dense_act_fn")? {
        dense_act_fn = activation_named(&name, config, "dense_act_fn")?;
    }
    Ok((dense_act_fn, config.flag("is_gated_act")?.unwrap_or(is_gated)))
}
