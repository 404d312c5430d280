//! The configs of the Llama family. Absent keys take transformers' defaults for the variant.

use hasten::Result;
use hasten::ops::{Activation, AttentionShape, MaskType};

use super::rotary::RotaryEmbedding;
use super::tensor_parallel::tp_plan;
use crate::architectures::ModelSpec;
use crate::architectures::config_keys::{read_activation, require_class};
use crate::json_config::JsonConfig;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Variant {
    Llama,
    /// Adds a sliding window.
    Mistral,
    /// Adds biases to queries, keys and values, and a window in some layers.
    Qwen2,
    /// Norms queries and keys, and has Qwen2's window.
    Qwen3,
}

/// Which linear layers have a bias.
pub(super) struct Bias {
    pub(super) qkv: bool,
    pub(super) o_proj: bool,
    pub(super) mlp: bool,
}

pub(crate) struct Config {
    pub(super) vocab_size: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) num_attention_heads: usize,
    pub(super) num_key_value_heads: usize,
    pub(super) head_dim: usize,
    /// The mask of each layer.
    pub(super) layer_types: Vec<MaskType>,
    pub(super) hidden_act: Activation,
    pub(super) rms_norm_eps: f64,
    pub(super) attention_dropout: f64,
    pub(super) bias: Bias,
    pub(super) qk_norm: bool,
    pub(super) pad_token_id: Option<usize>,
    pub(super) rotary_emb: RotaryEmbedding,
    max_position_embeddings: usize,
    tie_word_embeddings: bool,
}

impl Config {
    pub(crate) fn read(config: &JsonConfig, variant: Variant) -> Result<Self> {
        require_class(config, &["ForCausalLM"])?;
        config.forbid(&[
            "rope_interleaved",
            "attn_logit_softcapping",
            "final_logit_softcapping",
            "is_encoder_decoder",
        ])?;
        if config.flag("is_causal")? == Some(false) {
            return Err(config.unsupported("is_causal", "causal attention"));
        }
        let vocab_size = config.required("vocab_size", JsonConfig::size)?;
        let hidden_size = config.required("hidden_size", JsonConfig::size)?;
        let num_heads = config.required("num_attention_heads", JsonConfig::size)?;
        let num_kv_heads = config.size("num_key_value_heads")?.unwrap_or(num_heads);
        if !num_heads.is_multiple_of(num_kv_heads) {
            return Err(config.error(format_args!(
                "num_attention_heads ({num_heads}) is not a multiple of num_key_value_heads ({num_kv_heads})"
            )));
        }
        let default_head_dim = if variant == Variant::Qwen3 { 128 } else { hidden_size / num_heads };
        let head_dim = config.size("head_dim")?.unwrap_or(default_head_dim);
        if head_dim == 0 || !head_dim.is_multiple_of(2) {
            return Err(config.error(format_args!("rotary positions need an even head_dim, and it is {head_dim}")));
        }
        let max_position_embeddings = config.size("max_position_embeddings")?.unwrap_or(match variant {
            Variant::Llama => 2048,
            Variant::Mistral => 131_072,
            Variant::Qwen2 | Variant::Qwen3 => 32_768,
        });
        Ok(Self {
            vocab_size,
            hidden_size,
            intermediate_size: config.required("intermediate_size", JsonConfig::size)?,
            num_attention_heads: num_heads,
            num_key_value_heads: num_kv_heads,
            head_dim,
            layer_types: read_layer_types(config, variant)?,
            hidden_act: read_activation(config, "hidden_act", "silu")?,
            rms_norm_eps: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
            attention_dropout: config.rate("attention_dropout")?.unwrap_or(0.0),
            bias: read_bias(config, variant)?,
            qk_norm: variant == Variant::Qwen3,
            pad_token_id: read_pad_token_id(config, vocab_size)?,
            rotary_emb: RotaryEmbedding::read(config, head_dim, max_position_embeddings)?,
            max_position_embeddings,
            tie_word_embeddings: config.flag("tie_word_embeddings")?.unwrap_or(false),
        })
    }

    pub(super) fn model_spec(&self) -> ModelSpec {
        let Self { hidden_size, intermediate_size, .. } = *self;
        let num_layers = self.layer_types.len();
        let q_dim = self.num_attention_heads * self.head_dim;
        let kv_dim = self.num_key_value_heads * self.head_dim;
        let sliding_windows = self.layer_types.iter().filter_map(|mask_type| match mask_type {
            MaskType::SlidingWindow(window) => Some(*window),
            _ => None,
        });
        ModelSpec {
            vocab_size: self.vocab_size,
            hidden_size,
            num_layers,
            num_heads: self.num_attention_heads,
            kv_dim: Some(kv_dim),
            max_position_embeddings: Some(self.max_position_embeddings),
            length_limit: self.rotary_emb.length_limit,
            tie_word_embeddings: self.tie_word_embeddings,
            embedding_names: &["model.embed_tokens.weight"],
            unused_suffixes: &["rotary_emb.inv_freq"],
            tp_plan: tp_plan(self),
            layer_activations: 6 * hidden_size + 3 * q_dim + 2 * kv_dim + 4 * intermediate_size,
            fused_layer_activations: 4 * hidden_size + 2 * q_dim + 2 * kv_dim + 3 * intermediate_size,
            attention: AttentionShape::new(self.head_dim, MaskType::Causal)
                .grouped(kv_dim != q_dim)
                .with_dropout(self.attention_dropout > 0.0),
            min_sliding_window: sliding_windows.min(),
            ..ModelSpec::default()
        }
    }
}

fn read_bias(config: &JsonConfig, variant: Variant) -> Result<Bias> {
    match variant {
        Variant::Llama => {}
        Variant::Qwen2 | Variant::Qwen3 => config.forbid(&["mlp_bias"])?,
        Variant::Mistral => config.forbid(&["mlp_bias", "attention_bias"])?,
    }
    let attention_bias = config.flag("attention_bias")?.unwrap_or(false);
    let mlp = config.flag("mlp_bias")?.unwrap_or(false);
    if variant == Variant::Qwen2 {
        return Ok(Bias { qkv: true, o_proj: false, mlp });
    }
    Ok(Bias { qkv: attention_bias, o_proj: attention_bias, mlp })
}

/// As in PyTorch, a negative id counts from the end.
fn read_pad_token_id(config: &JsonConfig, vocab_size: usize) -> Result<Option<usize>> {
    let Some(id) = config.integer("pad_token_id")? else { return Ok(None) };
    let rows = vocab_size as i64;
    if !(-rows..rows).contains(&id) {
        return Err(config.error(format_args!("pad_token_id ({id}) is outside vocab_size ({vocab_size})")));
    }
    Ok(Some(id.rem_euclid(rows) as usize))
}

fn read_layer_types(config: &JsonConfig, variant: Variant) -> Result<Vec<MaskType>> {
    let num_layers = config.required("num_hidden_layers", JsonConfig::layer_count)?;
    match variant {
        Variant::Llama => {
            config.forbid(&["sliding_window", "layer_types"])?;
            Ok(vec![MaskType::Causal; num_layers])
        }
        Variant::Mistral => {
            config.forbid(&["layer_types"])?;
            Ok(vec![read_sliding_window(config)?; num_layers])
        }
        Variant::Qwen2 | Variant::Qwen3 => read_qwen_layer_types(config, num_layers),
    }
}

/// Here null means no window, and only an absent key means the default.
fn read_sliding_window(config: &JsonConfig) -> Result<MaskType> {
    if !config.map.contains_key("sliding_window") {
        return Ok(MaskType::SlidingWindow(4096));
    }
    Ok(config.size("sliding_window")?.map_or(MaskType::Causal, MaskType::SlidingWindow))
}

fn read_qwen_layer_types(config: &JsonConfig, num_layers: usize) -> Result<Vec<MaskType>> {
    let uses_window = config.flag("use_sliding_window")? == Some(true);
    let sliding = if uses_window { read_sliding_window(config)? } else { MaskType::Causal };
    let Some(names) = config.strings("layer_types")? else {
        let max_window_layers = config.integer("max_window_layers")?.unwrap_or(28);
        let mask_type = |layer| if layer < max_window_layers { MaskType::Causal } else { sliding };
        return Ok((0..num_layers as i64).map(mask_type).collect());
    };
    if names.len() != num_layers {
        return Err(config.error(format_args!("layer_types has {} entries for {num_layers} layers", names.len())));
    }
    let mask_type = |name: &String| match name.as_str() {
        "full_attention" => Ok(MaskType::Causal),
        "sliding_attention" if sliding != MaskType::Causal => Ok(sliding),
        _ => Err(config.unsupported("layer_types", "full_attention, and sliding_attention with use_sliding_window")),
    };
    names.iter().map(mask_type).collect()
}
