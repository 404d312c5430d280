//! Moving tokens from their packed order into attention's rectangles, and back.

use std::ops::Range;

use hasten_plan::Bucket;
use hasten_torch::operator;

use super::{compiles_shapes, padded_size};
use crate::{Device, Result, Tensor, bug};

pub(super) struct Gather {
    tokens: usize,
    padded_tokens: usize,
    /// Each bucket's rows and length.
    rectangles: Vec<[usize; 2]>,
    route: Route,
}

/// How tokens get to their slots. A slot is a place in a rectangle.
enum Route {
    /// The slots are the tokens.
    Direct,
    /// One move for all the buckets.
    Together { token_of_slot: Tensor, slot_of_token: Tensor },
    /// A move for each bucket, so that no operator's shapes depend on the mix of buckets.
    PerBucket(Vec<BucketIndices>),
}

struct BucketIndices {
    /// The token that each slot reads.
    read: Tensor,
    /// The row that each slot writes, which for padding is a spare one past the end.
    write: Tensor,
}

impl Gather {
    pub(super) fn new(
        lengths: &[usize],
        buckets: &[Bucket],
        length_of: fn(&Bucket) -> usize,
        device: Device,
    ) -> Result<Self> {
        let mut spans = Vec::new();
        let mut tokens = 0;
        for length in lengths {
            spans.push(tokens..tokens + length);
            tokens += length;
        }
        let padded_tokens = padded_size(tokens, device);
        let slots: Vec<_> = buckets.iter().map(|bucket| slot_tokens(bucket, length_of(bucket), &spans)).collect();

        // Padding reads a real token, so that every value stays finite.
        let route = if compiles_shapes(device) {
            let mut indices = Vec::new();
            for bucket_slots in &slots {
                indices.push(BucketIndices {
                    read: index_tensor(bucket_slots, 0, device)?,
                    write: index_tensor(bucket_slots, padded_tokens, device)?,
                });
            }
            Route::PerBucket(indices)
        } else if slots.iter().flatten().copied().eq((0..tokens).map(Some)) {
            Route::Direct
        } else {
            let token_of_slot = slots.concat();
            let mut slot_of_token = vec![None; tokens];
            for (slot, token) in token_of_slot.iter().enumerate() {
                if let Some(token) = token {
                    slot_of_token[*token] = Some(slot);
                }
            }
            Route::Together {
                token_of_slot: index_tensor(&token_of_slot, 0, device)?,
                slot_of_token: index_tensor(&slot_of_token, 0, device)?,
            }
        };
        let rectangles = buckets.iter().map(|bucket| [bucket.rows, length_of(bucket)]).collect();
        Ok(Self { tokens, padded_tokens, rectangles, route })
    }

    /// From `[tokens, num_heads, head_dim]` to each bucket's `[rows, num_heads, length, head_dim]`.
    pub(super) fn split(&self, packed: &Tensor) -> Result<Vec<Tensor>> {
        let [tokens, _, _] = packed.dims()?;
        if tokens != self.tokens && tokens != self.padded_tokens {
            bug!("attention got {tokens} tokens, but the examples' lengths add up to {}", self.tokens);
        }
        let parts = match &self.route {
            Route::Direct => self.split_slots(packed.clone())?,
            Route::Together { token_of_slot, .. } => self.split_slots(packed.index_select(0, token_of_slot)?)?,
            Route::PerBucket(indices) => {
                indices.iter().map(|bucket| packed.index_select(0, &bucket.read)).collect::<Result<_>>()?
            }
        };
        parts.iter().zip(&self.rectangles).map(|(part, shape)| part.unflatten(0, shape)?.transpose(1, 2)).collect()
    }

    fn split_slots(&self, slots: Tensor) -> Result<Vec<Tensor>> {
        let sizes: Vec<usize> = self.rectangles.iter().map(|[rows, length]| rows * length).collect();
        if sizes.len() == 1 { Ok(vec![slots]) } else { slots.split(&sizes, 0) }
    }

    /// From each bucket's `[slots, features]` to `[tokens, features]`, for as many tokens as [`Self::split`] got.
    pub(super) fn join(&self, mut parts: Vec<Tensor>, tokens: usize) -> Result<Tensor> {
        let mut all_slots = || if parts.len() == 1 { Ok(parts.remove(0)) } else { Tensor::cat(&parts, 0) };
        match &self.route {
            Route::Direct => all_slots(),
            Route::Together { slot_of_token, .. } => all_slots()?.index_select(0, slot_of_token),
            Route::PerBucket(indices) => {
                let [_, features] = parts[0].dims()?;
                let mut rows =
                    Tensor::full(&[self.padded_tokens + 1, features], 0.0, parts[0].dtype(), parts[0].device())?;
                for (part, bucket) in parts.iter().zip(indices) {
                    rows = operator!("aten::index_add", rows, 0_i64, bucket.write, part)?.remove(0);
                }
                rows.narrow(0, 0, tokens)
            }
        }
    }
}

/// The token in each slot of a bucket whose rows have this length, or `None` for padding.
fn slot_tokens(bucket: &Bucket, length: usize, spans: &[Range<usize>]) -> Vec<Option<usize>> {
    let mut slots = vec![None; bucket.rows * length];
    for (row, &example) in slots.chunks_mut(length).zip(&bucket.examples) {
        for (slot, token) in row.iter_mut().zip(spans[example].clone()) {
            *slot = Some(token);
        }
    }
    slots
}

fn index_tensor(indices: &[Option<usize>], padding_index: usize, device: Device) -> Result<Tensor> {
    let indices: Vec<i64> = indices.iter().map(|index| index.unwrap_or(padding_index) as i64).collect();
    Tensor::from_slice(&indices, &[indices.len()], device)
}
