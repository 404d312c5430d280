//! What a batch is made of.

use hasten_models::Example;

/// One of the things that `--batch-size` counts: an example, a pair of answers or a prompt.
#[derive(Clone, Debug, Default)]
pub(crate) struct Item {
    /// Its position in the data.
    pub(crate) index: usize,
    /// One sequence, or a chosen and a rejected one. A prompt is a sequence with no target.
    pub(crate) sequences: Vec<Example>,
    /// What its record says beside the tokens: a label, a rating, or a prompt's record as JSON.
    pub(crate) note: String,
    /// Where a prompt's record is in its file.
    pub(crate) place: String,

    // An objective works these out before the batch is split. Until then they are empty or 0.
    /// The reference model's log-probabilities, of each sequence or of each token.
    pub(crate) reference: Vec<f32>,
    /// A factor in its loss that depends on the rest of the batch, such as an advantage.
    pub(crate) weight: f64,
    /// What its reward is compared with.
    pub(crate) baseline: f64,
}

impl Item {
    pub(crate) fn tokens(&self) -> usize {
        self.sequences.iter().map(Example::tokens).sum()
    }

    /// One of [`Self::reference`], or 0 before those are known.
    pub(crate) fn reference_at(&self, position: usize) -> f64 {
        self.reference.get(position).map_or(0.0, |value| f64::from(*value))
    }

    pub(crate) fn trained_tokens(&self) -> usize {
        self.sequences.iter().map(Example::trained).sum()
    }
}

/// The items' sequences, end to end.
pub(crate) fn sequences_of(items: &[Item]) -> Vec<Example> {
    items.iter().flat_map(|item| item.sequences.iter().cloned()).collect()
}
