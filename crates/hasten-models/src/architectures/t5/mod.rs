//! T5 and Flan-T5. Fields carry the checkpoint's names.

mod config;
mod position_bias;

use std::rc::Rc;

use hasten::layers::{Embedding, RmsNorm};
use hasten::ops::{Activation, AttentionOptions, MaskType, Normed};
use hasten::{Pass, Result, Tensor, Unit};

pub(super) use self::config::Config;
use self::position_bias::PositionBias;
use super::{Architecture, ModelSpec, Network};
use crate::batch::{AttentionMetadata, PackedBatch, keep_rows};
use crate::layer_builder::LayerBuilder;
use crate::projection::Projection;

struct AttentionLayer {
    layer_norm: RmsNorm,
    q: Projection,
    k: Projection,
    v: Projection,
    o: Projection,
    layer_idx: usize,
    head_dim: usize,
    dropout: f64,
}

impl AttentionLayer {
    fn new(builder: &LayerBuilder, name: &str, config: &Config, layer_idx: usize, dropout: f64) -> Result<Self> {
        let attention = builder.child(name);
        Ok(Self {
            layer_norm: builder.rms_norm("layer_norm", config.d_model, config.layer_norm_epsilon)?,
            q: attention.projection("q", config.d_model, config.inner_dim(), false)?,
            k: attention.projection("k", config.d_model, config.inner_dim(), false)?,
            v: attention.projection("v", config.d_model, config.inner_dim(), false)?,
            o: attention.projection("o", config.inner_dim(), config.d_model, false)?,
            layer_idx,
            head_dim: config.d_kv,
            dropout,
        })
    }

    fn forward(
        &self,
        pass: &Pass,
        hidden_states: &Tensor,
        position_bias: &Tensor,
        metadata: &AttentionMetadata,
    ) -> Result<Tensor> {
        let Normed { residual, output: normed } = self.layer_norm.forward_for_matmuls(hidden_states, None)?;
        let qkv = Projection::forward_to_heads(pass, &normed, [&self.q, &self.k, &self.v], self.head_dim)?;
        let attn_output =
            metadata.attend(pass, self.layer_idx, qkv, &self.options().with_bias(Some(position_bias.clone())))?;
        self.add_output(pass, &residual, &attn_output)
    }

    fn forward_cross(
        &self,
        pass: &Pass,
        hidden_states: &Tensor,
        encoder_hidden_states: Option<&Tensor>,
        metadata: &AttentionMetadata,
    ) -> Result<Tensor> {
        let Normed { residual, output: normed } = self.layer_norm.forward_for_matmuls(hidden_states, None)?;
        let [query] = Projection::forward_to_heads(pass, &normed, [&self.q], self.head_dim)?;
        let project_kv =
            |pass: &Pass, input: &Tensor| Projection::forward_to_heads(pass, input, [&self.k, &self.v], self.head_dim);
        let attn_output = metadata.attend_to_encoder(
            pass,
            self.layer_idx,
            query,
            encoder_hidden_states,
            project_kv,
            &self.options(),
        )?;
        self.add_output(pass, &residual, &attn_output)
    }

    fn options(&self) -> AttentionOptions {
        // T5 folds the usual scale into its initial weights.
        AttentionOptions::new(1.0, self.dropout)
    }

    fn add_output(&self, pass: &Pass, residual: &Tensor, attn_output: &Tensor) -> Result<Tensor> {
        residual.add(&pass.dropout(&self.o.forward(pass, attn_output)?, self.dropout)?)
    }
}

enum FeedForwardInput {
    /// `act(wi(x))`
    Plain { wi: Projection },
    /// `act(wi_0(x)) * wi_1(x)`
    Gated { wi_0: Projection, wi_1: Projection },
}

struct FeedForwardLayer {
    layer_norm: RmsNorm,
    input: FeedForwardInput,
    wo: Projection,
    act: Activation,
    dropout: f64,
}

impl FeedForwardLayer {
    fn new(builder: &LayerBuilder, config: &Config, dropout: f64) -> Result<Self> {
        let layer_norm = builder.rms_norm("layer_norm", config.d_model, config.layer_norm_epsilon)?;
        let Config { d_model, d_ff, .. } = *config;
        let dense = builder.child("DenseReluDense");
        let input = if config.is_gated_act {
            FeedForwardInput::Gated {
                wi_0: dense.projection("wi_0", d_model, d_ff, false)?,
                wi_1: dense.projection("wi_1", d_model, d_ff, false)?,
            }
        } else {
            FeedForwardInput::Plain { wi: dense.projection("wi", d_model, d_ff, false)? }
        };
        Ok(Self {
            layer_norm,
            input,
            wo: dense.projection("wo", d_ff, d_model, false)?,
            act: config.dense_act_fn,
            dropout,
        })
    }

    fn forward(&self, pass: &Pass, hidden_states: &Tensor) -> Result<Tensor> {
        let Normed { residual, output: normed } = self.layer_norm.forward_for_matmuls(hidden_states, None)?;
        let intermediate = match &self.input {
            FeedForwardInput::Plain { wi } => self.act.forward(&wi.forward(pass, &normed)?)?,
            FeedForwardInput::Gated { wi_0, wi_1 } => {
                let [gate, up] = Projection::forward_together(pass, &normed, [wi_0, wi_1])?;
                self.act.gate(&gate, &up)?
            }
        };
        // T5 was trained in bf16, and this layer's outputs are beyond fp16.
        let output = pass.in_full_range(&pass.dropout(&intermediate, self.dropout)?, |x| self.wo.forward(pass, x))?;
        residual.add(&pass.dropout(&output, self.dropout)?)
    }
}

/// What all blocks of a stack share in one forward pass.
struct StackInputs<'a> {
    position_bias: Tensor,
    encoder_hidden_states: Option<&'a Tensor>,
    self_metadata: Rc<AttentionMetadata>,
    cross_metadata: Option<Rc<AttentionMetadata>>,
}

struct Block {
    unit: Unit,
    self_attention: AttentionLayer,
    cross_attention: Option<AttentionLayer>,
    feed_forward: FeedForwardLayer,
}

impl Block {
    fn new(builder: &LayerBuilder, config: &Config, layer_idx: usize, is_decoder: bool, dropout: f64) -> Result<Self> {
        let (unit, builder) = builder.start_unit();
        let layer = builder.child("layer");
        Ok(Self {
            unit,
            self_attention: AttentionLayer::new(&layer.child(0), "SelfAttention", config, layer_idx, dropout)?,
            cross_attention: if is_decoder {
                Some(AttentionLayer::new(&layer.child(1), "EncDecAttention", config, layer_idx, dropout)?)
            } else {
                None
            },
            feed_forward: FeedForwardLayer::new(&layer.child(if is_decoder { 2 } else { 1 }), config, dropout)?,
        })
    }

    fn forward(
        &self,
        pass: &Pass,
        hidden_states: &Tensor,
        position_bias: &Tensor,
        encoder_hidden_states: Option<&Tensor>,
        self_metadata: &AttentionMetadata,
        cross_metadata: Option<&AttentionMetadata>,
    ) -> Result<Tensor> {
        let mut hidden_states = self.self_attention.forward(pass, hidden_states, position_bias, self_metadata)?;
        if let Some(cross_attention) = &self.cross_attention
            && let Some(metadata) = cross_metadata
        {
            hidden_states = cross_attention.forward_cross(pass, &hidden_states, encoder_hidden_states, metadata)?;
        }
        self.feed_forward.forward(pass, &hidden_states)
    }

    /// `forward` with the engine's hooks around it. Each tensor that needs a gradient goes through `inputs`.
    fn call(self: &Rc<Self>, pass: &Pass, hidden_states: Tensor, shared: &StackInputs) -> Result<Tensor> {
        let block = Rc::clone(self);
        let self_metadata = Rc::clone(&shared.self_metadata);
        let cross_metadata = shared.cross_metadata.clone();
        let mut inputs = vec![hidden_states, shared.position_bias.clone()];
        inputs.extend(shared.encoder_hidden_states.cloned());
        let mut outputs = pass.around(&self.unit, &inputs, move |pass, inputs| {
            let cross_metadata = cross_metadata.as_deref();
            Ok(vec![block.forward(pass, &inputs[0], &inputs[1], inputs.get(2), &self_metadata, cross_metadata)?])
        })?;
        Ok(outputs.remove(0))
    }
}

/// The encoder or the decoder.
struct Stack {
    position_bias: PositionBias,
    block: Vec<Rc<Block>>,
    final_layer_norm: RmsNorm,
    mask_type: MaskType,
    dropout: f64,
}

impl Stack {
    fn new(builder: &LayerBuilder, config: &Config, is_decoder: bool, dropout: f64) -> Result<Self> {
        let num_layers = if is_decoder { config.num_decoder_layers } else { config.num_layers };
        let mask_type = if is_decoder { MaskType::Causal } else { MaskType::Bidirectional };
        // The bias is stored in the first block, but all blocks use it, so it belongs to the root unit.
        let first_attention = builder.child("block.0.layer.0.SelfAttention");
        let position_bias = PositionBias::new(&first_attention, config.relative_buckets, config.num_heads, mask_type)?;
        let mut block = Vec::new();
        for index in 0..num_layers {
            block.push(Rc::new(Block::new(&builder.child("block").child(index), config, index, is_decoder, dropout)?));
        }
        let final_layer_norm = builder.rms_norm("final_layer_norm", config.d_model, config.layer_norm_epsilon)?;
        Ok(Self { position_bias, block, final_layer_norm, mask_type, dropout })
    }

    fn forward(
        &self,
        pass: &Pass,
        batch: &PackedBatch,
        inputs_embeds: &Tensor,
        encoder_hidden_states: Option<&Tensor>,
    ) -> Result<Tensor> {
        let self_metadata = batch.self_attention(self.mask_type)?;
        let cross_metadata = batch.cross_attention()?;
        let position_bias = self.position_bias.compute_bias(batch, self_metadata.key_len())?;
        let shared = StackInputs { position_bias, encoder_hidden_states, self_metadata, cross_metadata };

        let mut hidden_states = pass.dropout(inputs_embeds, self.dropout)?;
        for block in &self.block {
            hidden_states = block.call(pass, hidden_states, &shared)?;
        }
        pass.dropout(&self.final_layer_norm.forward(&hidden_states)?, self.dropout)
    }
}

struct T5Model {
    shared: Embedding,
    encoder: Stack,
    decoder: Stack,
    output_scale: f64,
}

impl Architecture for Config {
    fn spec(&self) -> ModelSpec {
        self.model_spec()
    }

    fn build(&self, root: &LayerBuilder, dropout: Option<f64>) -> Result<Box<dyn Network>> {
        let dropout = dropout.unwrap_or(self.dropout_rate);
        Ok(Box::new(T5Model {
            shared: root.token_embedding("shared", self.vocab_size, self.d_model)?,
            encoder: Stack::new(&root.child("encoder"), self, false, dropout)?,
            decoder: Stack::new(&root.child("decoder"), self, true, dropout)?,
            output_scale: if self.scale_decoder_outputs { (self.d_model as f64).sqrt().recip() } else { 1.0 },
        }))
    }
}

impl Network for T5Model {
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
        keep_rows(&hidden_states, rows_to_keep)?.scale(self.output_scale)
    }
}
