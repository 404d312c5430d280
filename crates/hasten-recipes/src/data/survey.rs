//! What is known of a file's examples without reading them again.

use std::collections::{BTreeMap, BTreeSet};

use hasten_models::Example;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::encode::Encoded;
use super::remarks::Tally;

/// Counts over one pass of the file.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Counts {
    pub(crate) records: usize,
    pub(crate) examples: usize,
    pub(crate) tokens: usize,
    pub(crate) trained_tokens: usize,
    pub(crate) truncated: usize,
    pub(crate) skipped: usize,
    pub(crate) unknown_tokens: usize,
}

#[derive(Default)]
pub(crate) struct Survey {
    pub(crate) counts: Counts,
    /// How many examples have each number of tokens.
    pub(crate) lengths: BTreeMap<usize, usize>,
    /// The position of a longest example.
    pub(crate) longest: usize,
    /// How many examples the first record gave.
    pub(crate) of_first_record: usize,
    /// How many records gave more than one example.
    pub(crate) divided: usize,
    pub(crate) first_skipped: Option<String>,
    pub(crate) remarks: Tally,
    /// The tokens with which answers end.
    pub(crate) end_tokens: BTreeSet<u32>,
    /// Each example's input and answer as the file has them, for data that is scored.
    pub(crate) texts: Vec<(String, String)>,
    /// Whether each token is ever trained, by its id.
    is_trained: Vec<bool>,
    digest: Sha256,
}

impl Survey {
    /// The record gave so many `examples`.
    pub(super) fn add_record(&mut self, place: &str, mut encoded: Encoded, examples: usize, keeps_texts: bool) {
        if self.counts.records == 0 {
            self.of_first_record = examples;
        }
        self.counts.records += 1;
        self.counts.truncated += usize::from(encoded.was_truncated);
        self.divided += usize::from(examples > 1);
        self.remarks.add(encoded.remarks);
        if examples == 0 {
            self.counts.skipped += 1;
            self.first_skipped.get_or_insert_with(|| place.to_owned());
            return;
        }
        self.counts.unknown_tokens += encoded.unknown_tokens;
        self.end_tokens.append(&mut encoded.end_tokens);
        if keeps_texts {
            self.texts.push(encoded.texts);
            self.texts.extend(std::iter::repeat_n(Default::default(), examples - 1));
        }
    }

    /// What is counted as an example is one [`Item`](super::Item).
    pub(super) fn add_item(&mut self, sequences: &[Example], note: &str) {
        let tokens = sequences.iter().map(Example::tokens).sum();
        if tokens >= self.most_tokens(1) {
            self.longest = self.counts.examples;
        }
        self.counts.examples += 1;
        self.counts.tokens += tokens;
        *self.lengths.entry(tokens).or_default() += 1;
        for example in sequences {
            self.add_sequence(example, note);
        }
    }

    fn add_sequence(&mut self, example: &Example, label: &str) {
        self.counts.trained_tokens += example.trained();
        for id in example.trained_positions().map(|at| example.target[at] as usize) {
            if id >= self.is_trained.len() {
                self.is_trained.resize(id + 1, false);
            }
            self.is_trained[id] = true;
        }
        self.digest_example(example, label);
    }

    /// Checkpoints store the digest, so the rule must never change. What follows the last trained token changes no
    /// loss, and is left out.
    fn digest_example(&mut self, Example { source, target, untrained, .. }: &Example, label: &str) {
        let (target, untrained) = match untrained.split_last() {
            Some((tail, others)) if tail.end == target.len() => (&target[..tail.start], others),
            _ => (&target[..], &untrained[..]),
        };
        let sides =
            [source, target].into_iter().flat_map(|side| [side.len() as u32].into_iter().chain(side.iter().copied()));
        let stretches = untrained.iter().flat_map(|stretch| [stretch.start as u32, stretch.end as u32]);
        self.digest.update(sides.chain(stretches).flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        self.digest.update(label);
    }

    /// The digest is of the tokens. It follows the encoding, the columns, the prefix, the tokenizer and the cut,
    /// and not the file's name or format.
    pub(crate) fn digest(&self) -> String {
        format!("{:x}", self.digest.clone().finalize())[..16].to_owned()
    }

    pub(crate) fn trains_token(&self, id: u32) -> bool {
        self.is_trained.get(id as usize) == Some(&true)
    }

    /// The same for the examples that each prompt becomes with so many completions of so many tokens. It has only lengths.
    pub(crate) fn with_completions(&self, completions: usize, new_tokens: usize) -> Self {
        let mut survey = Self::default();
        for (length, count) in &self.lengths {
            let length = length.saturating_add(new_tokens);
            let count = count.saturating_mul(completions);
            survey.lengths.insert(length, count);
            survey.counts.examples = survey.counts.examples.saturating_add(count);
            survey.counts.tokens = survey.counts.tokens.saturating_add(length.saturating_mul(count));
        }
        survey
    }

    /// The tokens of that many examples of the mean length.
    pub(crate) fn usual_tokens(&self, examples: usize) -> usize {
        self.counts.tokens.saturating_mul(examples) / self.counts.examples.max(1)
    }

    /// The tokens of that many of the longest examples.
    pub(crate) fn most_tokens(&self, examples: usize) -> usize {
        self.lengths.iter().rev().flat_map(|(length, count)| std::iter::repeat_n(*length, *count)).take(examples).sum()
    }
}
