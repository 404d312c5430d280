//! Attention on a bucket in ordinary operators, for the terms that PyTorch's fused kernels lack.

use hasten_torch::operator;

use super::AttentionOptions;
use super::graph::recomputed;
use crate::{DType, Result, Tensor};

/// The scores that exist at once, unless a block of [`MIN_BLOCK_QUERIES`] has more. They take 128 MiB in 32 bits.
const SCORES_PER_BLOCK: usize = 32 << 20;
const MIN_BLOCK_QUERIES: usize = 16;

/// A call on `[rows, num_heads, length, head_dim]`. The keys and values may have fewer heads.
#[derive(Clone, Copy)]
pub(super) struct EagerAttention<'a> {
    pub(super) queries: &'a Tensor,
    pub(super) keys: &'a Tensor,
    pub(super) values: &'a Tensor,
    /// The bias and the mask.
    pub(super) addend: Option<&'a Tensor>,
    pub(super) sinks: Option<&'a Tensor>,
    pub(super) scale: f64,
    pub(super) softcap: Option<f64>,
}

impl<'a> EagerAttention<'a> {
    pub(super) fn new(
        [queries, keys, values]: [&'a Tensor; 3],
        addend: Option<&'a Tensor>,
        options: &'a AttentionOptions,
    ) -> Self {
        let sinks = options.sinks.as_ref();
        Self { queries, keys, values, addend, sinks, scale: options.scale, softcap: options.softcap }
    }

    /// The attention weights, in the values' type.
    pub(super) fn weights(&self) -> Result<Tensor> {
        let [rows, num_heads, num_queries, _] = self.queries.dims()?;
        let [_, _, num_keys, _] = self.keys.dims()?;
        let scores = self.queries.matmul(&repeat_kv(self.keys, num_heads)?.transpose(2, 3)?)?;
        let mut scores = match self.softcap {
            Some(cap) => scores.to_dtype(DType::F32)?.scale(self.scale / cap)?.tanh()?.scale(cap)?,
            None => scores.scale(self.scale)?,
        };
        if let Some(addend) = self.addend {
            scores = scores.add(addend)?;
        }
        let Some(sinks) = self.sinks else { return scores.softmax(-1)?.to_dtype(self.values.dtype()) };
        let sinks = sinks.to_dtype(DType::F32)?.reshape(&[1, num_heads, 1, 1])?;
        let sinks = operator!("aten::expand", sinks, [rows, num_heads, num_queries, 1])?.remove(0);
        let with_sinks = Tensor::cat(&[scores.to_dtype(DType::F32)?, sinks], 3)?;
        with_sinks.softmax(-1)?.narrow(3, 0, num_keys)?.to_dtype(self.values.dtype())
    }

    /// The output for these weights.
    pub(super) fn mix_values(&self, weights: &Tensor) -> Result<Tensor> {
        weights.matmul(&repeat_kv(self.values, self.queries.shape()[1])?)
    }

    /// The output, for a block of queries at a time. Backward computes each block's scores again.
    pub(super) fn run_recomputed(&self) -> Result<Tensor> {
        let [rows, num_heads, num_queries, _] = self.queries.dims()?;
        let [_, _, num_keys, _] = self.keys.dims()?;
        let max_queries = (SCORES_PER_BLOCK / (rows * num_heads * num_keys)).max(MIN_BLOCK_QUERIES);
        // A power of two, for the devices that compile each shape.
        let block_queries = 1 << max_queries.ilog2();
        let mut outputs = Vec::new();
        for start in (0..num_queries).step_by(block_queries) {
            let length = block_queries.min(num_queries - start);
            let queries = self.queries.narrow(2, start, length)?;
            let addend = match self.addend {
                Some(addend) if addend.shape()[2] > 1 => Some(addend.narrow(2, start, length)?),
                same_for_each_query => same_for_each_query.cloned(),
            };
            outputs.push(EagerAttention { queries: &queries, addend: addend.as_ref(), ..*self }.recomputed_block()?);
        }
        if outputs.len() == 1 { Ok(outputs.remove(0)) } else { Tensor::cat(&outputs, 2) }
    }

    fn recomputed_block(&self) -> Result<Tensor> {
        let Self { scale, softcap, .. } = *self;
        let has_addend = self.addend.is_some();
        let has_sinks = self.sinks.is_some();
        let inputs: Vec<_> =
            [self.queries, self.keys, self.values].into_iter().chain(self.addend).chain(self.sinks).collect();
        recomputed(&inputs, move |inputs| {
            let addend = if has_addend { inputs.get(3) } else { None };
            let sinks = if has_sinks { inputs.last() } else { None };
            let block = EagerAttention {
                queries: &inputs[0],
                keys: &inputs[1],
                values: &inputs[2],
                addend,
                sinks,
                scale,
                softcap,
            };
            block.mix_values(&block.weights()?)
        })
    }
}

/// Repeats each KV head of `[rows, num_kv_heads, length, head_dim]` for the query heads that share it.
pub(super) fn repeat_kv(states: &Tensor, num_heads: usize) -> Result<Tensor> {
    let num_kv_heads = states.shape()[1];
    if num_kv_heads == num_heads { Ok(states.clone()) } else { states.repeat_interleave(num_heads / num_kv_heads, 1) }
}
