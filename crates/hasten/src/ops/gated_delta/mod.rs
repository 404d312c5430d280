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

mod chunked;
mod layout;

use hasten_torch::{operator, without_autocast};

use self::layout::ChunkLayout;
use super::graph::recomputed;
use crate::{DType, Result, Tensor, bug, kernels};

/// Added to the squared length of a query or a key, as in transformers.
pub(crate) const NORM_EPSILON: f64 = 1e-6;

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
    let layout = ChunkLayout::new(seq_lens, inputs.value.shape()[0], device)?;
    if wants_final_state {
        return without_autocast(device, || chunked::run(inputs, &layout, initial_state.as_ref(), true));
    }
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
