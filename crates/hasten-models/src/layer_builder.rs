//! Makes the layers that an architecture asks for, with LoRA and tensor parallelism added from outside.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Display;
use std::ops::Range;
use std::rc::Rc;

use hasten::internal::Stage;
use hasten::layers::{Embedding, GroupedLinear, LayerNorm, Linear, RmsNorm};
use hasten::{Builder, Init, Parameter, Result, Split, Unit, WeightSource, bug};

use crate::architectures::{ModelSpec, ProjectionKind, ProjectionShape};
use crate::lora::AdapterInit;
use crate::projection::{ExpertProjection, Projection};
use crate::qat::FakeQuantizer;

/// transformers' `initializer_range`, which a new classifier's weights are drawn with.
const CLASSIFIER_INIT_STD: f64 = 0.02;

/// Makes layers under one prefix of a model's parameter names, like candle's `VarBuilder`.
#[derive(Clone)]
pub(crate) struct LayerBuilder {
    builder: Builder,
    /// Every linear layer that has been made anywhere in this tree.
    projections: Rc<RefCell<Vec<ProjectionShape>>>,
    adapter: Option<Rc<AdapterInit>>,
    /// How tensor parallelism splits the layers that are made here.
    split: Option<Split>,
    is_quantizable: bool,
    is_router: bool,
    fan_in_fan_out: bool,
    classifier: Option<Rc<ClassifierInit>>,
    fake_quantizer: Option<FakeQuantizer>,
    /// Each stage's layers, if there is a pipeline.
    layers_by_stage: Rc<[Range<usize>]>,
    table_stage: Stage,
}

/// How to make a classifier's layers for the user's labels, which are trained even beside an adapter.
pub(crate) struct ClassifierInit {
    pub(crate) num_labels: usize,
    pub(crate) is_trained: bool,
    /// The weights of the layers that do not start afresh, by name.
    pub(crate) weights: HashMap<&'static str, Rc<dyn WeightSource>>,
}

/// The stages that have the embedding table.
pub(crate) fn table_stage(is_tied: bool) -> Stage {
    if is_tied { Stage::FirstAndLast } else { Stage::Only(0) }
}

pub(crate) fn last_stage(builder: &Builder) -> Stage {
    Stage::Only(builder.stages() - 1)
}

impl LayerBuilder {
    pub(crate) fn root(
        builder: Builder,
        spec: &ModelSpec,
        adapter: Option<AdapterInit>,
        classifier: Option<ClassifierInit>,
    ) -> Self {
        Self {
            builder,
            projections: Rc::default(),
            adapter: adapter.map(Rc::new),
            split: None,
            is_quantizable: false,
            is_router: false,
            fan_in_fan_out: spec.fan_in_fan_out,
            classifier: classifier.map(Rc::new),
            fake_quantizer: None,
            layers_by_stage: Rc::default(),
            table_stage: Stage::Only(0),
        }
    }

    /// Makes linear layers for quantisation-aware training: the adapted ones, or without an adapter all.
    pub(crate) fn rounding(self, fake_quantizer: Option<FakeQuantizer>) -> Self {
        Self { fake_quantizer, ..self }
    }

    /// Cuts the model into the stages of the job's pipeline. `is_tied` says that its embedding table is also its head.
    pub(crate) fn staged(self, spec: &ModelSpec, is_tied: bool) -> Result<Self> {
        let layers_by_stage = spec.layers_by_stage(self.builder.stages())?.into();
        Ok(Self { layers_by_stage, table_stage: table_stage(is_tied), ..self })
    }

    pub(crate) fn on_first_stage(&self) -> Self {
        self.on_stage(Stage::Only(0))
    }

    pub(crate) fn on_last_stage(&self) -> Self {
        self.on_stage(last_stage(&self.builder))
    }

    pub(crate) fn on_stage_of_layer(&self, layer_idx: usize) -> Self {
        self.on_stage(Stage::Only(self.layers_by_stage.partition_point(|layers| layers.end <= layer_idx)))
    }

    /// The stages that need the embedding table.
    pub(crate) fn on_stages_of_table(&self) -> Self {
        self.on_stage(self.table_stage)
    }

    fn on_stage(&self, stage: Stage) -> Self {
        Self { builder: self.builder.on_stage(stage), ..self.clone() }
    }

    pub(crate) fn tp_size(&self) -> usize {
        self.builder.tp_size()
    }

    /// Those of a model's layers that this process runs.
    pub(crate) fn own_layers(&self, num_layers: usize) -> Range<usize> {
        self.layers_by_stage.get(self.builder.own_stage()).cloned().unwrap_or(0..num_layers)
    }

    pub(crate) fn child(&self, name: impl Display) -> Self {
        Self { builder: self.builder.child(name), ..self.clone() }
    }

    /// Starts a unit of sharding and activation checkpointing, which the layers of the new builder belong to.
    pub(crate) fn start_unit(&self) -> (Unit, Self) {
        let (unit, builder) = self.builder.start_unit();
        (unit, Self { builder, is_quantizable: true, ..self.clone() })
    }

    /// Makes layers that tensor parallelism splits in this way.
    pub(crate) fn split(&self, split: Split) -> Self {
        Self { builder: self.builder.split(Some(split)), split: Some(split), ..self.clone() }
    }

    /// Makes layers that stay in floats when the model is quantised.
    pub(crate) fn unquantized(&self) -> Self {
        Self { builder: self.builder.compact(None), is_quantizable: false, ..self.clone() }
    }

    /// Makes the layers of a router. Rounding them would send tokens to other experts, and save next to nothing.
    pub(crate) fn routing(&self) -> Self {
        Self { is_router: true, ..self.unquantized() }
    }

    /// A parameter that belongs to no layer.
    pub(crate) fn parameter(&self, name: &str, shape: &[usize], init: Init) -> Result<Parameter> {
        self.builder.parameter(name, shape, init)
    }

    /// A stored tensor that is never trained.
    pub(crate) fn buffer(&self, name: &str, shape: &[usize], init: Init) -> Result<Parameter> {
        self.builder.buffer(name, shape, init)
    }

    pub(crate) fn embedding(&self, name: &str, num_embeddings: usize, embedding_dim: usize) -> Result<Embedding> {
        Embedding::new(&self.builder.child(name), num_embeddings, embedding_dim)
    }

    /// An embedding with a row for each token, which ranks may divide.
    pub(crate) fn token_embedding(&self, name: &str, vocab_size: usize, embedding_dim: usize) -> Result<Embedding> {
        Embedding::for_tokens(&self.builder.child(name), vocab_size, embedding_dim)
    }

    pub(crate) fn layer_norm(&self, name: &str, size: usize, eps: f64) -> Result<LayerNorm> {
        LayerNorm::new(&self.builder.child(name), size, eps)
    }

    pub(crate) fn layer_norm_without_bias(&self, name: &str, size: usize, eps: f64) -> Result<LayerNorm> {
        LayerNorm::without_bias(&self.builder.child(name), size, eps)
    }

    pub(crate) fn rms_norm(&self, name: &str, size: usize, eps: f64) -> Result<RmsNorm> {
        RmsNorm::new(&self.builder.child(name), size, eps)
    }

    pub(crate) fn zero_centered_rms_norm(&self, name: &str, size: usize, eps: f64) -> Result<RmsNorm> {
        RmsNorm::zero_centered(&self.builder.child(name), size, eps)
    }

    /// The linear layers that have been made so far, in order.
    pub(crate) fn projections(&self) -> Vec<ProjectionShape> {
        self.projections.borrow().clone()
    }

    /// A linear layer of a block.
    pub(crate) fn projection(
        &self,
        name: &str,
        in_features: usize,
        out_features: usize,
        bias: bool,
    ) -> Result<Projection> {
        self.linear(name, in_features, out_features, bias, ProjectionKind::Linear)
    }

    /// The matrix of a mixture's router.
    pub(crate) fn router(&self, name: &str, hidden_size: usize, num_experts: usize, bias: bool) -> Result<Projection> {
        self.linear(name, hidden_size, num_experts, bias, ProjectionKind::Router)
    }

    fn linear(
        &self,
        name: &str,
        in_features: usize,
        out_features: usize,
        bias: bool,
        kind: ProjectionKind,
    ) -> Result<Projection> {
        let builder = self.builder.child(name);
        let shape = self.record(name, in_features, out_features, kind);
        let mut lora = match &self.adapter {
            Some(adapter) => adapter.layer_for(&builder, &shape, self.split)?,
            None => None,
        };
        let base_layer = if self.fan_in_fan_out {
            Linear::transposed(&builder, in_features, out_features, bias)?
        } else {
            Linear::new(&builder, in_features, out_features, bias)?
        };
        if let Some(adapter) = &self.adapter
            && let Some(lora) = &mut lora
        {
            adapter.finish_layer(lora, &builder, &base_layer)?;
        }
        let fake_quantizer = if self.adapter.is_none() || lora.is_some() { self.fake_quantizer.clone() } else { None };
        Ok(Projection { base_layer, lora, fake_quantizer })
    }

    fn record(&self, name: &str, in_features: usize, out_features: usize, kind: ProjectionKind) -> ProjectionShape {
        let path = self.builder.child(name).path().to_owned();
        let &Self { is_quantizable, is_router, .. } = self;
        let shape = ProjectionShape { path, in_features, out_features, is_quantizable, is_router, kind };
        self.projections.borrow_mut().push(shape.clone());
        shape
    }

    /// The `gate_up_proj` and `down_proj` of a mixture's experts.
    pub(crate) fn expert_projections(
        &self,
        num_experts: usize,
        hidden_size: usize,
        intermediate_size: usize,
        is_transposed: bool,
    ) -> Result<[ExpertProjection; 2]> {
        let make = |name: &str, in_features, out_features| -> Result<ExpertProjection> {
            let shape =
                self.record(name, in_features, out_features, ProjectionKind::Experts { num_experts, is_transposed });
            let lora = match &self.adapter {
                Some(adapter) => adapter.experts_for(&self.builder, &shape)?,
                None => None,
            };
            let base_layer =
                GroupedLinear::new(&self.builder, name, [num_experts, out_features, in_features], is_transposed)?;
            Ok(ExpertProjection { base_layer, lora })
        };
        Ok([
            make("gate_up_proj", hidden_size, 2 * intermediate_size)?,
            make("down_proj", intermediate_size, hidden_size)?,
        ])
    }

    pub(crate) fn num_labels(&self) -> Result<usize> {
        Ok(self.classifier()?.num_labels)
    }

    /// The place of one of the spec's `classifier_layers`.
    pub(crate) fn classifier_part(&self, name: &str) -> Result<Builder> {
        let classifier = self.classifier()?;
        let weights = classifier.weights.get(name).cloned();
        Ok(self.builder.child(name).trainable(classifier.is_trained).with_source(weights))
    }

    /// One of the spec's `classifier_layers` that is a linear layer with a bias.
    pub(crate) fn classifier_layer(&self, name: &str, in_features: usize, out_features: usize) -> Result<Linear> {
        let builder = self.classifier_part(name)?;
        Linear::starting_from(
            &builder,
            in_features,
            out_features,
            Init::Normal(CLASSIFIER_INIT_STD),
            Init::Constant(0.0),
        )
    }

    /// A parameter of one of the spec's `classifier_layers`, by its full name. A new norm starts as the identity.
    pub(crate) fn classifier_parameter(&self, layer: &str, name: &str, shape: &[usize]) -> Result<Parameter> {
        let classifier = self.classifier()?;
        let weights = classifier.weights.get(layer).cloned();
        let init = match shape {
            [_] if name.ends_with("weight") => Init::Constant(1.0),
            [_] => Init::Constant(0.0),
            _ => Init::Normal(CLASSIFIER_INIT_STD),
        };
        self.builder.upcasting().trainable(classifier.is_trained).with_source(weights).parameter(name, shape, init)
    }

    /// A parameter that transformers' code reads. That code cannot upcast a weight as it goes.
    pub(crate) fn foreign_parameter(&self, name: &str, shape: &[usize]) -> Result<Parameter> {
        self.builder.upcasting().parameter(name, shape, Init::Constant(0.0))
    }

    fn classifier(&self) -> Result<&ClassifierInit> {
        let Some(classifier) = &self.classifier else { bug!("a classifier needs labels") };
        Ok(classifier)
    }
}
