//! Beam search, which keeps and ends beams as transformers does.

use hasten::torch::operator;
use hasten::{Result, Tensor};

use super::decoder::Decoder;
use super::logits_processors::process_logits;
use super::options::EarlyStopping;
use super::token_choice::{ScoredToken, top_k};
use super::{Generation, GenerationEvent, OnEvent, Request, Sequence};

pub(super) fn beam_search(
    decoder: &mut Decoder,
    requests: &[Request],
    options: &Generation,
    on_event: &mut OnEvent,
) -> Result<()> {
    for batch in requests.chunks(decoder.max_prompts()) {
        for (request, beams) in batch.iter().zip(search_together(decoder, batch, options)?) {
            on_event(GenerationEvent::Finished { sequence: request.position, tokens: beams.best_tokens() })?;
        }
    }
    Ok(())
}

/// Each step has a row for every running beam of every prompt.
fn search_together(decoder: &mut Decoder, requests: &[Request], options: &Generation) -> Result<Vec<Beams>> {
    let mut searches: Vec<Beams> = requests.iter().map(|request| Beams::new(request.start.clone())).collect();
    let mut logits = decoder.prefill(requests)?;
    loop {
        let next_tokens = best_next_tokens(&logits, &searches, options)?;
        let mut rows = Vec::new();
        let mut tokens = Vec::new();
        let mut first_row = 0;
        for beams in searches.iter_mut().filter(|beams| !beams.running.is_empty()) {
            let end_row = first_row + beams.running.len();
            for Candidate { beam, token, .. } in beams.step(&next_tokens[first_row..end_row], options) {
                rows.push(first_row + beam);
                tokens.push(token);
            }
            first_row = end_row;
        }
        decoder.keep_rows(&rows)?;
        if rows.is_empty() {
            return Ok(searches);
        }
        logits = decoder.decode(&tokens)?;
    }
}

/// Enough for `num_beams` to go on even if each beam's end tokens are among them.
fn beams_to_keep(options: &Generation) -> usize {
    options.num_beams * (1 + options.eos_token_ids.len().max(1))
}

/// The likeliest tokens after each running beam, with their log-probabilities.
fn best_next_tokens(logits: &Tensor, searches: &[Beams], options: &Generation) -> Result<Vec<Vec<ScoredToken>>> {
    let mut log_probs = logits.log_softmax(1)?;
    let sequences = searches.iter().flat_map(|beams| &beams.running).map(|beam| &beam.sequence);
    process_logits(&log_probs, sequences, options)?;
    if options.renormalize_logits {
        let log_total = operator!("aten::logsumexp", log_probs, [1_i64], true)?.remove(0);
        // Scores that are all banned stay as they are.
        log_probs = log_probs.sub(&operator!("aten::clamp_min", log_total, f64::from(f32::MIN))?[0])?;
    }
    top_k(&log_probs, beams_to_keep(options))
}

/// One prompt's beams.
struct Beams {
    /// Best first, each scored by the sum of its log-probabilities. Empty once the search is done.
    running: Vec<Beam>,
    /// Best first, each scored by that sum after the length penalty.
    finished: Vec<Beam>,
}

struct Beam {
    sequence: Sequence,
    score: f32,
}

/// A running beam with one more token.
struct Candidate {
    beam: usize,
    token: u32,
    sum_log_probs: f32,
}

impl Beams {
    fn new(sequence: Sequence) -> Self {
        Self { running: vec![Beam { sequence, score: 0.0 }], finished: Vec::new() }
    }

    /// Takes each running beam's next tokens, and gives the candidates that are now the running beams.
    fn step(&mut self, next_tokens: &[Vec<ScoredToken>], options: &Generation) -> Vec<Candidate> {
        let mut running = Vec::new();
        let mut continued = Vec::new();
        for (rank, candidate) in self.best_candidates(next_tokens, options).into_iter().enumerate() {
            let mut sequence = self.running[candidate.beam].sequence.clone();
            sequence.tokens.push(candidate.token);
            if sequence.is_finished(&options.eos_token_ids) {
                if rank < options.num_beams {
                    let score = with_length_penalty(candidate.sum_log_probs, sequence.new_tokens().len(), options);
                    self.finished.push(Beam { sequence, score });
                }
            } else if running.len() < options.num_beams {
                running.push(Beam { sequence, score: candidate.sum_log_probs });
                continued.push(candidate);
            }
        }
        self.finished.sort_by(|first, second| second.score.total_cmp(&first.score));
        self.finished.truncate(options.num_beams);

        if running.first().is_some_and(|best| self.may_improve(best, options)) {
            self.running = running;
            return continued;
        }
        if self.finished.is_empty() {
            // The logits processors have banned every token.
            self.finished.push(self.running.swap_remove(0));
        }
        self.running.clear();
        Vec::new()
    }

    /// Best first.
    fn best_candidates(&self, next_tokens: &[Vec<ScoredToken>], options: &Generation) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for (index, (beam, next_tokens)) in self.running.iter().zip(next_tokens).enumerate() {
            for next in next_tokens {
                candidates.push(Candidate { beam: index, token: next.token, sum_log_probs: beam.score + next.score });
            }
        }
        candidates.sort_by(|first, second| second.sum_log_probs.total_cmp(&first.sum_log_probs));
        candidates.retain(|candidate| candidate.sum_log_probs.is_finite());
        candidates.truncate(beams_to_keep(options));
        candidates
    }

    /// Whether the best running beam could still join the finished ones.
    fn may_improve(&self, best: &Beam, options: &Generation) -> bool {
        let Some(worst_finished) = self.finished.get(options.num_beams - 1) else { return true };
        let best_length = match options.early_stopping {
            EarlyStopping::AtOnce => return false,
            EarlyStopping::Never if options.length_penalty > 0.0 => best.sequence.max_new_tokens,
            EarlyStopping::Never | EarlyStopping::Heuristic => best.sequence.new_tokens().len(),
        };
        with_length_penalty(best.score, best_length, options) > worst_finished.score
    }

    fn best_tokens(&self) -> Vec<u32> {
        self.finished.first().map(|beam| beam.sequence.new_tokens().to_vec()).unwrap_or_default()
    }
}

fn with_length_penalty(sum_log_probs: f32, length: usize, options: &Generation) -> f32 {
    sum_log_probs / (length as f64).powf(options.length_penalty) as f32
}
