//! Packed attention's plain definition.
//!
//! Examples of similar length are gathered into rectangles for attention alone. The rest of the model never sees that
//! padding, and no mask spans the whole batch.

use std::cell::OnceCell;

use hasten_plan::{Bucket, Rounding, length_buckets, rounded_buckets};
use hasten_torch::operator;

use super::dropout::apply_mask;
use super::gather::Gather;
use super::sdpa::{Backend, Sdpa};
use super::{AttentionOptions, AttentionShape, MaskType, compiles_shapes};
use crate::kernels::{self, Form};
use crate::model::dropout_mask::Site;
use crate::{DType, Device, Pass, Result, Tensor, refuse};

/// The padded scores per head that cost a CPU as much as the operator calls for one more bucket.
const CALL_COST: usize = 2048;

pub(super) struct Buckets {
    mask_type: MaskType,
    lengths: Vec<(usize, usize)>,
    /// Each with its mask.
    rectangles: Vec<(Bucket, OnceCell<Option<Tensor>>)>,
    /// For the queries and for the keys. A pass whose attention all takes a fast form never makes them.
    gathers: OnceCell<[Gather; 2]>,
    device: Device,
}

fn plan(lengths: &[(usize, usize)], device: Device) -> Vec<Bucket> {
    if compiles_shapes(device) {
        return rounded_buckets(lengths, Rounding::FewShapes);
    }
    kernels::of(device).buckets(lengths).unwrap_or_else(|| length_buckets(lengths, CALL_COST))
}

/// The scores that a head computes in a bucket for each token of an example of this length, its padding included.
pub fn scores_per_token(length: usize, device: Device) -> u64 {
    // No device holds so long an example, and its square still fits.
    let length = length.clamp(1, 1 << 30);
    let scores: usize = plan(&[(length, length)], device).iter().map(Bucket::scores).sum();
    scores.div_ceil(length) as u64
}

impl Buckets {
    pub(super) fn new(lengths: &[(usize, usize)], mask_type: MaskType, device: Device) -> Self {
        let rectangles = plan(lengths, device).into_iter().map(|bucket| (bucket, OnceCell::new())).collect();
        Self { mask_type, lengths: lengths.to_vec(), rectangles, gathers: OnceCell::new(), device }
    }

    pub(super) fn longest(&self) -> usize {
        self.rectangles.iter().map(|(bucket, _)| bucket.queries).max().unwrap_or(0)
    }

    pub(super) fn attend(
        &self,
        pass: &Pass,
        [queries, keys, values]: [&Tensor; 3],
        terms: &AttentionOptions,
        shape: AttentionShape,
        site: Option<Site>,
    ) -> Result<Tensor> {
        let [rows, _, _] = queries.dims()?;
        let [of_queries, of_keys] = self.gathers()?;
        let (queries, keys, values) = (of_queries.split(queries)?, of_keys.split(keys)?, of_keys.split(values)?);
        let mut outputs = Vec::new();
        for index in 0..self.rectangles.len() {
            let inputs = [&queries[index], &keys[index], &values[index]];
            let output = self.attend_bucket(pass, index, inputs, terms, shape, site)?;
            outputs.push(output.transpose(1, 2)?.flatten(2, 3)?.flatten(0, 1)?);
        }
        of_queries.join(outputs, rows)
    }

    fn gathers(&self) -> Result<&[Gather; 2]> {
        if let Some(gathers) = self.gathers.get() {
            return Ok(gathers);
        }
        let (query_lengths, key_lengths): (Vec<_>, Vec<_>) = self.lengths.iter().copied().unzip();
        let buckets: Vec<_> = self.rectangles.iter().map(|(bucket, _)| bucket.clone()).collect();
        let gathers = [
            Gather::new(&query_lengths, &buckets, |bucket| bucket.queries, self.device)?,
            Gather::new(&key_lengths, &buckets, |bucket| bucket.keys, self.device)?,
        ];
        Ok(self.gathers.get_or_init(|| gathers))
    }

    fn attend_bucket(
        &self,
        pass: &Pass,
        index: usize,
        inputs @ [queries, keys, values]: [&Tensor; 3],
        terms: &AttentionOptions,
        shape: AttentionShape,
        site: Option<Site>,
    ) -> Result<Tensor> {
        let (device, dtype) = (values.device(), values.dtype());
        let [_, heads, _, _] = queries.dims()?;
        let for_each_head = |shared: &Tensor| {
            if shape.is_grouped { shared.repeat_interleave(heads / shared.shape()[1], 1) } else { Ok(shared.clone()) }
        };
        let bucket = &self.rectangles[index].0;
        let bias = terms.bias.as_ref().map(|bias| self.fit_bias(bias, bucket)?.unsqueeze(0)).transpose()?;

        if let Some(site) = site
            && !kernels::admit_attention(Form::AttentionDropout, device, dtype, shape)?
        {
            let mask = self.mask(index, dtype)?.map(|mask| mask.to_dtype(DType::F32)).transpose()?;
            let mut scores = queries.matmul(&for_each_head(keys)?.transpose(2, 3)?)?.scale(terms.scale)?;
            if let Some(addend) = sum(bias, mask)? {
                scores = scores.add(&addend)?;
            }
            let weights = scores.softmax(-1)?.to_dtype(dtype)?;
            let weights = apply_mask(&weights, &site.attention_mask(self.lengths.len(), bucket, heads))?;
            return weights.matmul(&for_each_head(values)?);
        }

        let is_causal = bias.is_none()
            && match self.mask_type {
                MaskType::Bidirectional => false,
                MaskType::Causal => true,
                MaskType::SlidingWindow(window) => window >= bucket.keys,
            };
        // A fused kernel takes only a mask whose keys lie side by side.
        let bias = bias.map(|bias| bias.to_dtype(dtype)?.contiguous()).transpose()?;
        let mask = if is_causal { None } else { sum(bias, self.mask(index, dtype)?)? };
        // A fused kernel keeps nothing for backward unless the queries, keys or values have a gradient.
        let trains_only_bias =
            mask.as_ref().is_some_and(Tensor::requires_grad) && !inputs.iter().any(|input| input.requires_grad());
        let queries = &if trains_only_bias { as_leaf(queries)? } else { queries.clone() };
        let dropout = if shape.has_dropout { terms.dropout } else { 0.0 };
        let call = Sdpa { queries, keys, values, mask: mask.as_ref(), dropout, is_causal, scale: terms.scale };

        // Of an accelerator's fused kernels only flash takes grouped heads, and it takes no mask and no fp32. Dropout's
        // masks must not depend on that choice, which may differ when a layer is recomputed.
        let expands =
            shape.is_grouped && device != Device::CPU && (shape.has_dropout || call.backend()? == Backend::Math);
        if expands {
            return Sdpa { keys: &for_each_head(keys)?, values: &for_each_head(values)?, ..call }.run(pass.generator());
        }
        call.run(pass.generator())
    }

    fn fit_bias(&self, bias: &Tensor, bucket: &Bucket) -> Result<Tensor> {
        let bias = &if bias.shape().len() == 2 { by_pairs(bias)? } else { bias.clone() };
        let [_, queries, keys] = bias.dims()?;
        let (more_queries, more_keys) = (bucket.queries.saturating_sub(queries), bucket.keys.saturating_sub(keys));
        let covers_examples = self.lengths.iter().all(|lengths| lengths.0 <= queries && lengths.1 <= keys);
        let bias = if covers_examples && more_queries + more_keys > 0 {
            &operator!("aten::constant_pad_nd", bias, [0, more_keys, 0, more_queries])?.remove(0)
        } else {
            bias
        };
        bias.narrow(1, 0, bucket.queries)?.narrow(2, 0, bucket.keys)
    }

    /// It is kept in the first type that is asked for, so that the layers save one tensor for backward between them.
    fn mask(&self, index: usize, dtype: DType) -> Result<Option<Tensor>> {
        let (bucket, cached) = &self.rectangles[index];
        let mask = if let Some(mask) = cached.get() {
            mask
        } else {
            // The layer that asks first may be visiting another card.
            let mask = self.make_mask(bucket)?.map(|mask| mask.to(self.device, dtype)).transpose()?;
            cached.get_or_init(|| mask)
        };
        mask.as_ref().map(|mask| mask.to_dtype(dtype)).transpose()
    }

    /// What to add to the scores to hide keys. Padding lies at the end, where a causal query never looks.
    fn make_mask(&self, bucket: &Bucket) -> Result<Option<Tensor>> {
        let (seen, shape): (Vec<_>, _) = match self.mask_type {
            MaskType::Bidirectional => {
                let seen = bucket.examples.iter().map(|&example| 0..self.lengths[example].1);
                (
                    seen.chain(std::iter::repeat(0..bucket.keys)).take(bucket.rows).collect(),
                    [bucket.rows, 1, 1, bucket.keys],
                )
            }
            MaskType::Causal | MaskType::SlidingWindow(_) => {
                let window = if let MaskType::SlidingWindow(window) = self.mask_type { window } else { usize::MAX };
                let seen = (1..=bucket.queries).map(|end| end.saturating_sub(window)..end);
                (seen.collect(), [1, 1, bucket.queries, bucket.keys])
            }
        };
        if seen.iter().all(|keys| keys.len() == bucket.keys) && !compiles_shapes(self.device) {
            return Ok(None);
        }
        let rows = seen
            .iter()
            .map(|seen| (0..bucket.keys).map(|key| if seen.contains(&key) { 0.0 } else { f32::NEG_INFINITY }));
        Tensor::from_slice(&rows.flatten().collect::<Vec<_>>(), &shape, self.device).map(Some)
    }
}

/// From a bias by distance to `[heads, queries, keys]`.
fn by_pairs(bias: &Tensor) -> Result<Tensor> {
    let [heads, distances] = bias.dims()?;
    if distances % 2 == 0 {
        refuse!("a bias by distance has an odd number of scores for each head, not {distances}");
    }
    let length = distances.div_ceil(2);
    let places: Vec<_> = (0..length).rev().flat_map(|first| first..first + length).map(|place| place as i64).collect();
    bias.index_select(1, &Tensor::from_slice(&places, &[places.len()], bias.device())?)?
        .reshape(&[heads, length, length])
}

fn as_leaf(tensor: &Tensor) -> Result<Tensor> {
    let leaf = tensor.detach()?;
    leaf.set_requires_grad(true)?;
    Ok(leaf)
}

fn sum(bias: Option<Tensor>, mask: Option<Tensor>) -> Result<Option<Tensor>> {
    match (bias, mask) {
        (Some(bias), Some(mask)) => bias.add(&mask).map(Some),
        (bias, mask) => Ok(bias.or(mask)),
    }
}
