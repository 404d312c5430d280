//! GPT-2. Fields carry the checkpoint's names.

use std::rc::Rc;

use hasten::layers::{Embedding, LayerNorm};
use hasten::ops::{Activation, AttentionOptions, AttentionShape, MaskType};
use hasten::{Pass, Result, Tensor, Unit};

use super::layers::{FeedForward, NormPosition, Residual, embed_positions};
use super::{Architecture, ModelSpec, Network};
use crate::batch::{AttentionMetadata, PackedBatch, keep_rows};
use crate::config_keys::{read_activation, read_num_heads, require_class};
use crate::json_config::JsonConfig;
use crate::layer_builder::LayerBuilder;
use crate::projection::Projection;

pub(super) struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_hidden_layers: usize,
    max_position_embeddings: usize,
    activation_function: Activation,
    layer_norm_epsilon: f64,
    embd_pdrop: f64,
    attn_pdrop: f64,
    resid_pdrop: f64,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
    tie_word_embeddings: bool,
}

impl Config {
    pub(super) fn read(config: &JsonConfig) -> Result<Self> {
        require_class(config, &["LMHeadModel", "GPT2Model"])?;
        config.forbid(&["add_cross_attention"])?;
        let hidden_size = config.required("n_embd", JsonConfig::size)?;
        Ok(Self {
            vocab_size: config.required("vocab_size", JsonConfig::size)?,
            hidden_size,
            intermediate_size: config.size("n_inner")?.unwrap_or(4 * hidden_size),
            num_attention_heads: read_num_heads(config, "n_head", hidden_size)?,
            num_hidden_layers: config.required("n_layer", JsonConfig::layer_count)?,
            max_position_embeddings: config.size("n_positions")?.unwrap_or(1024),
            activation_function: read_activation(config, "activation_function", "gelu_new")?,
            layer_norm_epsilon: config.positive("layer_norm_epsilon")?.unwrap_or(1e-5),
            embd_pdrop: config.rate("embd_pdrop")?.unwrap_or(0.1),
            attn_pdrop: config.rate("attn_pdrop")?.unwrap_or(0.1),
            resid_pdrop: config.rate("resid_pdrop")?.unwrap_or(0.1),
            scale_attn_weights: config.flag("scale_attn_weights")?.unwrap_or(true),
            scale_attn_by_inverse_layer_idx: config.flag("scale_attn_by_inverse_layer_idx")?.unwrap_or(false),
            tie_word_embeddings: config.flag("tie_word_embeddings")?.unwrap_or(true),
        })
    }

    fn head_dim(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }
}

struct Attention {
    /// Makes queries, keys and values in one matmul.
    c_attn: Projection,
    c_proj: Projection,
    layer_idx: usize,
    num_heads: usize,
    head_dim: usize,
    options: AttentionOptions,
}

impl Attention {
    fn new(builder: &LayerBuilder, config: &Config, layer_idx: usize, dropout: f64) -> Result<Self> {
        let mut divisor = 1.0;
        if config.scale_attn_weights {
            divisor *= (config.head_dim() as f64).sqrt();
        }
        if config.scale_attn_by_inverse_layer_idx {
            divisor *= layer_idx as f64 + 1.0;
        }
        Ok(Self {
            c_attn: builder.projection("c_attn", config.hidden_size, 3 * config.hidden_size, true)?,
            c_proj: builder.projection("c_proj", config.hidden_size, config.hidden_size, true)?,
            layer_idx,
            num_heads: config.num_attention_heads,
            head_dim: config.head_dim(),
            options: AttentionOptions::new(divisor.recip(), dropout),
        })
    }

    fn forward(&self, pass: &Pass, hidden_states: &Tensor, metadata: &AttentionMetadata) -> Result<Tensor> {
        let [qkv] = Projection::forward_to_heads(pass, hidden_states, [&self.c_attn], self.head_dim)?;
        let parts = qkv.split(&[self.num_heads; 3], 1)?;
        let attn_output =
            metadata.attend(pass, self.layer_idx, std::array::from_fn(|part| parts[part].clone()), &self.options)?;
        self.c_proj.forward(pass, &attn_output)
    }
}

struct Block {
    unit: Unit,
    ln_1: Residual,
    attn: Attention,
    ln_2: Residual,
    mlp: FeedForward,
}

impl Block {
    fn new(builder: &LayerBuilder, config: &Config, layer_idx: usize, dropout: Option<f64>) -> Result<Self> {
        let (unit, builder) = builder.start_unit();
        let residual = |name| -> Result<Residual> {
            let norm = builder.layer_norm(name, config.hidden_size, config.layer_norm_epsilon)?;
            Ok(Residual { norm, norm_position: NormPosition::Pre, dropout: dropout.unwrap_or(config.resid_pdrop) })
        };
        Ok(Self {
            unit,
            ln_1: residual("ln_1")?,
            attn: Attention::new(&builder.child("attn"), config, layer_idx, dropout.unwrap_or(config.attn_pdrop))?,
            ln_2: residual("ln_2")?,
            mlp: FeedForward::new(
                &builder.child("mlp"),
                ["c_fc", "c_proj"],
                config.hidden_size,
                config.intermediate_size,
                config.activation_function,
                0.0,
            )?,
        })
    }

    fn forward(&self, pass: &Pass, hidden_states: &Tensor, metadata: &AttentionMetadata) -> Result<Tensor> {
        let hidden_states = self.ln_1.around(pass, hidden_states, |x| self.attn.forward(pass, x, metadata))?;
        self.ln_2.around(pass, &hidden_states, |x| self.mlp.forward(pass, x))
    }

    /// `forward` with the engine's hooks around it.
    fn call(self: &Rc<Self>, pass: &Pass, hidden_states: Tensor, metadata: &Rc<AttentionMetadata>) -> Result<Tensor> {
        let block = Rc::clone(self);
        let metadata = Rc::clone(metadata);
        let mut outputs = pass.around(&self.unit, &[hidden_states], move |pass, inputs| {
            Ok(vec![block.forward(pass, &inputs[0], &metadata)?])
        })?;
        Ok(outputs.remove(0))
    }
}

struct Gpt2Model {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Rc<Block>>,
    ln_f: LayerNorm,
    embd_pdrop: f64,
}

impl Architecture for Config {
    fn spec(&self) -> ModelSpec {
        let Self { hidden_size, intermediate_size, .. } = *self;
        ModelSpec {
            vocab_size: self.vocab_size,
            hidden_size,
            num_layers: self.num_hidden_layers,
            num_heads: self.num_attention_heads,
            max_position_embeddings: Some(self.max_position_embeddings),
            length_limit: Some(self.max_position_embeddings),
            tie_word_embeddings: self.tie_word_embeddings,
            embedding_names: &["transformer.wte.weight"],
            base_model_prefix: "transformer.",
            unused_suffixes: &[".attn.bias", ".attn.masked_bias"],
            fan_in_fan_out: true,
            layer_activations: 14 * hidden_size + 2 * intermediate_size,
            fused_layer_activations: 8 * hidden_size + 2 * intermediate_size,
            attention: AttentionShape::new(self.head_dim(), MaskType::Causal).with_dropout(self.attn_pdrop > 0.0),
            ..ModelSpec::default()
        }
    }

    fn build(&self, root: &LayerBuilder, dropout: Option<f64>) -> Result<Box<dyn Network>> {
        let builder = root.child("transformer");
        let wte = builder.token_embedding("wte", self.vocab_size, self.hidden_size)?;
        let wpe = builder.embedding("wpe", self.max_position_embeddings, self.hidden_size)?;
        let mut h = Vec::new();
        for index in 0..self.num_hidden_layers {
            h.push(Rc::new(Block::new(&builder.child("h").child(index), self, index, dropout)?));
        }
        let ln_f = builder.layer_norm("ln_f", self.hidden_size, self.layer_norm_epsilon)?;
        Ok(Box::new(Gpt2Model { wte, wpe, h, ln_f, embd_pdrop: dropout.unwrap_or(self.embd_pdrop) }))
    }
}

impl Network for Gpt2Model {
    fn input_embeddings(&self) -> &Embedding {
        &self.wte
    }

    fn forward_decoder(
        &self,
        pass: &Pass,
        batch: &PackedBatch,
        inputs_embeds: &Tensor,
        _encoder_hidden_states: Option<&Tensor>,
        rows_to_keep: Option<&Tensor>,
    ) -> Result<Tensor> {
        let mut hidden_states =
            inputs_embeds.add(&embed_positions(&self.wpe, batch.position_ids().collect(), batch)?)?;
        hidden_states = pass.dropout(&hidden_states, self.embd_pdrop)?;
        let metadata = batch.self_attention(MaskType::Causal)?;
        for block in &self.h {
            hidden_states = block.call(pass, hidden_states, &metadata)?;
        }
        self.ln_f.forward(&keep_rows(&hidden_states, rows_to_keep)?)
    }
}
