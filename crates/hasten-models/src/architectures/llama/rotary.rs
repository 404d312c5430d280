//! Rotary positions, and the ways of stretching them to longer texts.

use std::f64::consts::TAU;

use hasten::ops::Rotation;
use hasten::{DType, Result, Tensor, refuse};

use crate::example::indices;
use crate::fields::Fields;
use crate::flow::Flow;

/// How fast each pair of a head's features turns with position.
#[derive(Clone)]
pub(super) struct Frequencies {
    radians_per_position: Vec<f32>,
    amplitude: f64,
    /// The length beyond which these are not the frequencies that the model would use.
    pub(super) valid_length: Option<usize>,
}

impl Frequencies {
    /// Reads `rope_scaling` and `rope_theta`, or the `rope_parameters` that transformers 5 writes in their place.
    pub(super) fn read(config: &Fields, head_width: usize, positions: usize) -> Result<Self> {
        let none = || Fields::new(String::new(), serde_json::Map::new());
        let scaling = config.object("rope_scaling")?.filter(|scaling| !scaling.map.is_empty());
        let rope = scaling.or(config.object("rope_parameters")?).unwrap_or_else(none);
        for fields in [config, &rope] {
            if fields.positive("partial_rotary_factor")?.is_some_and(|share| (share - 1.0).abs() > f64::EPSILON) {
                return Err(fields.unsupported("partial_rotary_factor", "1"));
            }
        }
        if let Some((key, _)) = rope.map.iter().find(|(_, value)| value.is_object()) {
            return Err(rope.unsupported(key, "one set of rotary parameters for all layers"));
        }
        let theta = rope.positive("rope_theta")?.or(config.positive("rope_theta")?).unwrap_or(10_000.0);
        let plain = (0..head_width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_width as f64));
        let stated_positions =
            config.size("original_max_position_embeddings")?.or(rope.size("original_max_position_embeddings")?);
        let trained_positions = stated_positions.unwrap_or(positions) as f64;

        let key = if rope.get("rope_type").is_some() { "rope_type" } else { "type" };
        let (mut amplitude, mut valid_length) = (1.0, None);
        // For each pair, how far it is from unchanged (0) to slowed by the whole factor (1).
        let slowing: Box<dyn Fn(usize, f64) -> f64> = match rope.text(key)?.as_deref() {
            None if rope.get("factor").is_some() => return Err(rope.error("there is a factor, but no rope_type")),
            None | Some("default") => return Ok(Self::new(plain, amplitude, valid_length)),
            Some("dynamic") => {
                valid_length = Some(positions);
                Box::new(|_, _| 0.0)
            }
            Some("linear") => Box::new(|_, _| 1.0),
            Some("llama3") => {
                let low = rope.required("low_freq_factor", Fields::positive)?;
                let high = rope.required("high_freq_factor", Fields::positive)?;
                Box::new(move |_, frequency| 1.0 - ramp(trained_positions * frequency / TAU, low, high))
            }
            Some("yarn") => {
                amplitude = yarn_amplitude(&rope)?;
                let (low, high) = yarn_range(&rope, head_width as f64, theta, trained_positions)?;
                Box::new(move |pair, _| ramp(pair as f64, low, high))
            }
            Some(_) => return Err(rope.unsupported(key, "default, linear, dynamic, llama3 and yarn")),
        };
        let factor = rope.required("factor", Fields::positive)?;
        let scaled = plain
            .enumerate()
            .map(|(pair, frequency)| frequency * (1.0 + slowing(pair, frequency) * (factor.recip() - 1.0)));
        Ok(Self::new(scaled, amplitude, valid_length))
    }

    fn new(frequencies: impl Iterator<Item = f64>, amplitude: f64, valid_length: Option<usize>) -> Self {
        Self { radians_per_position: frequencies.map(|frequency| frequency as f32).collect(), amplitude, valid_length }
    }

    /// The rotation of every token of a packed batch.
    pub(super) fn rotation(&self, flow: &Flow) -> Result<Rotation> {
        let device = flow.device;
        if let Some(limit) = self.valid_length.filter(|limit| flow.longest() > *limit) {
            refuse!(
                "an example is too long. Beyond {limit} tokens, dynamic rope scaling depends on the rest of the batch, \
                 which hasten does not implement. Use a maximum length of at most {limit}."
            );
        }
        let pairs = self.radians_per_position.len();
        let positions = indices(flow.positions(), device)?.to_dtype(DType::F32)?;
        let frequencies = Tensor::from_slice(&self.radians_per_position, &[1, 1, pairs], device)?;
        let angles = positions.reshape(&[positions.numel(), 1, 1])?.mul(&frequencies)?;
        Rotation::new(&angles.cos()?.scale(self.amplitude)?, &angles.sin()?.scale(self.amplitude)?)
    }
}

fn ramp(value: f64, low: f64, high: f64) -> f64 {
    ((value - low) / (high - low).max(0.001)).clamp(0.0, 1.0)
}

/// The pairs between which YaRN goes from unchanged to slowed, found from their turns over the trained length.
fn yarn_range(rope: &Fields, head_width: f64, theta: f64, trained_positions: f64) -> Result<(f64, f64)> {
    let pair_with = |turns: f64| head_width * (trained_positions / (turns * TAU)).ln() / (2.0 * theta.ln());
    let low = pair_with(rope.positive("beta_fast")?.unwrap_or(32.0));
    let high = pair_with(rope.positive("beta_slow")?.unwrap_or(1.0));
    let (low, high) = if rope.flag("truncate")?.unwrap_or(true) { (low.floor(), high.ceil()) } else { (low, high) };
    Ok((low.max(0.0), high.min(head_width - 1.0)))
}

fn yarn_amplitude(rope: &Fields) -> Result<f64> {
    rope.forbid(&["mscale", "mscale_all_dim"])?;
    let factor = rope.required("factor", Fields::positive)?;
    Ok(rope.positive("attention_factor")?.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln()))
}
