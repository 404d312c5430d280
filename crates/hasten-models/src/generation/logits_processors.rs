//! transformers' logits processors, in its order, on one sequence's scores on the host.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use super::{Generation, Sequence};

pub(super) fn process_logits(scores: &mut [f32], sequence: &Sequence, options: &Generation) {
    let tokens = &sequence.tokens;
    let num_new_tokens = sequence.new_tokens().len();

    if (options.repetition_penalty - 1.0).abs() > f64::EPSILON {
        penalize_repetition(scores, tokens, options.repetition_penalty as f32);
    }
    if options.no_repeat_ngram_size > 0 {
        for ngram in tokens.windows(options.no_repeat_ngram_size) {
            ban_completion(scores, tokens, ngram);
        }
    }
    for bad_word in &options.bad_words_ids {
        ban_completion(scores, tokens, bad_word);
    }

    let is_too_short = match options.min_new_tokens {
        Some(min_new_tokens) => num_new_tokens < min_new_tokens,
        None => tokens.len() < options.min_length,
    };
    if is_too_short {
        set_scores(scores, &options.eos_token_ids, f32::NEG_INFINITY);
    }

    // A forced first token puts off the beginning by one.
    let has_forced_bos = sequence.prompt_len == 1 && options.first_token.is_some();
    if num_new_tokens == usize::from(has_forced_bos) {
        set_scores(scores, &options.begin_suppress_tokens, f32::NEG_INFINITY);
    }

    if let Some(forced_bos) = options.first_token
        && tokens.len() == 1
    {
        force(scores, &[forced_bos]);
    }
    if num_new_tokens + 1 == sequence.max_new_tokens && !options.forced_eos_token_ids.is_empty() {
        force(scores, &options.forced_eos_token_ids);
    }
}

/// Keskar et al., 2019, "CTRL: A Conditional Transformer Language Model for Controllable Generation".
fn penalize_repetition(scores: &mut [f32], tokens: &[u32], penalty: f32) {
    let distinct: BTreeSet<u32> = tokens.iter().copied().collect();
    for token in distinct {
        if let Some(score) = scores.get_mut(token as usize) {
            *score = if *score < 0.0 { *score * penalty } else { *score / penalty };
        }
    }
}

/// Bans the last token of `phrase`, if `tokens` end in the rest of it.
fn ban_completion(scores: &mut [f32], tokens: &[u32], phrase: &[u32]) {
    if let Some((last, start)) = phrase.split_last()
        && tokens.ends_with(start)
    {
        set_scores(scores, &[*last], f32::NEG_INFINITY);
    }
}

/// Bans every token but these.
fn force(scores: &mut [f32], tokens: &[u32]) {
    scores.fill(f32::NEG_INFINITY);
    set_scores(scores, tokens, 0.0);
}

/// A config may name tokens beyond the vocabulary, which are passed over.
fn set_scores(scores: &mut [f32], tokens: &[u32], value: f32) {
    for &token in tokens {
        if let Some(score) = scores.get_mut(token as usize) {
            *score = value;
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct ScoredToken {
    pub(super) token: u32,
    pub(super) score: f32,
}

/// The `k` highest scores, best first. Of equal scores, the lower token comes first.
pub(super) fn top_k(scores: &[f32], k: usize) -> Vec<ScoredToken> {
    let mut kept = Vec::new();
    // The k-th best score so far. Most of a vocabulary is below it, and costs one comparison.
    let mut threshold = None;
    for (token, &score) in (0..).zip(scores) {
        if threshold.is_none_or(|threshold| score > threshold) {
            kept.push(ScoredToken { token, score });
            if kept.len() > k.saturating_mul(2) {
                let (_, kth, _) = kept.select_nth_unstable_by(k - 1, best_first);
                threshold = Some(kth.score);
                kept.truncate(k);
            }
        }
    }
    kept.sort_unstable_by(best_first);
    kept.truncate(k);
    kept
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "sorting passes references")]
fn best_first(first: &ScoredToken, second: &ScoredToken) -> Ordering {
    second.score.total_cmp(&first.score).then(first.token.cmp(&second.token))
}

/// Scores that are all banned stay as they are.
pub(super) fn log_softmax(scores: &mut [f32]) {
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let sum_exp: f64 = scores.iter().map(|score| f64::from((score - max).exp())).sum();
    let log_sum_exp = max + sum_exp.ln() as f32;
    if log_sum_exp.is_finite() {
        for score in scores {
            *score -= log_sum_exp;
        }
    }
}
