//! The two ways in which ranks divide a parameter: FSDP's flat shards, and tensor parallelism's slices.

use std::ops::Range;

use hasten_plan::even_range;

use super::storage::placeholder;
use crate::parallel_config::ParallelConfig;
use crate::{DType, Group, Result, Tensor, refuse};

/// A fully sharded parameter's tensors on one rank.
pub(crate) struct FlatShard {
    /// This rank's stretch of the flattened value.
    pub(crate) shard: Tensor,
    /// What the model reads. It has the full shape, and memory only while its unit runs.
    pub(crate) unsharded: Tensor,
}

/// Cuts this rank's shard from a full value, as FSDP does (Zhao et al., 2023, "PyTorch FSDP").
///
/// The shards are all-gathered in `gather_dtype`, which may be narrower than the value's own type.
pub(crate) fn shard_parameter(full: Tensor, gather_dtype: DType, parallel: &ParallelConfig) -> Result<FlatShard> {
    let shape = full.shape();
    let range = parallel.owned_range(full.numel());
    // A copy, since a view would keep all of the value alive.
    let shard = full.flatten(0, -1)?.narrow(0, range.start, range.len())?.copy()?;
    drop(full);
    Ok(FlatShard {
        shard: shard.to(parallel.shard_device(), shard.dtype())?,
        unsharded: placeholder(&shape, gather_dtype, parallel.device)?,
    })
}

/// How a layer inside [`Pass::in_parallel`](crate::Pass::in_parallel) is split among the tensor-parallel ranks.
///
/// See [`Builder::split`](crate::Builder::split).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split {
    /// PyTorch's `ColwiseParallel`. Each rank computes some of the outputs: it holds some rows of the weight, and that
    /// part of the bias.
    Outputs,
    /// PyTorch's `RowwiseParallel`. Each rank takes some of the inputs: it holds some columns of the weight, and its
    /// outputs are terms of a sum.
    Inputs,
    /// Each rank holds all of the parameter, and applies it to its own part of the work.
    Shared,
}

/// What the tensor-parallel ranks hold of one parameter, in DTensor's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TpPlacement {
    /// All of it, and each computes its whole gradient.
    Replicate,
    /// An equal slice along this dimension.
    Shard(usize),
    /// Some rows of a table, whose number the ranks need not divide.
    Rows,
    /// All of it, and each computes a term of its gradient.
    Partial,
}

impl TpPlacement {
    pub(crate) fn of(split: Option<Split>, dimensions: usize) -> Self {
        match split {
            None => Self::Replicate,
            Some(Split::Outputs) if dimensions >= 1 => Self::Shard(0),
            Some(Split::Inputs) if dimensions >= 2 => Self::Shard(1),
            Some(_) => Self::Partial,
        }
    }

    pub(crate) fn shard_dim(self) -> Option<usize> {
        match self {
            Self::Shard(dim) => Some(dim),
            Self::Rows => Some(0),
            Self::Replicate | Self::Partial => None,
        }
    }

    /// Refuses a parameter that the ranks cannot share equally, where they must.
    pub(crate) fn check(self, name: &str, shape: &[usize], tp: &Group) -> Result<()> {
        if let Self::Shard(dim) = self
            && !shape[dim].is_multiple_of(tp.size())
        {
            refuse!("{name} has shape {shape:?}, and {} cannot be split among {} processes", shape[dim], tp.size());
        }
        Ok(())
    }

    /// The dimension that is split, and this rank's indices along it.
    pub(crate) fn slice(self, shape: &[usize], tp: &Group) -> Option<(usize, Range<usize>)> {
        self.shard_dim().map(|dim| (dim, even_range(shape[dim], tp.rank(), tp.size())))
    }

    /// The shape of this rank's part.
    pub(crate) fn local_shape(self, shape: &[usize], tp: &Group) -> Vec<usize> {
        let mut local_shape = shape.to_vec();
        if let Some((dim, indices)) = self.slice(shape, tp) {
            local_shape[dim] = indices.len();
        }
        local_shape
    }

    /// This rank's part of a full value.
    pub(crate) fn local_value(self, full: Tensor, tp: &Group) -> Result<Tensor> {
        let Some((dim, indices)) = self.slice(&full.shape(), tp) else { return Ok(full) };
        full.narrow(dim as i64, indices.start, indices.len())?.copy()
    }
}
