//! The gated delta rule, a linear attention whose state is a matrix for each head (Yang et al., 2024, "Gated Delta
//! Networks: Improving Mamba2 with Delta Rule").
//!
//! For each token, with queries and keys of unit length:
//!
//! ```text
//! state = exp(log_decay) state
//! state = state + key (beta (value - keyᵀ state))ᵀ
//! output = queryᵀ state / sqrt(k_dim)
//! ```

#![expect(clippy::similar_names, reason = "`num_k_heads` and `num_v_heads` are transformers' names")]

mod chunked;
mod layout;

use std::rc::Rc;

use hasten_torch::{operator, without_autocast};

use self::layout::ChunkLayout;
use super::graph::recomputed;
use crate::{DType, Device, Result, Tensor, bug, kernels};

/// Added to the squared length of a query or a key, as in transformers.
pub(crate) const NORM_EPSILON: f64 = 1e-6;
/// About what the chunked form's backward pass holds for each element of the values.
const BYTES_PER_VALUE: usize = 120;
/// The values that the chunked form takes at once, however short memory is. They need 1 GB.
const MIN_VALUES_PER_GROUP: usize = 8 << 20;

/// The packed inputs of [`gated_delta_rule`].
#[derive(Clone, Copy, Debug)]
pub struct GatedDelta<'a> {
    /// `[tokens, num_k_heads, k_dim]`, not yet normalised. Each head serves a run of value heads.
    pub query: &'a Tensor,
    /// Shaped as the query, and not yet normalised.
    pub key: &'a Tensor,
    /// `[tokens, num_v_heads, v_dim]`.
    pub value: &'a Tensor,
    /// `[tokens, num_v_heads]`, at most zero. The paper and transformers call it `g`.
    pub log_decay: &'a Tensor,
    /// `[tokens, num_v_heads]`: how much of what the state holds for a key is replaced.
    pub beta: &'a Tensor,
}

impl<'a> GatedDelta<'a> {
    pub(crate) fn tensors(&self) -> [&'a Tensor; 5] {
        [self.query, self.key, self.value, self.log_decay, self.beta]
    }

    /// The reverse of [`Self::tensors`].
    pub(crate) fn from_tensors(tensors: &'a [Tensor]) -> Self {
        Self { query: &tensors[0], key: &tensors[1], value: &tensors[2], log_decay: &tensors[3], beta: &tensors[4] }
    }

    fn check(&self, seq_lens: &[usize], initial_state: Option<&Tensor>) -> Result<()> {
        let [rows, num_k_heads, k_dim] = self.query.dims()?;
        let [value_rows, num_v_heads, v_dim] = self.value.dims()?;
        let shapes_agree = self.key.shape() == self.query.shape()
            && value_rows == rows
            && num_v_heads.is_multiple_of(num_k_heads)
            && self.log_decay.shape() == [rows, num_v_heads]
            && self.beta.shape() == [rows, num_v_heads];
        if !shapes_agree {
            bug!("the shapes of the gated delta rule's inputs disagree: {self:?}");
        }
        if seq_lens.is_empty() || seq_lens.contains(&0) || seq_lens.iter().sum::<usize>() > rows {
            bug!("the gated delta rule got {rows} tokens for sequences of the lengths {seq_lens:?}");
        }
        let state_shape = [seq_lens.len(), num_v_heads, k_dim, v_dim];
        if let Some(state) = initial_state
            && (state.shape() != state_shape || state.dtype() != DType::F32)
        {
            bug!("the gated delta rule needs an initial state of {state_shape:?} in 32 bits, not {state:?}");
        }
        Ok(())
    }
}

/// The output, which has the value's shape and type, and if it is wanted the state at the end of each sequence.
///
/// States are `[sequences, num_v_heads, k_dim, v_dim]` in 32 bits, and carry no gradient. A sequence starts from zeros
/// unless it has an initial state, which is left as it was. The arithmetic is in 32 bits under any autocast. Rows beyond
/// the sequences are padding: they are not read, and their results are zeros.
pub fn gated_delta_rule(
    inputs: &GatedDelta,
    seq_lens: &[usize],
    initial_state: Option<&Tensor>,
    wants_final_state: bool,
) -> Result<(Tensor, Option<Tensor>)> {
    inputs.check(seq_lens, initial_state)?;
    let device = inputs.value.device();
    let initial_state = initial_state.map(Tensor::detach).transpose()?;
    if let Some(results) =
        kernels::of(device).gated_delta_rule(inputs, seq_lens, initial_state.as_ref(), wants_final_state)?
    {
        return Ok(results);
    }
    if seq_lens.iter().all(|length| *length == 1) {
        let (output, state) = without_autocast(device, || single_step(inputs, seq_lens.len(), initial_state.as_ref()))?;
        return Ok((output, wants_final_state.then_some(state)));
    }
    let layout = Rc::new(ChunkLayout::new(seq_lens, inputs.value.shape()[0], device)?);
    let max_values = max_values_per_group(inputs.value, &layout)?;
    in_groups_of_heads(inputs, &layout, initial_state.as_ref(), wants_final_state, max_values)
}

/// Each group repeats every operator call, so on an accelerator a group may fill a quarter of the free memory.
fn max_values_per_group(value: &Tensor, layout: &ChunkLayout) -> Result<usize> {
    let [_, num_v_heads, v_dim] = value.dims()?;
    if value.device() == Device::CPU || layout.num_slots() * num_v_heads * v_dim <= MIN_VALUES_PER_GROUP {
        return Ok(MIN_VALUES_PER_GROUP);
    }
    let budget = value.device().spare_memory()? as usize / 4;
    Ok((budget / BYTES_PER_VALUE).max(MIN_VALUES_PER_GROUP))
}

/// The chunked form, on as many key heads at once as have `max_values` values in their chunks, and on at least one.
fn in_groups_of_heads(
    inputs: &GatedDelta,
    layout: &Rc<ChunkLayout>,
    initial_state: Option<&Tensor>,
    wants_final_state: bool,
    max_values: usize,
) -> Result<(Tensor, Option<Tensor>)> {
    let [_, num_k_heads, _] = inputs.key.dims()?;
    let [_, num_v_heads, v_dim] = inputs.value.dims()?;
    let values_per_k_head = layout.num_slots() * num_v_heads / num_k_heads * v_dim;
    let max_k_heads = (max_values / values_per_k_head.max(1)).max(1);
    if num_k_heads <= max_k_heads {
        return run_chunked(inputs, layout, initial_state, wants_final_state);
    }
    let num_groups = (1..=num_k_heads)
        .find(|groups| num_k_heads.is_multiple_of(*groups) && num_k_heads / groups <= max_k_heads)
        .unwrap_or(num_k_heads);
    let split_heads = |tensor: &Tensor| tensor.split(&vec![tensor.shape()[1] / num_groups; num_groups], 1);
    let split_inputs = inputs.tensors().into_iter().map(split_heads).collect::<Result<Vec<_>>>()?;
    let split_states = initial_state.map(split_heads).transpose()?;

    let mut outputs = Vec::new();
    let mut final_states = Vec::new();
    for group in 0..num_groups {
        let tensors: Vec<_> = split_inputs.iter().map(|parts| parts[group].clone()).collect();
        let state = split_states.as_ref().map(|parts| &parts[group]);
        let (output, final_state) = run_chunked(&GatedDelta::from_tensors(&tensors), layout, state, wants_final_state)?;
        outputs.push(output);
        final_states.extend(final_state);
    }
    let final_state = if wants_final_state { Some(Tensor::cat(&final_states, 1)?) } else { None };
    Ok((without_autocast(inputs.value.device(), || Tensor::cat(&outputs, 1))?, final_state))
}

/// Training wants no final state, and then backward keeps only the inputs.
fn run_chunked(
    inputs: &GatedDelta,
    layout: &Rc<ChunkLayout>,
    initial_state: Option<&Tensor>,
    wants_final_state: bool,
) -> Result<(Tensor, Option<Tensor>)> {
    if wants_final_state {
        return without_autocast(inputs.value.device(), || chunked::run(inputs, layout, initial_state, true));
    }
    let layout = Rc::clone(layout);
    let initial_state = initial_state.cloned();
    let output = recomputed(&inputs.tensors(), move |tensors| {
        let (output, _) = chunked::run(&GatedDelta::from_tensors(tensors), &layout, initial_state.as_ref(), false)?;
        Ok(output)
    })?;
    Ok((output, None))
}

/// One token of each sequence, as in decoding. Gives the output and the next state.
fn single_step(inputs: &GatedDelta, sequences: usize, state: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
    let [rows, num_v_heads, _] = inputs.value.dims()?;
    let [_, _, k_dim] = inputs.key.dims()?;
    // Each is `[sequences, num_v_heads, 1, features]`.
    let unpadded = |tensor: &Tensor| tensor.narrow(0, 0, sequences)?.to_dtype(DType::F32)?.unsqueeze(2);
    let query = normalize(&unpadded(inputs.query)?, num_v_heads)?.scale((k_dim as f64).sqrt().recip())?;
    let key = normalize(&unpadded(inputs.key)?, num_v_heads)?;
    let value = unpadded(inputs.value)?;
    let beta = unpadded(inputs.beta)?.unsqueeze(3)?;
    let decay = unpadded(inputs.log_decay)?.unsqueeze(3)?.exp()?;

    let state = match state {
        Some(state) => state.mul(&decay)?,
        // Zeros that depend on the decay, so that it still gets a gradient.
        None => decay.mul(&Tensor::full(&[k_dim, value.shape()[3]], 0.0, DType::F32, value.device())?)?,
    };
    let delta = value.sub(&key.matmul(&state)?)?.mul(&beta)?;
    let state = state.addcmul(&key.transpose(2, 3)?, &delta, 1.0)?;
    let mut output = query.matmul(&state)?.flatten(2, 3)?.to_dtype(inputs.value.dtype())?;
    if sequences < rows {
        output = operator!("aten::constant_pad_nd", output, [0, 0, 0, 0, 0, rows - sequences])?.remove(0);
    }
    Ok((output, state.detach()?))
}

/// Queries or keys of `[_, num_k_heads, _, k_dim]` at unit length, with each head repeated for its value heads.
fn normalize(heads: &Tensor, num_v_heads: usize) -> Result<Tensor> {
    let squared_length = heads.square()?.sum_over(&[3], true)?.add_scalar(NORM_EPSILON)?;
    let heads = heads.mul(&operator!("aten::rsqrt", squared_length)?[0])?;
    let repeats = num_v_heads / heads.shape()[1];
    if repeats == 1 { Ok(heads) } else { heads.repeat_interleave(repeats, 1) }
}

#[cfg(test)]
mod tests {
    use hasten_torch::Generator;

    use super::*;

    #[test]
    fn groups_of_heads_agree_with_all_heads_at_once() -> Result<()> {
        let generator = Generator::new(Device::CPU, 0)?;
        let random = |shape: &[usize], low: f64, high: f64| {
            let leaf = Tensor::empty(shape, DType::F32, Device::CPU).unwrap();
            leaf.uniform_(low, high, &generator).unwrap();
            leaf.set_requires_grad(true).unwrap();
            leaf
        };
        let leaves = [
            random(&[8, 6, 3], -1.0, 1.0),
            random(&[8, 6, 3], -1.0, 1.0),
            random(&[8, 12, 2], -1.0, 1.0),
            random(&[8, 12], -0.5, 0.0),
            random(&[8, 12], 0.0, 1.0),
        ];
        let state = random(&[2, 12, 3, 2], -1.0, 1.0).detach()?;
        let layout = Rc::new(ChunkLayout::new(&[3, 5], 8, Device::CPU)?);
        let outcome = |max_values: usize, wants_final_state: bool| -> Result<Vec<f32>> {
            let inputs = GatedDelta::from_tensors(&leaves);
            let (output, final_state) =
                in_groups_of_heads(&inputs, &layout, Some(&state), wants_final_state, max_values)?;
            output.sin()?.sum()?.backward()?;
            let mut numbers = output.to_vec()?;
            for leaf in &leaves {
                numbers.extend(leaf.grad()?.unwrap().to_vec::<f32>()?);
                leaf.clear_grad()?;
            }
            if let Some(final_state) = final_state {
                numbers.extend(final_state.to_vec::<f32>()?);
            }
            Ok(numbers)
        };
        // A key head has 64 values here, so these make groups of one head and of three.
        for (max_values, wants_final_state) in [(1, false), (256, true)] {
            let found = outcome(max_values, wants_final_state)?;
            let expected = outcome(usize::MAX, wants_final_state)?;
            assert_eq!(found.len(), expected.len());
            assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5));
        }
        Ok(())
    }
}
