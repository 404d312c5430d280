//! The KV cache (`kv_cache`, or transformers' `past_key_values`): the keys and values of the tokens that generation has already read.

use std::cell::RefCell;
use std::ops::Range;

use hasten::ops::{AttentionOptions, MaskType, attend_cached, padded_size, store_cached};
use hasten::torch::{operator, without_autocast};
use hasten::{Device, Result, Tensor, bug};

use crate::indices::index_tensor;

/// The self-attention cache grows by this many tokens more than it needs, so that few steps copy it.
const SPARE_TOKENS: usize = 64;

/// Whose keys a layer's queries attend to.
#[derive(Clone, Copy)]
pub(crate) enum AttentionKind {
    /// The keys of the query's own sequence.
    SelfAttention(MaskType),
    /// All the keys of the encoder's output for that sequence.
    CrossAttention,
}

impl AttentionKind {
    fn mask_type(self) -> MaskType {
        match self {
            Self::SelfAttention(mask_type) => mask_type,
            Self::CrossAttention => MaskType::Bidirectional,
        }
    }
}

/// A decoder's cache, with one row for each sequence that is being generated.
#[derive(Default)]
pub(crate) struct KvCache {
    self_attention: RefCell<CachedLayers>,
    /// Filled once, by the prefill. It stays empty for a model with no encoder.
    cross_attention: RefCell<CachedLayers>,
}

/// One layer's keys and values, each `[sequences, capacity, num_kv_heads, head_dim]`.
#[derive(Clone)]
pub(crate) struct CachedKv {
    keys: Tensor,
    values: Tensor,
}

/// The keys and values of one kind of attention, in all layers.
#[derive(Default)]
struct CachedLayers {
    layers: Vec<CachedKv>,
    /// Layers have no index of their own: they are known by the order in which a forward pass asks for them.
    next_layer: usize,
    seq_lens: Vec<usize>,
    /// The tokens that each sequence has room for.
    capacity: usize,
    /// The keys that attention looks at: the longest sequence's, padded to the size that suits the device.
    key_len: usize,
    /// Where this pass's tokens go, as `sequence * capacity + position`.
    slot_mapping: Vec<usize>,
    /// `slot_mapping` on the device. `None` if this pass adds no token.
    slot_tensor: Option<Tensor>,
    /// For each sequence, the prompt that it continues.
    prompts: Vec<usize>,
}

impl KvCache {
    fn layers(&self, kind: AttentionKind) -> &RefCell<CachedLayers> {
        match kind {
            AttentionKind::SelfAttention(_) => &self.self_attention,
            AttentionKind::CrossAttention => &self.cross_attention,
        }
    }

    /// Makes room for a forward pass that adds `new_lens` tokens to the sequences, and gives their lengths before it.
    pub(crate) fn begin_forward(
        &self,
        new_lens: &[usize],
        encoder_lens: &[usize],
        device: Device,
    ) -> Result<Vec<usize>> {
        self.cross_attention.borrow_mut().begin_forward(encoder_lens, 0, device)?;
        self.self_attention.borrow_mut().begin_forward(new_lens, SPARE_TOKENS, device)
    }

    pub(crate) fn has_cross_attention(&self) -> bool {
        !self.cross_attention.borrow().seq_lens.is_empty()
    }

    pub(crate) fn key_len(&self, kind: AttentionKind) -> usize {
        self.layers(kind).borrow().key_len
    }

    /// Keeps only these rows, in this order, as transformers' `reorder_cache` does. A row may be taken twice.
    pub(crate) fn reorder(&self, rows: &[usize], device: Device) -> Result<()> {
        let self_attention = &mut *self.self_attention.borrow_mut();
        if !rows.iter().copied().eq(0..self_attention.seq_lens.len()) {
            self_attention.reorder_tensors(rows, device)?;
        }
        self_attention.reorder_sequences(rows);

        if self.has_cross_attention() {
            let cross_attention = &mut *self.cross_attention.borrow_mut();
            // The beams of one prompt all have the same encoder's keys.
            if gather(&cross_attention.prompts, rows) != cross_attention.prompts {
                cross_attention.reorder_tensors(rows, device)?;
            }
            cross_attention.reorder_sequences(rows);
        }
        Ok(())
    }

    /// Forgets all but each sequence's first token.
    pub(crate) fn crop_to_first_token(&self) {
        self.self_attention.borrow_mut().seq_lens.fill(1);
    }

    /// What to add to the scores of each sequence's newest token. `None` if every one of them sees every key.
    pub(crate) fn decode_mask(&self, kind: AttentionKind, device: Device) -> Result<Option<Tensor>> {
        let CachedLayers { seq_lens, key_len, .. } = &*self.layers(kind).borrow();
        let window = match kind.mask_type() {
            MaskType::SlidingWindow(window) => window,
            _ => usize::MAX,
        };
        let visible: Vec<Range<usize>> = seq_lens.iter().map(|&len| len.saturating_sub(window)..len).collect();
        if visible.iter().all(|keys| keys.len() == *key_len) {
            return Ok(None);
        }
        let mut mask = Vec::with_capacity(visible.len() * key_len);
        for keys in &visible {
            mask.extend((0..*key_len).map(|key| if keys.contains(&key) { 0.0 } else { f32::NEG_INFINITY }));
        }
        Ok(Some(Tensor::from_slice(&mask, &[seq_lens.len(), 1, 1, *key_len], device)?))
    }

    /// Stores the next layer's new keys and values, and gives all that the layer has.
    pub(crate) fn update_next_layer(&self, kind: AttentionKind, key: &Tensor, value: &Tensor) -> Result<CachedKv> {
        self.layers(kind).borrow_mut().store(key, value)?;
        Ok(self.next_layer(kind))
    }

    /// The next layer's keys and values, as they are.
    pub(crate) fn next_layer(&self, kind: AttentionKind) -> CachedKv {
        let cached = &mut *self.layers(kind).borrow_mut();
        let layer = cached.layers[cached.next_layer].clone();
        cached.next_layer += 1;
        layer
    }

    /// Attention of one query for each sequence, from `[rows, num_heads, head_dim]` to `[rows, num_heads * head_dim]`.
    /// Rows beyond the sequences are padding.
    pub(crate) fn attend(
        &self,
        kind: AttentionKind,
        query: &Tensor,
        CachedKv { keys, values }: &CachedKv,
        mask: Option<&Tensor>,
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        let CachedLayers { seq_lens, key_len, .. } = &*self.layers(kind).borrow();
        if let Some(output) = attend_cached([query, keys, values], (seq_lens, kind.mask_type()), options)? {
            return Ok(output);
        }

        // Few fused kernels take grouped heads with a mask. So the query heads that share a key-value head are given
        // as that head's sequence of queries.
        let [rows, num_heads, _] = query.dims()?;
        let [sequences, _, num_kv_heads, _] = keys.dims()?;
        let groups = [num_kv_heads, num_heads / num_kv_heads];
        let mut attn_mask = mask.cloned();
        if let Some(position_bias) = &options.bias {
            let mut bias = position_bias.transpose(0, 1)?.unflatten(1, &groups)?;
            if let Some(mask) = mask {
                bias = bias.add(mask)?;
            }
            attn_mask = Some(bias);
        }
        if let Some(attn_mask) = &mut attn_mask {
            *attn_mask = attn_mask.to_dtype(values.dtype())?;
        }
        let query = query.narrow(0, 0, sequences)?.to_dtype(values.dtype())?.unflatten(1, &groups)?;
        let keys = keys.narrow(1, 0, *key_len)?.transpose(1, 2)?;
        let values = values.narrow(1, 0, *key_len)?.transpose(1, 2)?;
        let output = query.attention(&keys, &values, attn_mask.as_ref(), false, options.scale)?.flatten(1, 3)?;
        if rows == sequences {
            return Ok(output);
        }
        Ok(operator!("aten::constant_pad_nd", output, [0, 0, 0, rows - sequences])?.remove(0))
    }
}

impl CachedLayers {
    fn begin_forward(&mut self, new_lens: &[usize], spare_tokens: usize, device: Device) -> Result<Vec<usize>> {
        self.next_layer = 0;
        if self.seq_lens.is_empty() {
            self.seq_lens = vec![0; new_lens.len()];
            self.prompts = (0..new_lens.len()).collect();
        }
        let past_lens = self.seq_lens.clone();
        for (seq_len, new_len) in self.seq_lens.iter_mut().zip(new_lens) {
            *seq_len += new_len;
        }
        self.key_len = padded_size(self.seq_lens.iter().copied().max().unwrap_or(0), device);
        if self.key_len > self.capacity {
            self.grow_to(self.key_len + spare_tokens)?;
        }

        self.slot_mapping.clear();
        for (sequence, (past_len, new_len)) in past_lens.iter().zip(new_lens).enumerate() {
            let first_slot = sequence * self.capacity + past_len;
            self.slot_mapping.extend(first_slot..first_slot + new_len);
        }
        self.slot_tensor = if new_lens.is_empty() { None } else { Some(to_tensor(&self.slot_mapping, device)?) };
        Ok(past_lens)
    }

    fn grow_to(&mut self, capacity: usize) -> Result<()> {
        let added = capacity - self.capacity;
        for tensor in self.tensors() {
            *tensor = operator!("aten::constant_pad_nd", &*tensor, [0, 0, 0, 0, 0, added])?.remove(0);
        }
        self.capacity = capacity;
        Ok(())
    }

    /// Writes this pass's tokens into the next layer, which the prefill first allocates.
    fn store(&mut self, key: &Tensor, value: &Tensor) -> Result<()> {
        let Some(slot_tensor) = &self.slot_tensor else { bug!("the KV cache has made no room for new tokens") };
        if self.next_layer == self.layers.len() {
            let [_, num_kv_heads, head_dim] = value.dims()?;
            let shape = [self.seq_lens.len(), self.capacity, num_kv_heads, head_dim];
            let keys = Tensor::full(&shape, 0.0, value.dtype(), value.device())?;
            let values = Tensor::full(&shape, 0.0, value.dtype(), value.device())?;
            self.layers.push(CachedKv { keys, values });
        }
        let layer = &self.layers[self.next_layer];
        for (cached, new) in [(&layer.keys, key), (&layer.values, value)] {
            let is_stored_by_kernel = store_cached(cached, &self.slot_mapping, new)?;
            if !is_stored_by_kernel {
                let new = new.narrow(0, 0, slot_tensor.numel())?.to_dtype(cached.dtype())?;
                without_autocast(new.device(), || {
                    operator!("aten::index_copy_", cached.flatten(0, 1)?, 0_i64, slot_tensor, new)
                })?;
            }
        }
        Ok(())
    }

    fn reorder_tensors(&mut self, rows: &[usize], device: Device) -> Result<()> {
        let rows = to_tensor(rows, device)?;
        for tensor in self.tensors() {
            // Under a device map, a layer's cache is on that layer's device.
            *tensor = tensor.index_select(0, &rows.to(tensor.device(), rows.dtype())?)?;
        }
        Ok(())
    }

    fn reorder_sequences(&mut self, rows: &[usize]) {
        self.seq_lens = gather(&self.seq_lens, rows);
        self.prompts = gather(&self.prompts, rows);
    }

    fn tensors(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.layers.iter_mut().flat_map(|layer| [&mut layer.keys, &mut layer.values])
    }
}

fn gather(values: &[usize], rows: &[usize]) -> Vec<usize> {
    rows.iter().map(|&row| values[row]).collect()
}

fn to_tensor(indices: &[usize], device: Device) -> Result<Tensor> {
    let indices: Vec<i64> = indices.iter().map(|&index| index as i64).collect();
    index_tensor(&indices, device)
}
