//! The decoder that all of today's causal families share: an embedding table, layers and a last norm.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use hasten::layers::{Embedding, RmsNorm};
use hasten::ops::MaskType;
use hasten::torch::autocast_dtype;
use hasten::{Pass, Result, Tensor, bug};

use super::attention::KeysAndValues;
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
    /// The layers that this stage of a pipeline has loaded, and runs.
    own_layers: Range<usize>,
    tp_size: usize,
    norm: RmsNorm,
}

/// What goes from layer to layer, and so from stage to stage.
struct Stream {
    hidden_states: Tensor,
    /// For each layer that is still to come, if the model has them.
    per_layer_inputs: Vec<Tensor>,
    /// Of the layers so far that later ones share them with.
    kv_by_layer: HashMap<usize, KeysAndValues>,
}

impl Decoder {
    pub(super) fn new(root: &LayerBuilder, config: &DecoderConfig, dropout: Option<f64>) -> Result<Self> {
        let builder = root.child(config.path.as_str());
        let embed_tokens = builder
            .on_stages_of_table()
            .token_embedding("embed_tokens", config.vocab_size, config.hidden_size)?
            .with_padding(config.pad_token_id);
        let per_layer_inputs = config
            .per_layer_inputs
            .map(|inputs| PerLayerInputs::new(&builder.on_first_stage(), inputs, config))
            .transpose()?;
        let mut layers = Vec::new();
        for layer_idx in 0..config.layers.len() {
            layers.push(Rc::new(DecoderLayer::new(
                &builder.on_stage_of_layer(layer_idx).child("layers").child(layer_idx),
                config,
                layer_idx,
                dropout,
            )?));
        }
        let norm = config.norm.build(&builder.on_last_stage(), config.final_norm, config.hidden_size)?;
        let own_layers = builder.own_layers(layers.len());
        Ok(Self {
            config: config.clone(),
            embed_tokens,
            per_layer_inputs,
            layers,
            own_layers,
            tp_size: builder.tp_size(),
            norm,
        })
    }

    fn start_stream(&self, pass: &Pass, batch: &PackedBatch, inputs_embeds: &Tensor) -> Result<Stream> {
        let hidden_states = match self.config.embedding_multiplier {
            Some(multiplier) => inputs_embeds.scale(multiplier)?,
            None => inputs_embeds.clone(),
        };
        let per_layer_inputs = match &self.per_layer_inputs {
            Some(inputs) => inputs.forward(pass, batch, &hidden_states)?,
            None => Vec::new(),
        };
        Ok(Stream { hidden_states, per_layer_inputs, kv_by_layer: HashMap::new() })
    }

    /// The reverse of [`Self::send_stream`].
    fn receive_stream(&self, pass: &Pass, batch: &PackedBatch) -> Result<Stream> {
        let rows = batch.rows();
        let kv_sources = self.config.kv_sources_before(self.own_layers.start);
        let mut shapes = vec![vec![rows, self.config.hidden_size]];
        for (_, attention) in &kv_sources {
            let heads =
                if attention.replicates_kv() { attention.num_kv_heads } else { attention.num_kv_heads / self.tp_size };
            shapes.extend(std::iter::repeat_n(vec![rows, heads, attention.head_dim], 2));
        }
        let to_come = self.layers.len() - self.own_layers.start;
        let sizes = self.config.per_layer_inputs.map(|inputs| vec![inputs.size; to_come]);
        shapes.extend(sizes.iter().map(|sizes| vec![rows, sizes.iter().sum()]));
        let received = pass.receive_from_previous_stage(&shapes)?;

        let hidden_states = received[0].clone();
        let compute_dtype = autocast_dtype(pass.device())?.unwrap_or(hidden_states.dtype());
        let mut kv_by_layer = HashMap::new();
        for ((source, attention), kv) in kv_sources.into_iter().zip(received[1..].chunks(2)) {
            let kv = [kv[0].to_dtype(compute_dtype)?, kv[1].to_dtype(compute_dtype)?];
            // In generation, this stage's layers read them from its own cache.
            batch.self_attention(attention.mask_type)?.store(source, &kv[0], &kv[1])?;
            kv_by_layer.insert(source, kv);
        }
        let per_layer_inputs = match sizes {
            Some(sizes) => received[received.len() - 1].split(&sizes, 1)?,
            None => Vec::new(),
        };
        Ok(Stream { hidden_states, per_layer_inputs, kv_by_layer })
    }

    fn send_stream(&self, pass: &Pass, mut stream: Stream) -> Result<()> {
        let mut tensors = vec![stream.hidden_states];
        for (source, _) in self.config.kv_sources_before(self.own_layers.end) {
            tensors.extend(stream.kv_by_layer.remove(&source).into_iter().flatten());
        }
        if !stream.per_layer_inputs.is_empty() {
            tensors.push(Tensor::cat(&stream.per_layer_inputs, 1)?);
        }
        pass.send_to_next_stage(&tensors)
    }

    fn run_own_layers(&self, pass: &Pass, batch: &PackedBatch, stream: Stream) -> Result<Stream> {
        let mut hidden_states = stream.hidden_states;
        let mut per_layer_inputs = stream.per_layer_inputs.into_iter();
        let cache_for_fusing = batch.cache_for_fusing(pass)?;
        let mut shared = SharedInputs::default();
        let mut kv_by_layer = stream.kv_by_layer;
        for layer_idx in self.own_layers.clone() {
            let config = &self.config.layers[layer_idx];
            let shared_kv = match config.attention().map(|attention| attention.kv_source) {
                Some(KvSource::Layer(source)) => kv_by_layer.get(&source).cloned(),
                _ => None,
            };
            let inputs = LayerInputs { hidden_states, per_layer_input: per_layer_inputs.next(), shared_kv };
            let fused = cache_for_fusing.map(|kv_cache| kv_cache.fused_sublayers(layer_idx));
            let outputs = self.layers[layer_idx].call(pass, inputs, shared.for_layer(config, batch)?, fused)?;
            hidden_states = outputs.hidden_states;
            if let Some(kv) = outputs.kv {
                kv_by_layer.insert(layer_idx, kv);
            }
        }
        Ok(Stream { hidden_states, per_layer_inputs: per_layer_inputs.collect(), kv_by_layer })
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
        let Some(hidden_states) = self.forward_stage(pass, batch, Some(inputs_embeds), rows_to_keep)? else {
            bug!("a pipeline's stage was run as a whole model");
        };
        Ok(hidden_states)
    }

    fn forward_stage(
        &self,
        pass: &Pass,
        batch: &PackedBatch,
        inputs_embeds: Option<&Tensor>,
        rows_to_keep: Option<&Tensor>,
    ) -> Result<Option<Tensor>> {
        let stream = match inputs_embeds {
            Some(inputs_embeds) => self.start_stream(pass, batch, inputs_embeds)?,
            None => self.receive_stream(pass, batch)?,
        };
        let stream = self.run_own_layers(pass, batch, stream)?;
        if !pass.is_last_stage() {
            self.send_stream(pass, stream)?;
            return Ok(None);
        }
        let hidden_states = self.norm.forward(&keep_rows(&stream.hidden_states, rows_to_keep)?)?;
        match self.config.logits_scaling {
            // The head is linear, so this divides the logits.
            Some(divisor) => hidden_states.scale(divisor.recip()).map(Some),
            None => Ok(Some(hidden_states)),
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
