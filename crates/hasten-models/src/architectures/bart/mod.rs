//! BART, Marian, and M2M100 with NLLB. Fields carry the checkpoint's names.

mod config;
mod positions;

use std::rc::Rc;

use hasten::layers::{Embedding, LayerNorm};
use hasten::ops::MaskType;
use hasten::{Pass, Result, Tensor, Unit};

use self::config::StackConfig;
pub(super) use self::config::{Config, Variant};
use self::positions::PositionEmbedding;
use super::layers::{FeedForward, MultiHeadAttention, NormPosition, Residual};
use super::{Architecture, ModelSpec, Network};
use crate::batch::{AttentionMetadata, PackedBatch, keep_rows};
use crate::layer_builder::LayerBuilder;

const LAYER_NORM_EPS: f64 = 1e-5;

fn residual(builder: &LayerBuilder, norm_name: &str, config: &Config, dropout: Option<f64>) -> Result<Residual> {
    Ok(Residual {
        norm: builder.layer_norm(norm_name, config.d_model, LAYER_NORM_EPS)?,
        norm_position: if config.variant == Variant::M2m100 { NormPosition::Pre } else { NormPosition::Post },
        dropout: dropout.unwrap_or(config.dropout),
    })
}

struct AttentionSublayer {
    attention: MultiHeadAttention,
    residual: Residual,
}

impl AttentionSublayer {
    fn new(
        builder: &LayerBuilder,
        name: &str,
        config: &Config,
        layer_idx: usize,
        head_dim: usize,
        dropout: Option<f64>,
    ) -> Result<Self> {
        let attention_dropout = dropout.unwrap_or(config.attention_dropout);
        Ok(Self {
            attention: MultiHeadAttention::new(
                &builder.child(name),
                ["q_proj", "k_proj", "v_proj", "out_proj"],
                layer_idx,
                config.d_model,
                head_dim,
                attention_dropout,
            )?,
            residual: residual(builder, &format!("{name}_layer_norm"), config, dropout)?,
        })
    }
}

/// A layer of the encoder, or with `encoder_attn` of the decoder.
struct Layer {
    unit: Unit,
    self_attn: AttentionSublayer,
    encoder_attn: Option<AttentionSublayer>,
    final_layer_norm: Residual,
    feed_forward: FeedForward,
}

impl Layer {
    fn new(
        builder: &LayerBuilder,
        config: &Config,
        stack: &StackConfig,
        layer_idx: usize,
        dropout: Option<f64>,
    ) -> Result<Self> {
        let (unit, builder) = builder.start_unit();
        let head_dim = config.d_model / stack.attention_heads;
        let activation_dropout = dropout.unwrap_or(config.activation_dropout);
        Ok(Self {
            unit,
            self_attn: AttentionSublayer::new(&builder, "self_attn", config, layer_idx, head_dim, dropout)?,
            encoder_attn: if stack.is_decoder() {
                Some(AttentionSublayer::new(&builder, "encoder_attn", config, layer_idx, head_dim, dropout)?)
            } else {
                None
            },
            final_layer_norm: residual(&builder, "final_layer_norm", config, dropout)?,
            feed_forward: FeedForward::new(
                &builder,
                ["fc1", "fc2"],
                config.d_model,
                stack.ffn_dim,
                config.activation_function,
                activation_dropout,
            )?,
        })
    }

    fn forward(
        &self,
        pass: &Pass,
        hidden_states: &Tensor,
        encoder_hidden_states: Option<&Tensor>,
        self_metadata: &AttentionMetadata,
        cross_metadata: Option<&AttentionMetadata>,
    ) -> Result<Tensor> {
        let AttentionSublayer { attention, residual } = &self.self_attn;
        let mut hidden_states = residual.around(pass, hidden_states, |x| attention.forward(pass, x, self_metadata))?;
        if let Some(AttentionSublayer { attention, residual }) = &self.encoder_attn
            && let Some(metadata) = cross_metadata
        {
            hidden_states = residual
                .around(pass, &hidden_states, |x| attention.forward_cross(pass, x, encoder_hidden_states, metadata))?;
        }
        self.final_layer_norm.around(pass, &hidden_states, |x| self.feed_forward.forward(pass, x))
    }

    /// `forward` with the engine's hooks around it. Each tensor that needs a gradient goes through `inputs`.
    fn call(
        self: &Rc<Self>,
        pass: &Pass,
        hidden_states: Tensor,
        encoder_hidden_states: Option<&Tensor>,
        self_metadata: &Rc<AttentionMetadata>,
        cross_metadata: Option<&Rc<AttentionMetadata>>,
    ) -> Result<Tensor> {
        let layer = Rc::clone(self);
        let self_metadata = Rc::clone(self_metadata);
        let cross_metadata = cross_metadata.cloned();
        let mut inputs = vec![hidden_states];
        inputs.extend(encoder_hidden_states.cloned());
        let mut outputs = pass.around(&self.unit, &inputs, move |pass, inputs| {
            Ok(vec![layer.forward(pass, &inputs[0], inputs.get(1), &self_metadata, cross_metadata.as_deref())?])
        })?;
        Ok(outputs.remove(0))
    }
}

/// The encoder or the decoder.
struct Stack {
    embed_scale: f64,
    embed_positions: PositionEmbedding,
    layernorm_embedding: Option<LayerNorm>,
    layers: Vec<Rc<Layer>>,
    layer_norm: Option<LayerNorm>,
    mask_type: MaskType,
    dropout: f64,
}

impl Stack {
    fn new(model: &LayerBuilder, config: &Config, stack: &StackConfig, dropout: Option<f64>) -> Result<Self> {
        let builder = model.child(stack.name);
        let embed_positions = PositionEmbedding::new(&builder, config)?;
        let layernorm_embedding = match config.variant {
            Variant::Bart => Some(builder.layer_norm("layernorm_embedding", config.d_model, LAYER_NORM_EPS)?),
            Variant::Marian | Variant::M2m100 => None,
        };
        let mut layers = Vec::new();
        for index in 0..stack.layers {
            layers.push(Rc::new(Layer::new(&builder.child("layers").child(index), config, stack, index, dropout)?));
        }
        let layer_norm = match config.variant {
            Variant::M2m100 => Some(builder.layer_norm("layer_norm", config.d_model, LAYER_NORM_EPS)?),
            Variant::Bart | Variant::Marian => None,
        };
        Ok(Self {
            embed_scale: if config.scale_embedding { (config.d_model as f64).sqrt() } else { 1.0 },
            embed_positions,
            layernorm_embedding,
            layers,
            layer_norm,
            mask_type: if stack.is_decoder() { MaskType::Causal } else { MaskType::Bidirectional },
            dropout: dropout.unwrap_or(config.dropout),
        })
    }

    fn forward(
        &self,
        pass: &Pass,
        batch: &PackedBatch,
        inputs_embeds: &Tensor,
        encoder_hidden_states: Option<&Tensor>,
    ) -> Result<Tensor> {
        let positions = self.embed_positions.forward(batch, inputs_embeds)?;
        let mut hidden_states = inputs_embeds.scale(self.embed_scale)?.add(&positions)?;
        if let Some(norm) = &self.layernorm_embedding {
            hidden_states = norm.forward(&hidden_states)?;
        }
        hidden_states = pass.dropout(&hidden_states, self.dropout)?;

        let self_metadata = batch.self_attention(self.mask_type)?;
        let cross_metadata = batch.cross_attention()?;
        for layer in &self.layers {
            hidden_states =
                layer.call(pass, hidden_states, encoder_hidden_states, &self_metadata, cross_metadata.as_ref())?;
        }
        match &self.layer_norm {
            Some(norm) => norm.forward(&hidden_states),
            None => Ok(hidden_states),
        }
    }
}

struct BartModel {
    shared: Embedding,
    encoder: Stack,
    decoder: Stack,
}

impl Architecture for Config {
    fn spec(&self) -> ModelSpec {
        self.model_spec()
    }

    fn build(&self, root: &LayerBuilder, dropout: Option<f64>) -> Result<Box<dyn Network>> {
        let builder = root.child("model");
        Ok(Box::new(BartModel {
            shared: builder
                .token_embedding("shared", self.vocab_size, self.d_model)?
                .with_padding(Some(self.pad_token_id)),
            encoder: Stack::new(&builder, self, &self.encoder, dropout)?,
            decoder: Stack::new(&builder, self, &self.decoder, dropout)?,
        }))
    }
}

impl Network for BartModel {
    fn input_embeddings(&self) -> &Embedding {
        &self.shared
    }

    fn forward_encoder(&self, pass: &Pass, batch: &PackedBatch, inputs_embeds: &Tensor) -> Result<Tensor> {
        self.encoder.forward(pass, batch, inputs_embeds, None)
    }

    fn forward_decoder(
        &self,
        pass: &Pass,
        batch: &PackedBatch,
        inputs_embeds: &Tensor,
        encoder_hidden_states: Option<&Tensor>,
        rows_to_keep: Option<&Tensor>,
    ) -> Result<Tensor> {
        let hidden_states = self.decoder.forward(pass, batch, inputs_embeds, encoder_hidden_states)?;
        keep_rows(&hidden_states, rows_to_keep)
    }
}
