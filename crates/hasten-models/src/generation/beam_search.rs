//! Beam search, which keeps and ends beams as transformers does.

use hasten::Result;

use super::decoder::{Decoder, NextToken, NextTokenScores};
use super::logits_processors::{log_softmax, process_logits, top_k};
use super::options::EarlyStopping;
use super::{Generation, Sequence};

/// The decode loop, from the prefill's `log_probs`. Each step has a row for every running beam of every prompt.
pub(super) fn beam_search(
    decoder: &Decoder,
    sequences: Vec<Sequence>,
    mut log_probs: NextTokenScores,
    options: &Generation,
) -> Result<Vec<Vec<u32>>> {
    let mut searches: Vec<Beams> = sequences.into_iter().map(Beams::new).collect();
    loop {
        let mut rows: Vec<&mut [f32]> = log_probs.rows().collect();
        let mut next_tokens = Vec::new();
        let mut first_row = 0;
        for beams in searches.iter_mut().filter(|beams| !beams.running.is_empty()) {
            let end_row = first_row + beams.running.len();
            for Candidate { beam, token, .. } in beams.step(&mut rows[first_row..end_row], options) {
                next_tokens.push(NextToken { row: first_row + beam, token });
            }
            first_row = end_row;
        }
        if next_tokens.is_empty() {
            return Ok(searches.iter().map(Beams::best_tokens).collect());
        }
        log_probs = decoder.decode(&next_tokens)?;
    }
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

    /// Takes each running beam's log-probabilities, and gives the candidates that are now the running beams.
    fn step(&mut self, log_probs: &mut [&mut [f32]], options: &Generation) -> Vec<Candidate> {
        let mut running = Vec::new();
        let mut continued = Vec::new();
        for (rank, candidate) in self.best_candidates(log_probs, options).into_iter().enumerate() {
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

    /// Best first. There are enough for `num_beams` to go on even if each beam's end tokens are among them.
    fn best_candidates(&self, log_probs: &mut [&mut [f32]], options: &Generation) -> Vec<Candidate> {
        let beams_to_keep = options.num_beams * (1 + options.eos_token_ids.len().max(1));
        let mut candidates = Vec::new();
        for (index, (beam, scores)) in self.running.iter().zip(log_probs).enumerate() {
            process_logits(scores, &beam.sequence, options);
            if options.renormalize_logits {
                log_softmax(scores);
            }
            for next in top_k(scores, beams_to_keep) {
                candidates.push(Candidate { beam: index, token: next.token, sum_log_probs: beam.score + next.score });
            }
        }
        candidates.sort_by(|first, second| second.sum_log_probs.total_cmp(&first.sum_log_probs));
        candidates.retain(|candidate| candidate.sum_log_probs.is_finite());
        candidates.truncate(beams_to_keep);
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
