//! Cutting a packed batch's sequences into chunks, in the order in which a scan over all of them needs those.
//!
//! As in PyTorch's `PackedSequence`, the sequences are sorted from the longest, and step `i` has chunk `i` of each
//! sequence that is long enough. So the sequences that go on are always the first of the step before.

use std::cmp::Reverse;

use crate::ops::{compiles_shapes, padded_size};
use crate::{DType, Device, Result, Tensor};

const MAX_CHUNK_SIZE: usize = 64;

/// A slot is a place in a chunk.
pub(super) struct ChunkLayout {
    /// A power of two.
    pub(super) chunk_size: usize,
    /// The number of chunks in each step.
    pub(super) batch_sizes: Vec<usize>,
    /// The sequences from the longest, with the last repeated for any filler in the first step.
    sorted_sequences: Vec<usize>,
    token_of_slot: Tensor,
    /// `[chunks, 1, chunk_size, 1]`: the slots after a sequence's end.
    is_empty_slot: Tensor,
    slot_of_row: Tensor,
    /// `[rows, 1, 1]`, if there are rows beyond the sequences.
    is_padding_row: Option<Tensor>,
    num_sequences: usize,
    device: Device,
}

impl ChunkLayout {
    pub(super) fn new(seq_lens: &[usize], rows: usize, device: Device) -> Result<Self> {
        let mut starts = Vec::new();
        let mut tokens = 0;
        for length in seq_lens {
            starts.push(tokens);
            tokens += length;
        }
        let mut sorted_sequences: Vec<_> = (0..seq_lens.len()).collect();
        sorted_sequences.sort_by_key(|&sequence| Reverse(seq_lens[sequence]));
        let longest = padded_size(seq_lens[sorted_sequences[0]], device);
        let chunk_size = longest.next_power_of_two().min(MAX_CHUNK_SIZE);
        let steps = longest.div_ceil(chunk_size);
        // A device that compiles each shape gets a rectangle, so that no shape depends on the mix of lengths.
        let batch_sizes: Vec<_> = if compiles_shapes(device) {
            vec![seq_lens.len().next_power_of_two(); steps]
        } else {
            (0..steps).map(|step| seq_lens.iter().filter(|length| **length > step * chunk_size).count()).collect()
        };
        sorted_sequences.resize(batch_sizes[0], sorted_sequences[seq_lens.len() - 1]);

        let mut token_of_slot = Vec::new();
        let mut is_empty_slot = Vec::new();
        let mut slot_of_row = vec![0_i64; rows];
        for (step, &batch_size) in batch_sizes.iter().enumerate() {
            for (rank, &sequence) in sorted_sequences[..batch_size].iter().enumerate() {
                for position in step * chunk_size..(step + 1) * chunk_size {
                    // An empty slot reads its own sequence's last token, so that not even a NaN crosses to another.
                    let token = starts[sequence] + position.min(seq_lens[sequence] - 1);
                    let is_empty = rank >= seq_lens.len() || position >= seq_lens[sequence];
                    if !is_empty {
                        slot_of_row[token] = token_of_slot.len() as i64;
                    }
                    token_of_slot.push(token as i64);
                    is_empty_slot.push(u8::from(is_empty));
                }
            }
        }
        let is_padding_row = if tokens < rows {
            let is_padding: Vec<_> = (0..rows).map(|row| u8::from(row >= tokens)).collect();
            Some(Tensor::from_bytes(&is_padding, &[rows, 1, 1], DType::BOOL, device)?)
        } else {
            None
        };
        let chunks = token_of_slot.len() / chunk_size;
        Ok(Self {
            chunk_size,
            batch_sizes,
            sorted_sequences,
            token_of_slot: Tensor::from_slice(&token_of_slot, &[token_of_slot.len()], device)?,
            is_empty_slot: Tensor::from_bytes(&is_empty_slot, &[chunks, 1, chunk_size, 1], DType::BOOL, device)?,
            slot_of_row: Tensor::from_slice(&slot_of_row, &[rows], device)?,
            is_padding_row,
            num_sequences: seq_lens.len(),
            device,
        })
    }

    pub(super) fn num_slots(&self) -> usize {
        self.token_of_slot.numel()
    }

    /// From `[rows, heads, features]` to `[chunks, heads, chunk_size, features]` in 32 bits.
    pub(super) fn split(&self, packed: &Tensor) -> Result<Tensor> {
        let chunks = self.num_slots() / self.chunk_size;
        let slots = packed.index_select(0, &self.token_of_slot)?.unflatten(0, &[chunks, self.chunk_size])?;
        slots.transpose(1, 2)?.contiguous()?.to_dtype(DType::F32)
    }

    /// As [`Self::split`] for `[rows, heads]`, with zeros in the empty slots.
    pub(super) fn split_gate(&self, packed: &Tensor) -> Result<Tensor> {
        self.split(&packed.unsqueeze(2)?)?.masked_fill(&self.is_empty_slot, 0.0)
    }

    /// The reverse of [`Self::split`], with zeros in the rows of padding.
    pub(super) fn join(&self, chunks: &Tensor) -> Result<Tensor> {
        let packed = chunks.transpose(1, 2)?.flatten(0, 1)?.index_select(0, &self.slot_of_row)?;
        match &self.is_padding_row {
            Some(is_padding) => packed.masked_fill(is_padding, 0.0),
            None => Ok(packed),
        }
    }

    /// From a state for each sequence to one for each chunk of the first step.
    pub(super) fn sort(&self, states: &Tensor) -> Result<Tensor> {
        let sequences: Vec<_> = self.sorted_sequences.iter().map(|sequence| *sequence as i64).collect();
        states.index_select(0, &Tensor::from_slice(&sequences, &[sequences.len()], self.device)?)
    }

    /// The reverse of [`Self::sort`].
    pub(super) fn unsort(&self, states: &Tensor) -> Result<Tensor> {
        let mut ranks = vec![0_i64; self.num_sequences];
        for (rank, &sequence) in self.sorted_sequences[..self.num_sequences].iter().enumerate() {
            ranks[sequence] = rank as i64;
        }
        states.index_select(0, &Tensor::from_slice(&ranks, &[ranks.len()], self.device)?)
    }
}
