//! What BLEU and chrF share.

use std::collections::HashMap;
use std::hash::Hash;

/// How many n-grams of one length the outputs have, the references have, and both have.
#[derive(Clone, Copy, Default)]
pub(super) struct Overlap {
    pub(super) output: usize,
    pub(super) reference: usize,
    pub(super) shared: usize,
}

impl Overlap {
    pub(super) fn add<T: Eq + Hash>(&mut self, output: &[T], reference: &[T], length: usize) {
        let mut unmatched = HashMap::<_, usize>::new();
        for ngram in reference.windows(length) {
            self.reference += 1;
            *unmatched.entry(ngram).or_default() += 1;
        }
        for ngram in output.windows(length) {
            self.output += 1;
            if let Some(left @ 1..) = unmatched.get_mut(ngram) {
                *left -= 1;
                self.shared += 1;
            }
        }
    }
}

/// Python's idea of a space, which takes in four ASCII separators that Rust's does not.
pub(super) fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}
