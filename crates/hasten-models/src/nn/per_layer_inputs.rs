//! Gemma 4's per-layer embeddings: each token has a second, small embedding for every layer.

use hasten::layers::{Embedding, RmsNorm};
use hasten::ops::Activation;
use hasten::{Pass, Result, Tensor, refuse};

use super::DecoderConfig;
use super::attention::to_heads;
use crate::batch::PackedBatch;
use crate::indices::index_tensor;
use crate::layer_builder::LayerBuilder;
use crate::projection::Projection;

#[derive(Clone, Copy)]
pub(crate) struct PerLayerInputsConfig {
    pub(crate) vocab_size: usize,
    /// The features for one layer.
    pub(crate) size: usize,
    pub(crate) act_fn: Activation,
}

/// The model's part, which makes every layer's input.
pub(super) struct PerLayerInputs {
    config: PerLayerInputsConfig,
    embed_tokens_per_layer: Embedding,
    per_layer_model_projection: Projection,
    per_layer_projection_norm: RmsNorm,
}

impl PerLayerInputs {
    pub(super) fn new(builder: &LayerBuilder, config: PerLayerInputsConfig, decoder: &DecoderConfig) -> Result<Self> {
        let features = decoder.layers.len() * config.size;
        Ok(Self {
            config,
            embed_tokens_per_layer: builder
                .token_embedding("embed_tokens_per_layer", config.vocab_size, features)?
                .with_padding(decoder.pad_token_id),
            per_layer_model_projection: builder.unquantized().projection(
                "per_layer_model_projection",
                decoder.hidden_size,
                features,
                false,
            )?,
            per_layer_projection_norm: decoder.norm.build(builder, "per_layer_projection_norm", config.size)?,
        })
    }

    /// `[tokens, size]` for each layer.
    pub(super) fn forward(&self, pass: &Pass, batch: &PackedBatch, inputs_embeds: &Tensor) -> Result<Vec<Tensor>> {
        let PerLayerInputsConfig { vocab_size, size, .. } = self.config;
        // An accelerator would not check the index, or would end the process.
        if let Some(id) = batch.input_ids.iter().find(|id| **id as usize >= vocab_size) {
            refuse!("the token id {id} is beyond the {vocab_size} rows of this model's per-layer embeddings");
        }
        let input_ids = batch.ids_by_row();
        let table = &self.embed_tokens_per_layer;
        let embedded = match table.forward_split(&input_ids, batch.device)? {
            Some(embedded) => embedded,
            None => table.forward(&index_tensor(&input_ids, batch.device)?)?,
        };
        let embedded = embedded.scale((size as f64).sqrt())?;

        let [_, hidden_size] = inputs_embeds.dims()?;
        let projected =
            self.per_layer_model_projection.forward(pass, inputs_embeds)?.scale((hidden_size as f64).sqrt().recip())?;
        let projected = self.per_layer_projection_norm.forward(&to_heads(&projected, size)?)?.flatten(1, 2)?;

        let all_layers = projected.add(&embedded)?.scale(std::f64::consts::FRAC_1_SQRT_2)?;
        let [_, features] = all_layers.dims()?;
        all_layers.split(&vec![size; features / size], 1)
    }
}

/// A layer's part, which gates its input by the hidden states and adds it to them.
pub(super) struct PerLayerGate {
    per_layer_input_gate: Projection,
    per_layer_projection: Projection,
    post_per_layer_input_norm: RmsNorm,
    act_fn: Activation,
}

impl PerLayerGate {
    pub(super) fn new(builder: &LayerBuilder, config: PerLayerInputsConfig, decoder: &DecoderConfig) -> Result<Self> {
        let hidden_size = decoder.hidden_size;
        Ok(Self {
            per_layer_input_gate: builder.projection("per_layer_input_gate", hidden_size, config.size, false)?,
            per_layer_projection: builder.projection("per_layer_projection", config.size, hidden_size, false)?,
            post_per_layer_input_norm: decoder.norm.build(builder, "post_per_layer_input_norm", hidden_size)?,
            act_fn: config.act_fn,
        })
    }

    pub(super) fn forward(&self, pass: &Pass, hidden_states: &Tensor, per_layer_input: &Tensor) -> Result<Tensor> {
        let gate = self.per_layer_input_gate.forward(pass, hidden_states)?;
        let projected = self.per_layer_projection.forward(pass, &self.act_fn.gate(&gate, per_layer_input)?)?;
        hidden_states.add(&self.post_per_layer_input_norm.forward(&projected)?)
    }
}
