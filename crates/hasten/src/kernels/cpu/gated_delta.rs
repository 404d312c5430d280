//! The gated delta rule by the CPU's kernel, which keeps only its inputs for backward.

#![expect(clippy::similar_names, reason = "`num_k_heads` and `num_v_heads` are transformers' names")]

use hasten_kernels::{self as kernels, GatedDeltaGradients, Matrix};

use super::operand::{Operand, empty_like, run, takes};
use crate::kernels::{Form, admit};
use crate::ops::GatedDelta;
use crate::ops::gated_delta::NORM_EPSILON;
use crate::ops::graph::{SavedTensors, with_backward};
use crate::{DType, Device, Result, Tensor};

/// All that the kernel needs but the tensors.
struct GatedDeltaCall {
    seq_lens: Vec<usize>,
    num_k_heads: usize,
    num_v_heads: usize,
}

/// The five inputs, and the initial state.
fn operands(inputs: &GatedDelta, initial_state: Option<&Tensor>) -> Result<[Operand; 6]> {
    Ok([
        Operand::rows_of(inputs.query, 2)?,
        Operand::rows_of(inputs.key, 2)?,
        Operand::rows_of(inputs.value, 2)?,
        Operand::rows(inputs.log_decay)?,
        Operand::rows(inputs.beta)?,
        Operand::optional(initial_state)?,
    ])
}

impl GatedDeltaCall {
    /// Calls `body` with the kernel on what [`operands`] gave.
    fn with_kernel(&self, inputs: &[Matrix; 6], body: impl FnOnce(kernels::GatedDelta)) {
        let [queries, keys, values, log_decays, betas, initial_states] = *inputs;
        let initial_states = initial_states.to_floats();
        body(kernels::GatedDelta {
            queries,
            keys,
            values,
            log_decays: &log_decays.to_floats(),
            betas: &betas.to_floats(),
            num_k_heads: self.num_k_heads,
            num_v_heads: self.num_v_heads,
            seq_lens: &self.seq_lens,
            initial_states: if initial_states.is_empty() { None } else { Some(&initial_states) },
            epsilon: NORM_EPSILON as f32,
        });
    }

    fn backward(
        &self,
        inputs: &GatedDelta,
        initial_state: Option<&Tensor>,
        grad_output: &Tensor,
    ) -> Result<Vec<Option<Tensor>>> {
        let [tokens, _, k_dim] = inputs.key.dims()?;
        let group_size = self.num_v_heads / self.num_k_heads;
        // The kernel gives the queries and keys a gradient for each value head. Those of a group are summed in fp32.
        let per_value_head = |input: &Tensor| {
            let dtype = if group_size > 1 { DType::F32 } else { input.dtype() };
            Tensor::empty(&[tokens, self.num_v_heads, k_dim], dtype, Device::CPU)
        };
        let mut gradients = [
            per_value_head(inputs.query)?,
            per_value_head(inputs.key)?,
            empty_like(inputs.value)?,
            empty_like(inputs.log_decay)?,
            empty_like(inputs.beta)?,
        ];
        let [outputs @ .., _] = operands(&GatedDelta::from_tensors(&gradients), None)?;
        let [query, key, value, log_decay, beta, state] = &operands(inputs, initial_state)?;
        run(
            [query, key, value, log_decay, beta, state, &Operand::rows_of(grad_output, 2)?],
            outputs.each_ref(),
            |threads, [inputs @ .., grad_output], [queries, keys, values, log_decays, betas]| {
                let gradients = GatedDeltaGradients { queries, keys, values, log_decays, betas };
                self.with_kernel(&inputs, |kernel| kernel.backward(threads, grad_output, gradients));
            },
        )?;
        if group_size > 1 {
            for gradient in &mut gradients[..2] {
                *gradient = gradient.unflatten(1, &[self.num_k_heads, group_size])?.sum_over(&[2], false)?;
            }
        }
        Ok(gradients.into_iter().map(Some).collect())
    }
}

pub(super) fn gated_delta_rule(
    inputs: &GatedDelta,
    seq_lens: &[usize],
    initial_state: Option<&Tensor>,
    wants_final_state: bool,
) -> Result<Option<(Tensor, Option<Tensor>)>> {
    let [rows, num_k_heads, k_dim] = inputs.key.dims()?;
    let [_, num_v_heads, v_dim] = inputs.value.dims()?;
    // A CPU's tokens are not padded.
    let fits = takes(inputs.tensors().into_iter().chain(initial_state)) && seq_lens.iter().sum::<usize>() == rows;
    if !fits || !admit(Form::GatedDelta, Device::CPU, inputs.value.dtype())? {
        return Ok(None);
    }
    let call = GatedDeltaCall { seq_lens: seq_lens.to_vec(), num_k_heads, num_v_heads };
    let output = empty_like(inputs.value)?;
    let final_state = if wants_final_state {
        Some(Tensor::empty(&[seq_lens.len(), num_v_heads, k_dim, v_dim], DType::F32, Device::CPU)?)
    } else {
        None
    };
    run(
        operands(inputs, initial_state)?.each_ref(),
        [&Operand::rows_of(&output, 2)?, &Operand::optional(final_state.as_ref())?],
        |threads, inputs, [output, final_states]| {
            let final_states = wants_final_state.then_some(final_states);
            call.with_kernel(&inputs, |kernel| kernel.forward(threads, output, final_states));
        },
    )?;

    let saved_state = SavedTensors::new(initial_state);
    let initial_state = initial_state.cloned();
    let output = with_backward(&inputs.tensors(), output, inputs.tensors(), move |saved, grad_output| {
        saved_state.check_unchanged()?;
        call.backward(&GatedDelta::from_tensors(&saved), initial_state.as_ref(), &grad_output)
    })?;
    Ok(Some((output, final_state)))
}
