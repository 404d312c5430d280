//! Packed attention's plain definition.
//!
//! Examples of similar length are gathered into rectangles for attention alone. The rest of the model never sees that
//! padding, and no mask spans the whole batch.

use std::cell::OnceCell;
use std::ops::Range;

use hasten_plan::{Bucket, Rounding, length_buckets, rounded_buckets};
use hasten_torch::operator;

use super::dropout::apply_mask;
use super::eager_attention::{EagerAttention, repeat_kv};
use super::gather::Gather;
use super::sdpa::{Backend, Sdpa};
use super::{AttentionOptions, AttentionShape, MaskType, compiles_shapes};
use crate::kernels::{self, Form};
use crate::model::dropout_mask::Site;
use crate::{DType, Device, Pass, Result, Tensor, bug};

/// The padded scores per head that cost a CPU as much as the operator calls for one more bucket.
const CALL_COST: usize = 2048;

pub(super) struct Buckets {
    mask_type: MaskType,
    lengths: Vec<(usize, usize)>,
    /// Each bucket, with its mask once a layer has asked for that.
    rectangles: Vec<(Bucket, OnceCell<Option<Tensor>>)>,
    /// The queries' gather and the keys'. A pass whose attention all takes a fast form never makes them.
    gathers: OnceCell<[Gather; 2]>,
    device: Device,
}

fn plan_buckets(lengths: &[(usize, usize)], device: Device) -> Vec<Bucket> {
    if compiles_shapes(device) {
        return rounded_buckets(lengths, Rounding::FewShapes);
    }
    kernels::of(device).buckets(lengths).unwrap_or_else(|| length_buckets(lengths, CALL_COST))
}

/// The scores that a head computes in a bucket for each token of an example of this length, its padding included.
pub fn scores_per_token(length: usize, device: Device) -> u64 {
    // No device holds so long an example, and its square still fits.
    let length = length.clamp(1, 1 << 30);
    let scores: usize = plan_buckets(&[(length, length)], device).iter().map(Bucket::scores).sum();
    scores.div_ceil(length) as u64
}

impl Buckets {
    pub(super) fn new(lengths: &[(usize, usize)], mask_type: MaskType, device: Device) -> Self {
        let rectangles = plan_buckets(lengths, device).into_iter().map(|bucket| (bucket, OnceCell::new())).collect();
        Self { mask_type, lengths: lengths.to_vec(), rectangles, gathers: OnceCell::new(), device }
    }

    pub(super) fn longest(&self) -> usize {
        self.rectangles.iter().map(|(bucket, _)| bucket.queries).max().unwrap_or(0)
    }

    pub(super) fn attend(
        &self,
        pass: &Pass,
        [queries, keys, values]: [&Tensor; 3],
        options: &AttentionOptions,
        shape: AttentionShape,
        site: Option<Site>,
    ) -> Result<Tensor> {
        let [rows, _, _] = queries.dims()?;
        let [query_gather, key_gather] = self.gathers()?;
        let queries = query_gather.split(queries)?;
        let keys = key_gather.split(keys)?;
        let values = key_gather.split(values)?;
        let mut outputs = Vec::new();
        for index in 0..self.rectangles.len() {
            let inputs = [&queries[index], &keys[index], &values[index]];
            let output = self.attend_bucket(pass, index, inputs, options, shape, site)?;
            outputs.push(output.transpose(1, 2)?.flatten(2, 3)?.flatten(0, 1)?);
        }
        query_gather.join(outputs, rows)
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
        options: &AttentionOptions,
        shape: AttentionShape,
        site: Option<Site>,
    ) -> Result<Tensor> {
        let device = values.device();
        let dtype = values.dtype();
        let [_, num_heads, _, _] = queries.dims()?;
        let bucket = &self.rectangles[index].0;
        let bias = match &options.bias {
            Some(bias) => Some(self.fit_bias(bias, bucket)?.unsqueeze(0)?),
            None => None,
        };

        // Without a fused kernel for dropout, this is eager attention with hasten's own masks.
        let is_eager = shape.is_beyond_sdpa()
            || (site.is_some() && !kernels::admit_attention(Form::AttentionDropout, device, dtype, shape)?);
        if is_eager {
            let addend = add_bias_and_mask(bias, self.mask(index, DType::F32)?)?;
            let call = EagerAttention::new(inputs, addend.as_ref(), options);
            let Some(site) = site else { return call.run_recomputed(self.mask_type) };
            let dropout_mask = site.attention_mask(self.lengths.len(), bucket, num_heads);
            return call.mix_values(&apply_mask(&call.weights()?, &dropout_mask)?);
        }

        let is_causal = bias.is_none()
            && match self.mask_type {
                MaskType::Bidirectional | MaskType::BidirectionalWindow(_) => false,
                MaskType::Causal => true,
                MaskType::SlidingWindow(window) => window >= bucket.keys,
            };
        // A fused kernel takes only a mask whose keys lie side by side.
        let bias = match bias {
            Some(bias) => Some(bias.to_dtype(dtype)?.contiguous()?),
            None => None,
        };
        let mask = if is_causal { None } else { add_bias_and_mask(bias, self.mask(index, dtype)?)? };
        // A fused kernel keeps nothing for backward unless the queries, keys or values have a gradient.
        let trains_only_bias =
            mask.as_ref().is_some_and(Tensor::requires_grad) && !inputs.iter().any(|input| input.requires_grad());
        let queries = &if trains_only_bias { as_leaf(queries)? } else { queries.clone() };
        let dropout = if shape.has_dropout { options.dropout } else { 0.0 };
        let call = Sdpa { queries, keys, values, mask: mask.as_ref(), dropout, is_causal, scale: options.scale };

        // Of an accelerator's fused kernels only flash takes grouped heads, and it takes no mask and no fp32. Dropout's
        // masks must not depend on that choice, which may differ when a layer is recomputed.
        let repeats_kv =
            shape.is_grouped && device != Device::CPU && (shape.has_dropout || call.backend()? == Backend::Math);
        if repeats_kv {
            return Sdpa { keys: &repeat_kv(keys, num_heads)?, values: &repeat_kv(values, num_heads)?, ..call }
                .run(pass.generator());
        }
        call.run(pass.generator())
    }

    /// The bias as `[num_heads, queries, keys]`, padded or cut to the bucket's size.
    fn fit_bias(&self, bias: &Tensor, bucket: &Bucket) -> Result<Tensor> {
        let bias = &if bias.shape().len() == 2 { expand_distance_bias(bias)? } else { bias.clone() };
        let [_, queries, keys] = bias.dims()?;
        let query_padding = bucket.queries.saturating_sub(queries);
        let key_padding = bucket.keys.saturating_sub(keys);
        let covers_examples = self.lengths.iter().all(|lengths| lengths.0 <= queries && lengths.1 <= keys);
        let bias = if covers_examples && query_padding + key_padding > 0 {
            &operator!("aten::constant_pad_nd", bias, [0, key_padding, 0, query_padding])?.remove(0)
        } else {
            bias
        };
        bias.narrow(1, 0, bucket.queries)?.narrow(2, 0, bucket.keys)
    }

    /// A bucket's mask. It is cached in the first type that is asked for, so that the layers all save the same tensor.
    fn mask(&self, index: usize, dtype: DType) -> Result<Option<Tensor>> {
        let (bucket, cached) = &self.rectangles[index];
        let mask = if let Some(mask) = cached.get() {
            mask
        } else {
            // The layer that asks first may be visiting another card.
            let mask = match self.make_mask(bucket)? {
                Some(mask) => Some(mask.to(self.device, dtype)?),
                None => None,
            };
            cached.get_or_init(|| mask)
        };
        let Some(mask) = mask else { return Ok(None) };
        Ok(Some(mask.to_dtype(dtype)?))
    }

    /// What to add to the scores to hide keys. Padding lies at the end, where a causal query never looks.
    fn make_mask(&self, bucket: &Bucket) -> Result<Option<Tensor>> {
        // The keys that each row of the mask lets through.
        let (visible, shape) = match self.mask_type {
            MaskType::Bidirectional => {
                let mut visible: Vec<_> = bucket.examples.iter().map(|&example| 0..self.lengths[example].1).collect();
                visible.resize(bucket.rows, 0..bucket.keys);
                (visible, [bucket.rows, 1, 1, bucket.keys])
            }
            MaskType::Causal | MaskType::SlidingWindow(_) => {
                let window = if let MaskType::SlidingWindow(window) = self.mask_type { window } else { usize::MAX };
                let visible = (1..=bucket.queries).map(|end| end.saturating_sub(window)..end).collect();
                (visible, [1, 1, bucket.queries, bucket.keys])
            }
            MaskType::BidirectionalWindow(reach) => {
                let visible = (0..bucket.queries).map(|query| query.saturating_sub(reach)..query + reach + 1).collect();
                let window = self.mask_of(visible, [1, 1, bucket.queries, bucket.keys])?;
                return self.hide_padding(&window, bucket).map(Some);
            }
        };
        if visible.iter().all(|keys| keys.len() == bucket.keys) && !compiles_shapes(self.device) {
            return Ok(None);
        }
        self.mask_of(visible, shape).map(Some)
    }

    /// A mask that lets these keys through in each of its rows.
    fn mask_of(&self, visible: Vec<Range<usize>>, shape: [usize; 4]) -> Result<Tensor> {
        let mut mask = Vec::new();
        for keys in visible {
            mask.extend((0..shape[3]).map(|key| if keys.contains(&key) { 0.0 } else { f32::NEG_INFINITY }));
        }
        Tensor::from_slice(&mask, &shape, self.device)
    }

    /// Hides each example's padding from its real queries. The others keep their window, or a softmax would be empty.
    fn hide_padding(&self, window: &Tensor, bucket: &Bucket) -> Result<Tensor> {
        let mut lengths: Vec<_> = bucket.examples.iter().map(|&example| self.lengths[example].1 as i64).collect();
        lengths.resize(bucket.rows, 0);
        let lengths = Tensor::from_slice(&lengths, &[bucket.rows, 1, 1, 1], self.device)?;
        let is_padding_key = Tensor::arange(bucket.keys, self.device)?.greater_equal(&lengths)?;
        let query_positions = Tensor::arange(bucket.queries, self.device)?.unsqueeze(1)?;
        let is_real_query = operator!("aten::lt.Tensor", query_positions, lengths)?.remove(0);
        window.masked_fill(&operator!("aten::logical_and", is_real_query, is_padding_key)?[0], f64::NEG_INFINITY)
    }
}

/// From a bias by distance to `[num_heads, queries, keys]`.
fn expand_distance_bias(bias: &Tensor) -> Result<Tensor> {
    let [num_heads, distances] = bias.dims()?;
    if distances % 2 == 0 {
        bug!("a bias by distance has an odd number of scores for each head, not {distances}");
    }
    let length = distances.div_ceil(2);
    let indices: Vec<_> = (0..length).rev().flat_map(|first| first..first + length).map(|index| index as i64).collect();
    bias.index_select(1, &Tensor::from_slice(&indices, &[indices.len()], bias.device())?)?
        .reshape(&[num_heads, length, length])
}

fn as_leaf(tensor: &Tensor) -> Result<Tensor> {
    let leaf = tensor.detach()?;
    leaf.set_requires_grad(true)?;
    Ok(leaf)
}

fn add_bias_and_mask(bias: Option<Tensor>, mask: Option<Tensor>) -> Result<Option<Tensor>> {
    match (bias, mask) {
        (Some(bias), Some(mask)) => bias.add(&mask).map(Some),
        (bias, mask) => Ok(bias.or(mask)),
    }
}
