//! Whether the frozen weights are packed once for the CPU's bf16 matmuls, which trades memory for time.

use hasten::internal::format_bytes;
use hasten::{Result, refuse};

use super::announce::say;
use super::plan::TrainingPlan;
use crate::device_flags::OrAuto;

/// In a larger micro-batch, packing the weights again for each matmul is too small a share to spend memory on.
const MAX_TOKENS: usize = 512;

/// The bytes that the packed copies will take, if there are to be any.
///
/// `usual_tokens` are those of an average micro-batch, and `memory` is the estimate without the copies.
pub(super) fn choose(plan: &TrainingPlan, usual_tokens: usize, memory: u64) -> Result<Option<u64>> {
    let asked = plan.flags.prepack_weights.and_then(|OrAuto(choice)| choice);
    let Some(bytes) = plan.estimate.prepacked_bytes() else {
        if asked == Some(true) {
            refuse!(
                "--prepack-weights is for LoRA in bf16 on a CPU with AVX512-BF16, with frozen weights that are not \
                 quantised, sharded or under a device map. Leave it out."
            );
        }
        return Ok(None);
    };
    // Half of the memory is left for everything that the estimate leaves out.
    let is_ample = plan.estimate.available.is_some_and(|available| memory.saturating_add(bytes) <= available / 2);
    let (packs, reason) = match asked {
        Some(packs) => (packs, "as asked".to_owned()),
        None if usual_tokens > MAX_TOKENS => (false, format!("that costs little beside about {usual_tokens} tokens")),
        None if !is_ample => (false, format!("keeping them packed would take up to {} more", format_bytes(bytes))),
        None => (true, format!("that is faster for about {usual_tokens} tokens at once")),
    };
    if packs {
        say(format_args!("Frozen weights: packed once, in up to {} more ({reason})", format_bytes(bytes)));
    } else {
        say(format_args!("Frozen weights: packed for each matmul ({reason})"));
    }
    Ok(packs.then_some(bytes))
}
