//! What every architecture trains on.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Token ids: what the model is given, and what it learns to produce. Neither may be empty.
///
/// An encoder-decoder model encodes `source`. A causal model reads `source` and then `target` as one text, so to
/// train on all of a text, make its first token the source. For a classifier, see [`Self::labelled`].
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Example {
    /// The tokens that are given.
    pub source: Vec<u32>,
    /// The tokens that are trained.
    pub target: Vec<u32>,
    /// Stretches of `target` that are read and not trained, such as a user's later turns. They are apart and in order.
    pub untrained: Vec<Range<usize>>,
    /// What a classifier learns.
    pub label: Option<Label>,
}

/// What a classifier learns of an example.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub enum Label {
    /// The position of the example's class among the model's.
    Class(u32),
    /// A number.
    Value(f32),
    /// The positions of all the classes that a multi-label example has, in order. There may be none.
    Classes(Vec<u32>),
}

impl PartialEq for Label {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Class(left), Self::Class(right)) => left == right,
            (Self::Value(left), Self::Value(right)) => left.to_bits() == right.to_bits(),
            (Self::Classes(left), Self::Classes(right)) => left == right,
            _ => false,
        }
    }
}

impl Eq for Label {}

impl Example {
    /// An example from its two parts.
    pub fn new(source: Vec<u32>, target: Vec<u32>) -> Self {
        Self { source, target, untrained: Vec::new(), label: None }
    }

    /// A causal model's text, with whether each token is trained. `None` if none is but the first, which never can be.
    pub fn masked(ids: &[u32], is_trained: &[bool]) -> Option<Self> {
        let is_trained = &is_trained[..ids.len().min(is_trained.len())];
        let first = 1 + is_trained.iter().skip(1).position(|is_trained| *is_trained)?;
        let mut example = Self::new(ids[..first].to_vec(), ids[first..is_trained.len()].to_vec());
        let mut start = 0;
        for stretch in is_trained[first..].chunk_by(|before, after| before == after) {
            if !stretch[0] {
                example.untrained.push(start..start + stretch.len());
            }
            start += stretch.len();
        }
        Some(example)
    }

    /// An example for a classifier, which reads both parts. The second has token type 1, and may be empty.
    pub fn labelled(first: Vec<u32>, second: Vec<u32>, label: Label) -> Self {
        Self { label: Some(label), ..Self::new(first, second) }
    }

    /// The number of terms in the example's loss: its trained tokens, or for a classifier one.
    pub fn trained(&self) -> usize {
        if self.label.is_some() { 1 } else { self.trained_positions().count() }
    }

    /// The positions in `target` that are trained.
    pub fn trained_positions(&self) -> impl Iterator<Item = usize> {
        let length = self.target.len();
        let starts = [0].into_iter().chain(self.untrained.iter().map(|stretch| stretch.end));
        let ends = self.untrained.iter().map(move |stretch| stretch.start.min(length)).chain([length]);
        starts.zip(ends).flat_map(|(start, end)| start..end)
    }

    /// The tokens of both parts.
    pub fn tokens(&self) -> usize {
        self.source.len() + self.target.len()
    }

    /// The tokens of `target` that are trained, which transformers calls the labels.
    pub(crate) fn trained_tokens(&self) -> impl Iterator<Item = u32> {
        self.trained_positions().map(|position| self.target[position])
    }

    /// The target tokens that are also inputs: nothing is predicted from the last.
    pub(crate) fn target_inputs(&self) -> &[u32] {
        self.target.split_last().map_or(&[], |(_, inputs)| inputs)
    }
}
