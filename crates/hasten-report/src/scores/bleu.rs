//! Corpus BLEU.

use super::ngrams::{Overlap, is_space};
use super::tokenizers::BleuTokenizer;

const LONGEST_NGRAM: usize = 4;

/// Corpus BLEU from 0 to 100, equal to `sacrebleu.corpus_bleu` with [the tokenizer](BleuTokenizer::for_references) that
/// suits the references.
pub fn bleu(outputs: &[String], references: &[String]) -> f64 {
    bleu_with(BleuTokenizer::for_references(references), outputs, references)
}

/// As [`bleu`], with sacrebleu's `tokenize` argument.
pub fn bleu_with(tokenizer: BleuTokenizer, outputs: &[String], references: &[String]) -> f64 {
    let mut overlaps = [Overlap::default(); LONGEST_NGRAM];
    for (output, reference) in outputs.iter().zip(references) {
        let texts = [output, reference].map(|text| tokenizer.space_out(text));
        let [output, reference] =
            texts.each_ref().map(|text| text.split(is_space).filter(|word| !word.is_empty()).collect::<Vec<_>>());
        for (overlap, length) in overlaps.iter_mut().zip(1..) {
            overlap.add(&output, &reference, length);
        }
    }
    let [words, .., longest] = overlaps;
    if words.shared == 0 || longest.output == 0 {
        return 0.0;
    }
    // Lengths with no match count as half a match, then a quarter, and so on.
    let mut smoothed = 1.0;
    let mut log_precisions = 0.0;
    for overlap in overlaps {
        let mut matches = overlap.shared as f64;
        if overlap.shared == 0 {
            smoothed /= 2.0;
            matches = smoothed;
        }
        log_precisions += (matches / overlap.output as f64).ln();
    }
    let log_brevity = (1.0 - words.reference as f64 / words.output as f64).min(0.0);
    100.0 * (log_brevity + log_precisions / LONGEST_NGRAM as f64).exp()
}
