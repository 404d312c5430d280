//! ModernBERT, as a classifier: an encoder with rotary positions, a gated MLP, and a window in two of every three layers.
//!
//! Warner et al., 2024, "Smarter, Better, Faster, Longer". Fields carry the checkpoint's names.

use std::rc::Rc;

use hasten::layers::{Embedding, LayerNorm, Linear};
use hasten::ops::{Activation, AttentionOptions, AttentionShape, MaskType};
use hasten::torch::without_autocast;
use hasten::{DType, Pass, Result, Tensor, Unit};
use serde_json::json;

use super::layer_types::{FULL, SLIDING, read_layer_types};
use super::{Architecture, ModelSpec, Network, SlidingAttention};
use crate::batch::{AttentionMetadata, PackedBatch};
use crate::config_keys::{read_activation, read_num_heads, read_token_id};
use crate::indices::padded_index_tensor;
use crate::json_config::JsonConfig;
use crate::layer_builder::LayerBuilder;
use crate::nn::{OlderRopeKeys, Positions, RotaryEmbedding};
use crate::projection::Projection;

const CLASSIFIER_LAYERS: [&str; 3] = ["head.dense", "head.norm", "classifier"];

#[derive(Clone)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent options")]
pub(super) struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_heads: usize,
    max_position_embeddings: usize,
    pad_token_id: Option<usize>,
    /// For each layer.
    is_sliding: Vec<bool>,
    /// The keys on each side of a query.
    window: usize,
    full_rope: RotaryEmbedding,
    sliding_rope: RotaryEmbedding,
    hidden_activation: Activation,
    classifier_activation: Activation,
    pools_by_mean: bool,
    norm_eps: f64,
    norm_bias: bool,
    attention_bias: bool,
    mlp_bias: bool,
    classifier_bias: bool,
    embedding_dropout: f64,
    attention_dropout: f64,
    mlp_dropout: f64,
    classifier_dropout: f64,
}

impl Config {
    pub(super) fn read(config: &JsonConfig) -> Result<Self> {
        let config = &config.with_defaults(
            &json!({ "max_position_embeddings": 8192, "global_rope_theta": 160_000.0, "local_rope_theta": 1e4 }),
        );
        let vocab_size = config.required("vocab_size", JsonConfig::size)?;
        let hidden_size = config.required("hidden_size", JsonConfig::size)?;
        let num_heads = read_num_heads(config, "num_attention_heads", hidden_size)?;
        let rope = |layer_type, theta| {
            RotaryEmbedding::read_for_layer_type(
                config,
                layer_type,
                OlderRopeKeys { theta, is_scaled: true },
                hidden_size / num_heads,
            )
        };
        // With a null `local_rope_theta`, all layers turn alike.
        let sliding_theta =
            if config.get("local_rope_theta").is_some() { "local_rope_theta" } else { "global_rope_theta" };
        let period = config.size("global_attn_every_n_layers")?.unwrap_or(3);
        let flag = |key| config.flag(key).map(Option::unwrap_or_default);
        let rate = |key| config.rate(key).map(Option::unwrap_or_default);
        Ok(Self {
            vocab_size,
            hidden_size,
            intermediate_size: config.required("intermediate_size", JsonConfig::size)?,
            num_heads,
            max_position_embeddings: config.required("max_position_embeddings", JsonConfig::size)?,
            pad_token_id: read_token_id(config, "pad_token_id", vocab_size)?,
            is_sliding: read_layer_types(config, SLIDING, |layer_idx| !layer_idx.is_multiple_of(period))?,
            window: config.size("local_attention")?.unwrap_or(128) / 2,
            full_rope: rope(FULL, "global_rope_theta")?,
            sliding_rope: rope(SLIDING, sliding_theta)?,
            hidden_activation: read_activation(config, "hidden_activation", "gelu")?,
            classifier_activation: read_activation(config, "classifier_activation", "gelu")?,
            pools_by_mean: match config.string("classifier_pooling")?.as_deref() {
                None | Some("cls") => false,
                Some("mean") => true,
                Some(_) => return Err(config.unsupported("classifier_pooling", "cls and mean")),
            },
            norm_eps: config.positive("norm_eps")?.unwrap_or(1e-5),
            norm_bias: flag("norm_bias")?,
            attention_bias: flag("attention_bias")?,
            mlp_bias: flag("mlp_bias")?,
            classifier_bias: flag("classifier_bias")?,
            embedding_dropout: rate("embedding_dropout")?,
            attention_dropout: rate("attention_dropout")?,
            mlp_dropout: rate("mlp_dropout")?,
            classifier_dropout: rate("classifier_dropout")?,
        })
    }

    fn head_dim(&self) -> usize {
        self.hidden_size / self.num_heads
    }

    fn with_dropout(&self, rate: Option<f64>) -> Self {
        let Some(rate) = rate else { return self.clone() };
        Self {
            embedding_dropout: rate,
            attention_dropout: rate,
            mlp_dropout: rate,
            classifier_dropout: rate,
            ..self.clone()
        }
    }

    fn norm(&self, builder: &LayerBuilder, name: &str) -> Result<LayerNorm> {
        if self.norm_bias {
            builder.layer_norm(name, self.hidden_size, self.norm_eps)
        } else {
            builder.layer_norm_without_bias(name, self.hidden_size, self.norm_eps)
        }
    }
}

struct EncoderLayer {
    unit: Unit,
    layer_idx: usize,
    /// The first layer has none, since the embeddings are normed.
    attn_norm: Option<LayerNorm>,
    attn_wqkv: Projection,
    attn_wo: Projection,
    mlp_norm: LayerNorm,
    mlp_wi: Projection,
    mlp_wo: Projection,
    config: Rc<Config>,
}

impl EncoderLayer {
    fn new(builder: &LayerBuilder, config: &Rc<Config>, layer_idx: usize) -> Result<Self> {
        let Config { hidden_size, intermediate_size, attention_bias, mlp_bias, .. } = **config;
        let (unit, builder) = builder.start_unit();
        Ok(Self {
            unit,
            layer_idx,
            attn_norm: if layer_idx == 0 { None } else { Some(config.norm(&builder, "attn_norm")?) },
            attn_wqkv: builder.projection("attn.Wqkv", hidden_size, 3 * hidden_size, attention_bias)?,
            attn_wo: builder.projection("attn.Wo", hidden_size, hidden_size, attention_bias)?,
            mlp_norm: config.norm(&builder, "mlp_norm")?,
            mlp_wi: builder.projection("mlp.Wi", hidden_size, 2 * intermediate_size, mlp_bias)?,
            mlp_wo: builder.projection("mlp.Wo", intermediate_size, hidden_size, mlp_bias)?,
            config: Rc::clone(config),
        })
    }

    fn attention(
        &self,
        pass: &Pass,
        input: &Tensor,
        metadata: &AttentionMetadata,
        positions: &Positions,
    ) -> Result<Tensor> {
        let config = &self.config;
        let [qkv] = Projection::forward_to_heads(pass, input, [&self.attn_wqkv], config.head_dim())?;
        let parts = qkv.split(&[config.num_heads; 3], 1)?;
        let qkv = [positions.apply_to_query(&parts[0])?, positions.apply_to_key(&parts[1])?, parts[2].clone()];
        let options = AttentionOptions::new((config.head_dim() as f64).sqrt().recip(), config.attention_dropout);
        let attn_output = metadata.attend(pass, self.layer_idx, qkv, &options)?;
        pass.dropout(&self.attn_wo.forward(pass, &attn_output)?, config.attention_dropout)
    }

    fn mlp(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let config = &self.config;
        let [gate, up] = self.mlp_wi.forward_fused(pass, input, [config.intermediate_size; 2])?;
        let intermediate = pass.dropout(&config.hidden_activation.gate(&gate, &up)?, config.mlp_dropout)?;
        self.mlp_wo.forward(pass, &intermediate)
    }

    fn forward(
        &self,
        pass: &Pass,
        hidden_states: &Tensor,
        metadata: &AttentionMetadata,
        positions: &Positions,
    ) -> Result<Tensor> {
        let normed = match &self.attn_norm {
            Some(norm) => &norm.forward(hidden_states)?,
            None => hidden_states,
        };
        let hidden_states = hidden_states.add(&self.attention(pass, normed, metadata, positions)?)?;
        hidden_states.add(&self.mlp(pass, &self.mlp_norm.forward(&hidden_states)?)?)
    }

    /// `forward` with the engine's hooks around it.
    fn call(
        self: &Rc<Self>,
        pass: &Pass,
        hidden_states: Tensor,
        (metadata, positions): (Rc<AttentionMetadata>, Rc<Positions>),
    ) -> Result<Tensor> {
        let layer = Rc::clone(self);
        let mut outputs = pass.around(&self.unit, &[hidden_states], move |pass, inputs| {
            Ok(vec![layer.forward(pass, &inputs[0], &metadata, &positions)?])
        })?;
        Ok(outputs.remove(0))
    }
}

struct ModernBertForSequenceClassification {
    config: Rc<Config>,
    tok_embeddings: Embedding,
    embeddings_norm: LayerNorm,
    layers: Vec<Rc<EncoderLayer>>,
    final_norm: LayerNorm,
    head_dense: Linear,
    head_norm: LayerNorm,
    classifier: Linear,
}

impl Architecture for Config {
    fn spec(&self) -> ModelSpec {
        let Self { hidden_size, intermediate_size, window, .. } = *self;
        let shape =
            |mask_type| AttentionShape::new(self.head_dim(), mask_type).with_dropout(self.attention_dropout > 0.0);
        let sliding = SlidingAttention { window: window + 1, shape: shape(MaskType::BidirectionalWindow(window)) };
        ModelSpec {
            vocab_size: self.vocab_size,
            hidden_size,
            num_layers: self.is_sliding.len(),
            num_heads: self.num_heads,
            max_position_embeddings: Some(self.max_position_embeddings),
            length_limit: self.full_rope.length_limit.or(self.sliding_rope.length_limit),
            embedding_names: &["model.embeddings.tok_embeddings.weight"],
            base_model_prefix: "model.",
            other_head_prefixes: &["decoder."],
            classifier_layers: &CLASSIFIER_LAYERS,
            layer_activations: 11 * hidden_size + 4 * intermediate_size,
            fused_layer_activations: 10 * hidden_size + 3 * intermediate_size,
            attention: shape(MaskType::Bidirectional),
            sliding_attention: self.is_sliding.contains(&true).then_some(sliding),
            ..ModelSpec::default()
        }
    }

    fn build(&self, root: &LayerBuilder, dropout: Option<f64>) -> Result<Box<dyn Network>> {
        let config = Rc::new(self.with_dropout(dropout));
        let hidden_size = self.hidden_size;
        let builder = root.child("model");
        let tok_embeddings = builder.token_embedding("embeddings.tok_embeddings", self.vocab_size, hidden_size)?;
        let embeddings_norm = self.norm(&builder, "embeddings.norm")?;
        let mut layers = Vec::new();
        for layer_idx in 0..self.is_sliding.len() {
            layers.push(Rc::new(EncoderLayer::new(&builder.child("layers").child(layer_idx), &config, layer_idx)?));
        }
        let [dense, norm, classifier] = CLASSIFIER_LAYERS;
        let new_norm = if self.norm_bias { LayerNorm::new } else { LayerNorm::without_bias };
        Ok(Box::new(ModernBertForSequenceClassification {
            config,
            tok_embeddings: tok_embeddings.with_padding(self.pad_token_id),
            embeddings_norm,
            layers,
            final_norm: self.norm(&builder, "final_norm")?,
            head_dense: Linear::new(&root.classifier_part(dense)?, hidden_size, hidden_size, self.classifier_bias)?,
            head_norm: new_norm(&root.classifier_part(norm)?, hidden_size, self.norm_eps)?,
            classifier: root.classifier_layer(classifier, hidden_size, root.num_labels()?)?,
        }))
    }
}

impl Network for ModernBertForSequenceClassification {
    fn input_embeddings(&self) -> &Embedding {
        &self.tok_embeddings
    }

    fn classify(
        &self,
        pass: &Pass,
        batch: &PackedBatch,
        inputs_embeds: &Tensor,
        _second_segment_starts: &[usize],
    ) -> Result<Tensor> {
        let config = &self.config;
        let full = (batch.self_attention(MaskType::Bidirectional)?, Rc::new(config.full_rope.forward(batch)?));
        let sliding = (
            batch.self_attention(MaskType::BidirectionalWindow(config.window))?,
            Rc::new(config.sliding_rope.forward(batch)?),
        );
        let mut hidden_states =
            pass.dropout(&self.embeddings_norm.forward(inputs_embeds)?, config.embedding_dropout)?;
        for (layer, &is_sliding) in self.layers.iter().zip(&config.is_sliding) {
            hidden_states = layer.call(pass, hidden_states, if is_sliding { sliding.clone() } else { full.clone() })?;
        }
        let pooled = if config.pools_by_mean {
            mean_of_each_sequence(&self.final_norm.forward(&hidden_states)?, batch)?
        } else {
            self.final_norm.forward(&hidden_states.index_select(0, &batch.first_token_rows()?)?)?
        };

        // From here on each sequence is one row.
        let pass = pass.packed(&vec![1; batch.num_sequences()]);
        let features =
            self.head_norm.forward(&config.classifier_activation.forward(&self.head_dense.forward(&pooled)?)?)?;
        let logits = self.classifier.forward(&pass.dropout(&features, config.classifier_dropout)?)?;
        logits.narrow(0, 0, batch.num_sequences())
    }
}

/// A matmul with each token's share of each sequence. On a GPU, `index_add` would add in another order each time.
fn mean_of_each_sequence(hidden_states: &Tensor, batch: &PackedBatch) -> Result<Tensor> {
    let device = batch.device;
    // Sequences are numbered from 1 here, so that padding belongs to none.
    let sequence_of_token =
        batch.seq_lens.iter().enumerate().flat_map(|(sequence, length)| std::iter::repeat_n(sequence + 1, *length));
    let sequence_of_token = padded_index_tensor(sequence_of_token, device)?;
    let sequences = padded_index_tensor(1..=batch.num_sequences(), device)?;
    let extra_lengths = padded_index_tensor(batch.seq_lens.iter().map(|length| length - 1), device)?;
    without_autocast(device, || {
        let is_member = sequences.unsqueeze(1)?.equal_to(&sequence_of_token)?.to_dtype(DType::F32)?;
        let lengths = extra_lengths.to_dtype(DType::F32)?.add_scalar(1.0)?.unsqueeze(1)?;
        is_member.matmul(&hidden_states.to_dtype(DType::F32)?)?.div(&lengths)?.to_dtype(hidden_states.dtype())
    })
}
