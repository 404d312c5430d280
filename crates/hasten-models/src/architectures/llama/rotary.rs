//! Rotary position embeddings (RoPE), and the ways of scaling them to longer sequences.
//!
//! Su et al., 2021, "RoFormer: Enhanced Transformer with Rotary Position Embedding".

use std::f64::consts::TAU;

use hasten::ops::Rotation;
use hasten::torch::without_autocast;
use hasten::{DType, Result, Tensor, refuse};

use crate::batch::PackedBatch;
use crate::indices::padded_index_tensor;
use crate::json_config::JsonConfig;

#[derive(Clone)]
pub(super) struct RotaryEmbedding {
    /// The radians by which each pair of a head's features turns from one position to the next.
    inv_freq: Vec<f32>,
    /// Multiplies the cosines and sines.
    attention_scaling: f64,
    /// The length beyond which `inv_freq` is not what the model would use.
    pub(super) length_limit: Option<usize>,
}

/// A config's `rope_type`. Scaling divides some of the frequencies by the config's `factor`.
enum RopeScaling {
    /// Changes nothing within the trained length, and hasten runs it no further.
    Dynamic,
    /// Scales every frequency.
    Linear,
    /// Scales the frequencies that make few turns over the trained length.
    Llama3 { low_freq_factor: f64, high_freq_factor: f64 },
    /// Scales the pairs from `high` on, and none up to `low`.
    ///
    /// Peng et al., 2023, "YaRN: Efficient Context Window Extension of Large Language Models".
    Yarn { low: f64, high: f64, attention_factor: f64 },
}

impl RotaryEmbedding {
    pub(super) fn read(config: &JsonConfig, head_dim: usize, max_position_embeddings: usize) -> Result<Self> {
        let rope = read_rope_parameters(config)?;
        let theta = rope.positive("rope_theta")?.or(config.positive("rope_theta")?).unwrap_or(10_000.0);
        let original_max_positions = config
            .size("original_max_position_embeddings")?
            .or(rope.size("original_max_position_embeddings")?)
            .unwrap_or(max_position_embeddings) as f64;

        let mut inv_freq: Vec<f64> =
            (0..head_dim / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_dim as f64)).collect();
        let mut attention_scaling = 1.0;
        let mut length_limit = None;
        if let Some(scaling) = RopeScaling::read(&rope, head_dim as f64, theta, original_max_positions)? {
            let factor = rope.required("factor", JsonConfig::positive)?;
            for (pair, frequency) in inv_freq.iter_mut().enumerate() {
                let turns = original_max_positions * *frequency / TAU;
                *frequency *= 1.0 + scaling.interpolation(pair, turns) * (factor.recip() - 1.0);
            }
            match scaling {
                RopeScaling::Dynamic => length_limit = Some(max_position_embeddings),
                RopeScaling::Yarn { attention_factor, .. } => attention_scaling = attention_factor,
                RopeScaling::Linear | RopeScaling::Llama3 { .. } => {}
            }
        }
        let inv_freq = inv_freq.into_iter().map(|frequency| frequency as f32).collect();
        Ok(Self { inv_freq, attention_scaling, length_limit })
    }

    /// The cosines and sines for every token of a batch.
    pub(super) fn forward(&self, batch: &PackedBatch) -> Result<Rotation> {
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
            let position_ids = padded_index_tensor(batch.position_ids(), device)?.to_dtype(DType::F32)?;
            let inv_freq = Tensor::from_slice(&self.inv_freq, &[1, 1, self.inv_freq.len()], device)?;
            let angles = position_ids.reshape(&[position_ids.numel(), 1, 1])?.mul(&inv_freq)?;
            let cos = angles.cos()?.scale(self.attention_scaling)?;
            let sin = angles.sin()?.scale(self.attention_scaling)?;
            Rotation::new(&cos, &sin)
        })
    }
}

/// `rope_scaling`, or the `rope_parameters` that transformers 5 writes in its place. Empty if there is neither.
fn read_rope_parameters(config: &JsonConfig) -> Result<JsonConfig> {
    let rope_scaling = config.object("rope_scaling")?.filter(|scaling| !scaling.map.is_empty());
    let rope = rope_scaling.or(config.object("rope_parameters")?).unwrap_or_default();
    for object in [config, &rope] {
        if object.positive("partial_rotary_factor")?.is_some_and(|factor| (factor - 1.0).abs() > f64::EPSILON) {
            return Err(object.unsupported("partial_rotary_factor", "1"));
        }
    }
    if let Some((key, _)) = rope.map.iter().find(|(_, value)| value.is_object()) {
        return Err(rope.unsupported(key, "one set of rotary parameters for all layers"));
    }
    Ok(rope)
}

impl RopeScaling {
    /// `None` for the default type, which does not scale.
    fn read(rope: &JsonConfig, head_dim: f64, theta: f64, original_max_positions: f64) -> Result<Option<Self>> {
        let key = if rope.get("rope_type").is_some() { "rope_type" } else { "type" };
        match rope.string(key)?.as_deref() {
            None if rope.get("factor").is_some() => Err(rope.error("there is a factor, but no rope_type")),
            None | Some("default") => Ok(None),
            Some("dynamic") => Ok(Some(Self::Dynamic)),
            Some("linear") => Ok(Some(Self::Linear)),
            Some("llama3") => Ok(Some(Self::Llama3 {
                low_freq_factor: rope.required("low_freq_factor", JsonConfig::positive)?,
                high_freq_factor: rope.required("high_freq_factor", JsonConfig::positive)?,
            })),
            Some("yarn") => Ok(Some(Self::read_yarn(rope, head_dim, theta, original_max_positions)?)),
            Some(_) => Err(rope.unsupported(key, "default, linear, dynamic, llama3 and yarn")),
        }
    }

    fn read_yarn(rope: &JsonConfig, head_dim: f64, theta: f64, original_max_positions: f64) -> Result<Self> {
        rope.forbid(&["mscale", "mscale_all_dim"])?;
        let factor = rope.required("factor", JsonConfig::positive)?;
        let attention_factor = rope.positive("attention_factor")?.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln());

        // The pair that makes this many turns over the trained length.
        let correction_dim = |turns: f64| head_dim * (original_max_positions / (turns * TAU)).ln() / (2.0 * theta.ln());
        let mut low = correction_dim(rope.positive("beta_fast")?.unwrap_or(32.0));
        let mut high = correction_dim(rope.positive("beta_slow")?.unwrap_or(1.0));
        if rope.flag("truncate")?.unwrap_or(true) {
            low = low.floor();
            high = high.ceil();
        }
        Ok(Self::Yarn { low: low.max(0.0), high: high.min(head_dim - 1.0), attention_factor })
    }

    /// How far a pair's frequency is from unchanged (0) to divided by the whole factor (1).
    fn interpolation(&self, pair: usize, turns_over_trained_length: f64) -> f64 {
        match *self {
            Self::Dynamic => 0.0,
            Self::Linear => 1.0,
            Self::Llama3 { low_freq_factor, high_freq_factor } => {
                1.0 - linear_ramp(turns_over_trained_length, low_freq_factor, high_freq_factor)
            }
            Self::Yarn { low, high, .. } => linear_ramp(pair as f64, low, high),
        }
    }
}

fn linear_ramp(value: f64, low: f64, high: f64) -> f64 {
    ((value - low) / (high - low).max(0.001)).clamp(0.0, 1.0)
}
