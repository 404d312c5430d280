//! A packed batch as transformers takes it: one row for each sequence, padded on the right.
//!
//! A model's own masks, convolutions and recurrent state know nothing of boundaries within a row. With a row each, no
//! example can reach another.

use hasten::ops::padded_size;
use hasten::{Result, Tensor};

use crate::batch::PackedBatch;
use crate::indices::padded_index_tensor;

pub(super) struct Rectangle<'a> {
    batch: &'a PackedBatch,
    /// The longest sequence's length, padded to the size that suits the device.
    width: usize,
}

impl<'a> Rectangle<'a> {
    pub(super) fn of(batch: &'a PackedBatch) -> Self {
        Self { batch, width: padded_size(batch.max_seq_len(), batch.device) }
    }

    /// `input_ids` and `attention_mask`. Python puts in the padding token.
    pub(super) fn ids_and_mask(&self) -> Result<[Tensor; 2]> {
        let input_ids = self.scatter(self.batch.input_ids.iter().map(|&id| id.into()))?;
        Ok([input_ids, self.scatter(std::iter::repeat(1))?])
    }

    /// `token_type_ids`, which are 1 from each sequence's second segment on.
    pub(super) fn token_types(&self, second_starts: &[usize]) -> Result<Tensor> {
        let sequences = self.batch.seq_lens.iter().zip(second_starts);
        self.scatter(
            sequences.flat_map(|(&length, &start)| (0..length).map(move |position| (position >= start).into())),
        )
    }

    /// Where these rows of the packed batch, or else all of them, are in the flattened rectangle.
    pub(super) fn rows(&self, packed_rows: Option<&Tensor>) -> Result<Tensor> {
        let all = padded_index_tensor(self.places(), self.batch.device)?;
        match packed_rows {
            Some(packed_rows) => all.index_select(0, packed_rows),
            None => Ok(all),
        }
    }

    /// Each packed token's place in the flattened rectangle.
    fn places(&self) -> impl Iterator<Item = usize> {
        self.batch.seq_lens.iter().enumerate().flat_map(|(row, length)| row * self.width..row * self.width + length)
    }

    /// A value for each packed token, with zeros for the padding.
    fn scatter(&self, values: impl Iterator<Item = i64>) -> Result<Tensor> {
        let rows = self.batch.num_sequences();
        let mut rectangle = vec![0; rows * self.width];
        for (place, value) in self.places().zip(values) {
            rectangle[place] = value;
        }
        Tensor::from_slice(&rectangle, &[rows, self.width], self.batch.device)
    }
}
