//! The names and configs of BERT's family. Absent keys take transformers' defaults.

use hasten::Result;
use hasten::ops::{Activation, AttentionShape, MaskType};

use crate::architectures::ModelSpec;
use crate::config_keys::{read_activation, read_num_heads, read_token_id};
use crate::json_config::JsonConfig;

/// One network under three sets of names, with three heads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Variant {
    Bert,
    /// Numbers positions as fairseq does, and has dropout before both layers of its head.
    Roberta,
    /// Has no token types, and no dropout after attention's output.
    DistilBert,
}

impl Variant {
    pub(super) fn names(self) -> &'static CheckpointNames {
        match self {
            Self::Bert => &BERT_NAMES,
            Self::Roberta => &ROBERTA_NAMES,
            Self::DistilBert => &DISTILBERT_NAMES,
        }
    }

    fn keys(self) -> &'static ConfigKeys {
        match self {
            Self::Bert | Self::Roberta => &BERT_KEYS,
            Self::DistilBert => &DISTILBERT_KEYS,
        }
    }
}

/// What a variant's checkpoints call each part.
pub(super) struct CheckpointNames {
    pub(super) base_model_prefix: &'static str,
    embedding_names: &'static [&'static str],
    pub(super) layers: &'static str,
    /// The projections of queries, keys, values and the output.
    pub(super) attention: [&'static str; 4],
    pub(super) attention_norm: &'static str,
    pub(super) feed_forward: [&'static str; 2],
    pub(super) feed_forward_norm: &'static str,
    /// The pooler, and the layer with an output for each label.
    pub(super) classifier_layers: [&'static str; 2],
    other_head_prefixes: &'static [&'static str],
}

const BERT_NAMES: CheckpointNames = CheckpointNames {
    base_model_prefix: "bert.",
    embedding_names: &["bert.embeddings.word_embeddings.weight"],
    layers: "encoder.layer",
    attention: ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"],
    attention_norm: "attention.output.LayerNorm",
    feed_forward: ["intermediate.dense", "output.dense"],
    feed_forward_norm: "output.LayerNorm",
    classifier_layers: ["bert.pooler.dense", "classifier"],
    other_head_prefixes: &["cls.", "qa_outputs."],
};

const ROBERTA_NAMES: CheckpointNames = CheckpointNames {
    base_model_prefix: "roberta.",
    embedding_names: &["roberta.embeddings.word_embeddings.weight"],
    classifier_layers: ["classifier.dense", "classifier.out_proj"],
    other_head_prefixes: &[
        "lm_head.",
        "qa_outputs.",
        "pooler.",
        "roberta.pooler.",
        "classifier.weight",
        "classifier.bias",
    ],
    ..BERT_NAMES
};

const DISTILBERT_NAMES: CheckpointNames = CheckpointNames {
    base_model_prefix: "distilbert.",
    embedding_names: &["distilbert.embeddings.word_embeddings.weight"],
    layers: "transformer.layer",
    attention: ["attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"],
    attention_norm: "sa_layer_norm",
    feed_forward: ["ffn.lin1", "ffn.lin2"],
    feed_forward_norm: "output_layer_norm",
    classifier_layers: ["pre_classifier", "classifier"],
    other_head_prefixes: &["vocab_", "qa_outputs."],
};

/// What a variant's config calls these fields of [`Config`].
struct ConfigKeys {
    hidden_size: &'static str,
    intermediate_size: &'static str,
    num_attention_heads: &'static str,
    num_hidden_layers: &'static str,
    hidden_act: &'static str,
    hidden_dropout_prob: &'static str,
    attention_probs_dropout_prob: &'static str,
    classifier_dropout: &'static str,
}

const BERT_KEYS: ConfigKeys = ConfigKeys {
    hidden_size: "hidden_size",
    intermediate_size: "intermediate_size",
    num_attention_heads: "num_attention_heads",
    num_hidden_layers: "num_hidden_layers",
    hidden_act: "hidden_act",
    hidden_dropout_prob: "hidden_dropout_prob",
    attention_probs_dropout_prob: "attention_probs_dropout_prob",
    classifier_dropout: "classifier_dropout",
};

const DISTILBERT_KEYS: ConfigKeys = ConfigKeys {
    hidden_size: "dim",
    intermediate_size: "hidden_dim",
    num_attention_heads: "n_heads",
    num_hidden_layers: "n_layers",
    hidden_act: "activation",
    hidden_dropout_prob: "dropout",
    attention_probs_dropout_prob: "attention_dropout",
    classifier_dropout: "seq_classif_dropout",
};

const DEFAULT_LAYER_NORM_EPS: f64 = 1e-12;

pub(crate) struct Config {
    pub(super) variant: Variant,
    pub(super) vocab_size: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    num_attention_heads: usize,
    pub(super) num_hidden_layers: usize,
    pub(super) max_position_embeddings: usize,
    pub(super) type_vocab_size: usize,
    pub(super) hidden_act: Activation,
    pub(super) layer_norm_eps: f64,
    pub(super) hidden_dropout_prob: f64,
    pub(super) attention_probs_dropout_prob: f64,
    pub(super) classifier_dropout: f64,
    pub(super) pad_token_id: usize,
}

impl Config {
    pub(crate) fn read(config: &JsonConfig, variant: Variant) -> Result<Self> {
        config.forbid(&["is_decoder", "add_cross_attention", "sinusoidal_pos_embds"])?;
        if config.string("position_embedding_type")?.is_some_and(|kind| kind != "absolute") {
            return Err(config.unsupported("position_embedding_type", "absolute"));
        }
        let keys = variant.keys();
        let is_distilbert = variant == Variant::DistilBert;
        let vocab_size = config.required("vocab_size", JsonConfig::size)?;
        let hidden_size = config.required(keys.hidden_size, JsonConfig::size)?;
        let hidden_dropout_prob = config.rate(keys.hidden_dropout_prob)?.unwrap_or(0.1);
        let default_classifier_dropout = if is_distilbert { 0.2 } else { hidden_dropout_prob };
        let classifier_dropout = config.rate(keys.classifier_dropout)?.unwrap_or(default_classifier_dropout);
        let default_pad_token_id = usize::from(variant == Variant::Roberta);
        Ok(Self {
            variant,
            vocab_size,
            hidden_size,
            intermediate_size: config.required(keys.intermediate_size, JsonConfig::size)?,
            num_attention_heads: read_num_heads(config, keys.num_attention_heads, hidden_size)?,
            num_hidden_layers: config.required(keys.num_hidden_layers, JsonConfig::layer_count)?,
            max_position_embeddings: config.size("max_position_embeddings")?.unwrap_or(512),
            type_vocab_size: if is_distilbert { 0 } else { config.size("type_vocab_size")?.unwrap_or(2) },
            hidden_act: read_activation(config, keys.hidden_act, "gelu")?,
            layer_norm_eps: match config.positive("layer_norm_eps")? {
                // DistilBERT's class does not read the key.
                Some(eps) if !is_distilbert => eps,
                _ => DEFAULT_LAYER_NORM_EPS,
            },
            hidden_dropout_prob,
            attention_probs_dropout_prob: config.rate(keys.attention_probs_dropout_prob)?.unwrap_or(0.1),
            classifier_dropout,
            pad_token_id: read_token_id(config, "pad_token_id", vocab_size)?.unwrap_or(default_pad_token_id),
        })
    }

    pub(super) fn head_dim(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }

    pub(super) fn model_spec(&self) -> ModelSpec {
        let Self { hidden_size, intermediate_size, .. } = *self;
        let names = self.variant.names();
        let first_position = if self.variant == Variant::Roberta { self.pad_token_id + 1 } else { 0 };
        let max_length = self.max_position_embeddings.saturating_sub(first_position);
        ModelSpec {
            vocab_size: self.vocab_size,
            hidden_size,
            num_layers: self.num_hidden_layers,
            num_heads: self.num_attention_heads,
            max_position_embeddings: Some(max_length),
            length_limit: Some(max_length),
            embedding_names: names.embedding_names,
            base_model_prefix: names.base_model_prefix,
            unused_suffixes: &["position_ids", "token_type_ids"],
            other_head_prefixes: names.other_head_prefixes,
            classifier_layers: &names.classifier_layers,
            layer_activations: 14 * hidden_size + 2 * intermediate_size,
            fused_layer_activations: 8 * hidden_size + 2 * intermediate_size,
            attention: AttentionShape::new(self.head_dim(), MaskType::Bidirectional)
                .with_dropout(self.attention_probs_dropout_prob > 0.0),
            ..ModelSpec::default()
        }
    }
}
