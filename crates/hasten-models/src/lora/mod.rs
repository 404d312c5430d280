//! LoRA: a frozen linear layer `W` becomes `W + scale B A`, where only the thin matrices `A` and `B` are trained.
//!
//! Hu et al., 2021, "LoRA: Low-Rank Adaptation of Large Language Models".

pub(crate) mod dora;
pub(crate) mod experts;
pub(crate) mod peft;
mod peft_targets;
mod saved_modules;
pub(crate) mod targets;
pub(crate) mod trainable_tokens;

use std::collections::BTreeMap;
use std::rc::Rc;

use hasten::layers::Linear;
use hasten::{Builder, Init, Parameter, Pass, Result, Split, Tensor, WeightSource, ops, refuse};

use self::dora::Dora;
use self::targets::ends_with_segments;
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
    /// Whether each adapted row also has a trained length: PEFT's `use_dora`.
    pub dora: bool,
    /// The dropout rate of each adapted layer's input, on its way to `A`.
    pub dropout: f64,
    /// The layers to adapt: ends of paths, such as `q_proj`, or regular expressions for whole paths. Empty means every
    /// linear layer but the head, and a mixture's experts.
    pub targets: Vec<String>,
    /// The ends of the paths of modules that are trained whole and get no adapter, such as `lm_head`.
    pub modules_to_save: Vec<String>,
    /// The tokens whose rows in the embedding table and the head are trained too.
    pub trained_tokens: Vec<u32>,
    /// Whether a head that is the embedding table stays so when either is in `modules_to_save`.
    pub ensure_weight_tying: bool,
    /// The layers that PEFT's `rank_pattern` and `alpha_pattern` gave a shape of their own, by path.
    pub(crate) layer_shapes: BTreeMap<String, LayerShape>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LayerShape {
    rank: usize,
    alpha: f64,
}

impl Lora {
    /// On every linear layer but the head, with an alpha of twice the rank and no dropout.
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            alpha: 2.0 * rank as f64,
            rank_stabilised: false,
            dora: false,
            dropout: 0.0,
            targets: Vec::new(),
            modules_to_save: Vec::new(),
            trained_tokens: Vec::new(),
            ensure_weight_tying: true,
            layer_shapes: BTreeMap::new(),
        }
    }

    /// What `B A` is multiplied by.
    pub fn scale(&self) -> f64 {
        self.scale_for(LayerShape { rank: self.rank, alpha: self.alpha })
    }

    fn scale_for(&self, LayerShape { rank, alpha }: LayerShape) -> f64 {
        alpha / if self.rank_stabilised { (rank as f64).sqrt() } else { rank as f64 }
    }

    /// The scale of each layer that has a rank or an alpha of its own, by path.
    pub(crate) fn layer_scales(&self) -> BTreeMap<String, f64> {
        self.layer_shapes.iter().map(|(path, shape)| (path.clone(), self.scale_for(*shape))).collect()
    }

    fn shape_of(&self, path: &str) -> LayerShape {
        self.layer_shapes.get(path).copied().unwrap_or(LayerShape { rank: self.rank, alpha: self.alpha })
    }

    pub(crate) fn rank_of(&self, path: &str) -> usize {
        self.shape_of(path).rank
    }

    fn is_target(&self, path: &str) -> bool {
        let is_named = self.targets.is_empty() || self.targets.iter().any(|target| ends_with_segments(path, target));
        is_named && !self.saves(path)
    }

    /// A router gets an adapter only if it is named: changing where tokens go can starve experts.
    fn adapts(&self, shape: &ProjectionShape) -> bool {
        self.is_target(&shape.path) && !(shape.is_router && self.targets.is_empty())
    }

    pub(crate) fn adapted<'a>(&'a self, spec: &'a ModelSpec) -> impl Iterator<Item = &'a ProjectionShape> {
        spec.projections.iter().filter(|shape| self.adapts(shape))
    }

    /// Whether training with these options can go on from a saved adapter. Both must be [resolved](Self::resolved).
    ///
    /// The options may change dropout, and add tokens and modules.
    pub(crate) fn can_continue(&self, saved: &Self, spec: &ModelSpec) -> bool {
        self.rank == saved.rank
            && self.alpha.to_bits() == saved.alpha.to_bits()
            && self.rank_stabilised == saved.rank_stabilised
            && self.dora == saved.dora
            && self.layer_shapes == saved.layer_shapes
            && self.trained_tokens.starts_with(&saved.trained_tokens)
            && self.keeps_modules_of(saved, spec)
            && spec.projections.iter().all(|shape| self.adapts(shape) == saved.adapts(shape))
    }

    /// The shape in words, for a message.
    pub(crate) fn describe(&self) -> String {
        const MOST_NAMED: usize = 8;
        let kind = match (self.rank_stabilised, self.dora) {
            (false, false) => "an adapter",
            (true, false) => "a rank-stabilised adapter",
            (false, true) => "a DoRA adapter",
            (true, true) => "a rank-stabilised DoRA adapter",
        };
        let layers = match self.targets.len() {
            0 => "every linear layer".to_owned(),
            1..=MOST_NAMED => self.targets.join(", "),
            count => format!("{count} layers"),
        };
        let description = format!("{kind} of rank {} and alpha {} on {layers}", self.rank, self.alpha);
        match self.modules_to_save.len() {
            0 => description,
            1..=MOST_NAMED => format!("{description}, with all of {}", self.modules_to_save.join(", ")),
            count => format!("{description}, with {count} whole modules"),
        }
    }

    /// This adapter on one model, once it is known to fit: with no patterns, and with every use of a shared table.
    pub(crate) fn resolved(&self, spec: &ModelSpec) -> Result<Self> {
        self.check_sizes(spec)?;
        self.check_modules(spec)?;
        let mut lora = self.clone();
        if spec.projections.is_empty() {
            refuse!("the model has no linear layer that LoRA can adapt. Train all of it.");
        }
        lora.expand_targets(spec)?;
        lora.add_tied_modules(spec);
        if lora.adapted(spec).next().is_none() {
            refuse!("every layer that LoRA would adapt is in a module that is trained whole. Name fewer such modules.");
        }
        lora.check_bare_parameters(spec)?;
        Ok(lora)
    }

    fn check_sizes(&self, spec: &ModelSpec) -> Result<()> {
        let widest = spec.projections.iter().map(|shape| shape.in_features.max(shape.out_features)).max().unwrap_or(0);
        let max_rank = widest.max(4096);
        if self.rank == 0 || self.rank > max_rank {
            refuse!("the LoRA rank must be from 1 to {max_rank}, not {}", self.rank);
        }
        if !(self.alpha.is_finite() && self.alpha > 0.0) {
            refuse!("the LoRA alpha must be above 0, not {}", self.alpha);
        }
        let has_no_rows = |token: &&u32| spec.is_encoder_decoder || **token as usize >= spec.vocab_size;
        if let Some(token) = self.trained_tokens.iter().find(has_no_rows) {
            refuse!(
                "LoRA cannot train the rows of token {token}. They must be in the vocabulary of a causal model or a \
                 classifier."
            );
        }
        Ok(())
    }
}

/// Gives a parameter its first value.
struct InitialValue(Tensor);

impl WeightSource for InitialValue {
    fn load(&self, _: &str, _: &[usize]) -> Result<Tensor> {
        self.0.copy()
    }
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
        layer: &ProjectionShape,
        split: Option<Split>,
    ) -> Result<Option<LoraLayer>> {
        let &ProjectionShape { in_features, out_features, .. } = layer;
        if !self.config.adapts(layer) {
            return Ok(None);
        }
        let shape = self.config.shape_of(builder.path());
        let rank = shape.rank;
        let builder = builder.with_source(self.weights.clone()).trainable(true);
        // The matrix that has the split dimension is split as the layer is, and the other is replicated.
        let split_if = |side: Split| split.map(|split| if split == side { side } else { Split::Shared });
        // PEFT's start: the adapter changes nothing until `B` moves.
        let init_a = Init::Uniform((in_features as f64).sqrt().recip());
        let init_b = Init::Constant(0.0);
        Ok(Some(LoraLayer {
            lora_a: builder.split(split_if(Split::Inputs)).parameter(LORA_A, &[rank, in_features], init_a)?,
            lora_b: builder.split(split_if(Split::Outputs)).parameter(LORA_B, &[out_features, rank], init_b)?,
            scaling: self.config.scale_for(shape),
            dropout: self.config.dropout,
            is_input_split: split == Some(Split::Inputs),
            dora: None,
        }))
    }

    /// Adds what the adapter needs of the frozen layer, once `builder` has made that.
    pub(crate) fn finish_layer(&self, lora: &mut LoraLayer, builder: &Builder, base_layer: &Linear) -> Result<()> {
        if self.config.dora {
            let out_features = lora.lora_b.shape()[0];
            lora.dora = Some(Dora::new(builder, base_layer, out_features, self.weights.clone())?);
        }
        Ok(())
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
    dora: Option<Dora>,
}

impl LoraLayer {
    /// The adapter in the form that a linear layer adds to its own matmul.
    pub(crate) fn weights(&self) -> ops::LowRank {
        ops::LowRank::new(self.lora_a.tensor(), self.lora_b.tensor(), self.scaling)
    }

    pub(crate) fn is_dora(&self) -> bool {
        self.dora.is_some()
    }

    pub(crate) fn has_dropout(&self, pass: &Pass) -> bool {
        pass.is_training() && self.dropout != 0.0
    }

    /// The layer's output, from one that already has [`Self::weights`] in it.
    pub(crate) fn finish(&self, pass: &Pass, base_layer: &Linear, output: Tensor) -> Result<Tensor> {
        let Some(dora) = &self.dora else { return Ok(output) };
        let adapted = match base_layer.added_bias()? {
            Some(bias) => output.sub(&bias.to_dtype(output.dtype())?)?,
            None => output.clone(),
        };
        dora.rescale(pass, self, base_layer, &output, &adapted)
    }

    /// `output + lora_b(lora_a(dropout(input))) * scaling`, from the frozen layer's `output`.
    pub(crate) fn add_with_dropout(
        &self,
        pass: &Pass,
        base_layer: &Linear,
        input: &Tensor,
        output: Tensor,
    ) -> Result<Tensor> {
        let input = if self.is_input_split {
            pass.split_dropout(input, self.dropout)?
        } else {
            pass.dropout(input, self.dropout)?
        };
        let output = ops::add_low_rank(output, &input, [&self.lora_a.tensor(), &self.lora_b.tensor()], self.scaling)?;
        let Some(dora) = &self.dora else { return Ok(output) };
        // All that DoRA adds to the frozen layer's output sees the dropped input, as in PEFT.
        let adapted = Linear::forward_together(&input, &[(&base_layer.without_bias(), Some(self.weights()))])?;
        dora.rescale(pass, self, base_layer, &output, &adapted[0])
    }
}
