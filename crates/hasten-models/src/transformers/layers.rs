//! hasten's layers within a model of transformers, and the answers to Python's calls of them.

use std::collections::HashMap;
use std::rc::Rc;

use hasten::layers::Embedding;
use hasten::ops::{ExpertInput, Routing};
use hasten::torch::Generator;
use hasten::torch::python::{Argument, Object, answering};
use hasten::{Parameter, Pass, Result, Tensor, Unit, bug};

use super::description::{Description, OtherParameter};
use crate::architectures::Network;
use crate::layer_builder::LayerBuilder;
use crate::projection::{ExpertProjection, Projection};

pub(crate) struct Layers {
    embedding: Embedding,
    /// In the description's order, by which Python names them.
    projections: Vec<Projection>,
    /// Each mixture's `gate_up_proj` and `down_proj`.
    experts: Vec<[ExpertProjection; 2]>,
    units: Vec<Unit>,
    /// Those that the model has in transformers too, but for the head, by name.
    pub(super) parameters: HashMap<String, Parameter>,
}

impl Network for Rc<Layers> {
    fn input_embeddings(&self) -> &Embedding {
        &self.embedding
    }

    fn for_transformers(&self) -> Option<Rc<Layers>> {
        Some(Self::clone(self))
    }
}

impl Layers {
    pub(super) fn new(root: &LayerBuilder, description: &Description) -> Result<Self> {
        let table = description.table_names[0].trim_end_matches(".weight");
        let embedding = root.embedding(table, description.vocab_size, description.hidden_size)?;
        let mut units = Vec::new();
        let mut block_builders = Vec::new();
        for block in &description.blocks {
            let (unit, builder) = root.child(block).start_unit();
            units.push(unit);
            block_builders.push(builder);
        }
        // The builder that a tensor or a layer belongs to, and its name there.
        let place = |block: Option<usize>, name: &str| match block {
            Some(index) => (&block_builders[index], name[description.blocks[index].len() + 1..].to_owned()),
            None => (root, name.to_owned()),
        };

        let mut projections = Vec::new();
        for layer in &description.projections {
            let (builder, name) = place(layer.block, &layer.path);
            projections.push(builder.projection(&name, layer.in_features, layer.out_features, layer.has_bias)?);
        }
        let mut parameters = vec![embedding.weight().clone()];
        for Projection { base_layer, .. } in &projections {
            parameters.push(base_layer.weight().clone());
            parameters.extend(base_layer.bias().cloned());
        }
        let mut experts = Vec::new();
        for layer in &description.experts {
            let (builder, name) = place(layer.block, &layer.path);
            let stacks = builder.child(name).expert_projections(
                layer.num_experts,
                layer.hidden_size,
                layer.intermediate_size,
                layer.is_transposed,
            )?;
            parameters.extend(stacks.iter().map(|stack| stack.base_layer.weight().clone()));
            experts.push(stacks);
        }
        for OtherParameter { name, shape, block } in &description.parameters {
            let layer = name.rsplit_once('.').map_or("", |(layer, _)| layer);
            parameters.push(if description.classifier_layers.iter().any(|known| known == layer) {
                let num_labels = root.num_labels()?;
                let shape: Vec<usize> = shape.iter().map(|size| size.unwrap_or(num_labels)).collect();
                root.classifier_parameter(layer, name, &shape)?
            } else {
                let (builder, name) = place(*block, name);
                builder.foreign_parameter(&name, &shape.iter().flatten().copied().collect::<Vec<_>>())?
            });
        }
        let parameters = parameters.into_iter().map(|parameter| (parameter.name().to_owned(), parameter)).collect();
        Ok(Self { embedding: embedding.with_padding(description.padding_idx), projections, experts, units, parameters })
    }

    pub(super) fn parameter(&self, name: &str) -> Result<&Parameter> {
        let Some(parameter) = self.parameters.get(name) else { bug!("Python asked for {name}, which is no parameter") };
        Ok(parameter)
    }

    /// Answers a call of `engine` in a forward pass whose rectangle has `examples` rows.
    pub(super) fn answer(
        self: &Rc<Self>,
        pass: &Pass,
        examples: usize,
        request: &str,
        arguments: &[Object],
    ) -> Result<Object> {
        let output = match (request, arguments) {
            ("project", [index, input]) => self.project(pass, examples, index.index()?, &input.tensor()?)?,
            ("experts", [index, module, inputs]) => {
                self.run_experts(pass, index.index()?, module, &inputs.tensors()?)?
            }
            ("dropout", [input, rate]) => dropout(pass, examples, &input.tensor()?, rate.parse()?)?,
            ("parameter", [name]) => self.parameter(&name.text()?)?.tensor(),
            ("weight", [name]) => self.weight_as_floats(&name.text()?)?,
            ("block", [index, call, inputs]) => {
                let outputs = self.run_block(pass, examples, index.index()?, call, &inputs.tensors()?)?;
                return Object::new(&Argument::Tensors(&outputs));
            }
            _ => bug!("Python asked for `{request}` where hasten has none"),
        };
        Object::new(&Argument::Tensor(&output))
    }

    /// From `[.., in_features]` to `[.., out_features]`.
    fn project(&self, pass: &Pass, examples: usize, index: usize, input: &Tensor) -> Result<Tensor> {
        let mut shape = input.shape();
        let Some(in_features) = shape.pop() else { bug!("a projection needs a vector, and got a number") };
        let tokens: usize = shape.iter().product();
        // An adapter's dropout must know each row's example. An expert's rows are a part of every example's.
        let lengths = if tokens.is_multiple_of(examples) { vec![tokens / examples; examples] } else { vec![tokens] };
        let output =
            self.projections[index].forward(&pass.packed(&lengths), &input.reshape(&[tokens, in_features])?)?;
        let [_, out_features] = output.dims()?;
        shape.push(out_features);
        output.reshape(&shape)
    }

    /// The weighted sum of each token's experts. Their activation is `module`'s, in Python.
    fn run_experts(&self, pass: &Pass, index: usize, module: &Object, inputs: &[Tensor]) -> Result<Tensor> {
        let [hidden_states, top_k_index, top_k_weights] = inputs else { bug!("experts take three tensors") };
        let [gate_up_proj, down_proj] = &self.experts[index];
        let routing = Routing::new(top_k_index, gate_up_proj.base_layer.weight().shape()[0])?;
        let gate_up = gate_up_proj.forward(pass, ExpertInput::Tokens(hidden_states), &routing)?;
        let activated = module.call_method("_apply_gate", &[Argument::Tensor(&gate_up)])?.tensor()?;
        let weighted = activated.mul(&routing.weights_by_slot(top_k_weights)?.to_dtype(activated.dtype())?)?;
        routing.combine(&down_proj.forward(pass, ExpertInput::Slots(&weighted), &routing)?)
    }

    /// For code that reads a frozen weight itself, when that is quantised, offloaded or in fewer bits.
    fn weight_as_floats(&self, name: &str) -> Result<Tensor> {
        let mut base_layers = self.projections.iter().map(|projection| &projection.base_layer);
        match base_layers.find(|layer| layer.weight().name() == name) {
            Some(layer) => layer.weight_as_floats(),
            None => self.parameter(name)?.fetch(),
        }
    }

    /// `call` is a `BlockCall`, of `blocks.py`.
    fn run_block(
        self: &Rc<Self>,
        pass: &Pass,
        examples: usize,
        index: usize,
        call: &Object,
        inputs: &[Tensor],
    ) -> Result<Vec<Tensor>> {
        let layers = Rc::clone(self);
        let call = call.clone();
        pass.around(&self.units[index], inputs, move |pass, inputs| {
            seed_global_generator(pass)?;
            let answer = |request: &str, arguments: &[Object]| layers.answer(pass, examples, request, arguments);
            let outputs = answering(&answer, || call.call_method("run", &[Argument::Tensors(inputs)]))?;
            seed_global_generator(pass)?;
            outputs.tensors()
        })
    }
}

/// Fused attention's dropout and a router's noise draw from PyTorch's global generator. Seeding it from the pass makes
/// them repeat when a block is recomputed, and when a run is resumed.
pub(super) fn seed_global_generator(pass: &Pass) -> Result<()> {
    if pass.is_training() { Generator::global(pass.device())?.seed(pass.next_seed()) } else { Ok(()) }
}

/// A mask depends on the example if that is the first dimension, which models often merge with tokens or heads.
fn dropout(pass: &Pass, examples: usize, input: &Tensor, rate: f64) -> Result<Tensor> {
    let shape = input.shape();
    match shape.first() {
        Some(&rows) if rows != examples && rows.is_multiple_of(examples) => {
            pass.dropout(&input.unflatten(0, &[examples, rows / examples])?, rate)?.reshape(&shape)
        }
        _ => pass.dropout(input, rate),
    }
}
