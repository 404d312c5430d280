//! BLEU, and the `13a` tokenizer that WMT scores with.

use super::ngrams::{Overlap, is_space};

const LONGEST_NGRAM: usize = 4;

/// In this order, since one replacement can make the next.
const REPLACEMENTS: [(&str, &str); 6] =
    [("<skipped>", ""), ("-\n", ""), ("&quot;", "\""), ("&amp;", "&"), ("&lt;", "<"), ("&gt;", ">")];

/// Corpus BLEU from 0 to 100, equal to `sacrebleu.corpus_bleu` with its defaults.
pub fn bleu(outputs: &[String], references: &[String]) -> f64 {
    let mut overlaps = [Overlap::default(); LONGEST_NGRAM];
    for (output, reference) in outputs.iter().zip(references) {
        let texts = [output, reference].map(|text| space_out(text));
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
    let (mut smoothed, mut log_precisions) = (1.0, 0.0);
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

/// Puts spaces between the tokens. Numbers keep their periods and commas, and words their hyphens and apostrophes.
fn space_out(text: &str) -> String {
    let text = text.trim_end_matches(is_space).to_owned();
    let text = REPLACEMENTS.iter().fold(text, |text, (from, to)| text.replace(from, to));
    let mut spaced = String::from(" ");
    for character in text.chars().chain([' ']) {
        if character.is_ascii_punctuation() && !matches!(character, '.' | ',' | '-' | '\'') {
            spaced.extend([' ', character, ' ']);
        } else {
            spaced.push(character);
        }
    }
    let is_stop = |character| matches!(character, '.' | ',');
    let spaced = replace_pairs(&spaced, |a, b| (!a.is_ascii_digit() && is_stop(b)).then_some([a, ' ', b, ' ']));
    let spaced = replace_pairs(&spaced, |a, b| (is_stop(a) && !b.is_ascii_digit()).then_some([' ', a, ' ', b]));
    replace_pairs(&spaced, |a, b| (a.is_ascii_digit() && b == '-').then_some([a, ' ', b, ' ']))
}

/// Replaced pairs do not overlap, as with the original's regular expressions. That shows in text such as `a..1`.
fn replace_pairs(text: &str, replacement: impl Fn(char, char) -> Option<[char; 4]>) -> String {
    let (mut replaced, mut characters) = (String::new(), text.chars().peekable());
    while let Some(first) = characters.next() {
        if let Some(pair) = characters.peek().and_then(|&second| replacement(first, second)) {
            replaced.extend(pair);
            characters.next();
        } else {
            replaced.push(first);
        }
    }
    replaced
}
