//! What generation keeps of the tokens that it has read (transformers' `past_key_values`). Each layer has its own kind
//! of state: all keys and values, those in a window, or a recurrent state of a fixed size.

mod attend;
mod buffers;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::rc::Rc;

use hasten::ops::MaskType;
use hasten::ops::sublayer::{FusedAttention, FusedMlp};
use hasten::torch::{operator, without_autocast};
use hasten::{Device, Result, Tensor, bug};

use self::buffers::KvBuffers;
pub(crate) use self::buffers::{CacheSlots, CachedKv, PassLengths};
use crate::batch::StepInputs;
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

/// What a cache has room for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CacheSize {
    /// The sequences that run at once.
    pub(crate) rows: usize,
    /// The tokens of each.
    pub(crate) tokens: usize,
    /// The most tokens that one can come to have.
    pub(crate) max_tokens: usize,
    /// The tokens that an encoder has read for each.
    pub(crate) encoder_tokens: usize,
}

/// The sublayers of one layer that the device runs whole in a decode step.
#[derive(Default)]
pub(crate) struct FusedSublayers {
    pub(crate) attention: Option<FusedAttention>,
    pub(crate) mlp: Option<FusedMlp>,
}

/// A decoder's cache. It is allocated once, and the running sequences have its first rows.
pub(crate) struct KvCache(RefCell<CacheState>);

struct CacheState {
    size: CacheSize,
    rows: Vec<Row>,
    /// How many prompts have been read.
    prompts: usize,
    /// The keys and values of the layers that have each kind of attention.
    buffers: Vec<KvBuffers>,
    recurrent: BTreeMap<(usize, StateKind), Tensor>,
    /// They hold their layers' tensors for one generation. Sharding and offloading swap only the memory under those.
    fused: BTreeMap<usize, Rc<OnceCell<FusedSublayers>>>,
}

#[derive(Clone, Copy)]
struct Row {
    seq_len: usize,
    /// `None` for a model with no encoder.
    encoder_seq_len: Option<usize>,
    /// The number of the prompt that it continues.
    prompt: usize,
}

impl CacheState {
    fn buffers(&mut self, kind: AttentionKind, device: Device) -> &mut KvBuffers {
        let index = self.buffers.iter().position(|buffers| buffers.kind == kind).unwrap_or_else(|| {
            self.buffers.push(KvBuffers::new(kind, self.size, device));
            self.buffers.len() - 1
        });
        &mut self.buffers[index]
    }

    fn longest(&self) -> usize {
        self.rows.iter().map(|row| row.seq_len).max().unwrap_or(0)
    }

    /// Doubles the cache if a sequence has outgrown it.
    fn make_room(&mut self, device: Device) -> Result<()> {
        if self.longest() > self.size.tokens {
            self.size.tokens = (2 * self.size.tokens).min(self.size.max_tokens).max(self.longest());
            for buffers in &mut self.buffers {
                buffers.grow_to(self.size, device)?;
            }
        }
        Ok(())
    }
}

impl KvCache {
    pub(crate) fn new(size: CacheSize) -> Self {
        let state = CacheState {
            size,
            rows: Vec::new(),
            prompts: 0,
            buffers: Vec::new(),
            recurrent: BTreeMap::new(),
            fused: BTreeMap::new(),
        };
        Self(RefCell::new(state))
    }

    pub(crate) fn size(&self) -> CacheSize {
        self.0.borrow().size
    }

    /// Takes a row for each prompt of these lengths, and gives the first of them.
    pub(crate) fn begin_prefill(
        &self,
        seq_lens: &[usize],
        encoder_seq_lens: &[usize],
        device: Device,
    ) -> Result<usize> {
        let state = &mut *self.0.borrow_mut();
        let first_row = state.rows.len();
        if first_row + seq_lens.len() > state.size.rows {
            bug!("the KV cache has no rows for {} more sequences", seq_lens.len());
        }
        for (index, &seq_len) in seq_lens.iter().enumerate() {
            state.rows.push(Row {
                seq_len,
                encoder_seq_len: encoder_seq_lens.get(index).copied(),
                prompt: state.prompts,
            });
            state.prompts += 1;
        }
        state.make_room(device)?;
        Ok(first_row)
    }

    /// Adds a token to each sequence, and gives their lengths before it.
    pub(crate) fn begin_decode(&self, device: Device) -> Result<Vec<usize>> {
        let state = &mut *self.0.borrow_mut();
        let past_lens = state.rows.iter().map(|row| row.seq_len).collect();
        for row in &mut state.rows {
            row.seq_len += 1;
        }
        state.make_room(device)?;
        Ok(past_lens)
    }

    /// Empty for a model with no encoder.
    pub(crate) fn encoder_seq_lens(&self) -> Vec<usize> {
        self.0.borrow().rows.iter().filter_map(|row| row.encoder_seq_len).collect()
    }

    /// Where a pass's keys and values go in the layers of one kind.
    pub(crate) fn slots(
        &self,
        kind: AttentionKind,
        lengths: PassLengths,
        step_inputs: Option<&StepInputs>,
        device: Device,
    ) -> Result<CacheSlots> {
        let state = &mut *self.0.borrow_mut();
        match step_inputs {
            Some(inputs) => state.buffers(kind, device).step_slots(lengths, inputs),
            None => state.buffers(kind, device).slots(lengths, device),
        }
    }

    /// Stores a layer's new keys and values.
    pub(crate) fn store(&self, slots: &CacheSlots, layer_idx: usize, key: &Tensor, value: &Tensor) -> Result<()> {
        self.0.borrow_mut().buffers(slots.kind, key.device()).store(slots, layer_idx, key, value)
    }

    pub(crate) fn layer(&self, kind: AttentionKind, layer_idx: usize) -> Result<CachedKv> {
        let state = self.0.borrow();
        let buffers = state.buffers.iter().find(|buffers| buffers.kind == kind);
        let Some(layer) = buffers.and_then(|buffers| buffers.layers.get(&layer_idx)) else {
            bug!("the KV cache has nothing of layer {layer_idx}");
        };
        Ok(layer.clone())
    }

    /// Where a layer keeps its fused sublayers from one decode step to the next.
    pub(crate) fn fused_sublayers(&self, layer_idx: usize) -> Rc<OnceCell<FusedSublayers>> {
        Rc::clone(self.0.borrow_mut().fused.entry(layer_idx).or_default())
    }

    /// The state of the first `rows` sequences.
    pub(crate) fn recurrent_state(&self, layer_idx: usize, kind: StateKind, rows: usize) -> Result<Tensor> {
        let Some(state) = self.0.borrow().recurrent.get(&(layer_idx, kind)).cloned() else {
            bug!("the cache has no state of layer {layer_idx}");
        };
        state.narrow(0, 0, rows)
    }

    /// Writes the state of the sequences from `first_row` on.
    pub(crate) fn set_recurrent_state(
        &self,
        layer_idx: usize,
        kind: StateKind,
        first_row: usize,
        new: &Tensor,
    ) -> Result<()> {
        let state = &mut *self.0.borrow_mut();
        let mut shape = new.shape();
        let rows = std::mem::replace(&mut shape[0], state.size.rows);
        let all = match state.recurrent.entry((layer_idx, kind)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Tensor::full(&shape, 0.0, new.dtype(), new.device())?),
        };
        all.narrow(0, first_row, rows)?.copy_(new)
    }

    /// Keeps only these rows, in this order, as transformers' `reorder_cache` does. A row may be taken twice.
    ///
    /// Only the rows that move are copied.
    pub(crate) fn reorder(&self, kept: &[usize], device: Device) -> Result<()> {
        let state = &mut *self.0.borrow_mut();
        let before = std::mem::take(&mut state.rows);
        state.rows = kept.iter().map(|&row| before[row]).collect();
        let moves: Vec<(usize, usize)> = kept.iter().copied().enumerate().filter(|(to, from)| to != from).collect();
        if moves.is_empty() {
            return Ok(());
        }

        let mut tensors: Vec<Tensor> = state.recurrent.values().cloned().collect();
        for buffers in &state.buffers {
            if buffers.kind == AttentionKind::CrossAttention {
                // The beams of one prompt all have the same encoder's keys.
                let is_new =
                    |&&(to, from): &&(usize, usize)| before.get(to).is_none_or(|row| row.prompt != before[from].prompt);
                let moves: Vec<_> = moves.iter().filter(is_new).copied().collect();
                move_rows(&buffers.filled_parts(state.size.encoder_tokens)?, &moves, device)?;
            } else {
                tensors.extend(buffers.filled_parts(state.longest())?);
            }
        }
        move_rows(&tensors, &moves, device)
    }

    /// Leaves one sequence, which is one token long, so that decoding can go on for ever. What it gives means nothing.
    pub(crate) fn crop_to_first_token(&self) {
        let state = &mut *self.0.borrow_mut();
        let encoder_seq_len = (state.size.encoder_tokens > 0).then_some(1);
        state.rows = vec![Row { seq_len: 1, encoder_seq_len, prompt: 0 }];
    }
}

/// Each move is to a row, and from one. All are read before any is written.
fn move_rows(tensors: &[Tensor], moves: &[(usize, usize)], device: Device) -> Result<()> {
    if moves.is_empty() {
        return Ok(());
    }
    let (destinations, sources): (Vec<usize>, Vec<usize>) = moves.iter().copied().unzip();
    let destinations = to_tensor(&destinations, device)?;
    let sources = to_tensor(&sources, device)?;
    for tensor in tensors {
        // Under a device map, a layer's cache is on that layer's device.
        let near = |rows: &Tensor| rows.to(tensor.device(), rows.dtype());
        let contents = tensor.index_select(0, &near(&sources)?)?;
        without_autocast(tensor.device(), || {
            operator!("aten::index_copy_", tensor, 0_i64, near(&destinations)?, contents)
        })?;
    }
    Ok(())
}

fn to_tensor(indices: &[usize], device: Device) -> Result<Tensor> {
    let indices: Vec<i64> = indices.iter().map(|&index| index as i64).collect();
    index_tensor(&indices, device)
}
