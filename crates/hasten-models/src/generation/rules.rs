//! From a text's logits to its next token. Each rule is transformers', in its order.

use std::collections::BTreeSet;

use hasten::internal::derive_seed;

use super::Generation;

/// What the decoder has read, and how much it may add.
#[derive(Clone)]
pub(super) struct Text {
    pub(super) tokens: Vec<u32>,
    /// How many of them were given.
    pub(super) given: usize,
    pub(super) most: usize,
}

impl Text {
    pub(super) fn new_tokens(&self) -> &[u32] {
        &self.tokens[self.given..]
    }
}

impl Generation {
    pub(super) fn has_ended(&self, text: &Text) -> bool {
        text.new_tokens().len() >= text.most
            || text.new_tokens().last().is_some_and(|last| self.end_tokens.contains(last))
    }

    pub(super) fn constrain(&self, text: &Text, scores: &mut [f32]) {
        let (tokens, new) = (&text.tokens, text.new_tokens().len());
        if (self.repetition_penalty - 1.0).abs() > f64::EPSILON {
            let penalty = self.repetition_penalty as f32;
            for token in tokens.iter().collect::<BTreeSet<_>>() {
                scores
                    .get_mut(*token as usize)
                    .into_iter()
                    .for_each(|score| *score = if *score < 0.0 { *score * penalty } else { *score / penalty });
            }
        }
        let repeats =
            (self.no_repeat_ngram_size > 0).then(|| tokens.windows(self.no_repeat_ngram_size)).into_iter().flatten();
        let words = repeats.chain(self.bad_words.iter().map(Vec::as_slice)).filter_map(<[u32]>::split_last);
        let mut banned: Vec<u32> = words.filter(|(_, start)| tokens.ends_with(start)).map(|(last, _)| *last).collect();
        if self.min_new_tokens.map_or(tokens.len() < self.min_length, |least| new < least) {
            banned.extend(&self.end_tokens);
        }
        let is_forced_first = text.given == 1 && self.first_token.is_some();
        if new == usize::from(is_forced_first) {
            banned.extend(&self.suppressed_first);
        }
        let set = |scores: &mut [f32], tokens: &[u32], value: f32| {
            for token in tokens {
                scores.get_mut(*token as usize).into_iter().for_each(|score| *score = value);
            }
        };
        set(scores, &banned, f32::NEG_INFINITY);
        for (applies, forced) in
            [(tokens.len() == 1, self.first_token.as_slice()), (new + 1 == text.most, &self.last_tokens)]
        {
            if applies && !forced.is_empty() {
                scores.fill(f32::NEG_INFINITY);
                set(scores, forced, 0.0);
            }
        }
    }

    /// The likeliest token, or a sampled one. `prompt` is the text's position in the call.
    pub(super) fn choose(&self, text: &Text, prompt: usize, scores: &[f32]) -> u32 {
        if self.temperature == 0.0 {
            return best(scores, 1)[0].0;
        }
        let candidates = best(scores, if self.top_k == 0 { scores.len() } else { self.top_k });
        let weight = |score: f32| (f64::from(score - candidates[0].1) / self.temperature).exp();
        let mut weights: Vec<f64> = candidates.iter().map(|(_, score)| weight(*score)).collect();
        let (mut before, enough) = (0.0, self.top_p * weights.iter().sum::<f64>());
        weights.retain(|weight| {
            let is_needed = before < enough && *weight >= self.min_p.min(1.0);
            before += weight;
            is_needed
        });
        let stream = derive_seed(self.seed, self.first_prompt.wrapping_add(prompt) as u64);
        let uniform = (derive_seed(stream, text.new_tokens().len() as u64) >> 11) as f64 / (1_u64 << 53) as f64;
        let mut left = uniform * weights.iter().sum::<f64>();
        let chosen = weights.iter().position(|weight| {
            left -= weight;
            left < 0.0
        });
        candidates[chosen.unwrap_or(0)].0
    }
}

/// The highest scores with their tokens, best first. Of equal ones, the lower token comes first.
pub(super) fn best(scores: &[f32], count: usize) -> Vec<(u32, f32)> {
    let order = |first: &(u32, f32), second: &(u32, f32)| second.1.total_cmp(&first.1).then(first.0.cmp(&second.0));
    let (mut kept, mut least) = (Vec::new(), None);
    for (token, score) in (0..).zip(scores.iter().copied()) {
        if least.is_none_or(|least| score > least) {
            kept.push((token, score));
            if kept.len() > count.saturating_mul(2) {
                least = Some(kept.select_nth_unstable_by(count - 1, order).1.1);
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(order);
    kept.truncate(count);
    kept
}

pub(super) fn log_softmax(scores: &mut [f32]) {
    let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total = highest + scores.iter().map(|score| f64::from((score - highest).exp())).sum::<f64>().ln() as f32;
    if total.is_finite() {
        for score in scores {
            *score -= total;
        }
    }
}
