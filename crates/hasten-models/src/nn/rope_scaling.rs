//! A config's rotary parameters, and the ways of scaling the frequencies to longer sequences.

use std::f64::consts::TAU;

use hasten::Result;

use super::OlderRopeKeys;
use crate::json_config::JsonConfig;

/// The rotary parameters of some layers, wherever the config keeps them.
pub(super) struct Rope {
    /// `rope_parameters`, or the `rope_scaling` of an older config. Empty if there is neither.
    pub(super) parameters: JsonConfig,
    theta: f64,
    head_dim: usize,
    /// The features of a head that turn.
    rotary_dim: usize,
    pub(super) max_positions: usize,
    /// The length that the model was first trained on.
    pub(super) original_max_positions: usize,
}

impl Rope {
    pub(super) fn read(config: &JsonConfig, head_dim: usize) -> Result<Self> {
        let parameters = read_rope_scaling(config)?.or(config.object("rope_parameters")?).unwrap_or_default();
        if let Some((key, _)) = parameters.map.iter().find(|(_, value)| value.is_object()) {
            return Err(parameters.unsupported(key, "one set of rotary parameters for all layers"));
        }
        Self::new(config, parameters, "rope_theta", head_dim)
    }

    pub(super) fn read_for_layer_type(
        config: &JsonConfig,
        layer_type: &str,
        older: OlderRopeKeys,
        head_dim: usize,
    ) -> Result<Self> {
        let by_layer_type = config.object("rope_parameters")?.unwrap_or_default();
        if by_layer_type.map.values().any(|value| !value.is_object() && !value.is_null()) {
            return Err(config.unsupported("rope_parameters", "a set of rotary parameters for each type of layer"));
        }
        let mut parameters = by_layer_type.object(layer_type)?.unwrap_or_default();
        if older.is_scaled
            && let Some(rope_scaling) = read_rope_scaling(config)?
        {
            parameters = rope_scaling.with_defaults(&parameters.map.into());
        }
        Self::new(config, parameters, older.theta, head_dim)
    }

    fn new(config: &JsonConfig, parameters: JsonConfig, theta_key: &str, head_dim: usize) -> Result<Self> {
        let fraction = parameters.positive("partial_rotary_factor")?.or(config.positive("partial_rotary_factor")?);
        let rotary_dim = (head_dim as f64 * fraction.unwrap_or(1.0)) as usize;
        if !head_dim.is_multiple_of(2) {
            return Err(config.error(format_args!("rotary positions need an even head_dim, and it is {head_dim}")));
        }
        if !(2..=head_dim).contains(&rotary_dim) {
            return Err(
                config.error(format_args!("partial_rotary_factor turns {rotary_dim} of a head's {head_dim} features"))
            );
        }
        let max_positions = config.required("max_position_embeddings", JsonConfig::size)?;
        let original =
            config.size("original_max_position_embeddings")?.or(parameters.size("original_max_position_embeddings")?);
        Ok(Self {
            theta: parameters.positive("rope_theta")?.or(config.positive(theta_key)?).unwrap_or(10_000.0),
            parameters,
            head_dim,
            rotary_dim,
            max_positions,
            original_max_positions: original.unwrap_or(max_positions),
        })
    }

    /// For a family that has no partial rotation. The proportional type gives the rest of a head an angle of zero.
    pub(super) fn require_whole_head(&self) -> Result<()> {
        if self.rotary_dim == self.head_dim || self.type_name()?.as_deref() == Some("proportional") {
            return Ok(());
        }
        let fraction = self.rotary_dim as f64 / self.head_dim as f64;
        let stated = self.parameters.with_defaults(&serde_json::json!({ "partial_rotary_factor": fraction }));
        Err(stated.unsupported("partial_rotary_factor", "1 for this model type"))
    }

    fn type_key(&self) -> &'static str {
        if self.parameters.get("rope_type").is_some() { "rope_type" } else { "type" }
    }

    fn type_name(&self) -> Result<Option<String>> {
        self.parameters.string(self.type_key())
    }

    fn factor(&self) -> Result<f64> {
        self.parameters.required("factor", JsonConfig::positive)
    }

    fn unscaled_inv_freq(&self) -> impl Iterator<Item = f64> {
        (0..self.rotary_dim.div_ceil(2)).map(|pair| self.theta.powf(-2.0 * pair as f64 / self.rotary_dim as f64))
    }
}

fn read_rope_scaling(config: &JsonConfig) -> Result<Option<JsonConfig>> {
    Ok(config.object("rope_scaling")?.filter(|scaling| !scaling.map.is_empty()))
}

/// What the frequencies are computed from, for a format that states that in their place.
#[derive(Clone, PartialEq)]
pub(crate) struct RopeParameters {
    pub(crate) rope_type: RopeType,
    pub(crate) theta: f64,
    pub(crate) rotary_dim: usize,
    pub(crate) original_max_positions: usize,
}

impl RopeParameters {
    pub(super) fn new(rope: &Rope, rope_type: RopeType) -> Self {
        let Rope { theta, rotary_dim, original_max_positions, .. } = *rope;
        Self { rope_type, theta, rotary_dim, original_max_positions }
    }
}

/// A config's `rope_type`. Most divide some of the frequencies by a `factor`.
#[derive(Clone, PartialEq)]
pub(crate) enum RopeType {
    Default,
    /// Changes nothing within the trained length, and hasten runs it no further.
    Dynamic,
    /// Scales every frequency.
    Linear {
        factor: f64,
    },
    /// Scales the frequencies that make few turns over the trained length.
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
    },
    /// Scales the pairs from `high` on, and none up to `low`.
    ///
    /// Peng et al., 2023, "YaRN: Efficient Context Window Extension of Large Language Models".
    Yarn {
        factor: f64,
        low: f64,
        high: f64,
        attention_factor: f64,
    },
    /// A factor for each pair, in one list for short sequences and another for long ones.
    ///
    /// Ding et al., 2024, "LongRoPE: Extending LLM Context Window Beyond 2 Million Tokens".
    LongRope {
        short_factor: Vec<f64>,
        long_factor: Vec<f64>,
        attention_factor: f64,
    },
    /// The fastest of a whole head's frequencies, and zero for the rest.
    Proportional {
        factor: f64,
    },
}

impl RopeType {
    pub(super) fn read(rope: &Rope) -> Result<Self> {
        let parameters = &rope.parameters;
        Ok(match rope.type_name()?.as_deref() {
            None if parameters.get("factor").is_some() => {
                return Err(parameters.error("there is a factor, but no rope_type"));
            }
            None | Some("default") => Self::Default,
            Some("dynamic") => Self::Dynamic,
            Some("linear") => Self::Linear { factor: rope.factor()? },
            Some("llama3") => Self::Llama3 {
                factor: rope.factor()?,
                low_freq_factor: parameters.required("low_freq_factor", JsonConfig::positive)?,
                high_freq_factor: parameters.required("high_freq_factor", JsonConfig::positive)?,
            },
            // Phi-3's first configs gave LongRoPE two other names.
            Some("yarn") if parameters.get("long_factor").is_none() => Self::read_yarn(rope)?,
            Some("longrope" | "su" | "yarn") => Self::read_longrope(rope)?,
            Some("proportional") => Self::Proportional { factor: parameters.positive("factor")?.unwrap_or(1.0) },
            Some(_) => {
                let supported = "default, linear, dynamic, llama3, yarn, longrope and proportional";
                return Err(parameters.unsupported(rope.type_key(), supported));
            }
        })
    }

    fn read_yarn(rope: &Rope) -> Result<Self> {
        let parameters = &rope.parameters;
        let factor = rope.factor()?;
        let magnitude = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
        let implied_attention_factor = match (parameters.parse("mscale")?, parameters.parse("mscale_all_dim")?) {
            (Some(mscale), Some(all_dim)) if mscale != 0.0 && all_dim != 0.0 => magnitude(mscale) / magnitude(all_dim),
            _ => magnitude(1.0),
        };
        let attention_factor = parameters.positive("attention_factor")?.unwrap_or(implied_attention_factor);

        // The pair that makes this many turns over the trained length.
        let rotary_dim = rope.rotary_dim as f64;
        let correction_dim = |turns: f64| {
            rotary_dim * (rope.original_max_positions as f64 / (turns * TAU)).ln() / (2.0 * rope.theta.ln())
        };
        let mut low = correction_dim(parameters.positive("beta_fast")?.unwrap_or(32.0));
        let mut high = correction_dim(parameters.positive("beta_slow")?.unwrap_or(1.0));
        if parameters.flag("truncate")?.unwrap_or(true) {
            low = low.floor();
            high = high.ceil();
        }
        Ok(Self::Yarn { factor, low: low.max(0.0), high: high.min(rotary_dim - 1.0), attention_factor })
    }

    fn read_longrope(rope: &Rope) -> Result<Self> {
        let parameters = &rope.parameters;
        let pairs = rope.rotary_dim.div_ceil(2);
        let read_factors = |key| match parameters.parse::<Vec<f64>>(key)? {
            Some(factors) if factors.len() == pairs && factors.iter().all(|factor| *factor > 0.0) => Ok(factors),
            _ => Err(parameters.error(format_args!("longrope needs a {key} of {pairs} numbers above 0"))),
        };
        let original = rope.original_max_positions as f64;
        let factor = parameters.positive("factor")?.unwrap_or(rope.max_positions as f64 / original);
        let implied_attention_factor = (1.0 + factor.max(1.0).ln() / original.ln()).sqrt();
        Ok(Self::LongRope {
            short_factor: read_factors("short_factor")?,
            long_factor: read_factors("long_factor")?,
            attention_factor: parameters.positive("attention_factor")?.unwrap_or(implied_attention_factor),
        })
    }

    pub(super) fn inv_freq(&self, rope: &Rope) -> Vec<f64> {
        let unscaled = rope.unscaled_inv_freq();
        match *self {
            Self::Default | Self::Dynamic => unscaled.collect(),
            Self::Linear { factor } => unscaled.map(|frequency| interpolate(frequency, factor, 1.0)).collect(),
            Self::Llama3 { factor, low_freq_factor, high_freq_factor } => {
                let scale = |frequency: f64| {
                    let turns = rope.original_max_positions as f64 * frequency / TAU;
                    interpolate(frequency, factor, 1.0 - linear_ramp(turns, low_freq_factor, high_freq_factor))
                };
                unscaled.map(scale).collect()
            }
            Self::Yarn { factor, low, high, .. } => {
                let scale = |(pair, frequency)| interpolate(frequency, factor, linear_ramp(pair as f64, low, high));
                unscaled.enumerate().map(scale).collect()
            }
            Self::LongRope { ref short_factor, .. } => divided(unscaled, short_factor),
            Self::Proportional { factor } => {
                let frequency = |pair| rope.theta.powf(-2.0 * pair as f64 / rope.head_dim as f64) / factor;
                let mut inv_freq: Vec<f64> = (0..rope.rotary_dim / 2).map(frequency).collect();
                inv_freq.resize(rope.head_dim / 2, 0.0);
                inv_freq
            }
        }
    }

    /// The frequencies for a sequence beyond the trained length, where those differ.
    pub(super) fn long_inv_freq(&self, rope: &Rope) -> Option<Vec<f64>> {
        let Self::LongRope { long_factor, .. } = self else { return None };
        Some(divided(rope.unscaled_inv_freq(), long_factor))
    }

    pub(super) fn attention_scaling(&self) -> f64 {
        match *self {
            Self::Yarn { attention_factor, .. } | Self::LongRope { attention_factor, .. } => attention_factor,
            _ => 1.0,
        }
    }
}

/// From unchanged, at a `share` of 0, to divided by the whole factor, at 1.
fn interpolate(frequency: f64, factor: f64, share: f64) -> f64 {
    frequency * (1.0 + share * (factor.recip() - 1.0))
}

fn linear_ramp(value: f64, low: f64, high: f64) -> f64 {
    ((value - low) / (high - low).max(0.001)).clamp(0.0, 1.0)
}

fn divided(frequencies: impl Iterator<Item = f64>, factors: &[f64]) -> Vec<f64> {
    frequencies.zip(factors).map(|(frequency, factor)| frequency / factor).collect()
}
