//! What a config says about a model, in terms that all architectures share. It is known without PyTorch.

use std::collections::{BTreeMap, HashMap};

use hasten::ops::AttentionShape;
use hasten::{Builder, Remedy, Result, Split, refuse};

use super::Architecture;
use crate::layer_builder::{ClassifierInit, LayerBuilder};
use crate::lm_head::LM_HEAD_WEIGHT;

/// A model's sizes, the names in its checkpoints, and the facts that memory estimates need.
#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub(crate) struct ModelSpec {
    pub(crate) is_encoder_decoder: bool,
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    /// The layers that a token goes through: with an encoder, those of the deeper stack.
    pub(crate) num_layers: usize,
    pub(crate) num_heads: usize,
    /// `num_kv_heads * head_dim`, where that is not `hidden_size`.
    pub(crate) kv_dim: Option<usize>,
    /// The longest sequence that the model was made for, if its config says.
    pub(crate) max_position_embeddings: Option<usize>,
    /// The longest sequence that hasten can run the model on, if there is one.
    pub(crate) length_limit: Option<usize>,
    pub(crate) decoder_start_token_id: u32,
    /// What the config asks for in training, and hasten leaves out.
    pub(crate) notice: Option<&'static str>,

    /// Whether the config lets the head be the embedding table. Files with a head of its own overrule it.
    pub(crate) tie_word_embeddings: bool,
    /// The embedding table's name, and then others that files store it under.
    pub(crate) embedding_names: &'static [&'static str],
    /// What the names of the base model's tensors start with. The files of a model with no head lack it.
    pub(crate) base_model_prefix: &'static str,
    /// The endings of the names of tensors that files hold and the model does not use.
    pub(crate) unused_suffixes: &'static [&'static str],
    /// The beginnings of the names of tensors that belong to other tasks' heads.
    pub(crate) other_head_prefixes: &'static [&'static str],
    /// For a classifier, the layers that are made for the user's labels. The last has an output for each.
    pub(crate) classifier_layers: &'static [&'static str],
    pub(crate) has_final_logits_bias: bool,
    /// Whether linear layers store `[in_features, out_features]`, as GPT-2's `Conv1D` does.
    pub(crate) fan_in_fan_out: bool,
    /// Every linear layer but the head. [`Self::of`] records them.
    pub(crate) projections: Vec<ProjectionShape>,
    /// Every parameter but a language model's head. [`Self::of`] records them.
    pub(crate) parameter_shapes: BTreeMap<String, Vec<usize>>,
    pub(crate) tp_plan: TensorParallelPlan,

    /// Roughly the floats that one layer keeps for backward, for each token.
    pub(crate) layer_activations: usize,
    /// `layer_activations` with the CPU's kernels, which keep no masks and no scores.
    pub(crate) fused_layer_activations: usize,
    /// The shape of a layer's self-attention, or with an encoder the encoder's, leaving out any window.
    pub(crate) attention: AttentionShape,
    /// The shortest sliding window of any layer.
    pub(crate) min_sliding_window: Option<usize>,
}

impl ModelSpec {
    /// What the architecture states, and the shapes that building it gives.
    pub(crate) fn of(architecture: &dyn Architecture) -> Result<Self> {
        let mut spec = architecture.spec();
        let classifier = ClassifierInit { num_labels: 1, is_trained: true, weights: HashMap::new() };
        let builder = Builder::for_shapes();
        let root = LayerBuilder::root(builder.clone(), &spec, None, Some(classifier));
        architecture.build(&root, None)?;
        spec.projections = root.projections();
        spec.parameter_shapes = builder.parameters().all().map(|each| (each.name().to_owned(), each.shape())).collect();
        Ok(spec)
    }

    pub(crate) fn is_classifier(&self) -> bool {
        !self.classifier_layers.is_empty()
    }

    /// The name of the embedding table's weight.
    pub(crate) fn embedding_name(&self) -> &'static str {
        self.embedding_names[0]
    }

    /// The names of the embedding table and of any head, which have a row for each token.
    pub(crate) fn tables(&self) -> impl Iterator<Item = &'static str> {
        let head = if self.is_classifier() { None } else { Some(LM_HEAD_WEIGHT) };
        [self.embedding_name()].into_iter().chain(head)
    }

    /// Each other name of the embedding table, paired with its own.
    pub(crate) fn tied_weights(&self, has_tied_head: bool) -> Vec<(&str, &str)> {
        let mut aliases = self.embedding_names[1..].to_vec();
        if has_tied_head {
            aliases.push(LM_HEAD_WEIGHT);
        }
        aliases.into_iter().map(|alias| (alias, self.embedding_name())).collect()
    }
}

#[derive(Clone)]
pub(crate) struct ProjectionShape {
    pub(crate) path: String,
    pub(crate) in_features: usize,
    pub(crate) out_features: usize,
}

/// How tensor parallelism splits a model, like transformers' `tp_plan`. The default is that it cannot.
#[derive(Default)]
pub(crate) struct TensorParallelPlan {
    /// Each split layer, by the last part of its name.
    pub(crate) layers: &'static [(&'static str, Split)],
    /// The counts that are divided among the ranks, each with what it counts.
    pub(crate) divided_sizes: Vec<(usize, &'static str)>,
}

impl TensorParallelPlan {
    pub(crate) fn check(&self, tp_size: usize) -> Result<()> {
        if tp_size > 1 && self.layers.is_empty() {
            refuse!(remedy: Remedy::ShardFully, "tensor parallelism is for the Llama family only.");
        }
        if !self.divides_among(tp_size) {
            let sizes: Vec<_> = self.divided_sizes.iter().map(|(size, what)| format!("{size} {what}")).collect();
            let possible: Vec<_> =
                (1..=256).filter(|&ranks| self.divides_among(ranks)).map(|ranks| ranks.to_string()).collect();
            refuse!(
                "tensor parallelism of {tp_size} needs sizes that {tp_size} divides, and the model has {}. \
                 It can be {}.",
                sizes.join(", "),
                possible.join(" or ")
            );
        }
        Ok(())
    }

    fn divides_among(&self, ranks: usize) -> bool {
        self.divided_sizes.iter().all(|(size, _)| size.is_multiple_of(ranks))
    }
}
