//! chrF: an F-score over n-grams of characters.

use super::ngrams::{Overlap, is_space};

const LONGEST_NGRAM: usize = 6;
/// The square of the F-score's beta.
const RECALL_WEIGHT: f64 = 4.0;

/// Corpus chrF from 0 to 100, equal to `sacrebleu.corpus_chrf` with its defaults.
pub fn chrf(outputs: &[String], references: &[String]) -> f64 {
    let mut overlaps = [Overlap::default(); LONGEST_NGRAM];
    for (output, reference) in outputs.iter().zip(references) {
        let [output, reference] =
            [output, reference].map(|text| text.chars().filter(|&character| !is_space(character)).collect::<Vec<_>>());
        // An output is not marked down for n-grams longer than its whole reference.
        for (overlap, length) in overlaps.iter_mut().zip(1..=reference.len()) {
            overlap.add(&output, &reference, length);
        }
    }
    if overlaps[0].shared == 0 {
        return 0.0;
    }
    let present: Vec<_> = overlaps.iter().filter(|overlap| overlap.output > 0).collect();
    let mean_share = |of: fn(&Overlap) -> usize| {
        present.iter().map(|overlap| overlap.shared as f64 / of(overlap) as f64).sum::<f64>() / present.len() as f64
    };
    let precision = mean_share(|overlap| overlap.output);
    let recall = mean_share(|overlap| overlap.reference);
    100.0 * (1.0 + RECALL_WEIGHT) * precision * recall / (RECALL_WEIGHT * precision + recall)
}
