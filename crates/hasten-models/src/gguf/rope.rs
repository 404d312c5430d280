//! Rotary positions, in llama.cpp's keys and tensors.

use std::f64::consts::TAU;

use hasten::Result;

use super::families::Arch;
use super::is_close;
use super::layout::Layout;
use crate::nn::{RopeParameters, RopeType, RotaryEmbedding};

/// llama.cpp's YaRN scales between the pairs that make these many turns over the trained length.
const BETA_FAST: f64 = 32.0;
const BETA_SLOW: f64 = 1.0;

/// Describes the positions of the layers with full attention.
pub(super) fn describe(layout: &mut Layout, rope: &RotaryEmbedding) -> Result<()> {
    let RopeParameters { ref rope_type, theta, rotary_dim, original_max_positions } = rope.parameters;
    layout.require(rotary_dim.is_multiple_of(2), "partial_rotary_factor")?;
    layout.keys.set_size("rope.dimension_count", rotary_dim);
    layout.keys.set_float("rope.freq_base", theta);
    if layout.arch.is_qwen35() {
        // It deals the pairs out in turn to an image's three axes. A text's positions are the same on all of them.
        let num_pairs = rotary_dim as i32 / 2;
        layout.keys.set("rope.dimension_sections", &vec![(num_pairs + 2) / 3, (num_pairs + 1) / 3, num_pairs / 3, 0]);
    }
    if let Some((beta, _)) = rope.query_scaling {
        layout.keys.set_float("attention.temperature_scale", beta);
        // Ollama's name for the same.
        layout.keys.set_float("rope.scaling_beta", beta);
    }
    if rope.query_scaling.is_some() || matches!(rope_type, RopeType::Yarn { .. } | RopeType::LongRope { .. }) {
        layout.keys.set_size("rope.scaling.original_context_length", original_max_positions);
    }

    match *rope_type {
        // Dynamic scaling starts only beyond the context length.
        RopeType::Default | RopeType::Dynamic => {}
        RopeType::Linear { factor } => {
            layout.keys.set("rope.scaling.type", "linear");
            layout.keys.set_float("rope.scaling.factor", factor);
        }
        RopeType::Llama3 { .. } => {
            layout.require(layout.arch.has_rope_factors(), "rope_type, llama3")?;
            let unscaled = (0..rotary_dim / 2).map(|pair| theta.powf(-2.0 * pair as f64 / rotary_dim as f64));
            let divisors = unscaled.zip(&rope.inv_freq).map(|(unscaled, scaled)| unscaled / f64::from(*scaled));
            layout.add_values("rope_freqs.weight", divisors);
        }
        RopeType::Yarn { factor, low, high, attention_factor } => {
            // Its Gemma 3 would also apply YaRN's magnitude in the layers with a window.
            layout.require(layout.arch != Arch::Gemma3 && factor >= 1.0, "rope_type, yarn")?;
            let [usual_low, usual_high] = usual_yarn_range(&rope.parameters);
            layout
                .require(is_close(low, usual_low) && is_close(high, usual_high), "beta_fast, beta_slow or truncate")?;
            layout.keys.set("rope.scaling.type", "yarn");
            layout.keys.set_float("rope.scaling.factor", factor);
            // llama.cpp multiplies this by the usual magnitude.
            layout.keys.set_float("rope.scaling.attn_factor", attention_factor / (1.0 + 0.1 * factor.ln()));
            if layout.arch == Arch::Mistral3 && is_close(attention_factor, 1.0) {
                // Ollama leaves the magnitude at one only if it finds both of these.
                layout.keys.set_float("rope.scaling.mscale", 1.0);
                layout.keys.set_float("rope.scaling.mscale_all_dim", 1.0);
            }
        }
        RopeType::LongRope { ref short_factor, ref long_factor, attention_factor } => {
            layout.require(layout.arch == Arch::Phi3, "rope_type, longrope")?;
            layout.keys.set_float("rope.scaling.attn_factor", attention_factor);
            layout.add_values("rope_factors_short.weight", short_factor.iter().copied());
            layout.add_values("rope_factors_long.weight", long_factor.iter().copied());
            layout.exact_context = Some(original_max_positions);
            layout.notices.push(format!(
                "llama.cpp chooses LongRoPE's factors by the size of its context, and not by the text's length. For \
                 texts of up to {original_max_positions} tokens, give it a context of that size"
            ));
        }
        RopeType::Proportional { .. } => return Err(layout.lacks("rope_type, proportional")),
    }
    Ok(())
}

/// Describes the positions of the layers with a window, in a family where they differ. llama.cpp never scales them.
pub(super) fn describe_sliding(layout: &mut Layout, sliding: &RotaryEmbedding, full: &RotaryEmbedding) -> Result<()> {
    let RopeParameters { ref rope_type, theta, .. } = sliding.parameters;
    layout.require(*rope_type == RopeType::Default, "rope_type for sliding_attention")?;
    if layout.arch == Arch::Olmo2 {
        return layout.require(is_close(theta, full.parameters.theta), "rope_theta for sliding_attention");
    }
    layout.keys.set_float("rope.freq_base_swa", theta);
    // Ollama's name for the same.
    layout.keys.set_float("rope.local.freq_base", theta);
    Ok(())
}

fn usual_yarn_range(rope: &RopeParameters) -> [f64; 2] {
    let rotary_dim = rope.rotary_dim as f64;
    let pair_with =
        |turns: f64| rotary_dim * (rope.original_max_positions as f64 / (turns * TAU)).ln() / (2.0 * rope.theta.ln());
    [pair_with(BETA_FAST).floor().max(0.0), pair_with(BETA_SLOW).ceil().min(rotary_dim - 1.0)]
}
