//! Attention that keeps the examples of a packed batch apart.

use std::cell::OnceCell;

use super::bucket_attention::Buckets;
use super::dropout::drops;
use crate::{Device, Pass, Result, Tensor, kernels, refuse};

/// Which keys of its own example a query sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MaskType {
    /// All of them.
    #[default]
    Bidirectional,
    /// Those up to its own position.
    Causal,
    /// This many, ending at its own position.
    SlidingWindow(usize),
}

/// The terms of `softmax(scale q kᵀ + bias) v` that a model chooses.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttentionOptions {
    /// Multiplies the scores.
    pub scale: f64,
    /// Added to the scores by position in the example: `[heads, queries, keys]`, as large as the longest example,
    /// and best of [`Packing::longest`]. Or `[heads, 2 * longest - 1]`, with a score for each `key - query` from the
    /// lowest, which the CPU's kernel never spreads into a square.
    pub bias: Option<Tensor>,
    /// The dropout rate of the attention weights.
    pub dropout: f64,
}

impl AttentionOptions {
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

/// What decides which kernels can take a layer's attention.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttentionShape {
    pub(crate) head_dim: usize,
    pub(crate) mask_type: MaskType,
    pub(crate) is_grouped: bool,
    pub(crate) has_bias: bool,
    pub(crate) has_dropout: bool,
}

impl AttentionShape {
    /// With a key head for each query head, and no bias or dropout.
    pub fn new(head_dim: usize, mask_type: MaskType) -> Self {
        // Windows of all sizes take the same kernel.
        let mask_type = if let MaskType::SlidingWindow(_) = mask_type { MaskType::SlidingWindow(1) } else { mask_type };
        Self { head_dim, mask_type, is_grouped: false, has_bias: false, has_dropout: false }
    }

    /// With another mask_type.
    #[must_use]
    pub fn with_mask_type(self, mask_type: MaskType) -> Self {
        Self { mask_type: Self::new(self.head_dim, mask_type).mask_type, ..self }
    }

    /// Whether several query heads share a key head.
    #[must_use]
    pub fn grouped(self, is_grouped: bool) -> Self {
        Self { is_grouped, ..self }
    }

    /// Whether a bias is added to the scores.
    #[must_use]
    pub fn with_bias(self, has_bias: bool) -> Self {
        Self { has_bias, ..self }
    }

    /// Whether the weights are dropped out.
    #[must_use]
    pub fn with_dropout(self, has_dropout: bool) -> Self {
        Self { has_dropout, ..self }
    }
}

/// Where a batch's examples lie. Make one for a forward pass, and use it in every layer.
pub struct Packing {
    mask_type: MaskType,
    /// Each example's queries and keys.
    lengths: Vec<(usize, usize)>,
    /// For the plain definition.
    buckets: Buckets,
    cu_seqlens: OnceCell<[Tensor; 2]>,
    device: Device,
}

impl Packing {
    /// For self-attention within examples of these lengths.
    pub fn new(lengths: &[usize], mask_type: MaskType, device: Device) -> Result<Self> {
        Self::plan(lengths, lengths, mask_type, device)
    }

    /// For attention from each example's queries to all the keys of the same example in another packed batch.
    pub fn across(query_lengths: &[usize], key_lengths: &[usize], device: Device) -> Result<Self> {
        Self::plan(query_lengths, key_lengths, MaskType::Bidirectional, device)
    }

    fn plan(query_lengths: &[usize], key_lengths: &[usize], mask_type: MaskType, device: Device) -> Result<Self> {
        let usable = |lengths: &[usize]| !lengths.is_empty() && !lengths.contains(&0);
        if query_lengths.len() != key_lengths.len() || !usable(query_lengths) || !usable(key_lengths) {
            refuse!("attention needs a query and a key in each example, and got {query_lengths:?} and {key_lengths:?}");
        }
        if mask_type == MaskType::SlidingWindow(0) {
            refuse!("an attention window must hold at least one key");
        }
        let mask_type = match mask_type {
            MaskType::SlidingWindow(window) if key_lengths.iter().all(|length| *length <= window) => MaskType::Causal,
            mask_type => mask_type,
        };
        let lengths: Vec<_> = query_lengths.iter().copied().zip(key_lengths.iter().copied()).collect();
        let buckets = Buckets::new(&lengths, mask_type, device);
        Ok(Self { mask_type, lengths, buckets, cu_seqlens: OnceCell::new(), device })
    }

    /// The most queries that attention computes for an example, with any padding.
    pub fn longest(&self) -> usize {
        self.buckets.longest()
    }

    /// Whether a position bias is best given by distance, and not by pairs. See [`AttentionOptions::bias`].
    pub fn prefers_bias_by_distance(device: Device) -> bool {
        kernels::of(device).takes_bias_by_distance()
    }

    /// From queries, keys and values of `[tokens, heads, width]` to `[tokens, heads * width]`.
    ///
    /// Keys and values may have fewer heads, each of which serves a run of query heads. The tokens may be padded to
    /// their [`padded_size`](super::padded_size); nothing attends to that padding, and its results mean nothing.
    pub fn attend(
        &self,
        pass: &Pass,
        [queries, keys, values]: [&Tensor; 3],
        attention: &AttentionOptions,
    ) -> Result<Tensor> {
        // In mixed precision, rotary positions and norms leave queries and keys wider than the values.
        let dtype = values.dtype();
        let inputs = [&queries.to_dtype(dtype)?, &keys.to_dtype(dtype)?, values];
        // It counts as a site whichever kernel runs, so that the choice moves no later mask.
        let site = drops(pass, attention.dropout)?.then(|| pass.masks.next_site(attention.dropout));
        if let Some(output) = kernels::of(values.device()).varlen_attention(pass, self, inputs, attention, site)? {
            return Ok(output);
        }
        self.buckets.attend(pass, inputs, attention, self.shape(pass, inputs, attention)?, site)
    }

    pub(crate) fn mask_type(&self) -> MaskType {
        self.mask_type
    }

    /// Each example's queries and keys.
    pub(crate) fn lengths(&self) -> &[(usize, usize)] {
        &self.lengths
    }

    pub(crate) fn shape(
        &self,
        pass: &Pass,
        [queries, keys, _]: [&Tensor; 3],
        terms: &AttentionOptions,
    ) -> Result<AttentionShape> {
        let [_, heads, head_dim] = queries.dims()?;
        let [_, kv_heads, _] = keys.dims()?;
        Ok(AttentionShape::new(head_dim, self.mask_type)
            .grouped(heads != kv_heads)
            .with_bias(terms.bias.is_some())
            .with_dropout(drops(pass, terms.dropout)?))
    }

    /// Where each example starts among the queries and among the keys, and where the last ends.
    pub(crate) fn cu_seqlens(&self) -> Result<&[Tensor; 2]> {
        if let Some(cu_seqlens) = self.cu_seqlens.get() {
            return Ok(cu_seqlens);
        }
        let (mut of_queries, mut of_keys) = (vec![0_i32], vec![0_i32]);
        for (example, &(queries, keys)) in self.lengths.iter().enumerate() {
            of_queries.push(of_queries[example] + queries as i32);
            of_keys.push(of_keys[example] + keys as i32);
        }
        let upload = |starts: &[i32]| Tensor::from_slice(starts, &[starts.len()], self.device);
        let cu_seqlens = [upload(&of_queries)?, upload(&of_keys)?];
        Ok(self.cu_seqlens.get_or_init(|| cu_seqlens))
    }
}

/// Attention of each text's newest token over a KV cache, if the device has a kernel for that.
///
/// `queries` is `[texts, heads, head_dim]`, and keys and values are `[texts, capacity, kv_heads, head_dim]`.
pub fn attend_cached(
    inputs: [&Tensor; 3],
    (lengths, mask_type): (&[usize], MaskType),
    terms: &AttentionOptions,
) -> Result<Option<Tensor>> {
    kernels::of(inputs[0].device()).cached_attention(inputs, lengths, mask_type, terms)
}

/// Copies `[tokens, kv_heads, head_dim]` to these places among a cache's tokens, if the device has a kernel for that.
pub fn store_cached(cache: &Tensor, places: &[usize], fresh: &Tensor) -> Result<bool> {
    kernels::of(cache.device()).store_cached(cache, places, fresh)
}
