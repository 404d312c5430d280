//! What a config says about a model, in terms that all architectures share. It is known without PyTorch.

use std::collections::{BTreeMap, HashMap};

use hasten::ops::AttentionShape;
use hasten::{Builder, Result, Unit};

use super::{Architecture, MeshPlan};
use crate::Task;
use crate::checkpoint_layout::CheckpointLayout;
use crate::layer_builder::{ClassifierInit, LayerBuilder};
use crate::lm_head::LM_HEAD_WEIGHT;
use crate::transformers::TransformersArchitecture;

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
    /// The layers' mean `num_kv_heads * head_dim`, where that is not `hidden_size`.
    pub(crate) kv_dim: Option<usize>,
    /// The floats that generation keeps for a sequence in all recurrent layers, whatever its length.
    pub(crate) recurrent_state_size: usize,
    /// The longest sequence that the model was made for, if its config says.
    pub(crate) max_position_embeddings: Option<usize>,
    /// The longest sequence that hasten can run the model on, if there is one.
    pub(crate) length_limit: Option<usize>,
    /// The length past which all of a sequence gets other rotary angles, so that its cached keys no longer hold.
    pub(crate) rope_switch_length: Option<usize>,
    pub(crate) decoder_start_token_id: u32,
    /// What the config asks for in training, and hasten leaves out.
    pub(crate) notice: Option<&'static str>,

    /// Whether the config lets the head be the embedding table. Files with a head of its own overrule it.
    pub(crate) tie_word_embeddings: bool,
    pub(crate) final_logit_softcapping: Option<f64>,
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
    pub(crate) layout: CheckpointLayout,
    pub(crate) has_final_logits_bias: bool,
    /// Whether the blocks have stored tensors that are never trained.
    pub(crate) has_buffers: bool,
    /// Whether linear layers store `[in_features, out_features]`, as GPT-2's `Conv1D` does.
    pub(crate) fan_in_fan_out: bool,
    /// Every linear layer but the head, with routers and experts. [`Self::of`] records them.
    pub(crate) projections: Vec<ProjectionShape>,
    /// Every parameter but a language model's head. [`Self::of`] records them.
    pub(crate) parameter_shapes: BTreeMap<String, Vec<usize>>,
    /// The elements of embedding tables other than the tokens' own that no block holds.
    pub(crate) other_table_parameters: u64,
    /// The elements of each block's parameters. [`Self::of`] records them.
    pub(crate) block_parameters: Vec<u64>,
    pub(crate) mesh_plan: MeshPlan,

    /// Roughly the floats that one layer keeps for backward, for each token.
    pub(crate) layer_activations: usize,
    /// `layer_activations` with hasten's own kernels, which keep no masks and fewer results.
    pub(crate) fused_layer_activations: usize,
    /// The shape of a layer's self-attention, or with an encoder the encoder's, leaving out any window.
    pub(crate) attention: AttentionShape,
    pub(crate) sliding_attention: Option<SlidingAttention>,

    /// The class that runs the model, unless hasten does.
    pub(crate) transformers: Option<TransformersArchitecture>,
}

/// The attention of the layers with the shortest window.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SlidingAttention {
    /// The length up to which the window hides nothing.
    pub(crate) window: usize,
    pub(crate) shape: AttentionShape,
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
        spec.block_parameters = builder.parameters().units()[1..].iter().map(count_elements).collect();
        for parameter in builder.parameters().units()[0].parameters() {
            if parameter.name().contains("embed_tokens_") {
                spec.other_table_parameters += parameter.shape().iter().product::<usize>() as u64;
            }
        }
        Ok(spec)
    }

    pub(crate) fn task(&self) -> Task {
        if !self.classifier_layers.is_empty() {
            Task::Classify
        } else if self.is_encoder_decoder {
            Task::Seq2seq
        } else {
            Task::Causal
        }
    }

    /// [`Self::head_name`], if the model has a head that predicts tokens.
    pub(crate) fn lm_head_name(&self) -> Option<&'static str> {
        self.classifier_layers.is_empty().then(|| self.head_name())
    }

    /// The same, if the config ties that head to the embedding table.
    pub(crate) fn tied_head_name(&self) -> Option<&'static str> {
        if self.tie_word_embeddings { self.lm_head_name() } else { None }
    }

    /// The name of the embedding table's weight.
    pub(crate) fn embedding_name(&self) -> &'static str {
        self.embedding_names[0]
    }

    /// The name of the head's weight, where that is not the embedding table.
    pub(crate) fn head_name(&self) -> &'static str {
        self.transformers.as_ref().and_then(|architecture| architecture.head_name).unwrap_or(LM_HEAD_WEIGHT)
    }

    pub(crate) fn head_shape(&self) -> [usize; 2] {
        let shape = self.transformers.as_ref().and_then(TransformersArchitecture::head_shape);
        shape.unwrap_or([self.vocab_size, self.hidden_size])
    }

    /// The names of the embedding table and of any head, which have a row for each token.
    pub(crate) fn tables(&self) -> impl Iterator<Item = &'static str> {
        [self.embedding_name()].into_iter().chain(self.lm_head_name())
    }

    /// Each other name of the embedding table, paired with its own.
    pub(crate) fn tied_weights(&self, has_tied_head: bool) -> Vec<(&str, &str)> {
        let mut aliases = self.embedding_names[1..].to_vec();
        if has_tied_head {
            aliases.push(self.head_name());
        }
        aliases.into_iter().map(|alias| (alias, self.embedding_name())).collect()
    }
}

fn count_elements(unit: &Unit) -> u64 {
    let elements =
        |shape: Vec<usize>| shape.into_iter().fold(1_u64, |product, size| product.saturating_mul(size as u64));
    unit.parameters().iter().map(|parameter| elements(parameter.shape())).fold(0, u64::saturating_add)
}

#[derive(Clone)]
pub(crate) struct ProjectionShape {
    pub(crate) path: String,
    pub(crate) in_features: usize,
    pub(crate) out_features: usize,
    /// Whether quantising the model rounds it.
    pub(crate) is_quantizable: bool,
    /// Whether it chooses a mixture's experts. Gemma 4's router is a linear layer all the same.
    pub(crate) is_router: bool,
    pub(crate) kind: ProjectionKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ProjectionKind {
    Linear,
    /// A mixture's router, which transformers keeps as a bare parameter and not as a linear layer.
    Router,
    /// One parameter, whose name is the path, with a matrix for each expert. `is_transposed` says that each is stored
    /// as `[in_features, out_features]`.
    Experts {
        num_experts: usize,
        is_transposed: bool,
    },
}

impl ProjectionShape {
    pub(crate) fn num_matrices(&self) -> usize {
        if let ProjectionKind::Experts { num_experts, .. } = self.kind { num_experts } else { 1 }
    }

    /// The name of the parameter that holds its weights.
    pub(crate) fn weight_name(&self) -> String {
        match self.kind {
            ProjectionKind::Linear | ProjectionKind::Router => format!("{}.weight", self.path),
            ProjectionKind::Experts { .. } => self.path.clone(),
        }
    }
}
