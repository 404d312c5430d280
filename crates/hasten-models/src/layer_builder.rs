//! Makes the layers that an architecture asks for, with LoRA and tensor parallelism added from outside.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Display;
use std::rc::Rc;

use hasten::layers::{Embedding, LayerNorm, Linear, RmsNorm};
use hasten::{Builder, Init, Result, Split, Unit, WeightSource, bug};

use crate::architectures::{ModelSpec, ProjectionShape};
use crate::lora::AdapterInit;
use crate::projection::Projection;

/// transformers' `initializer_range`, which a new classifier's weights are drawn with.
const CLASSIFIER_INIT_STD: f64 = 0.02;

/// Makes layers under one prefix of a model's parameter names, like candle's `VarBuilder`.
#[derive(Clone)]
pub(crate) struct LayerBuilder {
    builder: Builder,
    /// Every linear layer that has been made anywhere in this tree.
    projections: Rc<RefCell<Vec<ProjectionShape>>>,
    adapter: Option<Rc<AdapterInit>>,
    tp_plan: &'static [(&'static str, Split)],
    fan_in_fan_out: bool,
    classifier: Option<Rc<ClassifierInit>>,
}

/// How to make a classifier's layers for the user's labels, which are trained even beside an adapter.
pub(crate) struct ClassifierInit {
    pub(crate) num_labels: usize,
    pub(crate) is_trained: bool,
    /// The weights of the layers that do not start afresh, by name.
    pub(crate) weights: HashMap<&'static str, Rc<dyn WeightSource>>,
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
            tp_plan: spec.tp_plan.layers,
            fan_in_fan_out: spec.fan_in_fan_out,
            classifier: classifier.map(Rc::new),
        }
    }

    pub(crate) fn child(&self, name: impl Display) -> Self {
        Self { builder: self.builder.child(name), ..self.clone() }
    }

    /// Starts a unit of sharding and activation checkpointing, which the layers of the new builder belong to.
    pub(crate) fn start_unit(&self) -> (Unit, Self) {
        let (unit, builder) = self.builder.start_unit();
        (unit, Self { builder, ..self.clone() })
    }

    pub(crate) fn embedding(&self, name: &str, num_embeddings: usize, embedding_dim: usize) -> Result<Embedding> {
        Embedding::new(&self.builder.child(name), num_embeddings, embedding_dim)
    }

    pub(crate) fn layer_norm(&self, name: &str, size: usize, eps: f64) -> Result<LayerNorm> {
        LayerNorm::new(&self.builder.child(name), size, eps)
    }

    pub(crate) fn rms_norm(&self, name: &str, size: usize, eps: f64) -> Result<RmsNorm> {
        RmsNorm::new(&self.builder.child(name).split(self.tp_split(name)), size, eps)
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
        let split = self.tp_split(name);
        let builder = self.builder.child(name).split(split);
        self.projections.borrow_mut().push(ProjectionShape {
            path: builder.path().to_owned(),
            in_features,
            out_features,
        });
        let mut lora = match &self.adapter {
            Some(adapter) => adapter.layer_for(&builder, in_features, out_features, split)?,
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
        Ok(Projection { base_layer, lora })
    }

    pub(crate) fn num_labels(&self) -> Result<usize> {
        Ok(self.classifier()?.num_labels)
    }

    /// One of the spec's `classifier_layers`.
    pub(crate) fn classifier_layer(&self, name: &str, in_features: usize, out_features: usize) -> Result<Linear> {
        let classifier = self.classifier()?;
        let weights = classifier.weights.get(name).cloned();
        let builder = self.builder.child(name).trainable(classifier.is_trained).with_source(weights);
        Linear::starting_from(
            &builder,
            in_features,
            out_features,
            Init::Normal(CLASSIFIER_INIT_STD),
            Init::Constant(0.0),
        )
    }

    fn classifier(&self) -> Result<&ClassifierInit> {
        let Some(classifier) = &self.classifier else { bug!("a classifier needs labels") };
        Ok(classifier)
    }

    fn tp_split(&self, name: &str) -> Option<Split> {
        self.tp_plan.iter().find(|(layer, _)| *layer == name).map(|(_, split)| *split)
    }
}
