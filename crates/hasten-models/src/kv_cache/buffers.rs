//! The cached keys and values of the layers that have one kind of attention.
//!
//! With a sliding window they are a ring, where each token takes the place of the one that has left the window. A key
//! carries its position in its rotation, so their order does not matter.

use std::collections::BTreeMap;

use hasten::ops::{MaskType, padded_size, store_cached};
use hasten::torch::{operator, without_autocast};
use hasten::{Device, Result, Tensor, bug};

use super::{AttentionKind, CacheSize, to_tensor};
use crate::batch::StepInputs;

/// One layer's keys and values, each `[rows, capacity, num_kv_heads, head_dim]`.
#[derive(Clone)]
pub(crate) struct CachedKv {
    pub(super) keys: Tensor,
    pub(super) values: Tensor,
}

pub(super) struct KvBuffers {
    pub(super) kind: AttentionKind,
    pub(super) layers: BTreeMap<usize, CachedKv>,
    rows: usize,
    /// The tokens that each row has room for.
    capacity: usize,
}

/// Where one pass writes to the layers of one kind, and what it may read there.
pub(crate) struct CacheSlots {
    pub(crate) kind: AttentionKind,
    /// The keys that each sequence has after this pass.
    pub(super) key_lens: Vec<usize>,
    /// The keys that attention looks at: the longest sequence's, padded to the size that suits the device.
    pub(crate) key_len: usize,
    /// Where the stored tokens go, as `row * capacity + place`.
    pub(super) slot_mapping: Vec<usize>,
    /// `slot_mapping` on the device. `None` if this pass adds no token.
    slot_tensor: Option<Tensor>,
    /// The rows of the batch that are stored, if a prompt is longer than the window.
    kept_rows: Option<Tensor>,
}

/// The sequences of one pass, which have the cache's rows from `first_row` on.
#[derive(Clone, Copy)]
pub(crate) struct PassLengths<'a> {
    pub(crate) first_row: usize,
    pub(crate) past_lens: &'a [usize],
    pub(crate) new_lens: &'a [usize],
}

impl KvBuffers {
    pub(super) fn new(kind: AttentionKind, size: CacheSize, device: Device) -> Self {
        Self { kind, layers: BTreeMap::new(), rows: size.rows, capacity: capacity_for(kind, size, device) }
    }

    pub(super) fn slots(&self, lengths: PassLengths, device: Device) -> Result<CacheSlots> {
        let mut slots = self.slots_on_host(lengths, device);
        if !slots.slot_mapping.is_empty() {
            slots.slot_tensor = Some(to_tensor(&slots.slot_mapping, device)?);
        }
        let window = self.kind.window();
        if lengths.new_lens.iter().any(|new_len| *new_len > window) {
            let mut kept_rows = Vec::new();
            let mut end = 0;
            for &new_len in lengths.new_lens {
                end += new_len;
                kept_rows.extend(end - new_len.min(window)..end);
            }
            slots.kept_rows = Some(to_tensor(&kept_rows, device)?);
        }
        Ok(slots)
    }

    /// As [`Self::slots`], for a decode step that may be replayed. The device works them out from the positions.
    pub(super) fn step_slots(&self, lengths: PassLengths, inputs: &StepInputs) -> Result<CacheSlots> {
        let positions = inputs.positions()?;
        let device = positions.device();
        let row_starts =
            operator!("aten::mul.Scalar", Tensor::arange(positions.numel(), device)?, self.capacity)?.remove(0);
        // Only a ring is ever shorter than its sequence.
        let places = operator!("aten::remainder.Scalar", positions, self.capacity)?.remove(0);
        Ok(CacheSlots {
            key_len: inputs.key_len.min(self.capacity),
            slot_tensor: Some(row_starts.add(&places)?),
            ..self.slots_on_host(lengths, device)
        })
    }

    fn slots_on_host(&self, PassLengths { first_row, past_lens, new_lens }: PassLengths, device: Device) -> CacheSlots {
        let window = self.kind.window();
        let key_lens: Vec<usize> = past_lens.iter().zip(new_lens).map(|(past, new)| window.min(past + new)).collect();
        let key_len = padded_size(key_lens.iter().copied().max().unwrap_or(0), device);
        let mut slot_mapping = Vec::new();
        for (row, (&past_len, &new_len)) in (first_row..).zip(past_lens.iter().zip(new_lens)) {
            for token in new_len.saturating_sub(window)..new_len {
                slot_mapping.push(row * self.capacity + (past_len + token) % window);
            }
        }
        CacheSlots { kind: self.kind, key_lens, key_len, slot_mapping, slot_tensor: None, kept_rows: None }
    }

    pub(super) fn grow_to(&mut self, size: CacheSize, device: Device) -> Result<()> {
        let added = capacity_for(self.kind, size, device) - self.capacity;
        if added > 0 {
            for tensor in self.layers.values_mut().flat_map(|layer| [&mut layer.keys, &mut layer.values]) {
                *tensor = operator!("aten::constant_pad_nd", &*tensor, [0, 0, 0, 0, 0, added])?.remove(0);
            }
            self.capacity += added;
        }
        Ok(())
    }

    /// Writes a pass's tokens into a layer, which the first prefill allocates.
    pub(super) fn store(&mut self, slots: &CacheSlots, layer_idx: usize, key: &Tensor, value: &Tensor) -> Result<()> {
        let Some(slot_tensor) = &slots.slot_tensor else { bug!("the KV cache has made no room for new tokens") };
        if !self.layers.contains_key(&layer_idx) {
            let [_, num_kv_heads, head_dim] = value.dims()?;
            let shape = [self.rows, self.capacity, num_kv_heads, head_dim];
            // A mask hides the places that hold no key, but would not hide a NaN there.
            let zeros = || Tensor::full(&shape, 0.0, value.dtype(), value.device());
            self.layers.insert(layer_idx, CachedKv { keys: zeros()?, values: zeros()? });
        }
        let layer = &self.layers[&layer_idx];
        for (cached, new) in [(&layer.keys, key), (&layer.values, value)] {
            let new = match &slots.kept_rows {
                Some(rows) => &new.index_select(0, rows)?,
                None => new,
            };
            let is_stored_by_kernel = store_cached(cached, &slots.slot_mapping, new)?;
            if !is_stored_by_kernel {
                let new = new.narrow(0, 0, slot_tensor.numel())?.to_dtype(cached.dtype())?;
                without_autocast(new.device(), || {
                    operator!("aten::index_copy_", cached.flatten(0, 1)?, 0_i64, slot_tensor, new)
                })?;
            }
        }
        Ok(())
    }

    /// Each layer's keys and values, as far as sequences of at most this length have filled them.
    pub(super) fn filled_parts(&self, longest: usize) -> Result<Vec<Tensor>> {
        let tensors = self.layers.values().flat_map(|layer| [&layer.keys, &layer.values]);
        tensors.map(|tensor| tensor.narrow(1, 0, padded_size(longest, tensor.device()).min(self.capacity))).collect()
    }
}

fn capacity_for(kind: AttentionKind, size: CacheSize, device: Device) -> usize {
    let tokens = if kind == AttentionKind::CrossAttention { size.encoder_tokens } else { size.tokens };
    padded_size(tokens.min(kind.window()), device)
}

impl AttentionKind {
    /// The most keys that a sequence keeps.
    fn window(self) -> usize {
        if let Self::SelfAttention(MaskType::SlidingWindow(window)) = self { window } else { usize::MAX }
    }
}
