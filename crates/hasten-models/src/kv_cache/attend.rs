//! Attention of each sequence's newest token over the KV cache.

use hasten::ops::sublayer::AttentionStep;
use hasten::ops::{AttentionOptions, MaskType, Rotation, attend_cached};
use hasten::torch::{operator, without_autocast};
use hasten::{DType, Device, Result, Tensor};

use super::{AttentionKind, CacheSlots, CachedKv};
use crate::batch::StepInputs;

impl CacheSlots {
    /// What to add to the scores to hide the places that hold no key. `None` if all hold one.
    pub(crate) fn decode_mask(&self, device: Device) -> Result<Option<Tensor>> {
        if self.key_lens.iter().all(|keys| *keys == self.key_len) {
            return Ok(None);
        }
        let mut mask = Vec::with_capacity(self.key_lens.len() * self.key_len);
        for keys in &self.key_lens {
            mask.extend((0..self.key_len).map(|key| if key < *keys { 0.0 } else { f32::NEG_INFINITY }));
        }
        Ok(Some(Tensor::from_slice(&mask, &[self.key_lens.len(), 1, 1, self.key_len], device)?))
    }

    /// As [`Self::decode_mask`], for a step that may be replayed. A full ring has no place beyond any position.
    pub(crate) fn step_mask(&self, inputs: &StepInputs) -> Result<Tensor> {
        let positions = inputs.positions()?;
        let device = positions.device();
        let shape = [positions.numel(), 1, 1, self.key_len];
        let positions = positions.reshape(&[shape[0], 1, 1, 1])?;
        let is_empty = operator!("aten::gt.Tensor", Tensor::arange(self.key_len, device)?, positions)?.remove(0);
        Tensor::full(&shape, 0.0, DType::F32, device)?.masked_fill(&is_empty, f64::NEG_INFINITY)
    }

    /// One layer's cache, with the places that a fused sublayer writes and reads.
    pub(crate) fn fused_step<'a>(&'a self, layer: CachedKv, rotation: Option<&'a Rotation>) -> AttentionStep<'a> {
        let kv_cache = [layer.keys, layer.values];
        AttentionStep { rotation, kv_cache, slots: &self.slot_mapping, key_lens: &self.key_lens }
    }

    /// From `[rows, num_heads, head_dim]` to `[rows, num_heads * head_dim]`. Rows beyond the sequences are padding.
    pub(crate) fn attend(
        &self,
        query: &Tensor,
        CachedKv { keys, values }: &CachedKv,
        mask: Option<&Tensor>,
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        // Under a device map, a layer may use the keys and values of one on another device.
        let keys = &keys.to(query.device(), keys.dtype())?;
        let values = &values.to(query.device(), values.dtype())?;
        // A window has already dropped the keys that it hides.
        let mask_type =
            if self.kind == AttentionKind::CrossAttention { MaskType::Bidirectional } else { MaskType::Causal };
        if let Some(output) = attend_cached([query, keys, values], (&self.key_lens, mask_type), options)? {
            return Ok(output);
        }

        // Few fused kernels take grouped heads with a mask. So the query heads that share a key-value head are given
        // as that head's sequence of queries.
        let [rows, num_heads, _] = query.dims()?;
        let [_, _, num_kv_heads, _] = keys.dims()?;
        let sequences = self.key_lens.len();
        let groups = [num_kv_heads, num_heads / num_kv_heads];
        let mut attn_mask = mask.cloned();
        if let Some(position_bias) = &options.bias {
            let mut bias = position_bias.transpose(0, 1)?.unflatten(1, &groups)?;
            if let Some(mask) = mask {
                bias = bias.add(mask)?;
            }
            attn_mask = Some(bias);
        }
        let query = query.narrow(0, 0, sequences)?.to_dtype(values.dtype())?.unflatten(1, &groups)?;
        let keys = keys.narrow(0, 0, sequences)?.narrow(1, 0, self.key_len)?.transpose(1, 2)?;
        let values = values.narrow(0, 0, sequences)?.narrow(1, 0, self.key_len)?.transpose(1, 2)?;
        let output = if options.softcap.is_some() || options.sinks.is_some() {
            without_autocast(query.device(), || eager_attention(&query, &keys, &values, attn_mask.as_ref(), options))?
        } else {
            let attn_mask = attn_mask.map(|mask| mask.to_dtype(values.dtype())).transpose()?;
            query.attention(&keys, &values, attn_mask.as_ref(), false, options.scale)?
        };
        let output = output.flatten(1, 3)?;
        if rows == sequences {
            return Ok(output);
        }
        Ok(operator!("aten::constant_pad_nd", output, [0, 0, 0, rows - sequences])?.remove(0))
    }
}

/// For what PyTorch's fused attention lacks. `query` is `[sequences, num_kv_heads, heads in a group, head_dim]`.
fn eager_attention(
    query: &Tensor,
    keys: &Tensor,
    values: &Tensor,
    mask: Option<&Tensor>,
    options: &AttentionOptions,
) -> Result<Tensor> {
    let mut scores = query.matmul(&keys.transpose(2, 3)?)?.to_dtype(DType::F32)?.scale(options.scale)?;
    if let Some(softcap) = options.softcap {
        scores = scores.scale(softcap.recip())?.tanh()?.scale(softcap)?;
    }
    if let Some(mask) = mask {
        scores = scores.add(mask)?;
    }
    let [sequences, num_kv_heads, group_size, key_len] = scores.dims()?;
    if let Some(sinks) = &options.sinks {
        let sinks = sinks.to_dtype(DType::F32)?.reshape(&[num_kv_heads, group_size, 1])?;
        let sinks = operator!("aten::expand", sinks, [sequences, num_kv_heads, group_size, 1])?.remove(0);
        scores = Tensor::cat(&[scores, sinks], 3)?;
    }
    scores.softmax(3)?.narrow(3, 0, key_len)?.to_dtype(values.dtype())?.matmul(values)
}
