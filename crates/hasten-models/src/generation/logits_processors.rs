//! transformers' logits processors. The host works out which tokens each one touches, and the device changes those.

use std::collections::BTreeSet;

use hasten::ops::padded_size;
use hasten::torch::{operator, without_autocast};
use hasten::{Result, Tensor};

use super::{Generation, Sequence};
use crate::indices::index_tensor;

/// Changes `[sequences, vocab_size]` scores in place, in transformers' order.
pub(super) fn process_logits<'a>(
    scores: &Tensor,
    sequences: impl Iterator<Item = &'a Sequence>,
    options: &Generation,
) -> Result<()> {
    let [_, vocab_size] = scores.dims()?;
    let has_penalty = (options.repetition_penalty - 1.0).abs() > f64::EPSILON;
    let mut penalized = Places::default();
    let mut banned = Places::default();
    let mut forced = Places::default();
    for (row, sequence) in sequences.enumerate() {
        // A config may name tokens beyond the vocabulary, which are passed over.
        let place = |token: u32| ((token as usize) < vocab_size).then_some([row, token as usize]);
        if has_penalty {
            penalized.extend(sequence.tokens.iter().copied().filter_map(place));
        }
        banned.extend(banned_tokens(sequence, options).into_iter().filter_map(place));
        if let Some(tokens) = forced_tokens(sequence, options) {
            scores.narrow(0, row, 1)?.copy_(&Tensor::full(&[], f64::NEG_INFINITY, scores.dtype(), scores.device())?)?;
            forced.extend(tokens.iter().copied().filter_map(place));
        }
    }

    without_autocast(scores.device(), || {
        // Keskar et al., 2019, "CTRL: A Conditional Transformer Language Model for Controllable Generation".
        change(scores, &penalized, |values| {
            let penalty = options.repetition_penalty;
            let is_negative = operator!("aten::lt.Scalar", values, 0.0)?.remove(0);
            let divided = operator!("aten::div.Scalar", values, penalty)?.remove(0);
            Ok(operator!("aten::where.self", is_negative, values.scale(penalty)?, divided)?.remove(0))
        })?;
        let all = |value| move |values: &Tensor| Tensor::full(&values.shape(), value, values.dtype(), values.device());
        change(scores, &banned, all(f64::NEG_INFINITY))?;
        change(scores, &forced, all(0.0))
    })
}

/// Rows and tokens.
type Places = BTreeSet<[usize; 2]>;

fn change(scores: &Tensor, places: &Places, new_values: impl Fn(&Tensor) -> Result<Tensor>) -> Result<()> {
    let [_, vocab_size] = scores.dims()?;
    let mut indices: Vec<i64> = places.iter().map(|[row, token]| (row * vocab_size + token) as i64).collect();
    let Some(&first) = indices.first() else { return Ok(()) };
    // A place that is repeated gets the same value again.
    indices.resize(padded_size(indices.len(), scores.device()), first);
    let indices = index_tensor(&indices, scores.device())?;
    let flat = operator!("aten::view", scores, [scores.numel()])?.remove(0);
    operator!("aten::index_copy_", flat, 0_i64, indices, new_values(&flat.index_select(0, &indices)?)?)?;
    Ok(())
}

fn banned_tokens(sequence: &Sequence, options: &Generation) -> Vec<u32> {
    let tokens = &sequence.tokens;
    let num_new_tokens = sequence.new_tokens().len();
    // The last token of a phrase is banned if the tokens end in the rest of it.
    let completion = |phrase: &[u32]| {
        let (last, start) = phrase.split_last()?;
        tokens.ends_with(start).then_some(*last)
    };
    let mut banned: Vec<u32> = options.bad_words_ids.iter().filter_map(|bad_word| completion(bad_word)).collect();
    if options.no_repeat_ngram_size > 0 {
        banned.extend(tokens.windows(options.no_repeat_ngram_size).filter_map(completion));
    }

    let is_too_short = match options.min_new_tokens {
        Some(min_new_tokens) => num_new_tokens < min_new_tokens,
        None => tokens.len() < options.min_length,
    };
    if is_too_short {
        banned.extend(&options.eos_token_ids);
    }

    // A forced first token puts off the beginning by one.
    let has_forced_bos = sequence.prompt_len == 1 && options.first_token.is_some();
    if num_new_tokens == usize::from(has_forced_bos) {
        banned.extend(&options.begin_suppress_tokens);
    }
    banned
}

/// The only tokens that may come next, if the options name any.
fn forced_tokens<'a>(sequence: &Sequence, options: &'a Generation) -> Option<&'a [u32]> {
    let is_last = sequence.new_tokens().len() + 1 == sequence.max_new_tokens;
    if is_last && !options.forced_eos_token_ids.is_empty() {
        return Some(&options.forced_eos_token_ids);
    }
    options.first_token.as_ref().filter(|_| sequence.tokens.len() == 1).map(std::slice::from_ref)
}
