//! LoRA: a frozen linear layer `W` becomes `W + scale B A`, where only the thin matrices `A` and `B` are trained.
//!
//! Hu et al., 2021, "LoRA: Low-Rank Adaptation of Large Language Models".

pub(crate) mod peft;
pub(crate) mod trainable_tokens;

use std::collections::BTreeSet;
use std::rc::Rc;

use hasten::{Builder, Init, Parameter, Pass, Result, Split, Tensor, WeightSource, ops, refuse};

use crate::architectures::{ModelSpec, ProjectionShape};

/// PEFT's names for the two matrices, after the adapted layer's path.
pub(crate) const LORA_A: &str = "lora_A.weight";
pub(crate) const LORA_B: &str = "lora_B.weight";

/// The shape of an adapter.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lora {
    /// The rows of `A` and the columns of `B`.
    pub rank: usize,
    /// The scale is this over the rank.
    pub alpha: f64,
    /// Whether the scale is over the rank's square root instead: PEFT's `use_rslora`.
    pub rank_stabilised: bool,
    /// The dropout rate of each adapted layer's input, on its way to `A`.
    pub dropout: f64,
    /// The ends of the paths of the layers to adapt, such as `q_proj`. Empty means every linear layer but the head.
    pub targets: Vec<String>,
    /// The tokens whose rows in the embedding table and the head are trained too.
    pub trained_tokens: Vec<u32>,
}

impl Lora {
    /// On every linear layer but the head, with an alpha of twice the rank and no dropout.
    pub fn new(rank: usize) -> Self {
        let alpha = 2.0 * rank as f64;
        Self { rank, alpha, rank_stabilised: false, dropout: 0.0, targets: Vec::new(), trained_tokens: Vec::new() }
    }

    /// What `B A` is multiplied by.
    pub fn scale(&self) -> f64 {
        self.alpha / if self.rank_stabilised { (self.rank as f64).sqrt() } else { self.rank as f64 }
    }

    fn adapts(&self, path: &str) -> bool {
        self.targets.is_empty() || self.targets.iter().any(|target| ends_with_segments(path, target))
    }

    pub(crate) fn adapted<'a>(&'a self, spec: &'a ModelSpec) -> impl Iterator<Item = &'a ProjectionShape> {
        spec.projections.iter().filter(|shape| self.adapts(&shape.path))
    }

    /// PEFT saves the names that it was given, and needs only one of them to be in the model.
    pub(crate) fn remove_absent_targets(&mut self, spec: &ModelSpec) {
        if self.targets.iter().any(|target| has_layer(spec, target)) {
            self.targets.retain(|target| has_layer(spec, target));
        }
    }

    /// Whether training with these options can go on from a saved adapter. They may change dropout, and add tokens.
    pub(crate) fn can_continue(&self, saved: &Self, spec: &ModelSpec) -> bool {
        self.rank == saved.rank
            && self.alpha.to_bits() == saved.alpha.to_bits()
            && self.rank_stabilised == saved.rank_stabilised
            && self.trained_tokens.starts_with(&saved.trained_tokens)
            && spec.projections.iter().all(|shape| self.adapts(&shape.path) == saved.adapts(&shape.path))
    }

    pub(crate) fn check(&self, spec: &ModelSpec) -> Result<()> {
        let widest = spec.projections.iter().map(|shape| shape.in_features.max(shape.out_features)).max().unwrap_or(0);
        let max_rank = widest.max(4096);
        if self.rank == 0 || self.rank > max_rank {
            refuse!("the LoRA rank must be from 1 to {max_rank}, not {}", self.rank);
        }
        if !(self.alpha.is_finite() && self.alpha > 0.0) {
            refuse!("the LoRA alpha must be above 0, not {}", self.alpha);
        }
        let is_causal = !spec.is_encoder_decoder && !spec.is_classifier();
        if let Some(token) = self.trained_tokens.iter().find(|token| !is_causal || **token as usize >= spec.vocab_size)
        {
            refuse!(
                "LoRA cannot train the rows of token {token}. They must be a causal model's, and in its vocabulary."
            );
        }
        if let Some(target) = self.targets.iter().find(|target| !has_layer(spec, target)) {
            refuse!("LoRA cannot adapt `{target}`. The layers that it can adapt are {}.", layer_names(spec).join(", "));
        }
        Ok(())
    }
}

fn has_layer(spec: &ModelSpec, target: &str) -> bool {
    spec.projections.iter().any(|shape| ends_with_segments(&shape.path, target))
}

fn ends_with_segments(path: &str, target: &str) -> bool {
    path.strip_suffix(target).is_some_and(|before| before.is_empty() || before.ends_with('.'))
}

/// The last segments of the linear layers' paths.
fn layer_names(spec: &ModelSpec) -> Vec<String> {
    let names: BTreeSet<_> = spec.projections.iter().filter_map(|shape| shape.path.rsplit('.').next()).collect();
    names.into_iter().map(str::to_owned).collect()
}

/// How to make a model's adapter.
pub(crate) struct AdapterInit {
    pub(crate) config: Lora,
    /// A saved adapter's weights. `None` starts a new one.
    pub(crate) weights: Option<Rc<dyn WeightSource>>,
}

impl AdapterInit {
    /// The adapter's part for the linear layer at `builder`, if that is a target. `split` is the layer's own.
    pub(crate) fn layer_for(
        &self,
        builder: &Builder,
        in_features: usize,
        out_features: usize,
        split: Option<Split>,
    ) -> Result<Option<LoraLayer>> {
        if !self.config.adapts(builder.path()) {
            return Ok(None);
        }
        let Lora { rank, dropout, .. } = self.config;
        let builder = builder.with_source(self.weights.clone()).trainable(true);
        // The matrix that has the split dimension is split as the layer is, and the other is replicated.
        let split_if = |side: Split| split.map(|split| if split == side { side } else { Split::Shared });
        // PEFT's start: the adapter changes nothing until `B` moves.
        let init_a = Init::Uniform((in_features as f64).sqrt().recip());
        let init_b = Init::Constant(0.0);
        Ok(Some(LoraLayer {
            lora_a: builder.split(split_if(Split::Inputs)).parameter(LORA_A, &[rank, in_features], init_a)?,
            lora_b: builder.split(split_if(Split::Outputs)).parameter(LORA_B, &[out_features, rank], init_b)?,
            scaling: self.config.scale(),
            dropout,
            is_input_split: split == Some(Split::Inputs),
        }))
    }
}

/// The adapter on one linear layer.
pub(crate) struct LoraLayer {
    lora_a: Parameter,
    lora_b: Parameter,
    scaling: f64,
    dropout: f64,
    /// Whether tensor parallelism gives this rank only a slice of the input's features.
    is_input_split: bool,
}

impl LoraLayer {
    /// The adapter in the form that a linear layer adds to its own matmul.
    pub(crate) fn weights(&self) -> ops::LowRank {
        ops::LowRank::new(self.lora_a.tensor(), self.lora_b.tensor(), self.scaling)
    }

    pub(crate) fn has_dropout(&self, pass: &Pass) -> bool {
        pass.is_training() && self.dropout != 0.0
    }

    /// `output + lora_b(lora_a(dropout(input))) * scaling`
    pub(crate) fn add_with_dropout(&self, pass: &Pass, input: &Tensor, output: Tensor) -> Result<Tensor> {
        let input = if self.is_input_split {
            pass.split_dropout(input, self.dropout)?
        } else {
            pass.dropout(input, self.dropout)?
        };
        ops::add_low_rank(output, &input, [&self.lora_a.tensor(), &self.lora_b.tensor()], self.scaling)
    }
}
