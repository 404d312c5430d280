//! Attention on a bucket in ordinary operators, for the terms that PyTorch's fused kernels lack.

use hasten_torch::operator;

use super::graph::recomputed;
use super::{AttentionOptions, MaskType, compiles_shapes};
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
    ///
    /// The addend must hold the mask. Its type only lets a block skip the keys that none of its queries sees.
    pub(super) fn run_recomputed(&self, mask_type: MaskType) -> Result<Tensor> {
        let [rows, num_heads, _, _] = self.queries.dims()?;
        let [_, _, num_keys, _] = self.keys.dims()?;
        let max_queries = (SCORES_PER_BLOCK / (rows * num_heads * num_keys)).max(MIN_BLOCK_QUERIES);
        // A device that compiles each shape gets blocks of one shape, and of few sizes.
        let mask_type = if compiles_shapes(self.queries.device()) { MaskType::Bidirectional } else { mask_type };
        self.run_in_blocks(1 << max_queries.ilog2(), mask_type)
    }

    fn run_in_blocks(&self, block_queries: usize, mask_type: MaskType) -> Result<Tensor> {
        let [_, _, num_queries, _] = self.queries.dims()?;
        let [_, _, num_keys, _] = self.keys.dims()?;
        if num_queries <= block_queries {
            return self.recomputed_block();
        }
        let mut outputs = Vec::new();
        for start in (0..num_queries).step_by(block_queries) {
            let end = num_queries.min(start + block_queries);
            let seen = match mask_type {
                MaskType::Bidirectional => 0..num_keys,
                MaskType::Causal => 0..end,
                MaskType::SlidingWindow(window) => (start + 1).saturating_sub(window)..end,
                MaskType::BidirectionalWindow(reach) => start.saturating_sub(reach)..num_keys.min(end + reach),
            };
            let addend = match self.addend {
                // A mask of padding has one row for all the queries.
                Some(addend) if addend.shape()[2] == 1 => Some(addend.narrow(3, seen.start, seen.len())?),
                Some(addend) => Some(addend.narrow(2, start, end - start)?.narrow(3, seen.start, seen.len())?),
                None => None,
            };
            let block = EagerAttention {
                queries: &self.queries.narrow(2, start, end - start)?,
                keys: &self.keys.narrow(2, seen.start, seen.len())?,
                values: &self.values.narrow(2, seen.start, seen.len())?,
                addend: addend.as_ref(),
                ..*self
            };
            outputs.push(block.recomputed_block()?);
        }
        Tensor::cat(&outputs, 2)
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

#[cfg(test)]
mod tests {
    use hasten_torch::Generator;

    use super::*;
    use crate::Device;

    #[test]
    fn blocks_of_queries_agree_with_the_whole() -> Result<()> {
        const LENGTH: usize = 11;
        let generator = Generator::new(Device::CPU, 0)?;
        let leaves @ [queries, keys, values, sinks] =
            &[&[2, 4, LENGTH, 3][..], &[2, 2, LENGTH, 3], &[2, 2, LENGTH, 3], &[4]].map(|shape| {
                let leaf = Tensor::empty(shape, DType::F32, Device::CPU).unwrap();
                leaf.normal_(0.0, 1.0, &generator).unwrap();
                leaf.set_requires_grad(true).unwrap();
                leaf
            });
        let outcome = |output: Tensor| {
            output.sin()?.sum()?.backward()?;
            let mut numbers = output.to_vec::<f32>()?;
            for leaf in leaves {
                numbers.extend(leaf.grad()?.unwrap().to_vec::<f32>()?);
                leaf.clear_grad()?;
            }
            Ok::<_, crate::Error>(numbers)
        };
        let options = AttentionOptions::new(0.7, 0.0).with_softcap(Some(2.0)).with_sinks(Some(sinks.clone()));
        for mask_type in
            [MaskType::Bidirectional, MaskType::Causal, MaskType::SlidingWindow(3), MaskType::BidirectionalWindow(2)]
        {
            let is_seen = |query: usize, key: usize| match mask_type {
                MaskType::Bidirectional => key < LENGTH - 2,
                MaskType::Causal => key <= query,
                MaskType::SlidingWindow(window) => key <= query && query - key < window,
                MaskType::BidirectionalWindow(reach) => query.abs_diff(key) <= reach,
            };
            let rows = if mask_type == MaskType::Bidirectional { 1 } else { LENGTH };
            let mask: Vec<_> = (0..rows * LENGTH)
                .map(|at| if is_seen(at / LENGTH, at % LENGTH) { 0.0 } else { f32::NEG_INFINITY })
                .collect();
            let mask = Tensor::from_slice(&mask, &[1, 1, rows, LENGTH], Device::CPU)?;
            let call = EagerAttention::new([queries, keys, values], Some(&mask), &options);
            let expected = outcome(call.mix_values(&call.weights()?)?)?;
            let found = outcome(call.run_in_blocks(4, mask_type)?)?;
            assert_eq!(found.len(), expected.len());
            assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5), "{mask_type:?}");
        }
        Ok(())
    }
}
