//! Sequences that begin alike, such as the two answers of a preference, with their common tokens packed once.
//!
//! In a causal model those tokens have the same hidden states in each sequence. So all that works token by token, which
//! is nearly all the arithmetic and the memory, runs on the shared rows. Attention and recurrences get whole sequences,
//! and so keep their kernels.

use hasten::{Device, Result, Tensor};

use crate::indices::padded_index_tensor;

pub(crate) struct SharedPrefixes {
    /// For each token of the whole sequences, its packed row.
    pub(crate) row_of_token: Vec<usize>,
    /// For each packed row, the first of those tokens that has it.
    pub(crate) token_of_row: Vec<usize>,
    row_of_token_tensor: Tensor,
    token_of_row_tensor: Tensor,
}

impl SharedPrefixes {
    /// Each sequence takes its first `shared_lens` tokens from the sequence before it.
    pub(crate) fn new(seq_lens: &[usize], shared_lens: &[usize], device: Device) -> Result<Self> {
        let mut row_of_token = Vec::new();
        let mut token_of_row = Vec::new();
        let mut previous_start = 0;
        for (&seq_len, &shared_len) in seq_lens.iter().zip(shared_lens) {
            let start = row_of_token.len();
            row_of_token.extend_from_within(previous_start..previous_start + shared_len);
            for token in start + shared_len..start + seq_len {
                row_of_token.push(token_of_row.len());
                token_of_row.push(token);
            }
            previous_start = start;
        }
        Ok(Self {
            row_of_token_tensor: padded_index_tensor(row_of_token.iter().copied(), device)?,
            token_of_row_tensor: padded_index_tensor(token_of_row.iter().copied(), device)?,
            row_of_token,
            token_of_row,
        })
    }
}

/// Runs `mix`, which takes and gives the rows of whole sequences, on inputs that have the packed rows.
pub(crate) fn on_whole_sequences<const N: usize>(
    shared: Option<&SharedPrefixes>,
    inputs: [&Tensor; N],
    mix: impl FnOnce([&Tensor; N]) -> Result<Tensor>,
) -> Result<Tensor> {
    let Some(shared) = shared else { return mix(inputs) };
    let whole = inputs.iter().map(|input| input.index_select(0, &shared.row_of_token_tensor));
    let whole = whole.collect::<Result<Vec<_>>>()?;
    mix(std::array::from_fn(|index| &whole[index]))?.index_select(0, &shared.token_of_row_tensor)
}
