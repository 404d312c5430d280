//! LoRA: a frozen linear layer `W` becomes `W + scale B A`, where only the thin matrices `A` and `B` are trained.

pub(crate) mod peft;
pub(crate) mod rows;

use std::collections::BTreeSet;
use std::rc::Rc;

use hasten::{Builder, Init, Parameter, Pass, Result, Split, Tensor, WeightSource, ops, refuse};

use crate::architectures::{Outline, ProjectionShape};

/// The shape of an adapter.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lora {
    /// The rows of `A` and the columns of `B`.
    pub rank: usize,
    /// The scale is this over the rank.
    pub alpha: f64,
    /// Whether the scale is over the rank's square root instead.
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

    pub(crate) fn adapted<'a>(&'a self, outline: &'a Outline) -> impl Iterator<Item = &'a ProjectionShape> {
        outline.projections.iter().filter(|shape| self.adapts(&shape.path))
    }

    /// PEFT saves the names that it was given, and needs only one of them to be in the model.
    pub(crate) fn without_absent_targets(mut self, outline: &Outline) -> Self {
        if self.targets.iter().any(|target| has_layer(outline, target)) {
            self.targets.retain(|target| has_layer(outline, target));
        }
        self
    }

    pub(crate) fn check(&self, outline: &Outline) -> Result<()> {
        let widest = outline.projections.iter().map(|shape| shape.inputs.max(shape.outputs)).max().unwrap_or(0);
        if self.rank == 0 || self.rank > widest.max(4096) {
            refuse!("the LoRA rank must be from 1 to {}, not {}", widest.max(4096), self.rank);
        }
        if !(self.alpha.is_finite() && self.alpha > 0.0) {
            refuse!("the LoRA alpha must be above 0, not {}", self.alpha);
        }
        let is_causal = !outline.is_encoder_decoder && outline.label_layers.is_empty();
        if let Some(token) =
            self.trained_tokens.iter().find(|token| !is_causal || **token as usize >= outline.vocabulary)
        {
            refuse!(
                "LoRA cannot train the rows of token {token}. They must be a causal model's, and in its vocabulary."
            );
        }
        if let Some(target) = self.targets.iter().find(|target| !has_layer(outline, target)) {
            refuse!(
                "LoRA cannot adapt `{target}`. The layers that it can adapt are {}.",
                layer_names(outline).join(", ")
            );
        }
        Ok(())
    }
}

fn has_layer(outline: &Outline, target: &str) -> bool {
    outline.projections.iter().any(|shape| ends_with_segments(&shape.path, target))
}

fn ends_with_segments(path: &str, target: &str) -> bool {
    path.strip_suffix(target).is_some_and(|before| before.is_empty() || before.ends_with('.'))
}

/// The last segments of the linear layers' paths.
fn layer_names(outline: &Outline) -> Vec<String> {
    let names: BTreeSet<_> = outline.projections.iter().filter_map(|shape| shape.path.rsplit('.').next()).collect();
    names.into_iter().map(str::to_owned).collect()
}

/// An adapter on its way into a model.
pub(crate) struct Adapter {
    pub(crate) shape: Lora,
    /// `None` starts a new one.
    pub(crate) weights: Option<Rc<dyn WeightSource>>,
}

impl Adapter {
    /// The adapter's part for the linear layer at `builder`, if that is a target.
    pub(crate) fn attach(
        &self,
        builder: &Builder,
        [inputs, outputs]: [usize; 2],
        split: Option<Split>,
    ) -> Option<Result<LowRank>> {
        let Lora { rank, dropout, .. } = self.shape;
        // The matrix that has the split dimension is split as the layer is.
        let split_at = |side: Split| split.map(|split| if split == side { side } else { Split::Shared });
        self.shape.adapts(builder.path()).then(|| {
            let builder = builder.with_source(self.weights.clone()).trainable(true);
            Ok(LowRank {
                // PEFT's start: the adapter changes nothing until `B` moves.
                a: builder.split(split_at(Split::Inputs)).parameter(
                    "lora_A.weight",
                    &[rank, inputs],
                    Init::Uniform((inputs as f64).sqrt().recip()),
                )?,
                b: builder.split(split_at(Split::Outputs)).parameter(
                    "lora_B.weight",
                    &[outputs, rank],
                    Init::Constant(0.0),
                )?,
                scale: self.shape.scale(),
                dropout,
                splits_inputs: split == Some(Split::Inputs),
            })
        })
    }
}

pub(crate) struct LowRank {
    a: Parameter,
    b: Parameter,
    scale: f64,
    dropout: f64,
    splits_inputs: bool,
}

impl LowRank {
    pub(crate) fn term(&self) -> ops::LowRank {
        ops::LowRank::new(self.a.tensor(), self.b.tensor(), self.scale)
    }

    pub(crate) fn drops(&self, pass: &Pass) -> bool {
        pass.is_training() && self.dropout != 0.0
    }

    pub(crate) fn add_with_dropout(&self, pass: &Pass, input: &Tensor, output: Tensor) -> Result<Tensor> {
        let dropout = if self.splits_inputs { Pass::split_dropout } else { Pass::dropout };
        ops::add_low_rank(
            output,
            &dropout(pass, input, self.dropout)?,
            [&self.a.tensor(), &self.b.tensor()],
            self.scale,
        )
    }
}
