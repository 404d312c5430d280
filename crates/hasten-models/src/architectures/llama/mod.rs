//! The Llama family: Llama 2 and 3, SmolLM2, Mistral, Qwen2 and Qwen3. Fields carry the checkpoint's names.

mod config;
mod rotary;
mod tensor_parallel;

use std::rc::Rc;

use hasten::layers::{Embedding, RmsNorm};
use hasten::ops::{Activation, AttentionOptions, MaskType, Rotation};
use hasten::{Pass, Result, Tensor, Unit};

pub(super) use self::config::{Config, Variant};
use self::rotary::RotaryEmbedding;
use super::{Architecture, ModelSpec, Network};
use crate::batch::{AttentionMetadata, PackedBatch, keep_rows};
use crate::layer_builder::LayerBuilder;
use crate::projection::Projection;

struct Attention {
    q_proj: Projection,
    k_proj: Projection,
    v_proj: Projection,
    o_proj: Projection,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    head_dim: usize,
    options: AttentionOptions,
}

impl Attention {
    fn new(builder: &LayerBuilder, config: &Config, dropout: f64) -> Result<Self> {
        let head_dim = config.head_dim;
        let hidden_size = config.hidden_size;
        let q_dim = config.num_attention_heads * head_dim;
        let kv_dim = config.num_key_value_heads * head_dim;
        let mut attention = Self {
            q_proj: builder.projection("q_proj", hidden_size, q_dim, config.bias.qkv)?,
            k_proj: builder.projection("k_proj", hidden_size, kv_dim, config.bias.qkv)?,
            v_proj: builder.projection("v_proj", hidden_size, kv_dim, config.bias.qkv)?,
            o_proj: builder.projection("o_proj", q_dim, hidden_size, config.bias.o_proj)?,
            q_norm: None,
            k_norm: None,
            head_dim,
            options: AttentionOptions::new((head_dim as f64).sqrt().recip(), dropout),
        };
        if config.qk_norm {
            attention.q_norm = Some(builder.rms_norm("q_norm", head_dim, config.rms_norm_eps)?);
            attention.k_norm = Some(builder.rms_norm("k_norm", head_dim, config.rms_norm_eps)?);
        }
        Ok(attention)
    }

    fn forward(
        &self,
        pass: &Pass,
        hidden_states: &Tensor,
        metadata: &AttentionMetadata,
        rotation: &Rotation,
    ) -> Result<Tensor> {
        let projections = [&self.q_proj, &self.k_proj, &self.v_proj];
        let [mut query, mut key, value] =
            Projection::forward_to_heads(pass, hidden_states, projections, self.head_dim)?;

        if let Some(q_norm) = &self.q_norm {
            query = q_norm.forward(&query)?;
        }
        query = rotation.apply(&query)?;
        if let Some(k_norm) = &self.k_norm {
            key = k_norm.forward(&key)?;
        }
        key = rotation.apply(&key)?;

        let attn_output = metadata.attend(pass, [query, key, value], &self.options)?;
        self.o_proj.forward(pass, &attn_output)
    }
}

struct Mlp {
    gate_proj: Projection,
    up_proj: Projection,
    down_proj: Projection,
    act_fn: Activation,
}

impl Mlp {
    fn new(builder: &LayerBuilder, config: &Config) -> Result<Self> {
        Ok(Self {
            gate_proj: builder.projection(
                "gate_proj",
                config.hidden_size,
                config.intermediate_size,
                config.bias.mlp,
            )?,
            up_proj: builder.projection("up_proj", config.hidden_size, config.intermediate_size, config.bias.mlp)?,
            down_proj: builder.projection(
                "down_proj",
                config.intermediate_size,
                config.hidden_size,
                config.bias.mlp,
            )?,
            act_fn: config.hidden_act,
        })
    }

    /// `down_proj(act_fn(gate_proj(x)) * up_proj(x))`
    fn forward(&self, pass: &Pass, hidden_states: &Tensor) -> Result<Tensor> {
        let [gate, up] = Projection::forward_together(pass, hidden_states, [&self.gate_proj, &self.up_proj])?;
        self.down_proj.forward(pass, &self.act_fn.gate(&gate, &up)?)
    }
}

struct DecoderLayer {
    unit: Unit,
    mask_type: MaskType,
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

impl DecoderLayer {
    fn new(builder: &LayerBuilder, config: &Config, mask_type: MaskType, dropout: f64) -> Result<Self> {
        let Config { hidden_size, rms_norm_eps, .. } = *config;
        let (unit, builder) = builder.start_unit();
        Ok(Self {
            unit,
            mask_type,
            input_layernorm: builder.rms_norm("input_layernorm", hidden_size, rms_norm_eps)?,
            self_attn: Attention::new(&builder.child("self_attn"), config, dropout)?,
            post_attention_layernorm: builder.rms_norm("post_attention_layernorm", hidden_size, rms_norm_eps)?,
            mlp: Mlp::new(&builder.child("mlp"), config)?,
        })
    }

    /// Under tensor parallelism, `in_parallel` all-reduces a sublayer's output. Otherwise it only calls it.
    fn forward(
        &self,
        pass: &Pass,
        hidden_states: &Tensor,
        metadata: &AttentionMetadata,
        rotation: &Rotation,
    ) -> Result<Tensor> {
        let residual = hidden_states;
        let mut hidden_states = self.input_layernorm.forward(residual)?;
        hidden_states = pass.in_parallel(&hidden_states, |x| self.self_attn.forward(pass, x, metadata, rotation))?;
        hidden_states = residual.add(&hidden_states)?;

        let residual = hidden_states;
        let mut hidden_states = self.post_attention_layernorm.forward(&residual)?;
        hidden_states = pass.in_parallel(&hidden_states, |x| self.mlp.forward(pass, x))?;
        residual.add(&hidden_states)
    }

    /// `forward` with the engine's hooks around it, like a module's `__call__`: sharding, offloading and activation
    /// checkpointing. Backward may run it again, so the closure owns what it uses.
    fn call(
        self: &Rc<Self>,
        pass: &Pass,
        hidden_states: Tensor,
        metadata: &Rc<AttentionMetadata>,
        rotation: &Rc<Rotation>,
    ) -> Result<Tensor> {
        let layer = Rc::clone(self);
        let metadata = Rc::clone(metadata);
        let rotation = Rc::clone(rotation);
        let mut outputs = pass.around(&self.unit, &[hidden_states], move |pass, inputs| {
            Ok(vec![layer.forward(pass, &inputs[0], &metadata, &rotation)?])
        })?;
        Ok(outputs.remove(0))
    }
}

struct LlamaModel {
    embed_tokens: Embedding,
    layers: Vec<Rc<DecoderLayer>>,
    norm: RmsNorm,
    rotary_emb: RotaryEmbedding,
}

impl Architecture for Config {
    fn spec(&self) -> ModelSpec {
        self.model_spec()
    }

    fn build(&self, root: &LayerBuilder, dropout: Option<f64>) -> Result<Box<dyn Network>> {
        let builder = root.child("model");
        let dropout = dropout.unwrap_or(self.attention_dropout);
        let embed_tokens =
            builder.embedding("embed_tokens", self.vocab_size, self.hidden_size)?.with_padding(self.pad_token_id);
        let mut layers = Vec::new();
        for (index, &mask_type) in self.layer_types.iter().enumerate() {
            layers.push(Rc::new(DecoderLayer::new(&builder.child("layers").child(index), self, mask_type, dropout)?));
        }
        let norm = builder.rms_norm("norm", self.hidden_size, self.rms_norm_eps)?;
        Ok(Box::new(LlamaModel { embed_tokens, layers, norm, rotary_emb: self.rotary_emb.clone() }))
    }
}

impl Network for LlamaModel {
    fn input_embeddings(&self) -> &Embedding {
        &self.embed_tokens
    }

    fn forward_decoder(
        &self,
        pass: &Pass,
        batch: &PackedBatch,
        inputs_embeds: &Tensor,
        _encoder_hidden_states: Option<&Tensor>,
        rows_to_keep: Option<&Tensor>,
    ) -> Result<Tensor> {
        let rotation = Rc::new(self.rotary_emb.forward(batch)?);
        let mut hidden_states = inputs_embeds.clone();
        // Neighbouring layers with the same mask share its metadata.
        for layers in self.layers.chunk_by(|first, second| first.mask_type == second.mask_type) {
            let metadata = batch.self_attention(layers[0].mask_type)?;
            for layer in layers {
                hidden_states = layer.call(pass, hidden_states, &metadata, &rotation)?;
            }
        }
        self.norm.forward(&keep_rows(&hidden_states, rows_to_keep)?)
    }
}
