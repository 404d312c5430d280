//! The choices that a family makes about its attention.

use std::rc::Rc;

use hasten::Result;
use hasten::ops::{AttentionShape, MaskType};

use super::{Activations, RotaryEmbedding};
use crate::json_config::JsonConfig;

#[derive(Clone)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent options")]
pub(crate) struct AttentionConfig {
    pub(crate) num_heads: usize,
    pub(crate) num_kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) mask_type: MaskType,
    /// `None` for a layer that knows no positions. Layers that share it share its tables.
    pub(crate) rope: Option<Rc<RotaryEmbedding>>,
    /// Multiplies the scores.
    pub(crate) scaling: f64,
    pub(crate) softcap: Option<f64>,
    pub(crate) dropout: f64,
    pub(crate) qkv_bias: bool,
    pub(crate) o_bias: bool,
    pub(crate) kv_source: KvSource,
    pub(crate) qk_norm: Option<QkNorm>,
    /// Whether each head's values are normed, with no weight.
    pub(crate) has_v_norm: bool,
    /// Whether each head has a learned score that takes weight from the keys.
    pub(crate) has_sinks: bool,
    /// Whether `q_proj` also gives a gate for each head's output.
    pub(crate) has_output_gate: bool,
    pub(crate) names: AttentionNames,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KvSource {
    /// `k_proj` and `v_proj`.
    Separate,
    /// `qkv_proj`, which also gives the queries.
    Fused,
    /// `k_proj` gives both.
    KeysAsValues,
    /// They are those of this earlier layer.
    Layer(usize),
}

/// What the norms of the queries and keys span.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QkNorm {
    EachHead,
    AllHeads,
}

/// The names that differ among checkpoints.
#[derive(Clone, Copy)]
pub(crate) struct AttentionNames {
    pub(crate) o_proj: &'static str,
    pub(crate) q_norm: &'static str,
    pub(crate) k_norm: &'static str,
}

impl AttentionConfig {
    /// Llama's attention, without positions.
    pub(crate) fn read_without_rope(config: &JsonConfig) -> Result<Self> {
        let hidden_size = config.required("hidden_size", JsonConfig::size)?;
        let num_heads = config.required("num_attention_heads", JsonConfig::size)?;
        let num_kv_heads = config.size("num_key_value_heads")?.unwrap_or(num_heads);
        if !num_heads.is_multiple_of(num_kv_heads) {
            return Err(config.error(format_args!(
                "num_attention_heads ({num_heads}) is not a multiple of num_key_value_heads ({num_kv_heads})"
            )));
        }
        let head_dim = config.size("head_dim")?.unwrap_or(hidden_size / num_heads);
        if head_dim == 0 {
            return Err(
                config.error(format_args!("num_attention_heads ({num_heads}) is above hidden_size ({hidden_size})"))
            );
        }
        let bias = config.flag("attention_bias")?.unwrap_or(false);
        Ok(Self {
            num_heads,
            num_kv_heads,
            head_dim,
            mask_type: MaskType::Causal,
            rope: None,
            scaling: (head_dim as f64).sqrt().recip(),
            softcap: None,
            dropout: config.rate("attention_dropout")?.unwrap_or(0.0),
            qkv_bias: bias,
            o_bias: bias,
            kv_source: KvSource::Separate,
            qk_norm: None,
            has_v_norm: false,
            has_sinks: false,
            has_output_gate: false,
            names: AttentionNames { o_proj: "o_proj", q_norm: "q_norm", k_norm: "k_norm" },
        })
    }

    /// Llama's attention.
    pub(crate) fn read(config: &JsonConfig) -> Result<Self> {
        let attention = Self::read_without_rope(config)?;
        let rope = RotaryEmbedding::read(config, attention.head_dim)?;
        Ok(attention.with_rope(rope))
    }

    pub(crate) fn with_rope(&self, rope: RotaryEmbedding) -> Self {
        Self { rope: Some(Rc::new(rope)), ..self.clone() }
    }

    pub(crate) fn with_mask(&self, mask_type: MaskType) -> Self {
        Self { mask_type, ..self.clone() }
    }

    pub(super) fn q_dim(&self) -> usize {
        self.num_heads * self.head_dim
    }

    pub(super) fn kv_dim(&self) -> usize {
        self.num_kv_heads * self.head_dim
    }

    /// Whether each tensor-parallel rank computes the one key-value head for itself.
    pub(super) fn replicates_kv(&self) -> bool {
        // Those two gather their outputs from the ranks' slices.
        self.num_kv_heads == 1 && self.kv_source != KvSource::Fused && self.qk_norm != Some(QkNorm::AllHeads)
    }

    pub(crate) fn window(&self) -> Option<usize> {
        if let MaskType::SlidingWindow(window) = self.mask_type { Some(window) } else { None }
    }

    pub(super) fn shape(&self) -> AttentionShape {
        AttentionShape::new(self.head_dim, self.mask_type)
            .grouped(self.num_kv_heads != self.num_heads)
            .with_dropout(self.dropout > 0.0)
            .with_softcap(self.softcap.is_some())
            .with_sinks(self.has_sinks)
    }

    pub(super) fn activations(&self) -> Activations {
        let q_dim = self.q_dim();
        let kv_dim = self.kv_dim();
        let mut activations = Activations::new(3 * q_dim + 2 * kv_dim, 2 * q_dim + 2 * kv_dim);
        if self.qk_norm.is_some() {
            activations = activations + Activations::new(q_dim + kv_dim, q_dim + kv_dim);
        }
        if self.has_output_gate {
            activations = activations + Activations::new(3 * q_dim, 3 * q_dim);
        }
        activations
    }
}
