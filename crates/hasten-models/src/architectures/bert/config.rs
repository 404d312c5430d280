//! The names and configs of BERT's family. Absent keys take transformers' defaults.

use hasten::ops::{AttentionShape, MaskType};
use hasten::{Result, Tensor};

use crate::activation::Activation;
use crate::architectures::parts::{read_activation, read_heads, read_token};
use crate::architectures::{Outline, repeated};
use crate::fields::Fields;

/// One network under three sets of names, with three heads.
pub(crate) struct Variant {
    pub(super) prefix: &'static str,
    embedding_names: &'static [&'static str],
    pub(super) stack: &'static str,
    /// The projections of queries, keys, values and the output; then the feed-forward's two.
    pub(super) projections: [&'static str; 6],
    pub(super) norms: [&'static str; 2],
    /// A layer of the model's width, and one with an output for each label.
    pub(super) label_layers: &'static [&'static str],
    pub(super) head_activation: fn(&Tensor) -> Result<Tensor>,
    other_heads: &'static [&'static str],
    /// The width, the feed-forward's width, the heads, the blocks, the activation, and then the rates of `dropouts`.
    keys: [&'static str; 8],
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Bert,
    /// It numbers positions as fairseq does, and its head has dropout before both layers.
    Roberta,
    /// It has no token types, and no dropout after attention's output.
    Distilled,
}

pub(crate) const BERT: Variant = Variant {
    prefix: "bert.",
    embedding_names: &["bert.embeddings.word_embeddings.weight"],
    stack: "encoder.layer",
    projections: [
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "intermediate.dense",
        "output.dense",
    ],
    norms: ["attention.output.LayerNorm", "output.LayerNorm"],
    label_layers: &["bert.pooler.dense", "classifier"],
    head_activation: Tensor::tanh,
    other_heads: &["cls.", "qa_outputs."],
    keys: [
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_hidden_layers",
        "hidden_act",
        "hidden_dropout_prob",
        "attention_probs_dropout_prob",
        "classifier_dropout",
    ],
    kind: Kind::Bert,
};

pub(crate) const ROBERTA: Variant = Variant {
    prefix: "roberta.",
    embedding_names: &["roberta.embeddings.word_embeddings.weight"],
    label_layers: &["classifier.dense", "classifier.out_proj"],
    other_heads: &["lm_head.", "qa_outputs.", "pooler.", "roberta.pooler.", "classifier.weight", "classifier.bias"],
    kind: Kind::Roberta,
    ..BERT
};

pub(crate) const DISTILBERT: Variant = Variant {
    prefix: "distilbert.",
    embedding_names: &["distilbert.embeddings.word_embeddings.weight"],
    stack: "transformer.layer",
    projections: ["attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "ffn.lin1", "ffn.lin2"],
    norms: ["sa_layer_norm", "output_layer_norm"],
    label_layers: &["pre_classifier", "classifier"],
    head_activation: Tensor::relu,
    other_heads: &["vocab_", "qa_outputs."],
    keys: [
        "dim",
        "hidden_dim",
        "n_heads",
        "n_layers",
        "activation",
        "dropout",
        "attention_dropout",
        "seq_classif_dropout",
    ],
    kind: Kind::Distilled,
};

pub(crate) struct Config {
    pub(super) variant: &'static Variant,
    pub(super) vocabulary: usize,
    pub(super) width: usize,
    mlp_width: usize,
    pub(super) heads: usize,
    pub(super) layers: usize,
    pub(super) positions: usize,
    pub(super) token_types: usize,
    pub(super) activation: Activation,
    pub(super) epsilon: f64,
    /// For each layer's output, attention's weights and the head.
    pub(super) dropouts: [f64; 3],
    pub(super) padding_token: usize,
}

impl Config {
    pub(crate) fn read(config: &Fields, variant: &'static Variant) -> Result<Self> {
        config.forbid(&["is_decoder", "add_cross_attention", "sinusoidal_pos_embds"])?;
        if config.text("position_embedding_type")?.is_some_and(|kind| kind != "absolute") {
            return Err(config.unsupported("position_embedding_type", "absolute"));
        }
        let [width, mlp_width, heads, layers, activation, dropout, of_attention, of_head] = variant.keys;
        let (vocabulary, width) = (config.required("vocab_size", Fields::size)?, config.required(width, Fields::size)?);
        let dropout = config.rate(dropout)?.unwrap_or(0.1);
        let of_head = config.rate(of_head)?.unwrap_or(if variant.kind == Kind::Distilled { 0.2 } else { dropout });
        Ok(Self {
            variant,
            vocabulary,
            width,
            mlp_width: config.required(mlp_width, Fields::size)?,
            heads: read_heads(config, heads, width)?,
            layers: config.required(layers, Fields::layers)?,
            positions: config.size("max_position_embeddings")?.unwrap_or(512),
            token_types: if variant.kind == Kind::Distilled { 0 } else { config.size("type_vocab_size")?.unwrap_or(2) },
            activation: read_activation(config, activation, "gelu")?,
            epsilon: config.positive("layer_norm_eps")?.filter(|_| variant.kind != Kind::Distilled).unwrap_or(1e-12),
            dropouts: [dropout, config.rate(of_attention)?.unwrap_or(0.1), of_head],
            padding_token: read_token(config, "pad_token_id", vocabulary)?
                .unwrap_or(usize::from(variant.kind == Kind::Roberta)),
        })
    }

    pub(super) fn describe(&self) -> Outline {
        let Self { variant, width, mlp_width, .. } = *self;
        let sizes = [(width, width); 4].into_iter().chain([(width, mlp_width), (mlp_width, width)]);
        let block: Vec<_> = variant
            .projections
            .into_iter()
            .zip(sizes)
            .map(|(name, (inputs, outputs))| (name, inputs, outputs))
            .collect();
        let positions =
            self.positions.saturating_sub(if variant.kind == Kind::Roberta { self.padding_token + 1 } else { 0 });
        Outline {
            vocabulary: self.vocabulary,
            width,
            positions: Some(positions),
            length_limit: Some(positions),
            embedding_names: variant.embedding_names,
            unused_tensors: &["position_ids", "token_type_ids"],
            prefix: variant.prefix,
            other_heads: variant.other_heads,
            label_layers: variant.label_layers,
            projections: repeated(&format!("{}{}", variant.prefix, variant.stack), self.layers, &block),
            blocks: self.layers,
            block_activations: 14 * width + 2 * mlp_width,
            fused_block_activations: 8 * width + 2 * mlp_width,
            heads: self.heads,
            attention: AttentionShape::new(width / self.heads, MaskType::Bidirectional)
                .with_dropout(self.dropouts[1] > 0.0),
            ..Outline::default()
        }
    }
}
