//! Sizing micro-batches ahead of time, because a host that runs out of memory kills the process without a word.

use hasten::{Optimizer, Result, refuse};
use hasten_models::Footprint;

const BYTES_PER_FLOAT: u64 = 4;
/// Products run no faster on more tokens than this.
const MOST_TOKENS: u64 = 2048;

/// The tokens that one forward pass may take. Refuses a model, or a longest example, that cannot fit.
///
/// It goes by the memory that the process may use, not by what is free, so that a machine always splits alike.
pub(super) fn token_budget(
    model: &Footprint,
    optimizer: &Optimizer,
    recomputes: bool,
    longest: u64,
    memory: Option<u64>,
) -> Result<usize> {
    let Some(memory) = memory else { return Ok(MOST_TOKENS as usize) };
    let with_gradient = 1 + optimizer.state_copies() as u64;
    let floats = model.parameters.saturating_add(model.trained_parameters.saturating_mul(with_gradient));
    let fixed = floats.saturating_mul(BYTES_PER_FLOAT);
    if fixed > memory {
        let could_freeze = model.trained_parameters == model.parameters && model.parameters < memory / BYTES_PER_FLOAT;
        refuse!(
            "the weights, gradients and optimizer state need {:.1} GB, and this process may use {:.1} GB. Use {}a \
             smaller model or a larger machine.",
            fixed as f64 / 1e9,
            memory as f64 / 1e9,
            if could_freeze { "LoRA (--lora-rank 8), " } else { "" }
        );
    }
    let spare = memory - fixed;
    let bytes_per_token = |length: u64| {
        let block = model.block_activations.saturating_add(model.block_scores.saturating_mul(length));
        let kept = if recomputes {
            block.saturating_add(model.blocks * model.width)
        } else {
            block.saturating_mul(model.blocks)
        };
        kept.saturating_mul(BYTES_PER_FLOAT)
    };
    let fits = |length: &u64| bytes_per_token(*length).saturating_mul(*length) <= spare;
    if !fits(&longest) {
        let mut halves = std::iter::successors(Some(longest.next_power_of_two() / 2), |length| Some(length / 2));
        refuse!(
            "the longest example has {longest} tokens and needs about {:.1} GB, and the model leaves {:.1} GB. About {} \
             tokens would fit. Lower --max-length{}.",
            bytes_per_token(longest) as f64 * longest as f64 / 1e9,
            spare as f64 / 1e9,
            halves.find(fits).unwrap_or(0),
            if recomputes { "" } else { ", or pass --activation-checkpointing" }
        );
    }
    // Half of what is left is for everything that the estimate leaves out.
    Ok((spare / 2 / bytes_per_token(longest)).clamp(1, MOST_TOKENS) as usize)
}

#[cfg(test)]
mod tests {
    use hasten::AdamW;
    use hasten_models::{Hub, LoadOptions, Pretrained};

    use super::*;

    fn budget(name: &str, longest: u64, memory: u64) -> Result<usize> {
        let folder = format!("{}/../../tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
        let model = Pretrained::open(&Hub::from_env().unwrap(), &folder)?.footprint(&LoadOptions::default())?;
        token_budget(&model, &AdamW::new(1.0).into(), false, longest, Some(memory))
    }

    #[test]
    fn long_examples_cost_more_only_where_attention_keeps_its_weights() {
        const MEMORY: u64 = 50_000_000;
        assert_eq!(budget("llama3", 2000, MEMORY).unwrap(), 2048);
        assert_eq!(budget("t5", 20, MEMORY).unwrap(), 2048);
        assert!(budget("t5", 500, MEMORY).unwrap() < 700);
        assert!(budget("t5", 2000, MEMORY).unwrap_err().to_string().contains("About 512 tokens would fit"));
    }

    #[test]
    fn a_model_that_fits_only_when_frozen_is_pointed_to_lora() {
        assert!(budget("llama3", 1, 100_000).unwrap_err().to_string().contains("--lora-rank"));
    }
}
