//! Context parallelism: each rank has a run of a packed batch's tokens, and in attention all tokens of some heads.
//!
//! All-to-alls turn the one into the other (Jacobs et al., 2023, "DeepSpeed Ulysses"). Attention then sees whole examples,
//! so it keeps its kernels, its windows and its masks, and the ranks' work is equal however ragged the examples are.

use std::ops::Range;

use hasten_plan::HeadSplit;
use hasten_torch::{operator, without_autocast};

use super::differentiable::{all_reduce_in_forward, all_to_all};
use crate::model::dropout_mask::HeadWindow;
use crate::ops::{AttentionOptions, padded_size};
use crate::{Group, Pass, Result, Tensor, refuse};

/// This rank's part of a packed batch.
#[derive(Clone)]
pub struct TokenShare {
    group: Group,
    /// The rows that attention takes: all the batch's tokens, padded to suit the device.
    whole_rows: usize,
    /// The rows on each rank. On the last ranks some are padding.
    rows: usize,
}

impl TokenShare {
    /// For a batch of so many tokens. `None` without context parallelism.
    pub fn of(pass: &Pass, tokens: usize) -> Option<Self> {
        let group = pass.mesh.context.clone();
        if group.size() == 1 {
            return None;
        }
        pass.has_shared_tokens.set(true);
        let rows = padded_size(tokens.div_ceil(group.size()), pass.device());
        Some(Self { group, whole_rows: padded_size(tokens, pass.device()), rows })
    }

    /// This rank's rows of the batch. They may reach past its end.
    pub fn rows(&self) -> Range<usize> {
        self.group.rank() * self.rows..(self.group.rank() + 1) * self.rows
    }

    /// The same [packed](Pass::packed) pass, in which dropout knows that it gets this rank's rows.
    #[must_use]
    pub fn narrow(&self, pass: &Pass) -> Pass {
        pass.on_rows(self.rows())
    }

    /// The sum of the ranks' terms. Each must go on to compute the same loss from it.
    pub fn sum(&self, term: Tensor) -> Result<Tensor> {
        all_reduce_in_forward(&self.group, term, "the results of the context's parts")
    }

    /// From this rank's rows of queries, keys and values, each `[rows, heads, head_dim]`, to `[rows, heads * head_dim]`.
    ///
    /// `attend` gets all the batch's tokens for this rank's heads.
    pub fn attend(
        &self,
        pass: &Pass,
        [queries, keys, values]: [&Tensor; 3],
        options: &AttentionOptions,
        attend: impl FnOnce([&Tensor; 3], &AttentionOptions) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let [_, num_heads, head_dim] = queries.dims()?;
        let [_, num_kv_heads, _] = keys.dims()?;
        let Some(split) = HeadSplit::new(num_heads, num_kv_heads, self.group.size()) else {
            refuse!(
                "context parallelism of {} needs as many attention heads, and a layer has {num_heads}",
                self.group.size()
            );
        };
        let own_heads = split.query_heads(self.group.rank());
        let sinks =
            options.sinks.as_ref().map(|sinks| sinks.narrow(0, own_heads.start, own_heads.len())).transpose()?;

        let device = values.device();
        let dtype = values.dtype();
        let narrowed = [&queries.to_dtype(dtype)?, &keys.to_dtype(dtype)?, values];
        let whole = without_autocast(device, || self.scatter_heads(split, narrowed))?;
        pass.masks.set_head_window(Some(HeadWindow { first: own_heads.start, of: num_heads }));
        let output = attend(whole.each_ref(), &options.clone().with_sinks(sinks));
        pass.masks.set_head_window(None);
        without_autocast(device, || self.gather_heads(split, &output?, head_dim))
    }

    /// One all-to-all from this rank's rows of all heads to all rows of its own heads.
    fn scatter_heads(&self, split: HeadSplit, [queries, keys, values]: [&Tensor; 3]) -> Result<[Tensor; 3]> {
        let ranks = 0..self.group.size();
        let query_counts: Vec<_> = ranks.clone().map(|rank| split.query_heads(rank).len()).collect();
        let kv_counts: Vec<_> = ranks.clone().map(|rank| split.kv_heads(rank).len()).collect();
        let repeated = |heads: &Tensor| match split.kv_repeats {
            1 => Ok(heads.clone()),
            repeats => heads.repeat_interleave(repeats, 1),
        };
        let by_rank = [
            queries.split(&query_counts, 1)?,
            repeated(keys)?.split(&kv_counts, 1)?,
            repeated(values)?.split(&kv_counts, 1)?,
        ];
        let mut messages = Vec::new();
        for rank in ranks {
            messages.push(Tensor::cat(&by_rank.each_ref().map(|parts| parts[rank].clone()), 1)?.flatten(0, -1)?);
        }

        let own = self.group.rank();
        let sent: Vec<_> = messages.iter().map(Tensor::numel).collect();
        let received = vec![sent[own]; self.group.size()];
        let flat = all_to_all(&self.group, &Tensor::cat(&messages, 0)?, sent, received, "attention's inputs")?;
        let counts = [query_counts[own], kv_counts[own], kv_counts[own]];
        let shape = [self.group.size() * self.rows, counts.iter().sum(), queries.shape()[2]];
        let parts = with_rows(&flat.reshape(&shape)?, self.whole_rows)?.split(&counts, 1)?;
        Ok([parts[0].contiguous()?, parts[1].contiguous()?, parts[2].contiguous()?])
    }

    /// The reverse, for attention's output.
    fn gather_heads(&self, split: HeadSplit, output: &Tensor, head_dim: usize) -> Result<Tensor> {
        let ranks = self.group.size();
        let received: Vec<_> = (0..ranks).map(|rank| self.rows * split.query_heads(rank).len() * head_dim).collect();
        let sent = vec![received[self.group.rank()]; ranks];
        let flat = with_rows(output, ranks * self.rows)?.flatten(0, -1)?;
        let flat = all_to_all(&self.group, &flat, sent, received.clone(), "attention's outputs")?;
        let mut parts = Vec::new();
        for part in flat.split(&received, 0)? {
            parts.push(part.reshape(&[self.rows, part.numel() / self.rows])?);
        }
        Tensor::cat(&parts, 1)
    }
}

/// Cuts padding off the first dimension, or adds zeros to it.
fn with_rows(tensor: &Tensor, rows: usize) -> Result<Tensor> {
    let shape = tensor.shape();
    if shape[0] == rows {
        return Ok(tensor.clone());
    }
    // The amounts go from the last dimension to the first, and one that is negative cuts.
    let mut padding = vec![0; 2 * shape.len()];
    padding[2 * shape.len() - 1] = rows as i64 - shape[0] as i64;
    Ok(operator!("aten::constant_pad_nd", tensor, padding)?.remove(0))
}
