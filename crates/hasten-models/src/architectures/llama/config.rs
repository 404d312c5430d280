//! The configs of the Llama family. Absent keys take transformers' defaults for the variant.

use hasten::Result;
use hasten::ops::{AttentionShape, MaskType};

use super::rotary::Frequencies;
use crate::activation::{self, Activation};
use crate::architectures::{Outline, ProjectionShape, require_class};
use crate::fields::Fields;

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

pub(super) struct Biases {
    pub(super) query_key_value: bool,
    pub(super) output: bool,
    pub(super) mlp: bool,
}

pub(crate) struct Config {
    pub(super) vocabulary: usize,
    pub(super) width: usize,
    pub(super) mlp_width: usize,
    pub(super) heads: usize,
    pub(super) key_heads: usize,
    pub(super) head_width: usize,
    /// One for each layer.
    pub(super) sights: Vec<MaskType>,
    pub(super) activation: Activation,
    pub(super) epsilon: f64,
    pub(super) attention_dropout: f64,
    pub(super) biases: Biases,
    pub(super) norms_queries_and_keys: bool,
    pub(super) padding_token: Option<usize>,
    pub(super) frequencies: Frequencies,
    positions: usize,
    may_tie_head: bool,
}

impl Config {
    pub(crate) fn read(config: &Fields, variant: Variant) -> Result<Self> {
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
        let vocabulary = config.required("vocab_size", Fields::size)?;
        let width = config.required("hidden_size", Fields::size)?;
        let heads = config.required("num_attention_heads", Fields::size)?;
        let key_heads = config.size("num_key_value_heads")?.unwrap_or(heads);
        if !heads.is_multiple_of(key_heads) {
            return Err(config.error(format_args!(
                "num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({key_heads})"
            )));
        }
        let head_width =
            config.size("head_dim")?.unwrap_or(if variant == Variant::Qwen3 { 128 } else { width / heads });
        if head_width == 0 || !head_width.is_multiple_of(2) {
            return Err(config.error(format_args!("rotary positions need an even head_dim, and it is {head_width}")));
        }
        let positions = config.size("max_position_embeddings")?.unwrap_or(match variant {
            Variant::Llama => 2048,
            Variant::Mistral => 131_072,
            Variant::Qwen2 | Variant::Qwen3 => 32_768,
        });
        let activation = activation::by_name(&config.text("hidden_act")?.unwrap_or_else(|| "silu".to_owned()));
        Ok(Self {
            vocabulary,
            width,
            mlp_width: config.required("intermediate_size", Fields::size)?,
            heads,
            key_heads,
            head_width,
            sights: read_sights(config, variant)?,
            activation: activation.ok_or_else(|| config.unsupported("hidden_act", activation::NAMES))?,
            epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
            attention_dropout: config.rate("attention_dropout")?.unwrap_or(0.0),
            biases: read_biases(config, variant)?,
            norms_queries_and_keys: variant == Variant::Qwen3,
            padding_token: read_padding_token(config, vocabulary)?,
            frequencies: Frequencies::read(config, head_width, positions)?,
            positions,
            may_tie_head: config.flag("tie_word_embeddings")?.unwrap_or(false),
        })
    }

    pub(super) fn describe(&self) -> Outline {
        let (queries, keys) = (self.heads * self.head_width, self.key_heads * self.head_width);
        let block = [
            ("self_attn.q_proj", self.width, queries),
            ("self_attn.k_proj", self.width, keys),
            ("self_attn.v_proj", self.width, keys),
            ("self_attn.o_proj", queries, self.width),
            ("mlp.gate_proj", self.width, self.mlp_width),
            ("mlp.up_proj", self.width, self.mlp_width),
            ("mlp.down_proj", self.mlp_width, self.width),
        ];
        let projections = (0..self.sights.len()).flat_map(|layer| {
            block.map(|(name, inputs, outputs)| ProjectionShape {
                path: format!("model.layers.{layer}.{name}"),
                inputs,
                outputs,
            })
        });
        Outline {
            is_encoder_decoder: false,
            vocabulary: self.vocabulary,
            width: self.width,
            positions: Some(self.positions),
            length_limit: self.frequencies.valid_length,
            may_tie_head: self.may_tie_head,
            embedding_names: &["model.embed_tokens.weight"],
            unused_tensors: &["rotary_emb.inv_freq"],
            projections: projections.collect(),
            blocks: self.sights.len(),
            block_activations: 6 * self.width + 3 * queries + 2 * keys + 4 * self.mlp_width,
            fused_block_activations: 4 * self.width + 2 * queries + 2 * keys + 3 * self.mlp_width,
            heads: self.heads,
            key_width: Some(keys),
            attention: AttentionShape::new(self.head_width, MaskType::Causal)
                .grouped(keys != queries)
                .with_dropout(self.attention_dropout > 0.0),
            window: self
                .sights
                .iter()
                .filter_map(|mask_type| if let MaskType::SlidingWindow(keys) = mask_type { Some(*keys) } else { None })
                .min(),
            splitting: super::parallel::splitting(self),
            ..Outline::default()
        }
    }
}

fn read_biases(config: &Fields, variant: Variant) -> Result<Biases> {
    match variant {
        Variant::Llama => {}
        Variant::Qwen2 | Variant::Qwen3 => config.forbid(&["mlp_bias"])?,
        Variant::Mistral => config.forbid(&["mlp_bias", "attention_bias"])?,
    }
    let attention = config.flag("attention_bias")?.unwrap_or(false);
    let is_qwen2 = variant == Variant::Qwen2;
    Ok(Biases {
        query_key_value: attention || is_qwen2,
        output: attention && !is_qwen2,
        mlp: config.flag("mlp_bias")?.unwrap_or(false),
    })
}

/// As in PyTorch, a negative id counts from the end.
fn read_padding_token(config: &Fields, vocabulary: usize) -> Result<Option<usize>> {
    let rows = vocabulary as i64;
    match config.integer("pad_token_id")? {
        Some(id) if !(-rows..rows).contains(&id) => {
            Err(config.error(format_args!("pad_token_id ({id}) is outside vocab_size ({vocabulary})")))
        }
        id => Ok(id.map(|id| id.rem_euclid(rows) as usize)),
    }
}

fn read_sights(config: &Fields, variant: Variant) -> Result<Vec<MaskType>> {
    let layers = config.required("num_hidden_layers", Fields::layers)?;
    // Here null means no window, and only an absent key means the default.
    let window = || {
        let size = if config.map.contains_key("sliding_window") { config.size("sliding_window")? } else { Some(4096) };
        Ok(size.map_or(MaskType::Causal, MaskType::SlidingWindow))
    };
    match variant {
        Variant::Llama => config.forbid(&["sliding_window", "layer_types"]).map(|()| vec![MaskType::Causal; layers]),
        Variant::Mistral => config.forbid(&["layer_types"]).and_then(|()| Ok(vec![window()?; layers])),
        Variant::Qwen2 | Variant::Qwen3 => {
            let window: Result<MaskType> =
                if config.flag("use_sliding_window")? == Some(true) { window() } else { Ok(MaskType::Causal) };
            read_layer_types(config, layers, window?)
        }
    }
}

fn read_layer_types(config: &Fields, layers: usize, window: MaskType) -> Result<Vec<MaskType>> {
    let Some(types) = config.texts("layer_types")? else {
        let first_window = config.integer("max_window_layers")?.unwrap_or(28);
        return Ok((0..layers as i64)
            .map(|layer| if layer < first_window { MaskType::Causal } else { window })
            .collect());
    };
    if types.len() != layers {
        return Err(config.error(format_args!("layer_types has {} entries for {layers} layers", types.len())));
    }
    let mask_type = |name: &String| match name.as_str() {
        "full_attention" => Ok(MaskType::Causal),
        "sliding_attention" if window != MaskType::Causal => Ok(window),
        _ => Err(config.unsupported("layer_types", "full_attention, and sliding_attention with use_sliding_window")),
    };
    types.iter().map(mask_type).collect()
}
