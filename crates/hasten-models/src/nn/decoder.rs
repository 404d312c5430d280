//! The decoder that all of today's causal families share: an embedding table, layers and a last norm.

use std::collections::HashMap;
use std::rc::Rc;

use hasten::layers::{Embedding, RmsNorm};
use hasten::ops::MaskType;
use hasten::{Pass, Result, Tensor};

use super::decoder_layer::{DecoderLayer, LayerInputs, MixerInputs};
use super::per_layer_inputs::PerLayerInputs;
use super::{DecoderConfig, FeedForwardConfig, KvSource, LayerConfig, Positions, RotaryEmbedding};
use crate::architectures::Network;
use crate::batch::{AttentionMetadata, PackedBatch, keep_rows};
use crate::layer_builder::LayerBuilder;

pub(super) struct Decoder {
    config: DecoderConfig,
    embed_tokens: Embedding,
    per_layer_inputs: Option<PerLayerInputs>,
    layers: Vec<Rc<DecoderLayer>>,
    norm: RmsNorm,
}

impl Decoder {
    pub(super) fn new(root: &LayerBuilder, config: &DecoderConfig, dropout: Option<f64>) -> Result<Self> {
        let builder = root.child(config.path.as_str());
        let embed_tokens =
            builder.embedding("embed_tokens", config.vocab_size, config.hidden_size)?.with_padding(config.pad_token_id);
        let per_layer_inputs =
            config.per_layer_inputs.map(|inputs| PerLayerInputs::new(&builder, inputs, config)).transpose()?;
        let mut layers = Vec::new();
        for layer_idx in 0..config.layers.len() {
            layers.push(Rc::new(DecoderLayer::new(
                &builder.child("layers").child(layer_idx),
                config,
                layer_idx,
                dropout,
            )?));
        }
        let norm = config.norm.build(&builder, config.final_norm, config.hidden_size)?;
        Ok(Self { config: config.clone(), embed_tokens, per_layer_inputs, layers, norm })
    }
}

impl Network for Decoder {
    fn input_embeddings(&self) -> &Embedding {
        &self.embed_tokens
    }

    /// On some cards, PyTorch's matmul for experts reads their counts on the host.
    fn decodes_from_step_inputs(&self) -> bool {
        self.config.layers.iter().all(|layer| matches!(layer.feed_forward, FeedForwardConfig::Mlp(_)))
    }

    fn forward_decoder(
        &self,
        pass: &Pass,
        batch: &PackedBatch,
        inputs_embeds: &Tensor,
        _encoder_hidden_states: Option<&Tensor>,
        rows_to_keep: Option<&Tensor>,
    ) -> Result<Tensor> {
        let mut hidden_states = match self.config.embedding_multiplier {
            Some(multiplier) => inputs_embeds.scale(multiplier)?,
            None => inputs_embeds.clone(),
        };
        let per_layer_inputs = match &self.per_layer_inputs {
            Some(inputs) => inputs.forward(pass, batch, &hidden_states)?,
            None => Vec::new(),
        };

        let cache_for_fusing = batch.cache_for_fusing(pass)?;
        let mut shared = SharedInputs::default();
        let mut kv_by_layer = HashMap::new();
        for (layer_idx, (layer, config)) in self.layers.iter().zip(&self.config.layers).enumerate() {
            let shared_kv = match config.attention().map(|attention| attention.kv_source) {
                Some(KvSource::Layer(source)) => kv_by_layer.get(&source).cloned(),
                _ => None,
            };
            let inputs =
                LayerInputs { hidden_states, per_layer_input: per_layer_inputs.get(layer_idx).cloned(), shared_kv };
            let fused = cache_for_fusing.map(|kv_cache| kv_cache.fused_sublayers(layer_idx));
            let outputs = layer.call(pass, inputs, shared.for_layer(config, batch)?, fused)?;
            hidden_states = outputs.hidden_states;
            if let Some(kv) = outputs.kv {
                kv_by_layer.insert(layer_idx, kv);
            }
        }

        let hidden_states = self.norm.forward(&keep_rows(&hidden_states, rows_to_keep)?)?;
        match self.config.logits_scaling {
            // The head is linear, so this divides the logits.
            Some(divisor) => hidden_states.scale(divisor.recip()),
            None => Ok(hidden_states),
        }
    }
}

/// The masks and rotary tables of one forward pass. Each is made once, for the first layer that needs it.
#[derive(Default)]
struct SharedInputs {
    metadata: Vec<(MaskType, Rc<AttentionMetadata>)>,
    positions: Vec<(Rc<RotaryEmbedding>, Rc<Positions>)>,
}

impl SharedInputs {
    fn for_layer(&mut self, config: &LayerConfig, batch: &PackedBatch) -> Result<MixerInputs> {
        let Some(attention) = config.attention() else { return Ok(MixerInputs::Recurrent(batch.recurrence())) };
        let positions = match &attention.rope {
            Some(rope) => Some(self.positions(rope, batch)?),
            None => None,
        };
        Ok(MixerInputs::Attention { metadata: self.metadata(attention.mask_type, batch)?, positions })
    }

    fn metadata(&mut self, mask_type: MaskType, batch: &PackedBatch) -> Result<Rc<AttentionMetadata>> {
        if let Some((_, metadata)) = self.metadata.iter().find(|(known, _)| *known == mask_type) {
            return Ok(Rc::clone(metadata));
        }
        let metadata = batch.self_attention(mask_type)?;
        self.metadata.push((mask_type, Rc::clone(&metadata)));
        Ok(metadata)
    }

    fn positions(&mut self, rope: &Rc<RotaryEmbedding>, batch: &PackedBatch) -> Result<Rc<Positions>> {
        if let Some((_, positions)) = self.positions.iter().find(|(known, _)| known == rope) {
            return Ok(Rc::clone(positions));
        }
        let positions = Rc::new(rope.forward(batch)?);
        self.positions.push((Rc::clone(rope), Rc::clone(&positions)));
        Ok(positions)
    }
}
