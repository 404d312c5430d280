//! Attention that keeps the examples of a packed batch apart.
//!
//! Without the CPU's kernel, examples of similar length are gathered into small rectangles for attention alone. The rest
//! of the model never sees padding, and no mask spans the whole batch.

use std::cell::OnceCell;

use hasten_plan::{Bucket, length_buckets, rounded_buckets};
use hasten_torch::operator;

use super::compiles_shapes;
use super::gather::Gather;
use super::host_attention::attend_packed;
use crate::{Device, Pass, Result, Tensor, refuse};

/// The padded scores per head that cost as much as the operator calls for one more bucket.
const CALL_COST: usize = 2048;

/// Which keys of its own example a query sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sight {
    /// All of them.
    All,
    /// Those up to its own position.
    Causal,
    /// This many, ending at its own position.
    Window(usize),
}

/// The terms of `softmax(scale q kᵀ + bias) v` that a model chooses.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attention {
    /// Multiplies the scores.
    pub scale: f64,
    /// Added to the scores by position in the example: `[heads, queries, keys]`, as large as the longest example,
    /// and best of [`Packing::longest`]. Or `[heads, 2 * longest - 1]`, with a score for each `key - query` from the
    /// lowest, which the CPU's kernel never spreads into a square.
    pub bias: Option<Tensor>,
    /// The dropout rate of the attention weights.
    pub dropout: f64,
}

impl Attention {
    /// With no bias.
    pub fn new(scale: f64, dropout: f64) -> Self {
        Self { scale, bias: None, dropout }
    }

    /// With a bias, or none.
    #[must_use]
    pub fn with_bias(self, bias: Option<Tensor>) -> Self {
        Self { bias, ..self }
    }
}

/// Where a batch's examples lie. Make one for a forward pass, and use it in every layer.
pub struct Packing {
    sight: Sight,
    buckets: Vec<(Bucket, OnceCell<Option<Tensor>>)>,
    /// Each example's queries and keys.
    lengths: Vec<(usize, usize)>,
    queries: Gather,
    keys: Gather,
    device: Device,
}

impl Packing {
    /// For self-attention within examples of these lengths.
    pub fn new(lengths: &[usize], sight: Sight, device: Device) -> Result<Self> {
        Self::plan(lengths, lengths, sight, device)
    }

    /// For attention from each example's queries to all the keys of the same example in another packed batch.
    pub fn across(query_lengths: &[usize], key_lengths: &[usize], device: Device) -> Result<Self> {
        Self::plan(query_lengths, key_lengths, Sight::All, device)
    }

    fn plan(query_lengths: &[usize], key_lengths: &[usize], sight: Sight, device: Device) -> Result<Self> {
        let usable = |lengths: &[usize]| !lengths.is_empty() && !lengths.contains(&0);
        if query_lengths.len() != key_lengths.len() || !usable(query_lengths) || !usable(key_lengths) {
            refuse!("attention needs a query and a key in each example, and got {query_lengths:?} and {key_lengths:?}");
        }
        if sight == Sight::Window(0) {
            refuse!("an attention window must hold at least one key");
        }
        let lengths: Vec<_> = query_lengths.iter().copied().zip(key_lengths.iter().copied()).collect();
        let buckets =
            if compiles_shapes(device) { rounded_buckets(&lengths) } else { length_buckets(&lengths, CALL_COST) };
        Ok(Self {
            sight,
            queries: Gather::new(query_lengths, &buckets, |bucket| bucket.queries, device)?,
            keys: Gather::new(key_lengths, &buckets, |bucket| bucket.keys, device)?,
            buckets: buckets.into_iter().map(|bucket| (bucket, OnceCell::new())).collect(),
            lengths,
            device,
        })
    }

    /// The most queries that attention computes for an example, with any padding.
    pub fn longest(&self) -> usize {
        self.buckets.iter().map(|(bucket, _)| bucket.queries).max().unwrap_or(0)
    }

    /// From queries, keys and values of `[tokens, heads, width]` to `[tokens, heads * width]`.
    ///
    /// Keys and values may have fewer heads, each of which serves a run of query heads. The tokens may be padded to
    /// their [`padded_size`](super::padded_size); nothing attends to that padding, and its results mean nothing.
    pub fn attend(&self, pass: &Pass, [queries, keys, values]: [&Tensor; 3], attention: &Attention) -> Result<Tensor> {
        // In mixed precision, rotary positions and norms leave queries and keys wider than the values.
        let ([rows, _, _], dtype) = (queries.dims()?, values.dtype());
        let (queries, keys) = (&queries.to_dtype(dtype)?, &keys.to_dtype(dtype)?);
        if let Some(output) = attend_packed(pass, [queries, keys, values], (&self.lengths, self.sight), attention)? {
            return Ok(output);
        }
        let (queries, keys, values) = (self.queries.split(queries)?, self.keys.split(keys)?, self.keys.split(values)?);
        let mut outputs = Vec::new();
        for index in 0..self.buckets.len() {
            let output = self.attend_bucket(pass, index, [&queries[index], &keys[index], &values[index]], attention)?;
            outputs.push(output.transpose(1, 2)?.flatten(2, 3)?.flatten(0, 1)?);
        }
        self.queries.join(outputs, rows)
    }

    fn attend_bucket(&self, pass: &Pass, index: usize, inputs: [&Tensor; 3], attention: &Attention) -> Result<Tensor> {
        let [queries, keys, values] = inputs;
        let bucket = &self.buckets[index].0;
        let drops = pass.is_training() && attention.dropout != 0.0;
        let is_plainly_causal = match self.sight {
            Sight::All => false,
            Sight::Causal => true,
            Sight::Window(window) => window >= bucket.keys,
        };
        if is_plainly_causal && !drops && attention.bias.is_none() {
            return queries.attention(keys, values, None, true, attention.scale);
        }

        let bias = attention.bias.as_ref().map(|bias| self.fit_bias(bias, bucket)?.unsqueeze(0));
        let bias = match (bias.transpose()?, self.mask(index)?) {
            (Some(bias), Some(mask)) => Some(bias.add(mask)?),
            (bias, mask) => bias.or_else(|| mask.cloned()),
        };
        if !drops {
            let bias = bias.map(|bias| bias.to_dtype(values.dtype())).transpose()?;
            return queries.attention(keys, values, bias.as_ref(), false, attention.scale);
        }

        // PyTorch's own attention would draw its dropout from the global generator.
        let ([_, heads, _, _], [_, key_heads, _, _]) = (queries.dims()?, keys.dims()?);
        let for_each_head = |shared: &Tensor| {
            if heads == key_heads { Ok(shared.clone()) } else { shared.repeat_interleave(heads / key_heads, 1) }
        };
        let scores = queries.matmul(&for_each_head(keys)?.transpose(2, 3)?)?.scale(attention.scale)?;
        let scores = bias.map_or_else(|| Ok(scores.clone()), |bias| scores.add(&bias))?;
        pass.dropout(&scores.softmax(-1)?.to_dtype(values.dtype())?, attention.dropout)?.matmul(&for_each_head(values)?)
    }

    fn fit_bias(&self, bias: &Tensor, bucket: &Bucket) -> Result<Tensor> {
        let bias = &if bias.shape().len() == 2 { by_pairs(bias)? } else { bias.clone() };
        let [_, queries, keys] = bias.dims()?;
        let (more_queries, more_keys) = (bucket.queries.saturating_sub(queries), bucket.keys.saturating_sub(keys));
        let covers_examples = self.queries.longest <= queries && self.keys.longest <= keys;
        let bias = if covers_examples && more_queries + more_keys > 0 {
            &operator!("aten::constant_pad_nd", bias, [0, more_keys, 0, more_queries])?.remove(0)
        } else {
            bias
        };
        bias.narrow(1, 0, bucket.queries)?.narrow(2, 0, bucket.keys)
    }

    fn mask(&self, index: usize) -> Result<Option<&Tensor>> {
        let (bucket, cached) = &self.buckets[index];
        if let Some(mask) = cached.get() {
            return Ok(mask.as_ref());
        }
        let mask = self.make_mask(bucket)?;
        Ok(cached.get_or_init(|| mask).as_ref())
    }

    /// What to add to the scores to hide keys. Padding lies at the end, where a causal query never looks.
    fn make_mask(&self, bucket: &Bucket) -> Result<Option<Tensor>> {
        let (seen, shape): (Vec<_>, _) = match self.sight {
            Sight::All => {
                let seen = bucket.examples.iter().map(|&example| 0..self.lengths[example].1);
                (
                    seen.chain(std::iter::repeat(0..bucket.keys)).take(bucket.rows).collect(),
                    [bucket.rows, 1, 1, bucket.keys],
                )
            }
            Sight::Causal | Sight::Window(_) => {
                let window = if let Sight::Window(window) = self.sight { window } else { usize::MAX };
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
