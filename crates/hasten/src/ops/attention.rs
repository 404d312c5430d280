//! Attention that keeps the examples of a packed batch apart.

use std::cell::OnceCell;

use super::bucket_attention::Buckets;
use super::dropout::drops;
use crate::{Device, Pass, Result, Tensor, bug, kernels, refuse};

/// Which keys of its own example a query sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MaskType {
    /// Every key.
    #[default]
    Bidirectional,
    /// The keys up to the query's position.
    Causal,
    /// This many keys, ending at the query's position.
    SlidingWindow(usize),
    /// The keys at most this far from the query's position, on either side.
    BidirectionalWindow(usize),
}

/// The terms of `softmax(scale q kᵀ + bias) v` that a model chooses.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttentionOptions {
    /// Multiplies the scores.
    pub scale: f64,
    /// Added to the scores by position in the example: `[num_heads, queries, keys]`, as large as the longest example,
    /// and best of [`Packing::longest`]. Or `[num_heads, 2 * longest - 1]`, with a score for each `key - query` from
    /// the lowest, which the CPU's kernel never spreads into a square.
    pub bias: Option<Tensor>,
    /// The dropout rate of the attention weights.
    pub dropout: f64,
    /// Turns each scaled score into `softcap * tanh(score / softcap)`, before the bias and the mask, as in Gemma 2.
    pub softcap: Option<f64>,
    /// `[num_heads]`: one more logit in each head's softmax, which has no value, as in gpt-oss. It may need a gradient.
    pub sinks: Option<Tensor>,
}

impl AttentionOptions {
    /// Options with no bias, soft cap or sinks.
    pub fn new(scale: f64, dropout: f64) -> Self {
        Self { scale, bias: None, dropout, softcap: None, sinks: None }
    }

    /// Sets the bias, or removes it.
    #[must_use]
    pub fn with_bias(self, bias: Option<Tensor>) -> Self {
        Self { bias, ..self }
    }

    /// Sets the soft cap, or removes it.
    #[must_use]
    pub fn with_softcap(self, softcap: Option<f64>) -> Self {
        Self { softcap, ..self }
    }

    /// Sets the sinks, or removes them.
    #[must_use]
    pub fn with_sinks(self, sinks: Option<Tensor>) -> Self {
        Self { sinks, ..self }
    }

    fn check(&self, num_heads: usize) -> Result<()> {
        check_softcap(self.softcap)?;
        if let Some(sinks) = &self.sinks
            && sinks.shape() != [num_heads]
        {
            bug!("attention with {num_heads} heads needs a sink for each, not {sinks:?}");
        }
        Ok(())
    }
}

/// Refuses a soft cap that would make every score NaN.
pub(super) fn check_softcap(softcap: Option<f64>) -> Result<()> {
    if let Some(cap) = softcap
        && !(cap.is_finite() && cap > 0.0)
    {
        refuse!("a soft cap must be a finite number above 0, not {cap}");
    }
    Ok(())
}

/// What decides which kernels can take a layer's attention.
#[expect(clippy::struct_excessive_bools, reason = "each is a term that a layer has or lacks, whatever the others")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttentionShape {
    pub(crate) head_dim: usize,
    pub(crate) mask_type: MaskType,
    pub(crate) is_grouped: bool,
    pub(crate) has_bias: bool,
    pub(crate) has_dropout: bool,
    pub(crate) has_softcap: bool,
    pub(crate) has_sinks: bool,
}

impl AttentionShape {
    /// A shape with a KV head for each query head, and no bias, dropout, soft cap or sinks.
    pub fn new(head_dim: usize, mask_type: MaskType) -> Self {
        // Windows of all sizes take the same kernel.
        let mask_type = match mask_type {
            MaskType::SlidingWindow(_) => MaskType::SlidingWindow(1),
            MaskType::BidirectionalWindow(_) => MaskType::BidirectionalWindow(1),
            MaskType::Bidirectional | MaskType::Causal => mask_type,
        };
        Self { head_dim, mask_type, ..Self::default() }
    }

    /// The size of a head.
    pub fn head_dim(self) -> usize {
        self.head_dim
    }

    /// The same shape with another mask.
    #[must_use]
    pub fn with_mask_type(self, mask_type: MaskType) -> Self {
        Self { mask_type: Self::new(self.head_dim, mask_type).mask_type, ..self }
    }

    /// Whether several query heads share a KV head, as in grouped-query attention.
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

    /// Whether the scores have a soft cap.
    #[must_use]
    pub fn with_softcap(self, has_softcap: bool) -> Self {
        Self { has_softcap, ..self }
    }

    /// Whether each head has a sink.
    #[must_use]
    pub fn with_sinks(self, has_sinks: bool) -> Self {
        Self { has_sinks, ..self }
    }

    /// Whether it has a term that PyTorch's `scaled_dot_product_attention` does not take.
    pub(crate) fn is_beyond_sdpa(self) -> bool {
        self.has_softcap || self.has_sinks
    }

    /// Whether PyTorch's fused attention takes it on a CPU, with no square mask. Where the processor has 16-bit matmuls,
    /// that is faster than hasten's kernel.
    pub(crate) fn suits_host_sdpa(self) -> bool {
        let has_window = !matches!(self.mask_type, MaskType::Causal | MaskType::Bidirectional);
        !(has_window || self.has_bias || self.has_dropout || self.is_beyond_sdpa())
    }
}

/// Where a batch's examples lie. Make one for a forward pass, and use it in every layer.
pub struct Packing {
    mask_type: MaskType,
    /// The numbers of queries and of keys in each example.
    lengths: Vec<(usize, usize)>,
    /// For the plain definition.
    buckets: Buckets,
    cu_seqlens: OnceCell<[Tensor; 2]>,
    device: Device,
}

impl Packing {
    /// For self-attention within examples of these lengths.
    pub fn new(lengths: &[usize], mask_type: MaskType, device: Device) -> Result<Self> {
        Self::from_lengths(lengths, lengths, mask_type, device)
    }

    /// For attention from each example's queries to all the keys of the same example in another packed batch.
    pub fn across(query_lengths: &[usize], key_lengths: &[usize], device: Device) -> Result<Self> {
        Self::from_lengths(query_lengths, key_lengths, MaskType::Bidirectional, device)
    }

    fn from_lengths(
        query_lengths: &[usize],
        key_lengths: &[usize],
        mask_type: MaskType,
        device: Device,
    ) -> Result<Self> {
        let is_usable = |lengths: &[usize]| !lengths.is_empty() && !lengths.contains(&0);
        if query_lengths.len() != key_lengths.len() || !is_usable(query_lengths) || !is_usable(key_lengths) {
            bug!("attention needs a query and a key in each example, and got {query_lengths:?} and {key_lengths:?}");
        }
        if mask_type == MaskType::SlidingWindow(0) {
            refuse!("an attention window must hold at least one key");
        }
        let mask_type = match mask_type {
            MaskType::SlidingWindow(window) if key_lengths.iter().all(|length| *length <= window) => MaskType::Causal,
            MaskType::BidirectionalWindow(reach) if key_lengths.iter().all(|length| length - 1 <= reach) => {
                MaskType::Bidirectional
            }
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

    /// From queries, keys and values of `[tokens, num_heads, head_dim]` to `[tokens, num_heads * head_dim]`.
    ///
    /// Keys and values may have fewer heads, each of which serves a run of query heads. The tokens may be padded to
    /// their [`padded_size`](super::padded_size); nothing attends to that padding, and its results mean nothing.
    pub fn attend(
        &self,
        pass: &Pass,
        [queries, keys, values]: [&Tensor; 3],
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        let [_, num_heads, _] = queries.dims()?;
        options.check(num_heads)?;
        // In mixed precision, rotary positions and norms leave queries and keys wider than the values.
        let dtype = values.dtype();
        let inputs = [&queries.to_dtype(dtype)?, &keys.to_dtype(dtype)?, values];
        // Attention counts as a dropout site whichever kernel runs, so that the choice moves no later mask.
        let site = if drops(pass, options.dropout)? { Some(pass.masks.next_site(options.dropout)) } else { None };
        if let Some(output) = kernels::of(values.device()).varlen_attention(pass, self, inputs, options, site)? {
            return Ok(output);
        }
        self.buckets.attend(pass, inputs, options, self.shape(pass, inputs, options)?, site)
    }

    pub(crate) fn mask_type(&self) -> MaskType {
        self.mask_type
    }

    /// The numbers of queries and of keys in each example.
    pub(crate) fn lengths(&self) -> &[(usize, usize)] {
        &self.lengths
    }

    pub(crate) fn shape(
        &self,
        pass: &Pass,
        [queries, keys, _]: [&Tensor; 3],
        options: &AttentionOptions,
    ) -> Result<AttentionShape> {
        let [_, num_heads, head_dim] = queries.dims()?;
        let [_, num_kv_heads, _] = keys.dims()?;
        Ok(AttentionShape::new(head_dim, self.mask_type)
            .grouped(num_heads != num_kv_heads)
            .with_bias(options.bias.is_some())
            .with_softcap(options.softcap.is_some())
            .with_sinks(options.sinks.is_some())
            .with_dropout(drops(pass, options.dropout)?))
    }

    /// Where each example starts among the queries and among the keys, and where the last ends.
    pub(crate) fn cu_seqlens(&self) -> Result<&[Tensor; 2]> {
        if let Some(cu_seqlens) = self.cu_seqlens.get() {
            return Ok(cu_seqlens);
        }
        let mut cu_seqlens_q = vec![0_i32];
        let mut cu_seqlens_k = vec![0_i32];
        for (example, &(queries, keys)) in self.lengths.iter().enumerate() {
            cu_seqlens_q.push(cu_seqlens_q[example] + queries as i32);
            cu_seqlens_k.push(cu_seqlens_k[example] + keys as i32);
        }
        let upload = |starts: &[i32]| Tensor::from_slice(starts, &[starts.len()], self.device);
        let cu_seqlens = [upload(&cu_seqlens_q)?, upload(&cu_seqlens_k)?];
        Ok(self.cu_seqlens.get_or_init(|| cu_seqlens))
    }
}

/// Attention of each sequence's newest token over a KV cache, if the device has a kernel for that.
///
/// `queries` is `[batch, num_heads, head_dim]`, and keys and values are `[batch or more, capacity, num_kv_heads, head_dim]`.
/// A bias is `[num_heads, batch, keys]`.
pub fn attend_cached(
    inputs: [&Tensor; 3],
    (lengths, mask_type): (&[usize], MaskType),
    options: &AttentionOptions,
) -> Result<Option<Tensor>> {
    let [_, num_heads, _] = inputs[0].dims()?;
    options.check(num_heads)?;
    kernels::of(inputs[0].device()).cached_attention(inputs, lengths, mask_type, options)
}

/// Copies `[tokens, num_kv_heads, head_dim]` to these slots of a KV cache, if the device has a kernel for that.
pub fn store_cached(cache: &Tensor, slots: &[usize], new_states: &Tensor) -> Result<bool> {
    kernels::of(cache.device()).store_cached(cache, slots, new_states)
}
