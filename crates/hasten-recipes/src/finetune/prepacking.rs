//! Whether the frozen weights are packed once for the CPU's bf16 matmuls, which trades memory for time.

use hasten::internal::{PrepackedWeights, format_bytes};
use hasten::{Precision, Result, Sharding, refuse};

use super::announce::say;
use super::plan::TrainingPlan;
use crate::device_flags::OrAuto;

/// In a larger micro-batch, packing the weights for each matmul is under a twentieth of the time.
const MAX_TOKENS: usize = 512;

/// The bytes that the packed copies will take, if there are to be any.
///
/// `usual_tokens` are those of an average micro-batch, and `memory` is the estimate without the copies.
pub(super) fn choose(plan: &TrainingPlan, usual_tokens: usize, memory: u64) -> Result<Option<u64>> {
    let asked = plan.flags.prepack_weights.and_then(|OrAuto(choice)| choice);
    if let Some(obstacle) = obstacle(plan) {
        if asked == Some(true) {
            refuse!("--prepack-weights cannot be true, because {obstacle}. Leave it out.");
        }
        return Ok(None);
    }
    let bytes = plan.estimate.prepacked_bytes();
    let size = format_bytes(bytes);
    let needed = memory.saturating_add(bytes);
    let available = plan.estimate.available;
    if asked == Some(true)
        && let Some(available) = available
        && needed > available
    {
        refuse!(
            "with {size} for --prepack-weights, the run needs about {}, and this process may use {}. Leave it out.",
            format_bytes(needed),
            format_bytes(available)
        );
    }
    // Half of the memory is for everything that the estimate leaves out.
    let is_ample = available.is_some_and(|available| needed <= available / 2);
    let (packs, reason) = match asked {
        Some(packs) => (packs, "as asked".to_owned()),
        None if usual_tokens < PrepackedWeights::MIN_ROWS => return Ok(None),
        None if usual_tokens > MAX_TOKENS => (false, format!("that costs little beside about {usual_tokens} tokens")),
        None if !is_ample => (false, format!("keeping them packed would take {size} more")),
        None => (true, format!("that is faster for about {usual_tokens} tokens at once")),
    };
    if !packs {
        say(format_args!("Frozen weights: packed for each matmul ({reason})"));
        return Ok(None);
    }
    say(format_args!("Frozen weights: packed once, in {size} more ({reason})"));
    Ok(Some(bytes))
}

fn obstacle(plan: &TrainingPlan) -> Option<&'static str> {
    let accelerator = &plan.accelerator;
    if plan.load_options.lora.is_none() {
        Some("no weights are frozen without LoRA")
    } else if plan.load_options.qat.is_some() {
        Some("--qat rounds the frozen weights for each matmul")
    } else if plan.pretrained.quantization(&plan.load_options).is_some() {
        Some("the frozen weights are quantised")
    } else if accelerator.sharding() == Sharding::Full || plan.budgets.is_some() {
        Some("the frozen weights are sharded or under a device map")
    } else if ![Precision::Bf16, Precision::PureBf16].contains(&accelerator.precision()) {
        Some("the precision is not bf16 or pure-bf16")
    } else {
        PrepackedWeights::obstacle(accelerator.device())
    }
}
