//! The configs of BART's family. Absent keys take transformers' defaults for the variant.

use hasten::Result;
use hasten::ops::{Activation, AttentionShape, MaskType};

use crate::architectures::ModelSpec;
use crate::config_keys::{read_activation, read_num_heads, read_token_id, require_class};
use crate::json_config::JsonConfig;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Variant {
    /// Learned positions, a norm on the embeddings, and norms after each sublayer.
    Bart,
    /// Sinusoidal positions, and no norm on the embeddings.
    Marian,
    /// fairseq's sinusoidal positions, and norms before each sublayer. NLLB is one.
    M2m100,
}

/// The keys that start with `encoder_` or `decoder_`.
pub(super) struct StackConfig {
    /// "encoder" or "decoder".
    pub(super) name: &'static str,
    pub(super) layers: usize,
    pub(super) attention_heads: usize,
    pub(super) ffn_dim: usize,
}

impl StackConfig {
    fn read(config: &JsonConfig, name: &'static str, d_model: usize) -> Result<Self> {
        Ok(Self {
            name,
            layers: config.required(&format!("{name}_layers"), JsonConfig::layer_count)?,
            attention_heads: read_num_heads(config, &format!("{name}_attention_heads"), d_model)?,
            ffn_dim: config.required(&format!("{name}_ffn_dim"), JsonConfig::size)?,
        })
    }

    pub(super) fn is_decoder(&self) -> bool {
        self.name == "decoder"
    }
}

pub(crate) struct Config {
    pub(super) variant: Variant,
    pub(super) vocab_size: usize,
    pub(super) d_model: usize,
    pub(super) encoder: StackConfig,
    pub(super) decoder: StackConfig,
    pub(super) max_position_embeddings: usize,
    pub(super) activation_function: Activation,
    pub(super) dropout: f64,
    pub(super) attention_dropout: f64,
    pub(super) activation_dropout: f64,
    pub(super) scale_embedding: bool,
    pub(super) pad_token_id: usize,
    decoder_start_token_id: u32,
    encoder_layerdrop: f64,
    decoder_layerdrop: f64,
}

impl Config {
    pub(crate) fn read(config: &JsonConfig, variant: Variant) -> Result<Self> {
        require_class(config, &["ForConditionalGeneration", "MTModel", "BartModel", "M2M100Model", "MarianModel"])?;
        for key in ["share_encoder_decoder_embeddings", "tie_word_embeddings"] {
            if config.flag(key)? == Some(false) {
                return Err(config.unsupported(key, "one table for the encoder, the decoder and the head"));
            }
        }
        let vocab_size = config.required("vocab_size", JsonConfig::size)?;
        let d_model = config.required("d_model", JsonConfig::size)?;
        if variant != Variant::Bart && (d_model < 4 || !d_model.is_multiple_of(2)) {
            return Err(config.unsupported("d_model", "even widths from 4"));
        }
        let is_m2m = variant == Variant::M2m100;
        let default_layerdrop = if is_m2m { 0.05 } else { 0.0 };
        Ok(Self {
            variant,
            vocab_size,
            d_model,
            encoder: StackConfig::read(config, "encoder", d_model)?,
            decoder: StackConfig::read(config, "decoder", d_model)?,
            max_position_embeddings: config.size("max_position_embeddings")?.unwrap_or(1024),
            activation_function: read_activation(config, "activation_function", if is_m2m { "relu" } else { "gelu" })?,
            dropout: config.rate("dropout")?.unwrap_or(0.1),
            attention_dropout: config.rate("attention_dropout")?.unwrap_or(if is_m2m { 0.1 } else { 0.0 }),
            activation_dropout: config.rate("activation_dropout")?.unwrap_or(0.0),
            scale_embedding: config.flag("scale_embedding")?.unwrap_or(is_m2m),
            pad_token_id: read_special_token(config, variant, "pad_token_id", 1, vocab_size)?,
            decoder_start_token_id: read_special_token(config, variant, "decoder_start_token_id", 2, vocab_size)?
                as u32,
            encoder_layerdrop: config.rate("encoder_layerdrop")?.unwrap_or(default_layerdrop),
            decoder_layerdrop: config.rate("decoder_layerdrop")?.unwrap_or(default_layerdrop),
        })
    }

    pub(super) fn model_spec(&self) -> ModelSpec {
        let Self { variant, d_model, ref encoder, ref decoder, .. } = *self;
        let ffn_dim = encoder.ffn_dim.max(decoder.ffn_dim);
        let has_layerdrop = self.encoder_layerdrop > 0.0 || self.decoder_layerdrop > 0.0;
        ModelSpec {
            is_encoder_decoder: true,
            vocab_size: self.vocab_size,
            hidden_size: d_model,
            num_layers: encoder.layers.max(decoder.layers),
            num_heads: encoder.attention_heads.max(decoder.attention_heads),
            max_position_embeddings: Some(self.max_position_embeddings),
            length_limit: (variant != Variant::M2m100).then_some(self.max_position_embeddings),
            decoder_start_token_id: self.decoder_start_token_id,
            notice: has_layerdrop.then_some("the config's layerdrop is not applied: every layer runs in every step"),
            tie_word_embeddings: true,
            embedding_names: &[
                "model.shared.weight",
                "model.encoder.embed_tokens.weight",
                "model.decoder.embed_tokens.weight",
            ],
            base_model_prefix: "model.",
            unused_suffixes: match variant {
                Variant::Bart => &["coder.version"],
                Variant::Marian | Variant::M2m100 => &[
                    "coder.version",
                    "embed_positions.weight",
                    "embed_positions.weights",
                    "embed_positions._float_tensor",
                ],
            },
            has_final_logits_bias: variant != Variant::M2m100,
            layer_activations: 26 * d_model + 3 * ffn_dim,
            fused_layer_activations: 12 * d_model + 2 * ffn_dim,
            attention: AttentionShape::new(d_model / encoder.attention_heads, MaskType::Bidirectional)
                .with_dropout(self.attention_dropout > 0.0),
            ..ModelSpec::default()
        }
    }
}

/// Marian's ids differ from model to model, so `default` is only for the other variants.
fn read_special_token(
    config: &JsonConfig,
    variant: Variant,
    key: &str,
    default: usize,
    vocab_size: usize,
) -> Result<usize> {
    match read_token_id(config, key, vocab_size)? {
        Some(id) => Ok(id),
        None if variant != Variant::Marian && default < vocab_size => Ok(default),
        None => Err(config.error(format_args!("{key} is missing"))),
    }
}
