//! The layers that architectures are made of, with LoRA and tensor parallelism added from outside.

use std::collections::HashMap;
use std::fmt::Display;
use std::rc::Rc;

use hasten::layers::{Embedding, LayerNorm, Linear, RmsNorm};
use hasten::{Builder, Init, Pass, Result, Split, Tensor, Unit, WeightSource, refuse};

use crate::architectures::Outline;
use crate::lora::{Adapter, LowRank};

/// A place in a model's tree of names.
#[derive(Clone)]
pub(crate) struct Scope {
    builder: Builder,
    /// The inputs and outputs of each linear layer, by path.
    shapes: Rc<HashMap<String, (usize, usize)>>,
    adapter: Option<Rc<Adapter>>,
    splits: &'static [(&'static str, Split)],
    is_transposed: bool,
    label_layers: Option<Rc<LabelLayers>>,
}

/// A classifier's layers for the user's labels, which are trained even beside an adapter.
pub(crate) struct LabelLayers {
    pub(crate) outputs: usize,
    pub(crate) are_trained: bool,
    /// By name, for those that do not start afresh.
    pub(crate) sources: HashMap<&'static str, Rc<dyn WeightSource>>,
}

impl Scope {
    pub(crate) fn root(builder: Builder, outline: &Outline, adapter: Option<Adapter>) -> Self {
        let shapes = outline.projections.iter().map(|shape| (shape.path.clone(), (shape.inputs, shape.outputs)));
        Self {
            builder,
            shapes: Rc::new(shapes.collect()),
            adapter: adapter.map(Rc::new),
            splits: outline.splitting.layers,
            is_transposed: outline.is_transposed,
            label_layers: None,
        }
    }

    pub(crate) fn with_label_layers(self, layers: Option<LabelLayers>) -> Self {
        Self { label_layers: layers.map(Rc::new), ..self }
    }

    /// With these outputs, or one for each label.
    pub(crate) fn label_layer(&self, name: &str, inputs: usize, outputs: Option<usize>) -> Result<Linear> {
        let Some(layers) = &self.label_layers else { refuse!("a classifier needs labels") };
        let builder =
            self.builder.child(name).trainable(layers.are_trained).with_source(layers.sources.get(name).cloned());
        // As transformers starts them.
        Linear::starting_from(
            &builder,
            inputs,
            outputs.unwrap_or(layers.outputs),
            Init::Normal(0.02),
            Init::Constant(0.0),
        )
    }

    pub(crate) fn layer_norm(&self, name: &str, width: usize, epsilon: f64) -> Result<LayerNorm> {
        LayerNorm::new(&self.builder.child(name), width, epsilon)
    }

    pub(crate) fn child(&self, name: impl Display) -> Self {
        Self { builder: self.builder.child(name), ..self.clone() }
    }

    pub(crate) fn start_unit(&self) -> (Unit, Self) {
        let (unit, builder) = self.builder.start_unit();
        (unit, Self { builder, ..self.clone() })
    }

    fn split_of(&self, name: &str) -> Option<Split> {
        self.splits.iter().find(|(layer, _)| *layer == name).map(|(_, split)| *split)
    }

    pub(crate) fn embedding(&self, name: &str, rows: usize, width: usize) -> Result<Embedding> {
        Embedding::new(&self.builder.child(name), rows, width)
    }

    pub(crate) fn rms_norm(&self, name: &str, width: usize, epsilon: f64) -> Result<RmsNorm> {
        RmsNorm::new(&self.builder.child(name).split(self.split_of(name)), width, epsilon)
    }

    /// A linear layer, with the shape that the outline gives it.
    pub(crate) fn projection(&self, name: &str, bias: bool) -> Result<Projection> {
        let split = self.split_of(name);
        let builder = self.builder.child(name).split(split);
        let Some(&(inputs, outputs)) = self.shapes.get(builder.path()) else {
            refuse!("{} is not in the architecture's outline", builder.path());
        };
        let low_rank = self.adapter.as_ref().and_then(|adapter| adapter.attach(&builder, [inputs, outputs], split));
        let make = if self.is_transposed { Linear::transposed } else { Linear::new };
        Ok(Projection { base: make(&builder, inputs, outputs, bias)?, low_rank: low_rank.transpose()? })
    }
}

/// A linear layer that LoRA may have adapted.
pub(crate) struct Projection {
    base: Linear,
    low_rank: Option<LowRank>,
}

impl Projection {
    /// From `[tokens, inputs]` to `[tokens, outputs]`.
    pub(crate) fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let [output] = Self::forward_together(pass, input, [self])?;
        Ok(output)
    }

    /// The outputs of several projections of one input.
    pub(crate) fn forward_together<const N: usize>(
        pass: &Pass,
        input: &Tensor,
        all: [&Self; N],
    ) -> Result<[Tensor; N]> {
        // With dropout each adapter has an input of its own, so it is added afterwards.
        let joined = |projection: &Self| projection.low_rank.as_ref().filter(|it| !it.drops(pass)).map(LowRank::term);
        let outputs = Linear::forward_together(input, &all.map(|each| (&each.base, joined(each))))?;
        let mut finished = Vec::new();
        for (projection, output) in all.into_iter().zip(outputs) {
            finished.push(match &projection.low_rank {
                Some(low_rank) if low_rank.drops(pass) => low_rank.add_with_dropout(pass, input, output)?,
                _ => output,
            });
        }
        finished.try_into().or_else(|_| refuse!("a projection gave no output"))
    }

    /// As [`Self::forward_together`], with each output as `[tokens, heads, head_width]`.
    pub(crate) fn forward_to_heads<const N: usize>(
        pass: &Pass,
        input: &Tensor,
        all: [&Self; N],
        head_width: usize,
    ) -> Result<[Tensor; N]> {
        let mut outputs = Self::forward_together(pass, input, all)?;
        for output in &mut outputs {
            let [_, width] = output.dims()?;
            *output = output.unflatten(1, &[width / head_width, head_width])?;
        }
        Ok(outputs)
    }
}
