//! Sizing micro-batches ahead of time, because a host that runs out of memory kills the process without a word.

use hasten::{Optimizer, Result, refuse};
use hasten_models::Footprint;

const BYTES_PER_FLOAT: u64 = 4;
/// Products run no faster on more tokens than this.
const MOST_TOKENS: u64 = 2048;

/// The tokens that one forward pass may take. Refuses a model whose weights and optimizer alone cannot fit.
///
/// It goes by the memory that the process may use, not by what is free, so that a machine always splits alike.
pub(super) fn token_budget(
    model: &Footprint,
    optimizer: &Optimizer,
    recomputes: bool,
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
    let kept = if recomputes {
        model.blocks * model.width + model.block_activations
    } else {
        model.blocks * model.block_activations
    };
    // Half of what is left is for everything that the estimate leaves out.
    Ok(((memory - fixed) / 2 / (kept * BYTES_PER_FLOAT)).clamp(1, MOST_TOKENS) as usize)
}
