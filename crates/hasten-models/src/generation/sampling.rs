//! Greedy search and sampling, with continuous batching: when sequences end, the next prompts take their rows.

use hasten::internal::derive_seed;
use hasten::{Result, Tensor};

use super::decoder::Decoder;
use super::logits_processors::process_logits;
use super::token_choice::{draw_tokens, likeliest_tokens};
use super::{Generation, GenerationEvent, OnEvent, Request, Sequence};
use crate::indices::index_tensor;

/// One sample of one prompt. The decoder has read all of it but the last token.
struct Running {
    sequence: Sequence,
    /// Its position among the results.
    number: usize,
    /// It depends on the prompt's position and the sample's alone, so batching does not change what is drawn.
    seed: u64,
}

/// A temperature of 0 makes it a greedy search.
pub(super) fn sample(
    decoder: &mut Decoder,
    mut waiting: &[Request],
    options: &Generation,
    on_event: &mut OnEvent,
) -> Result<()> {
    let samples = options.num_return_sequences;
    // In the order of the decoder's rows.
    let mut running: Vec<Running> = Vec::new();
    while !waiting.is_empty() || !running.is_empty() {
        let mut room = decoder.max_prompts() - running.len().div_ceil(samples);
        if !running.is_empty() && !decoder.takes_prompts_midway() {
            room = 0;
        }
        let (admitted, later) = waiting.split_at(room.min(waiting.len()));
        waiting = later;

        let logits = if admitted.is_empty() {
            let last_tokens: Vec<u32> = running.iter().map(|each| each.sequence.last_token()).collect();
            decoder.decode(&last_tokens)?
        } else {
            start(decoder, admitted, &mut running, options)?
        };
        // A prefill gives logits for its own rows alone, which are the last.
        let first_row = running.len() - logits.shape()[0];
        add_tokens(&logits, &mut running[first_row..], options, on_event)?;
        retire_finished(decoder, &mut running, options, on_event)?;
    }
    Ok(())
}

/// Reads each prompt once, and copies its row for its other samples. Gives the logits of all the new rows.
fn start(
    decoder: &mut Decoder,
    requests: &[Request],
    running: &mut Vec<Running>,
    options: &Generation,
) -> Result<Tensor> {
    let samples = options.num_return_sequences;
    let logits = decoder.prefill(requests)?;
    let first_row = running.len();
    let mut rows: Vec<usize> = (0..first_row).collect();
    for sample in 0..samples {
        for (index, request) in requests.iter().enumerate() {
            rows.push(first_row + index);
            running.push(Running {
                sequence: request.start.clone(),
                number: request.position * samples + sample,
                seed: sample_seed(options, request.position, sample),
            });
        }
    }
    if samples == 1 {
        return Ok(logits);
    }
    decoder.keep_rows(&rows)?;
    let prompts: Vec<i64> = rows[first_row..].iter().map(|row| (row - first_row) as i64).collect();
    logits.index_select(0, &index_tensor(&prompts, logits.device())?)
}

fn add_tokens(logits: &Tensor, running: &mut [Running], options: &Generation, on_event: &mut OnEvent) -> Result<()> {
    process_logits(logits, running.iter().map(|each| &each.sequence), options)?;
    let tokens = if options.temperature == 0.0 {
        likeliest_tokens(logits)?
    } else {
        draw_tokens(logits, &running.iter().map(Running::token_seed).collect::<Vec<_>>(), options)?
    };
    for (each, token) in running.iter_mut().zip(tokens) {
        each.sequence.tokens.push(token);
        on_event(GenerationEvent::Token { sequence: each.number, token })?;
    }
    Ok(())
}

/// The last row takes a finished one's place, so that no other has to move in the cache.
fn retire_finished(
    decoder: &mut Decoder,
    running: &mut Vec<Running>,
    options: &Generation,
    on_event: &mut OnEvent,
) -> Result<()> {
    let mut rows: Vec<usize> = (0..running.len()).collect();
    for row in (0..running.len()).rev() {
        if running[row].sequence.is_finished(&options.eos_token_ids) {
            rows.swap_remove(row);
            let Running { sequence, number, .. } = running.swap_remove(row);
            on_event(GenerationEvent::Finished { sequence: number, tokens: sequence.new_tokens().to_vec() })?;
        }
    }
    decoder.keep_rows(&rows)
}

/// A prompt's first sample is the same however many follow it.
fn sample_seed(options: &Generation, prompt: usize, sample: usize) -> u64 {
    let prompt_seed = derive_seed(options.seed, options.first_prompt.wrapping_add(prompt) as u64);
    // The steps take the streams from 0 up.
    if sample == 0 { prompt_seed } else { derive_seed(prompt_seed, u64::MAX - sample as u64) }
}

impl Running {
    /// The seed of the next token.
    fn token_seed(&self) -> u64 {
        derive_seed(self.seed, self.sequence.new_tokens().len() as u64)
    }
}
