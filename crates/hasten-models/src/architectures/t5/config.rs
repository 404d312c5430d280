//! T5's config. Absent keys take transformers' defaults.

use hasten::Result;
use hasten::ops::{AttentionShape, MaskType};

use super::position_bias::Distances;
use crate::activation::{self, Activation};
use crate::architectures::{Outline, ProjectionShape, require_class};
use crate::fields::Fields;

pub(crate) struct Config {
    pub(super) vocabulary: usize,
    pub(super) width: usize,
    pub(super) heads: usize,
    pub(super) head_width: usize,
    pub(super) encoder_layers: usize,
    pub(super) decoder_layers: usize,
    pub(super) distances: Distances,
    pub(super) activation: Activation,
    pub(super) is_gated: bool,
    pub(super) epsilon: f64,
    pub(super) dropout: f64,
    pub(super) start_token: u32,
    pub(super) scales_output: bool,
    mlp_width: usize,
    positions: Option<usize>,
    may_tie_head: bool,
}

impl Config {
    pub(crate) fn read(config: &Fields) -> Result<Self> {
        require_class(config, &["ForConditionalGeneration", "WithLMHeadModel"])?;
        if config.flag("is_encoder_decoder")? == Some(false) {
            return Err(config.unsupported("is_encoder_decoder", "T5 with its decoder"));
        }
        let vocabulary = config.required("vocab_size", Fields::size)?;
        let encoder_layers = config.required("num_layers", Fields::layers)?;
        let (activation, is_gated) = read_activation(config)?;
        let start_token = config.integer("decoder_start_token_id")?.or(config.integer("pad_token_id")?).unwrap_or(0);
        if !(0..vocabulary as i64).contains(&start_token) {
            return Err(config
                .error(format_args!("decoder_start_token_id ({start_token}) is outside vocab_size ({vocabulary})")));
        }
        let may_tie_head = config.flag("tie_word_embeddings")?.unwrap_or(true);
        Ok(Self {
            vocabulary,
            width: config.required("d_model", Fields::size)?,
            heads: config.required("num_heads", Fields::size)?,
            head_width: config.required("d_kv", Fields::size)?,
            encoder_layers,
            decoder_layers: config.layers("num_decoder_layers")?.unwrap_or(encoder_layers),
            distances: Distances::read(config)?,
            activation,
            is_gated,
            epsilon: config.positive("layer_norm_epsilon")?.unwrap_or(1e-6),
            dropout: config.rate("dropout_rate")?.unwrap_or(0.1),
            start_token: start_token as u32,
            // transformers 5 always writes that the head is tied, and states the scaling apart.
            scales_output: config.flag("scale_decoder_outputs")?.unwrap_or(may_tie_head),
            mlp_width: config.required("d_ff", Fields::size)?,
            positions: config.size("n_positions")?,
            may_tie_head,
        })
    }

    pub(super) fn describe(&self) -> Outline {
        let inner = self.heads * self.head_width;
        let attention = vec![
            ("q", self.width, inner),
            ("k", self.width, inner),
            ("v", self.width, inner),
            ("o", inner, self.width),
        ];
        let inputs: &[&str] = if self.is_gated { &["wi_0", "wi_1"] } else { &["wi"] };
        let mut mlp: Vec<_> = inputs.iter().map(|&name| (name, self.width, self.mlp_width)).collect();
        mlp.push(("wo", self.mlp_width, self.width));

        let mut projections = Vec::new();
        for (stack, blocks, layers) in [
            ("encoder", self.encoder_layers, vec![("0.SelfAttention", &attention), ("1.DenseReluDense", &mlp)]),
            (
                "decoder",
                self.decoder_layers,
                vec![("0.SelfAttention", &attention), ("1.EncDecAttention", &attention), ("2.DenseReluDense", &mlp)],
            ),
        ] {
            for block in 0..blocks {
                for (layer, shapes) in &layers {
                    projections.extend(shapes.iter().map(|&(name, inputs, outputs)| ProjectionShape {
                        path: format!("{stack}.block.{block}.layer.{layer}.{name}"),
                        inputs,
                        outputs,
                    }));
                }
            }
        }
        Outline {
            is_encoder_decoder: true,
            vocabulary: self.vocabulary,
            width: self.width,
            positions: self.positions,
            length_limit: None,
            may_tie_head: self.may_tie_head,
            embedding_names: &["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"],
            unused_tensors: &["EncDecAttention.relative_attention_bias.weight"],
            projections,
            // A token goes through one stack only.
            blocks: self.encoder_layers.max(self.decoder_layers),
            block_activations: 12 * self.width + 12 * inner + (2 + 2 * inputs.len()) * self.mlp_width,
            fused_block_activations: 5 * self.width + 6 * inner + (1 + inputs.len()) * self.mlp_width,
            heads: self.heads,
            key_width: Some(inner),
            attention: AttentionShape::new(self.head_width, MaskType::Bidirectional)
                .with_bias(true)
                .with_dropout(self.dropout > 0.0),
            start_token: self.start_token,
            ..Outline::default()
        }
    }
}

/// `feed_forward_proj` implies two other keys, which win where a config states them.
fn read_activation(config: &Fields) -> Result<(Activation, bool)> {
    let kind = config.text("feed_forward_proj")?.unwrap_or_else(|| "relu".to_owned());
    let (implied, is_gated) = match kind.strip_prefix("gated-") {
        Some("gelu") => ("gelu_new", true),
        Some(name) => (name, true),
        None => (kind.as_str(), false),
    };
    let find = |name: &str, key| activation::by_name(name).ok_or_else(|| config.unsupported(key, activation::NAMES));
    let implied = find(implied, "feed_forward_proj")?;
    let activation = config.text("dense_act_fn")?.map_or(Ok(implied), |name| find(&name, "dense_act_fn"))?;
    Ok((activation, config.flag("is_gated_act")?.unwrap_or(is_gated)))
}
