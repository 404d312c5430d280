//! The cached keys and values of the layers that have one kind of attention.
//!
//! With a sliding window they are a ring, where each token takes the place of the one that has left the window. A key
//! carries its position in its rotation, so their order does not matter.

use std::collections::BTreeMap;

use hasten::ops::{MaskType, padded_size, store_cached};
use hasten::torch::{operator, without_autocast};
use hasten::{Device, Result, Tensor, bug};

use super::{AttentionKind, to_tensor};

/// The self-attention cache grows by this many tokens more than it needs, so that few steps copy it.
const SPARE_TOKENS: usize = 64;

/// One layer's keys and values, each `[sequences, capacity, num_kv_heads, head_dim]`.
#[derive(Clone)]
pub(crate) struct CachedKv {
    pub(super) keys: Tensor,
    pub(super) values: Tensor,
}

pub(super) struct KvBuffers {
    pub(super) kind: AttentionKind,
    pub(super) layers: BTreeMap<usize, CachedKv>,
    /// The tokens that each sequence has room for.
    capacity: usize,
}

/// Where one pass writes to the layers of one kind, and what it may read there.
pub(crate) struct CacheSlots {
    pub(crate) kind: AttentionKind,
    /// The keys that each sequence has after this pass.
    pub(super) key_lens: Vec<usize>,
    /// The keys that attention looks at: the longest sequence's, padded to the size that suits the device.
    pub(crate) key_len: usize,
    /// Where the stored tokens go, as `sequence * capacity + place`.
    slot_mapping: Vec<usize>,
    /// `slot_mapping` on the device. `None` if this pass adds no token.
    slot_tensor: Option<Tensor>,
    /// The rows of the batch that are stored, if a prompt is longer than the window.
    kept_rows: Option<Tensor>,
}

impl KvBuffers {
    pub(super) fn new(kind: AttentionKind) -> Self {
        Self { kind, layers: BTreeMap::new(), capacity: 0 }
    }

    pub(super) fn slots(&mut self, past_lens: &[usize], new_lens: &[usize], device: Device) -> Result<CacheSlots> {
        let (window, spare_tokens) = match self.kind {
            AttentionKind::SelfAttention(MaskType::SlidingWindow(window)) => (window, SPARE_TOKENS),
            AttentionKind::SelfAttention(_) => (usize::MAX, SPARE_TOKENS),
            AttentionKind::CrossAttention => (usize::MAX, 0),
        };
        let key_lens: Vec<usize> = past_lens.iter().zip(new_lens).map(|(past, new)| window.min(past + new)).collect();
        let key_len = padded_size(key_lens.iter().copied().max().unwrap_or(0), device);
        if key_len > self.capacity {
            self.grow_to((key_len + spare_tokens).min(window).max(key_len))?;
        }

        let mut slot_mapping = Vec::new();
        let mut kept_rows = Vec::new();
        let mut first_row = 0;
        for (sequence, (&past_len, &new_len)) in past_lens.iter().zip(new_lens).enumerate() {
            for token in new_len.saturating_sub(window)..new_len {
                slot_mapping.push(sequence * self.capacity + (past_len + token) % window);
                kept_rows.push(first_row + token);
            }
            first_row += new_len;
        }
        Ok(CacheSlots {
            kind: self.kind,
            key_lens,
            key_len,
            slot_tensor: if slot_mapping.is_empty() { None } else { Some(to_tensor(&slot_mapping, device)?) },
            slot_mapping,
            kept_rows: if kept_rows.len() < first_row { Some(to_tensor(&kept_rows, device)?) } else { None },
        })
    }

    fn grow_to(&mut self, capacity: usize) -> Result<()> {
        let added = capacity - self.capacity;
        for tensor in self.tensors() {
            *tensor = operator!("aten::constant_pad_nd", &*tensor, [0, 0, 0, 0, 0, added])?.remove(0);
        }
        self.capacity = capacity;
        Ok(())
    }

    /// Writes a pass's tokens into a layer, which the prefill first allocates.
    pub(super) fn store(&mut self, slots: &CacheSlots, layer_idx: usize, key: &Tensor, value: &Tensor) -> Result<()> {
        let Some(slot_tensor) = &slots.slot_tensor else { bug!("the KV cache has made no room for new tokens") };
        if !self.layers.contains_key(&layer_idx) {
            let [_, num_kv_heads, head_dim] = value.dims()?;
            let zeros = || {
                Tensor::full(
                    &[slots.key_lens.len(), self.capacity, num_kv_heads, head_dim],
                    0.0,
                    value.dtype(),
                    value.device(),
                )
            };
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

    pub(super) fn tensors(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.layers.values_mut().flat_map(|layer| [&mut layer.keys, &mut layer.values])
    }
}
