//! The configs of BART's family. Absent keys take transformers' defaults for the variant.

use hasten::Result;
use hasten::ops::{AttentionShape, MaskType};

use crate::activation::Activation;
use crate::architectures::parts::{read_activation, read_heads, read_token};
use crate::architectures::{Outline, repeated, require_class};
use crate::fields::Fields;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Variant {
    /// Learned positions, a norm on the embeddings, and norms after each layer.
    Bart,
    /// Sines for positions, and no norm on the embeddings.
    Marian,
    /// fairseq's sines, and norms before each layer. NLLB is one.
    M2m100,
}

#[derive(Clone, Copy)]
pub(super) struct StackShape {
    pub(super) name: &'static str,
    pub(super) layers: usize,
    pub(super) heads: usize,
    mlp_width: usize,
}

pub(crate) struct Config {
    pub(super) variant: Variant,
    pub(super) vocabulary: usize,
    pub(super) width: usize,
    /// The encoder's and the decoder's.
    pub(super) stacks: [StackShape; 2],
    pub(super) positions: usize,
    pub(super) activation: Activation,
    /// For each layer's output, attention's weights and the activation.
    pub(super) dropouts: [f64; 3],
    pub(super) scales_embeddings: bool,
    pub(super) padding_token: usize,
    start_token: u32,
    drops_layers: bool,
}

impl Config {
    pub(crate) fn read(config: &Fields, variant: Variant) -> Result<Self> {
        require_class(config, &["ForConditionalGeneration", "MTModel", "BartModel", "M2M100Model", "MarianModel"])?;
        for key in ["share_encoder_decoder_embeddings", "tie_word_embeddings"] {
            if config.flag(key)? == Some(false) {
                return Err(config.unsupported(key, "one table for the encoder, the decoder and the head"));
            }
        }
        let (vocabulary, width) =
            (config.required("vocab_size", Fields::size)?, config.required("d_model", Fields::size)?);
        if variant != Variant::Bart && (width < 4 || !width.is_multiple_of(2)) {
            return Err(config.unsupported("d_model", "even widths from 4"));
        }
        let stack = |name: &'static str| -> Result<StackShape> {
            Ok(StackShape {
                name,
                layers: config.required(&format!("{name}_layers"), Fields::layers)?,
                heads: read_heads(config, &format!("{name}_attention_heads"), width)?,
                mlp_width: config.required(&format!("{name}_ffn_dim"), Fields::size)?,
            })
        };
        let is_m2m = variant == Variant::M2m100;
        let rate = |key, default| config.rate(key).map(|rate| rate.unwrap_or(default));
        let token = |key, default: usize| match read_token(config, key, vocabulary)? {
            None if variant == Variant::Marian || default >= vocabulary => {
                Err(config.error(format_args!("{key} is missing")))
            }
            id => Ok(id.unwrap_or(default)),
        };
        let layer_rate = if is_m2m { 0.05 } else { 0.0 };
        Ok(Self {
            variant,
            vocabulary,
            width,
            stacks: [stack("encoder")?, stack("decoder")?],
            positions: config.size("max_position_embeddings")?.unwrap_or(1024),
            activation: read_activation(config, "activation_function", if is_m2m { "relu" } else { "gelu" })?,
            dropouts: [
                rate("dropout", 0.1)?,
                rate("attention_dropout", if is_m2m { 0.1 } else { 0.0 })?,
                rate("activation_dropout", 0.0)?,
            ],
            scales_embeddings: config.flag("scale_embedding")?.unwrap_or(is_m2m),
            padding_token: token("pad_token_id", 1)?,
            start_token: token("decoder_start_token_id", 2)? as u32,
            drops_layers: rate("encoder_layerdrop", layer_rate)? + rate("decoder_layerdrop", layer_rate)? > 0.0,
        })
    }

    pub(super) fn describe(&self) -> Outline {
        let width = self.width;
        let mut projections = Vec::new();
        for (StackShape { name, layers, mlp_width, .. }, attentions) in self.stacks.into_iter().zip([1, 2]) {
            let attention = |layer: &str| super::PROJECTIONS.map(|projection| format!("{layer}.{projection}"));
            let names: Vec<String> =
                ["self_attn", "encoder_attn"].into_iter().take(attentions).flat_map(attention).collect();
            let block = names
                .iter()
                .map(|name| (name.as_str(), width, width))
                .chain([("fc1", width, mlp_width), ("fc2", mlp_width, width)]);
            projections.extend(repeated(&format!("model.{name}.layers"), layers, &block.collect::<Vec<_>>()));
        }
        let [encoder, decoder] = self.stacks;
        Outline {
            is_encoder_decoder: true,
            vocabulary: self.vocabulary,
            width,
            positions: Some(self.positions),
            length_limit: (self.variant != Variant::M2m100).then_some(self.positions),
            may_tie_head: true,
            embedding_names: &[
                "model.shared.weight",
                "model.encoder.embed_tokens.weight",
                "model.decoder.embed_tokens.weight",
            ],
            unused_tensors: match self.variant {
                Variant::Bart => &["coder.version"],
                _ => &[
                    "coder.version",
                    "embed_positions.weight",
                    "embed_positions.weights",
                    "embed_positions._float_tensor",
                ],
            },
            prefix: "model.",
            has_logits_bias: self.variant != Variant::M2m100,
            start_token: self.start_token,
            notice: self
                .drops_layers
                .then_some("the config's layerdrop is not applied: every layer runs in every step"),
            projections,
            // A token goes through one stack only.
            blocks: encoder.layers.max(decoder.layers),
            block_activations: 26 * width + 3 * encoder.mlp_width.max(decoder.mlp_width),
            fused_block_activations: 12 * width + 2 * encoder.mlp_width.max(decoder.mlp_width),
            heads: encoder.heads.max(decoder.heads),
            attention: AttentionShape::new(width / encoder.heads, MaskType::Bidirectional)
                .with_dropout(self.dropouts[1] > 0.0),
            ..Outline::default()
        }
    }
}
