//! The gated delta rule's plain definition, in matmuls over all chunks at once (Yang et al., 2024, "Parallelizing
//! Linear Transformers with the Delta Rule over Sequence Length").
//!
//! Within a chunk, the tokens' updates solve one triangular system. That makes a chunk an affine map of the state, so
//! the scan over the chunks is one `baddbmm` for each step.

use hasten_torch::{operator, with_grad};

use super::layout::ChunkLayout;
use super::{GatedDelta, normalize};
use crate::ops::graph::with_backward;
use crate::{DType, Device, Result, Tensor};

/// As [`gated_delta_rule`](super::gated_delta_rule), outside autocast.
pub(super) fn run(
    inputs: &GatedDelta,
    layout: &ChunkLayout,
    initial_state: Option<&Tensor>,
    wants_final_state: bool,
) -> Result<(Tensor, Option<Tensor>)> {
    let [_, _, k_dim] = inputs.key.dims()?;
    let [_, num_v_heads, v_dim] = inputs.value.dims()?;
    let device = inputs.value.device();
    let size = layout.chunk_size;

    // Each is `[chunks, num_v_heads, chunk_size, features]`. An empty slot neither decays the state nor adds to it.
    let query = normalize(&layout.split(inputs.query)?, num_v_heads)?;
    let key = normalize(&layout.split(inputs.key)?, num_v_heads)?;
    let value = layout.split(inputs.value)?;
    let beta = layout.split_gate(inputs.beta)?;
    let log_decay = operator!("aten::cumsum", layout.split_gate(inputs.log_decay)?, 2_i64)?.remove(0);

    // The decay from the chunk's start to each token, from each token to its end, and between each pair of tokens.
    let decay_from_start = log_decay.exp()?;
    let decay_to_end = log_decay.narrow(2, size - 1, 1)?.sub(&log_decay)?.exp()?;
    let is_later = mask(size, device, |row, column| column > row)?;
    let pair_decay = log_decay.sub(&log_decay.transpose(2, 3)?)?.masked_fill(&is_later, f64::NEG_INFINITY)?.exp()?;

    // What each token writes to the state is `fresh_values - state_keys state`, for the state at the chunk's start.
    let system = key.matmul(&key.transpose(2, 3)?)?.mul(&pair_decay)?.mul(&beta)?;
    let solver = unit_lower_inverse(&system)?.mul(&beta.transpose(2, 3)?)?;
    let fresh_values = solver.matmul(&value)?;
    let state_keys = solver.mul(&decay_from_start.transpose(2, 3)?)?.matmul(&key)?;

    let end_keys = key.mul(&decay_to_end)?.transpose(2, 3)?;
    let chunk_decay = decay_from_start.narrow(2, size - 1, 1)?.mul(&identity(k_dim, device)?)?;
    let transitions = chunk_decay.sub(&end_keys.matmul(&state_keys)?)?;
    let first_states = match initial_state {
        Some(states) => layout.sort(states)?,
        None => Tensor::full(&[layout.batch_sizes[0], num_v_heads, k_dim, v_dim], 0.0, DType::F32, device)?,
    };
    let Scan { start_states, final_states } =
        scan(&transitions, &end_keys.matmul(&fresh_values)?, &first_states, &layout.batch_sizes)?;

    let deltas = fresh_values.sub(&state_keys.matmul(&start_states)?)?;
    let within_chunk = query.matmul(&key.transpose(2, 3)?)?.mul(&pair_decay)?.matmul(&deltas)?;
    let output = within_chunk.addcmul(&query.matmul(&start_states)?, &decay_from_start, 1.0)?;
    let output = layout.join(&output.scale((k_dim as f64).sqrt().recip())?.to_dtype(inputs.value.dtype())?)?;
    if !wants_final_state {
        return Ok((output, None));
    }
    let final_states = Tensor::cat(&final_states, 0)?.detach()?.reshape(&first_states.shape())?;
    Ok((output, Some(layout.unsort(&final_states)?)))
}

struct Scan {
    /// The state at each chunk's start.
    start_states: Tensor,
    /// Parts that make the sorted sequences' final states when they are joined.
    final_states: Vec<Tensor>,
}

/// Runs `state = transition state + addend` through the chunks of each sequence.
fn scan(transitions: &Tensor, addends: &Tensor, first_states: &Tensor, batch_sizes: &[usize]) -> Result<Scan> {
    let [_, num_heads, _, _] = addends.dims()?;
    let matrices_per_step: Vec<_> = batch_sizes.iter().map(|batch_size| batch_size * num_heads).collect();
    let step_transitions = transitions.flatten(0, 1)?.split(&matrices_per_step, 0)?;
    let step_addends = addends.flatten(0, 1)?.split(&matrices_per_step, 0)?;

    let mut states = first_states.flatten(0, 1)?;
    let mut start_states = Vec::new();
    let mut final_states = Vec::new();
    for (step, &matrices) in matrices_per_step.iter().enumerate() {
        let ended = states.shape()[0] - matrices;
        if ended > 0 {
            final_states.push(states.narrow(0, matrices, ended)?);
            states = states.narrow(0, 0, matrices)?;
        }
        let next = operator!("aten::baddbmm", step_addends[step], step_transitions[step], states)?.remove(0);
        start_states.push(states);
        states = next;
    }
    final_states.push(states);
    final_states.reverse();
    Ok(Scan { start_states: Tensor::cat(&start_states, 0)?.reshape(&addends.shape())?, final_states })
}

/// The inverse of the identity plus the part of `matrices` below the diagonal. Their side is a power of two.
///
/// Not every device has a triangular solver. This is forward substitution by blocks: each round makes the inverses of
/// diagonal blocks of twice the size, in two matmuls.
fn unit_lower_inverse(matrices: &Tensor) -> Result<Tensor> {
    let [_, _, size, _] = matrices.dims()?;
    let device = matrices.device();
    let inverse = with_grad(false, || {
        let mut inverse = identity(size, device)?;
        for round in 0..size.ilog2() {
            let joins_blocks = |row: usize, column: usize| row > column && (row ^ column).ilog2() == round;
            let corners = matrices.masked_fill(&mask(size, device, |row, column| !joins_blocks(row, column))?, 0.0)?;
            inverse = inverse.sub(&inverse.matmul(&corners)?.matmul(&inverse)?)?;
        }
        Ok(inverse)
    })?;
    with_backward(&[matrices], inverse.clone(), [&inverse], |[inverse], grad_inverse| {
        let transposed = inverse.transpose(2, 3)?;
        let gradient = transposed.matmul(&grad_inverse)?.matmul(&transposed)?.scale(-1.0)?;
        Ok(vec![Some(operator!("aten::tril", gradient, -1_i64)?.remove(0))])
    })
}

fn identity(size: usize, device: Device) -> Result<Tensor> {
    Ok(operator!("aten::eye", size, DType::F32, (), device)?.remove(0))
}

fn mask(size: usize, device: Device, is_set: impl Fn(usize, usize) -> bool) -> Result<Tensor> {
    let flags: Vec<_> = (0..size * size).map(|index| u8::from(is_set(index / size, index % size))).collect();
    Tensor::from_bytes(&flags, &[size, size], DType::BOOL, device)
}
