//! What generation keeps of the tokens that it has read (transformers' `past_key_values`). Each layer has its own kind
//! of state: all keys and values, those in a window, or a recurrent state of a fixed size.

mod attend;
mod buffers;

use std::cell::RefCell;
use std::collections::BTreeMap;

use hasten::ops::MaskType;
use hasten::{Device, Result, Tensor, bug};

use self::buffers::KvBuffers;
pub(crate) use self::buffers::{CacheSlots, CachedKv};
use crate::indices::index_tensor;

/// Whose keys a layer's queries attend to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AttentionKind {
    /// The keys of the query's own sequence.
    SelfAttention(MaskType),
    /// All the keys of the encoder's output for that sequence.
    CrossAttention,
}

/// The parts of a recurrent layer's state. Each has a row for every sequence.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StateKind {
    /// A convolution's last inputs.
    Conv,
    /// The delta rule's memory.
    Delta,
}

/// A decoder's cache, with one row for each sequence that is being generated.
#[derive(Default)]
pub(crate) struct KvCache(RefCell<CacheState>);

#[derive(Default)]
struct CacheState {
    seq_lens: Vec<usize>,
    /// Empty for a model with no encoder.
    encoder_seq_lens: Vec<usize>,
    /// For each sequence, the prompt that it continues.
    prompts: Vec<usize>,
    /// The keys and values of the layers that have each kind of attention.
    buffers: Vec<KvBuffers>,
    recurrent: BTreeMap<(usize, StateKind), Tensor>,
}

impl CacheState {
    fn buffers(&mut self, kind: AttentionKind) -> &mut KvBuffers {
        let index = self.buffers.iter().position(|buffers| buffers.kind == kind).unwrap_or_else(|| {
            self.buffers.push(KvBuffers::new(kind));
            self.buffers.len() - 1
        });
        &mut self.buffers[index]
    }
}

impl KvCache {
    /// Empties the cache, for a prefill of these lengths.
    pub(crate) fn begin_prefill(&self, seq_lens: &[usize], encoder_seq_lens: &[usize]) {
        self.0.replace(CacheState {
            seq_lens: seq_lens.to_vec(),
            encoder_seq_lens: encoder_seq_lens.to_vec(),
            prompts: (0..seq_lens.len()).collect(),
            ..CacheState::default()
        });
    }

    /// Adds a token to each sequence, and gives their lengths before it.
    pub(crate) fn begin_decode(&self) -> Vec<usize> {
        let seq_lens = &mut self.0.borrow_mut().seq_lens;
        let past_lens = seq_lens.clone();
        for seq_len in seq_lens {
            *seq_len += 1;
        }
        past_lens
    }

    pub(crate) fn encoder_seq_lens(&self) -> Vec<usize> {
        self.0.borrow().encoder_seq_lens.clone()
    }

    /// Makes room for a pass in the layers of one kind, and says where its keys and values go.
    pub(crate) fn slots(
        &self,
        kind: AttentionKind,
        past_lens: &[usize],
        new_lens: &[usize],
        device: Device,
    ) -> Result<CacheSlots> {
        self.0.borrow_mut().buffers(kind).slots(past_lens, new_lens, device)
    }

    /// Stores a layer's new keys and values.
    pub(crate) fn store(&self, slots: &CacheSlots, layer_idx: usize, key: &Tensor, value: &Tensor) -> Result<()> {
        self.0.borrow_mut().buffers(slots.kind).store(slots, layer_idx, key, value)
    }

    pub(crate) fn layer(&self, kind: AttentionKind, layer_idx: usize) -> Result<CachedKv> {
        let Some(layer) = self.0.borrow_mut().buffers(kind).layers.get(&layer_idx).cloned() else {
            bug!("the KV cache has nothing of layer {layer_idx}");
        };
        Ok(layer)
    }

    pub(crate) fn recurrent_state(&self, layer_idx: usize, kind: StateKind) -> Result<Tensor> {
        let Some(state) = self.0.borrow().recurrent.get(&(layer_idx, kind)).cloned() else {
            bug!("the cache has no state of layer {layer_idx}");
        };
        Ok(state)
    }

    pub(crate) fn set_recurrent_state(&self, layer_idx: usize, kind: StateKind, state: Tensor) {
        self.0.borrow_mut().recurrent.insert((layer_idx, kind), state);
    }

    /// Keeps only these rows, in this order, as transformers' `reorder_cache` does. A row may be taken twice.
    pub(crate) fn reorder(&self, rows: &[usize], device: Device) -> Result<()> {
        let state = &mut *self.0.borrow_mut();
        if rows.iter().copied().eq(0..state.seq_lens.len()) {
            return Ok(());
        }
        let gather = |values: &[usize]| -> Vec<usize> { rows.iter().map(|&row| values[row]).collect() };
        // The beams of one prompt all have the same encoder's keys.
        let has_same_prompts = gather(&state.prompts) == state.prompts;
        state.seq_lens = gather(&state.seq_lens);
        state.prompts = gather(&state.prompts);
        if !state.encoder_seq_lens.is_empty() {
            state.encoder_seq_lens = gather(&state.encoder_seq_lens);
        }

        let rows = to_tensor(rows, device)?;
        let moved = state
            .buffers
            .iter_mut()
            .filter(|buffers| buffers.kind != AttentionKind::CrossAttention || !has_same_prompts);
        for tensor in moved.flat_map(KvBuffers::tensors).chain(state.recurrent.values_mut()) {
            // Under a device map, a layer's cache is on that layer's device.
            *tensor = tensor.index_select(0, &rows.to(tensor.device(), rows.dtype())?)?;
        }
        Ok(())
    }

    /// Makes every sequence one token long, so that decoding can go on for ever. What it then gives means nothing.
    pub(crate) fn crop_to_first_token(&self) {
        self.0.borrow_mut().seq_lens.fill(1);
    }
}

fn to_tensor(indices: &[usize], device: Device) -> Result<Tensor> {
    let indices: Vec<i64> = indices.iter().map(|&index| index as i64).collect();
    index_tensor(&indices, device)
}
