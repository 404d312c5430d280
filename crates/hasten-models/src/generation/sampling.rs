//! Greedy search and sampling, which follow one sequence for each prompt.

use hasten::Result;
use hasten::internal::derive_seed;

use super::decoder::{Decoder, NextToken, NextTokenScores};
use super::logits_processors::{process_logits, top_k};
use super::{Generation, Sequence};

/// The decode loop, from the prefill's `logits`. A temperature of 0 makes it a greedy search.
pub(super) fn sample(
    decoder: &Decoder,
    mut sequences: Vec<Sequence>,
    mut logits: NextTokenScores,
    options: &Generation,
    mut on_token: impl FnMut(usize, u32) -> Result<()>,
) -> Result<Vec<Vec<u32>>> {
    // The prompt that each row of the logits belongs to.
    let mut unfinished: Vec<usize> = (0..sequences.len()).collect();
    loop {
        let mut next_tokens = Vec::new();
        for (row, scores) in logits.rows().enumerate() {
            let prompt = unfinished[row];
            let sequence = &mut sequences[prompt];
            process_logits(scores, sequence, options);
            let token = if options.temperature == 0.0 {
                top_k(scores, 1)[0].token
            } else {
                draw_token(scores, options, uniform(options, prompt, sequence.new_tokens().len()))
            };
            sequence.tokens.push(token);
            on_token(prompt, token)?;
            if !sequence.is_finished(&options.eos_token_ids) {
                next_tokens.push(NextToken { row, token });
            }
        }
        if next_tokens.is_empty() {
            return Ok(sequences.iter().map(|sequence| sequence.new_tokens().to_vec()).collect());
        }
        unfinished = next_tokens.iter().map(|next| unfinished[next.row]).collect();
        logits = decoder.decode(&next_tokens)?;
    }
}

/// Samples after temperature, top-k, top-p and min-p, in transformers' order.
///
/// Top-p is from Holtzman et al., 2020, "The Curious Case of Neural Text Degeneration".
fn draw_token(scores: &[f32], options: &Generation, uniform: f64) -> u32 {
    let candidates = top_k(scores, if options.top_k == 0 { scores.len() } else { options.top_k });
    // Each weight is a probability over the likeliest token's, which is what `min_p` bounds.
    let best_score = candidates[0].score;
    let mut weights: Vec<f64> = candidates
        .iter()
        .map(|candidate| (f64::from(candidate.score - best_score) / options.temperature).exp())
        .collect();

    let nucleus_mass = options.top_p * weights.iter().sum::<f64>();
    let mut mass_before = 0.0;
    weights.retain(|weight| {
        let is_kept = mass_before < nucleus_mass && *weight >= options.min_p.min(1.0);
        mass_before += weight;
        is_kept
    });

    let mut remaining = uniform * weights.iter().sum::<f64>();
    for (candidate, weight) in candidates.iter().zip(&weights) {
        remaining -= weight;
        if remaining < 0.0 {
            return candidate.token;
        }
    }
    candidates[0].token
}

/// A number in `[0, 1)` that depends on the seed, the prompt and the step alone, so batching does not change it.
fn uniform(options: &Generation, prompt: usize, step: usize) -> f64 {
    let prompt_seed = derive_seed(options.seed, options.first_prompt.wrapping_add(prompt) as u64);
    let bits = derive_seed(prompt_seed, step as u64);
    (bits >> 11) as f64 / (1_u64 << 53) as f64
}
