//! Which axes of a mesh can divide a model, and where a pipeline cuts it.

use std::ops::Range;

use hasten::internal::balance_stages;
use hasten::{Degrees, Remedy, Result, refuse};

use super::ModelSpec;

/// What a model says of its layers. The default is a model that only data parallelism can divide.
#[derive(Default)]
pub(crate) struct MeshPlan {
    /// The counts that tensor parallelism divides among its ranks, each with what it counts. Empty if it cannot.
    pub(crate) divided_sizes: Vec<(usize, &'static str)>,
    /// Whether it is the shared decoder, which has stages and can share its tokens.
    pub(crate) is_decoder: bool,
    /// The name and the kind of the first layer that mixes tokens otherwise than by attention.
    pub(crate) recurrent_layer: Option<(String, &'static str)>,
    /// The attention heads of the layer that has the fewest.
    pub(crate) fewest_heads: usize,
}

impl ModelSpec {
    /// Refuses degrees that cannot divide this model.
    pub(crate) fn check_degrees(&self, degrees: Degrees) -> Result<()> {
        let named = [("tensor", degrees.tensor), ("context", degrees.context), ("pipeline", degrees.pipeline)];
        for (name, _) in named.into_iter().filter(|(_, degree)| *degree > 1) {
            let remedy = Remedy::ShardInstead { axis: name.to_owned() };
            if self.transformers.is_some() {
                refuse!(remedy: remedy, "{name} parallelism is not for a model that transformers runs.");
            }
            if name != "tensor" && !self.mesh_plan.is_decoder {
                refuse!(remedy: remedy, "{name} parallelism is for decoders such as Llama, Qwen and Gemma.");
            }
        }
        self.mesh_plan.check_tensor(degrees.tensor)?;
        self.mesh_plan.check_context(degrees)?;
        self.layers_by_stage(degrees.pipeline)?;
        Ok(())
    }

    /// Each stage's layers. A stage's cost is its weights, with the embedding table on the first and the head on the last.
    pub(crate) fn layers_by_stage(&self, stages: usize) -> Result<Vec<Range<usize>>> {
        if stages == 1 {
            return Ok(std::iter::once(0..self.num_layers).collect());
        }
        let mut costs = self.block_parameters.clone();
        // A weight brings four tensors of its size under AdamW. A table has a fifth: each micro-batch's own gradient.
        let table = (self.vocab_size as u64).saturating_mul(self.hidden_size as u64).saturating_mul(5) / 4;
        if let Some(first) = costs.first_mut() {
            *first = first.saturating_add(table).saturating_add(self.other_table_parameters);
        }
        if let Some(last) = costs.last_mut() {
            *last = last.saturating_add(table);
        }
        let Some(cuts) = balance_stages(&costs, stages) else {
            refuse!(
                "pipeline parallelism of {stages} needs a layer for each stage, and the model has {}.",
                self.num_layers
            );
        };
        Ok(cuts)
    }

    pub(crate) fn parameters_of_blocks(&self, blocks: Range<usize>) -> u64 {
        self.block_parameters[blocks].iter().copied().fold(0, u64::saturating_add)
    }
}

impl MeshPlan {
    fn check_tensor(&self, tp_size: usize) -> Result<()> {
        if tp_size > 1 && self.divided_sizes.is_empty() {
            refuse!(
                remedy: Remedy::ShardInstead { axis: "tensor".to_owned() },
                "tensor parallelism is for dense decoders such as Llama and Gemma, with no experts and no recurrent layers."
            );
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

    fn check_context(&self, Degrees { context, tensor, .. }: Degrees) -> Result<()> {
        if context == 1 {
            return Ok(());
        }
        if let Some((name, kind)) = &self.recurrent_layer {
            refuse!(
                "context parallelism cannot split {name}, which is {kind}: each token needs the state that those before it \
                 leave. Set it to 1, and use pipeline parallelism or activation checkpointing."
            );
        }
        let heads = self.fewest_heads / tensor;
        if context > heads {
            let division =
                if tensor > 1 { format!(" ÷ tensor parallelism of {tensor} = {heads}") } else { String::new() };
            refuse!(
                "context parallelism of {context} needs an attention head for each process, and the model has {}{division}. \
                 It can be at most {heads}.",
                self.fewest_heads
            );
        }
        Ok(())
    }
}
