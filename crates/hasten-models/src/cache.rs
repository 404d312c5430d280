//! The keys and values of the tokens that generation has already read.

use std::cell::RefCell;

use hasten::ops::{AttentionOptions, MaskType, attend_cached, padded_size, store_cached};
use hasten::torch::{operator, without_autocast};
use hasten::{Device, Result, Tensor};

use crate::example::vector;

/// Room is added in steps of this many tokens.
const GROWTH: usize = 64;

/// For a decoder's own tokens, and for its encoder's.
#[derive(Default)]
pub(crate) struct Cache([RefCell<Side>; 2]);

#[derive(Default)]
struct Side {
    lengths: Vec<usize>,
    capacity: usize,
    /// The keys that attention looks at, with any padding.
    span: usize,
    /// For each layer, keys and values of `[texts, capacity, heads, width]`.
    layers: Vec<[Tensor; 2]>,
    /// Layers are known by the order in which they come.
    next: usize,
    /// Where the new tokens go, counted over texts and capacity.
    places: Vec<usize>,
    /// The same, on the device.
    slots: Option<Tensor>,
    /// For each text, the one that it was first a copy of.
    origins: Vec<usize>,
}

impl Side {
    fn advance(&mut self, added: &[usize], spare: usize, device: Device) -> Result<Vec<usize>> {
        self.next = 0;
        if self.lengths.is_empty() {
            (self.lengths, self.origins) = (vec![0; added.len()], (0..added.len()).collect());
        }
        let starts = self.lengths.clone();
        self.lengths.iter_mut().zip(added).for_each(|(length, added)| *length += added);
        self.span = padded_size(self.lengths.iter().copied().max().unwrap_or(0), device);
        if self.span > self.capacity {
            let more = self.span + spare - self.capacity;
            for tensor in self.layers.iter_mut().flatten() {
                *tensor = operator!("aten::constant_pad_nd", &*tensor, [0, 0, 0, 0, 0, more])?.remove(0);
            }
            self.capacity += more;
        }
        let places = starts.iter().zip(added).enumerate().flat_map(|(text, (start, added))| {
            let first = text * self.capacity + start;
            first..first + added
        });
        self.places = places.collect();
        let slots: Vec<_> = self.places.iter().map(|place| *place as i64).collect();
        self.slots = (!added.is_empty()).then(|| vector(&slots, device)).transpose()?;
        Ok(starts)
    }
}

impl Cache {
    fn side(&self, mask_type: Option<MaskType>) -> &RefCell<Side> {
        &self.0[usize::from(mask_type.is_none())]
    }

    /// Begins a pass that adds this many tokens to each text, and gives their lengths before it.
    pub(crate) fn advance(&self, added: &[usize], memory: &[usize], device: Device) -> Result<Vec<usize>> {
        self.0[1].borrow_mut().advance(memory, 0, device)?;
        self.0[0].borrow_mut().advance(added, GROWTH, device)
    }

    pub(crate) fn has_memory(&self) -> bool {
        !self.0[1].borrow().lengths.is_empty()
    }

    pub(crate) fn span(&self, mask_type: Option<MaskType>) -> usize {
        self.side(mask_type).borrow().span
    }

    /// Goes on with these texts, of which any may be taken twice.
    pub(crate) fn keep(&self, texts: &[usize], device: Device) -> Result<()> {
        for (is_memory, side) in [false, true].into_iter().zip(&self.0) {
            let side = &mut *side.borrow_mut();
            if side.lengths.is_empty() {
                continue;
            }
            let pick = |values: &[usize]| texts.iter().map(|text| values[*text]).collect::<Vec<_>>();
            // The beams of one prompt all have the same encoder's keys.
            let is_unchanged = if is_memory {
                pick(&side.origins) == side.origins
            } else {
                texts.iter().copied().eq(0..side.lengths.len())
            };
            (side.lengths, side.origins) = (pick(&side.lengths), pick(&side.origins));
            if !is_unchanged {
                let rows = vector(&texts.iter().map(|text| *text as i64).collect::<Vec<_>>(), device)?;
                side.layers.iter_mut().flatten().try_for_each(|tensor| {
                    tensor.index_select(0, &rows.to(tensor.device(), rows.dtype())?).map(|kept| *tensor = kept)
                })?;
            }
        }
        Ok(())
    }

    /// Forgets all but each text's first token.
    pub(crate) fn rewind(&self) {
        self.0[0].borrow_mut().lengths.fill(1);
    }

    /// What to add to the scores of each text's newest token, unless it sees every key.
    pub(crate) fn mask(&self, mask_type: Option<MaskType>, device: Device) -> Result<Option<Tensor>> {
        let Side { lengths, span, .. } = &*self.side(mask_type).borrow();
        let window = if let Some(MaskType::SlidingWindow(window)) = mask_type { window } else { usize::MAX };
        let seen = |length: &usize| length.saturating_sub(window)..*length;
        if lengths.iter().all(|length| seen(length).len() == *span) {
            return Ok(None);
        }
        let rows = lengths
            .iter()
            .map(seen)
            .map(|seen| (0..*span).map(move |key| if seen.contains(&key) { 0.0 } else { f32::NEG_INFINITY }));
        Tensor::from_slice(&rows.flatten().collect::<Vec<_>>(), &[lengths.len(), 1, 1, *span], device).map(Some)
    }

    /// Stores a layer's new keys and values, and gives all of its own as they are stored.
    pub(crate) fn next_layer(&self, mask_type: Option<MaskType>, fresh: Option<&[Tensor; 2]>) -> Result<[Tensor; 2]> {
        let side = &mut *self.side(mask_type).borrow_mut();
        if let Some(([keys, values], slots)) = fresh.zip(side.slots.as_ref()) {
            let [_, heads, width] = values.dims()?;
            let room = || {
                Tensor::full(&[side.lengths.len(), side.capacity, heads, width], 0.0, values.dtype(), values.device())
            };
            if side.next == side.layers.len() {
                side.layers.push([room()?, room()?]);
            }
            for (stored, fresh) in side.layers[side.next].iter().zip([keys, values]) {
                if store_cached(stored, &side.places, fresh)? {
                    continue;
                }
                let fresh = fresh.narrow(0, 0, slots.numel())?.to_dtype(stored.dtype())?;
                without_autocast(fresh.device(), || {
                    operator!("aten::index_copy_", stored.flatten(0, 1)?, 0_i64, slots, fresh)
                })?;
            }
        }
        side.next += 1;
        Ok(side.layers[side.next - 1].clone())
    }

    /// From one query for each text, `[rows, heads, width]`, to `[rows, heads * width]`. Rows past the texts are padding.
    pub(crate) fn attend(
        &self,
        queries: &Tensor,
        [keys, values]: &[Tensor; 2],
        (mask_type, mask): (Option<MaskType>, Option<&Tensor>),
        terms: &AttentionOptions,
    ) -> Result<Tensor> {
        let Side { lengths, span, .. } = &*self.side(mask_type).borrow();
        if let Some(output) =
            attend_cached([queries, keys, values], (lengths, mask_type.unwrap_or(MaskType::Bidirectional)), terms)?
        {
            return Ok(output);
        }
        let [rows, heads, _] = queries.dims()?;
        let [texts, _, kv_heads, _] = keys.dims()?;
        // The query heads that share a key head stand as its queries. Few fused kernels take grouped heads with a mask.
        let by_kv_head = |tensor: &Tensor| tensor.unflatten(1, &[kv_heads, heads / kv_heads]);
        let bias = terms.bias.as_ref().map(|bias| by_kv_head(&bias.transpose(0, 1)?)).transpose()?;
        let bias = match (bias, mask) {
            (Some(bias), Some(mask)) => Some(bias.add(mask)?),
            (bias, mask) => bias.or_else(|| mask.cloned()),
        };
        let bias = bias.map(|bias| bias.to_dtype(values.dtype())).transpose()?;
        let queries = by_kv_head(&queries.narrow(0, 0, texts)?.to_dtype(values.dtype())?)?;
        let [keys, values] = [keys, values].map(|stored| stored.narrow(1, 0, *span)?.transpose(1, 2));
        let output = queries.attention(&keys?, &values?, bias.as_ref(), false, terms.scale)?.flatten(1, 3)?;
        if rows == texts {
            Ok(output)
        } else {
            Ok(operator!("aten::constant_pad_nd", output, [0, 0, 0, rows - texts])?.remove(0))
        }
    }
}
