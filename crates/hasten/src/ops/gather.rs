//! Moving tokens from their packed order into attention's rectangles, and back.

use hasten_plan::Bucket;
use hasten_torch::operator;

use super::{compiles_shapes, padded_size};
use crate::{Device, Result, Tensor, refuse};

pub(super) struct Gather {
    tokens: usize,
    padded_tokens: usize,
    /// Each bucket's rows and length.
    rectangles: Vec<[usize; 2]>,
    route: Route,
}

/// A slot is a place in a rectangle.
enum Route {
    /// The slots are the tokens.
    Direct,
    /// One move for all the buckets.
    Together { token_of_slot: Tensor, slot_of_token: Tensor },
    /// A move for each bucket, so that no operator's shapes depend on the mix of buckets. For each slot it has the
    /// token to read, and the row to write, which for padding is a spare one past the end.
    Apart(Vec<(Tensor, Tensor)>),
}

impl Gather {
    pub(super) fn new(
        lengths: &[usize],
        buckets: &[Bucket],
        length_of: fn(&Bucket) -> usize,
        device: Device,
    ) -> Result<Self> {
        let starts: Vec<usize> =
            lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))).collect();
        let tokens = lengths.iter().sum();
        let padded_tokens = padded_size(tokens, device);
        let slots_of = |bucket: &Bucket| {
            let row = |&example: &usize| {
                let (start, length) = (starts[example], lengths[example]);
                (0..length_of(bucket)).map(move |offset| (offset < length).then_some(start + offset))
            };
            let slots = bucket.examples.iter().flat_map(row).chain(std::iter::repeat(None));
            slots.take(bucket.rows * length_of(bucket)).collect::<Vec<_>>()
        };
        let on_device = |slots: &[Option<usize>], padding: usize| {
            let indices: Vec<i64> = slots.iter().map(|token| token.unwrap_or(padding) as i64).collect();
            Tensor::from_slice(&indices, &[indices.len()], device)
        };

        // Padding reads a real token, so that every value stays finite.
        let slots: Vec<_> = buckets.iter().map(slots_of).collect();
        let route = if compiles_shapes(device) {
            let moves = slots.iter().map(|slots| Ok((on_device(slots, 0)?, on_device(slots, padded_tokens)?)));
            Route::Apart(moves.collect::<Result<_>>()?)
        } else if slots.iter().flatten().copied().eq((0..tokens).map(Some)) {
            Route::Direct
        } else {
            let (slots, mut slot_of_token) = (slots.concat(), vec![None; tokens]);
            for (slot, token) in slots.iter().enumerate().filter_map(|(slot, token)| Some((slot, (*token)?))) {
                slot_of_token[token] = Some(slot);
            }
            Route::Together { token_of_slot: on_device(&slots, 0)?, slot_of_token: on_device(&slot_of_token, 0)? }
        };
        let rectangles = buckets.iter().map(|bucket| [bucket.rows, length_of(bucket)]).collect();
        Ok(Self { tokens, padded_tokens, rectangles, route })
    }

    /// From `[tokens, heads, width]` to each bucket's `[rows, heads, length, width]`.
    pub(super) fn split(&self, packed: &Tensor) -> Result<Vec<Tensor>> {
        let [tokens, _, _] = packed.dims()?;
        if tokens != self.tokens && tokens != self.padded_tokens {
            refuse!("attention got {tokens} tokens, but the examples' lengths add up to {}", self.tokens);
        }
        let sizes: Vec<usize> = self.rectangles.iter().map(|[rows, length]| rows * length).collect();
        let cut = |slots: Tensor| if sizes.len() == 1 { Ok(vec![slots]) } else { slots.split(&sizes, 0) };
        let parts = match &self.route {
            Route::Direct => cut(packed.clone())?,
            Route::Together { token_of_slot, .. } => cut(packed.index_select(0, token_of_slot)?)?,
            Route::Apart(moves) => moves.iter().map(|(read, _)| packed.index_select(0, read)).collect::<Result<_>>()?,
        };
        parts.iter().zip(&self.rectangles).map(|(part, shape)| part.unflatten(0, shape)?.transpose(1, 2)).collect()
    }

    /// From each bucket's `[slots, width]` to `[tokens, width]`, where the tokens are as many as [`Self::split`] got.
    pub(super) fn join(&self, mut parts: Vec<Tensor>, tokens: usize) -> Result<Tensor> {
        let mut all = || if parts.len() == 1 { Ok(parts.remove(0)) } else { Tensor::cat(&parts, 0) };
        match &self.route {
            Route::Direct => all(),
            Route::Together { slot_of_token, .. } => all()?.index_select(0, slot_of_token),
            Route::Apart(moves) => {
                let [_, width] = parts[0].dims()?;
                let mut rows =
                    Tensor::full(&[self.padded_tokens + 1, width], 0.0, parts[0].dtype(), parts[0].device())?;
                for (part, (_, write)) in parts.iter().zip(moves) {
                    rows = operator!("aten::index_add", rows, 0_i64, write, part)?.remove(0);
                }
                rows.narrow(0, 0, tokens)
            }
        }
    }
}
