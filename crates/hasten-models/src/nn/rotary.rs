//! Rotary position embeddings (RoPE).
//!
//! Su et al., 2021, "RoFormer: Enhanced Transformer with Rotary Position Embedding".

use hasten::ops::Rotation;
use hasten::torch::{operator, without_autocast};
use hasten::{DType, Result, Tensor, refuse};

use super::rope_scaling::{Rope, RopeParameters, RopeType};
use crate::batch::PackedBatch;
use crate::json_config::JsonConfig;

#[derive(Clone, PartialEq)]
pub(crate) struct RotaryEmbedding {
    /// The radians by which each pair of a head's features turns from one position to the next.
    pub(crate) inv_freq: Vec<f32>,
    /// LongRoPE's `inv_freq` for a sequence of more than this many tokens.
    long_inv_freq: Option<(usize, Vec<f32>)>,
    /// Multiplies the cosines and sines.
    attention_scaling: f64,
    /// `beta` and `length`, where queries are multiplied by `1 + beta * ln(1 + position div length)`.
    pub(crate) query_scaling: Option<(f64, usize)>,
    /// The length beyond which `inv_freq` is not what the model would use.
    pub(crate) length_limit: Option<usize>,
    pub(crate) parameters: RopeParameters,
}

/// How a config from before transformers 5 states the positions of one type of layer.
#[derive(Clone, Copy)]
pub(crate) struct OlderRopeKeys {
    pub(crate) theta: &'static str,
    /// Whether `rope_scaling` is meant for these layers.
    pub(crate) is_scaled: bool,
}

impl RotaryEmbedding {
    /// One set of parameters for all layers, which turn all of a head.
    pub(crate) fn read(config: &JsonConfig, head_dim: usize) -> Result<Self> {
        let rope = Rope::read(config, head_dim)?;
        rope.require_whole_head()?;
        Self::new(&rope)
    }

    /// As [`Self::read`], for a family that turns only the first `partial_rotary_factor` of a head.
    pub(crate) fn read_partial(config: &JsonConfig, head_dim: usize) -> Result<Self> {
        Self::new(&Rope::read(config, head_dim)?)
    }

    /// For a family whose `rope_parameters` has an entry for each of its `layer_types`.
    pub(crate) fn read_for_layer_type(
        config: &JsonConfig,
        layer_type: &str,
        older: OlderRopeKeys,
        head_dim: usize,
    ) -> Result<Self> {
        let rope = Rope::read_for_layer_type(config, layer_type, older, head_dim)?;
        rope.require_whole_head()?;
        Self::new(&rope)
    }

    /// Adds the scaling of queries that Llama 4 introduced, if the config has it.
    pub(crate) fn with_query_scaling(self, config: &JsonConfig, head_dim: usize) -> Result<Self> {
        let rope = Rope::read(config, head_dim)?;
        let beta = rope.parameters.parse("llama_4_scaling_beta")?;
        Ok(Self { query_scaling: beta.map(|beta| (beta, rope.original_max_positions)), ..self })
    }

    fn new(rope: &Rope) -> Result<Self> {
        let rope_type = RopeType::read(rope)?;
        let to_f32 = |frequencies: Vec<f64>| frequencies.into_iter().map(|frequency| frequency as f32).collect();
        Ok(Self {
            inv_freq: to_f32(rope_type.inv_freq(rope)),
            long_inv_freq: rope_type.long_inv_freq(rope).map(|long| (rope.original_max_positions, to_f32(long))),
            attention_scaling: rope_type.attention_scaling(),
            query_scaling: None,
            length_limit: matches!(rope_type, RopeType::Dynamic).then_some(rope.max_positions),
            parameters: RopeParameters::new(rope, rope_type),
        })
    }

    /// The length past which all of a sequence's tokens get other angles.
    pub(crate) fn switch_length(&self) -> Option<usize> {
        self.long_inv_freq.as_ref().map(|(length, _)| *length)
    }

    pub(crate) fn scales_queries(&self) -> bool {
        self.query_scaling.is_some()
    }

    pub(crate) fn forward(&self, batch: &PackedBatch) -> Result<Positions> {
        if let Some(limit) = self.length_limit
            && batch.max_seq_len() > limit
        {
            refuse!(
                "an example is too long. Beyond {limit} tokens, dynamic rope scaling depends on the rest of the batch, \
                 which hasten does not implement. Use a maximum length of at most {limit}."
            );
        }
        let device = batch.device;
        // In 16 bits, positions beyond 256 would be rounded.
        without_autocast(device, || {
            let position_ids = batch.position_tensor()?.to_dtype(DType::F32)?;
            let angles = position_ids.reshape(&[position_ids.numel(), 1, 1])?.mul(&self.frequencies(batch)?)?;
            let cos = angles.cos()?.scale(self.attention_scaling)?;
            let sin = angles.sin()?.scale(self.attention_scaling)?;
            Ok(Positions { rotation: Rotation::new(&cos, &sin)?, query_scale: self.query_scale(batch)? })
        })
    }

    /// `[1, 1, pairs]`, or with a row for each token. transformers lets the batch's longest sequence choose LongRoPE's
    /// frequencies. Here each chooses its own, so that the rest of the batch changes nothing.
    fn frequencies(&self, batch: &PackedBatch) -> Result<Tensor> {
        let pairs = self.inv_freq.len();
        let Some((switch_length, long_inv_freq)) = &self.long_inv_freq else {
            return batch.constant(&self.inv_freq)?.reshape(&[1, 1, pairs]);
        };
        let both = Tensor::from_slice(&[&self.inv_freq[..], long_inv_freq].concat(), &[2, 1, pairs], batch.device)?;
        let is_long = batch.lengths_by_token().map(|length| usize::from(length > *switch_length));
        both.index_select(0, &batch.tensor_by_row(is_long)?)
    }

    /// `[tokens, 1, 1]`, unless it is one for every token.
    fn query_scale(&self, batch: &PackedBatch) -> Result<Option<Tensor>> {
        let Some((beta, length)) = self.query_scaling else { return Ok(None) };
        if batch.max_seq_len() <= length && !batch.may_be_replayed() {
            return Ok(None);
        }
        let stretches = operator!("aten::div.Scalar_mode", batch.position_tensor()?, length, "floor")?.remove(0);
        let scale = stretches.to_dtype(DType::F32)?.add_scalar(1.0)?.log()?.scale(beta)?.add_scalar(1.0)?;
        scale.reshape(&[scale.numel(), 1, 1]).map(Some)
    }
}

/// What the positions of one batch do to heads of `[tokens, heads, head_dim]`.
pub(crate) struct Positions {
    rotation: Rotation,
    query_scale: Option<Tensor>,
}

impl Positions {
    pub(crate) fn rotation(&self) -> &Rotation {
        &self.rotation
    }

    pub(crate) fn apply_to_query(&self, query: &Tensor) -> Result<Tensor> {
        let query = self.rotation.apply(query)?;
        match &self.query_scale {
            Some(scale) => query.mul(scale),
            None => Ok(query),
        }
    }

    pub(crate) fn apply_to_key(&self, key: &Tensor) -> Result<Tensor> {
        self.rotation.apply(key)
    }
}
