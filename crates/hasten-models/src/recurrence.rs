//! Convolutions and recurrences over a packed batch. Each starts afresh at every sequence, so that examples never leak.
//!
//! As with attention, a layer does not know whether its state goes to or comes from a cache.

use std::rc::Rc;

use hasten::ops::{Activation, GatedDelta, causal_conv1d, gated_delta_rule};
use hasten::torch::{operator, without_autocast};
use hasten::{DType, Result, Tensor, bug};

use crate::batch::Phase;
use crate::indices::index_tensor;
use crate::kv_cache::StateKind;
use crate::shared_prefixes::{SharedPrefixes, on_whole_sequences};

/// Where a batch's sequences start and end.
pub(crate) struct Recurrence {
    pub(crate) seq_lens: Vec<usize>,
    pub(crate) shared: Option<Rc<SharedPrefixes>>,
    pub(crate) phase: Phase,
}

impl Recurrence {
    /// As [`causal_conv1d`].
    pub(crate) fn conv1d(
        &self,
        layer_idx: usize,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        activation: Option<Activation>,
    ) -> Result<Tensor> {
        let [_, kernel_size] = weight.dims()?;
        match &self.phase {
            Phase::Training => on_whole_sequences(self.shared.as_deref(), [input], |[input]| {
                causal_conv1d(input, weight, bias, &self.seq_lens, activation)
            }),
            Phase::Prefill { kv_cache, first_row } => {
                let last_inputs = self.last_inputs(input, kernel_size)?;
                kv_cache.set_recurrent_state(layer_idx, StateKind::Conv, *first_row, &last_inputs)?;
                causal_conv1d(input, weight, bias, &self.seq_lens, activation)
            }
            Phase::Decode(cache) => {
                let last_inputs = cache.recurrent_state(layer_idx, StateKind::Conv, self.seq_lens.len())?;
                let earlier = last_inputs.narrow(1, 1, kernel_size - 1)?;
                let newest = input.narrow(0, 0, self.seq_lens.len())?.unsqueeze(1)?;
                let window = Tensor::cat(&[earlier, newest], 1)?;
                let output = without_autocast(input.device(), || convolve_window(&window, weight, bias, activation))?;
                cache.set_recurrent_state(layer_idx, StateKind::Conv, 0, &window)?;
                let padding = input.shape()[0] - self.seq_lens.len();
                Ok(operator!("aten::constant_pad_nd", output, [0, 0, 0, padding])?.remove(0))
            }
        }
    }

    /// Each sequence's last `count` rows, after zeros where it has fewer: `[sequences, count, channels]`.
    fn last_inputs(&self, input: &Tensor, count: usize) -> Result<Tensor> {
        let zero_row = input.shape()[0];
        let mut rows = Vec::new();
        let mut end = 0;
        for &seq_len in &self.seq_lens {
            end += seq_len;
            rows.extend((1..=count).rev().map(|back| if back <= seq_len { end - back } else { zero_row } as i64));
        }
        let with_zero_row = operator!("aten::constant_pad_nd", input, [0_i64, 0, 0, 1])?.remove(0);
        with_zero_row
            .index_select(0, &index_tensor(&rows, input.device())?)?
            .unflatten(0, &[self.seq_lens.len(), count])
    }

    /// As [`gated_delta_rule`].
    pub(crate) fn gated_delta_rule(&self, layer_idx: usize, inputs: &GatedDelta) -> Result<Tensor> {
        let (cache, first_row, initial_state) = match &self.phase {
            Phase::Training => return self.gated_delta_rule_in_training(inputs),
            Phase::Prefill { kv_cache, first_row } => (kv_cache, *first_row, None),
            Phase::Decode(cache) => {
                (cache, 0, Some(cache.recurrent_state(layer_idx, StateKind::Delta, self.seq_lens.len())?))
            }
        };
        let (output, Some(final_state)) = gated_delta_rule(inputs, &self.seq_lens, initial_state.as_ref(), true)?
        else {
            bug!("the delta rule gave no final state");
        };
        cache.set_recurrent_state(layer_idx, StateKind::Delta, first_row, &final_state)?;
        Ok(output)
    }

    fn gated_delta_rule_in_training(&self, inputs: &GatedDelta) -> Result<Tensor> {
        let tensors = [inputs.query, inputs.key, inputs.value, inputs.log_decay, inputs.beta];
        on_whole_sequences(self.shared.as_deref(), tensors, |[query, key, value, log_decay, beta]| {
            Ok(gated_delta_rule(&GatedDelta { query, key, value, log_decay, beta }, &self.seq_lens, None, false)?.0)
        })
    }
}

/// One output for each sequence, from its last inputs: `[sequences, kernel_size, channels]`.
fn convolve_window(
    window: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    activation: Option<Activation>,
) -> Result<Tensor> {
    let mut output = window.to_dtype(DType::F32)?.mul(&weight.transpose(0, 1)?)?.sum_over(&[1], false)?;
    if let Some(bias) = bias {
        output = output.add(bias)?;
    }
    if let Some(activation) = activation {
        output = activation.forward(&output)?;
    }
    output.to_dtype(window.dtype())
}
