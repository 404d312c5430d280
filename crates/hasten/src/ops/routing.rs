//! Sending each token to its experts and back, for a mixture of experts.
//!
//! Each choice of an expert by a token is a slot. The slots are sorted by expert, so that an expert's rows lie side by
//! side for one grouped matmul (Gale et al., 2022, "MegaBlocks"). No token is dropped.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use hasten_torch::{operator, without_autocast};

use super::graph::with_backward;
use super::{compiles_shapes, padded_size};
use crate::{DType, Result, Tensor};

/// Which experts each token goes to, in one layer. A clone is cheap.
#[derive(Clone)]
pub struct Routing(Rc<Slots>);

struct Slots {
    top_k: usize,
    /// For each slot, its choice, as `token * top_k + rank`.
    choice_of_slot: Tensor,
    token_of_slot: Tensor,
    expert_of_slot: Tensor,
    slot_of_choice: Tensor,
    /// Where each expert's slots end, in 32 bits.
    ends: Tensor,
    /// `ends` on the host, once a loop over the experts has needed it.
    host_ends: OnceCell<Vec<usize>>,
}

impl Routing {
    /// From the experts that each token has chosen: `[tokens, top_k]`.
    pub fn new(top_k_index: &Tensor, num_experts: usize) -> Result<Self> {
        let slots = if compiles_shapes(top_k_index.device()) {
            Slots::padded(top_k_index, num_experts)?
        } else {
            Slots::sorted(top_k_index, num_experts)?
        };
        Ok(Self(Rc::new(slots)))
    }

    /// From a weight for each choice, `[tokens, top_k]`, to one for each slot, `[slots, 1]`. Padding gets zero.
    pub fn weights_by_slot(&self, top_k_weights: &Tensor) -> Result<Tensor> {
        let with_zero = operator!("aten::constant_pad_nd", top_k_weights.flatten(0, 1)?, [0_i64, 1])?.remove(0);
        with_zero.index_select(0, &self.0.choice_of_slot)?.unsqueeze(1)
    }

    /// From a row for each expert, such as its bias, to one for each slot.
    pub fn rows_by_slot(&self, table: &Tensor) -> Result<Tensor> {
        without_autocast(table.device(), || table.embedding(&self.0.expert_of_slot, None))
    }

    /// Adds up each token's slots: from `[slots, features]` to `[tokens, features]`.
    ///
    /// The rows must have been multiplied by [`Self::weights_by_slot`], which keeps gradients out of any padding.
    pub fn combine(&self, slot_rows: &Tensor) -> Result<Tensor> {
        let output = self.sum_by_token(&slot_rows.detach()?)?;
        let routing = self.clone();
        with_backward(&[slot_rows], output, [], move |[], grad_output| Ok(vec![Some(routing.dispatch(&grad_output)?)]))
    }

    /// Copies each token's row to its slots.
    pub(super) fn dispatch(&self, token_rows: &Tensor) -> Result<Tensor> {
        token_rows.index_select(0, &self.0.token_of_slot)
    }

    /// A gather and a sum. On a GPU, `index_add` would add in another order each time.
    pub(super) fn sum_by_token(&self, slot_rows: &Tensor) -> Result<Tensor> {
        let Slots { top_k, slot_of_choice, .. } = &*self.0;
        let by_choice = slot_rows.index_select(0, slot_of_choice)?;
        let by_token = by_choice.unflatten(0, &[slot_of_choice.numel() / top_k, *top_k])?;
        without_autocast(slot_rows.device(), || by_token.sum_over(&[1], false))
    }

    /// Where each expert's slots end, on the device.
    pub(crate) fn ends(&self) -> &Tensor {
        &self.0.ends
    }

    /// Each expert's slots. The first call waits for the device.
    pub(super) fn groups(&self) -> Result<Vec<Range<usize>>> {
        let ends = if let Some(ends) = self.0.host_ends.get() {
            ends
        } else {
            let ends = self.0.ends.to_vec::<i32>()?;
            self.0.host_ends.get_or_init(|| ends.into_iter().map(|end| end as usize).collect())
        };
        let starts = [0].into_iter().chain(ends.iter().copied());
        Ok(starts.zip(ends).map(|(start, end)| start..*end).collect())
    }
}

impl Slots {
    /// Sorts on the device, with no wait.
    fn sorted(top_k_index: &Tensor, num_experts: usize) -> Result<Self> {
        let [_, top_k] = top_k_index.dims()?;
        let is_stable = true;
        let mut sorted = operator!("aten::sort.stable", top_k_index.flatten(0, 1)?, is_stable)?;
        let choice_of_slot = sorted.remove(1);
        let expert_of_slot = sorted.remove(0);
        let next_experts = Tensor::arange(num_experts, top_k_index.device())?;
        let next_experts = operator!("aten::add.Scalar", next_experts, 1_i64)?.remove(0);
        let ends = operator!("aten::searchsorted.Tensor", expert_of_slot, next_experts)?.remove(0);
        Ok(Self {
            top_k,
            token_of_slot: operator!("aten::div.Scalar_mode", choice_of_slot, top_k, "floor")?.remove(0),
            slot_of_choice: operator!("aten::argsort", choice_of_slot)?.remove(0),
            choice_of_slot,
            expert_of_slot,
            ends: ends.to_dtype(DType::I32)?,
            host_ends: OnceCell::new(),
        })
    }

    /// For a device that compiles each shape: sorts on the host, and pads each expert's slots to one of a few sizes.
    fn padded(top_k_index: &Tensor, num_experts: usize) -> Result<Self> {
        let [_, top_k] = top_k_index.dims()?;
        let device = top_k_index.device();
        let experts = top_k_index.to_vec::<i64>()?;
        let no_choice = experts.len();
        let mut choices_of_expert = vec![Vec::new(); num_experts];
        for (choice, &expert) in experts.iter().enumerate() {
            choices_of_expert[expert as usize].push(choice);
        }

        let mut choice_of_slot = Vec::new();
        let mut expert_of_slot = Vec::new();
        let mut slot_of_choice = vec![0; experts.len()];
        let mut ends = Vec::new();
        for (expert, choices) in choices_of_expert.iter().enumerate() {
            let start = choice_of_slot.len();
            for &choice in choices {
                slot_of_choice[choice] = choice_of_slot.len();
                choice_of_slot.push(choice);
            }
            let end = if choices.is_empty() { start } else { start + padded_size(choices.len(), device) };
            choice_of_slot.resize(end, no_choice);
            expert_of_slot.resize(end, expert);
            ends.push(end);
        }
        let num_slots = padded_size(choice_of_slot.len(), device);
        choice_of_slot.resize(num_slots, no_choice);
        expert_of_slot.resize(num_slots, 0);
        // Padding reads a real token, so that every value stays finite.
        let token_of_slot: Vec<usize> = choice_of_slot.iter().map(|choice| (choice % no_choice) / top_k).collect();

        let upload = |indices: &[usize]| {
            let indices: Vec<i64> = indices.iter().map(|&index| index as i64).collect();
            Tensor::from_slice(&indices, &[indices.len()], device)
        };
        Ok(Self {
            top_k,
            choice_of_slot: upload(&choice_of_slot)?,
            token_of_slot: upload(&token_of_slot)?,
            expert_of_slot: upload(&expert_of_slot)?,
            slot_of_choice: upload(&slot_of_choice)?,
            ends: upload(&ends)?.to_dtype(DType::I32)?,
            host_ends: OnceCell::from(ends),
        })
    }
}
