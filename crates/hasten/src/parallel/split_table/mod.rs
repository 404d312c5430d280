//! An embedding table or a head whose rows are divided among ranks, and are never all on one.
//!
//! Tensor parallelism gives each of its ranks a slice of the vocabulary, as in Megatron-LM. Full sharding divides that slice
//! again, in whole rows. A lookup then fetches only the rows that it needs, and `head.rs` takes the rest a piece at a time.
//! Either way a rank's rows get the gradient of its whole shard group, so the reducer has no bucket for them.

mod head;

use std::ops::Range;

use hasten_plan::even_range;
use hasten_torch::{operator, without_autocast};

pub use self::head::piece_elements;
use super::differentiable::{all_reduce_in_forward, all_to_all};
use crate::model::sharding::TpPlacement;
use crate::ops::graph::with_backward;
use crate::ops::padded_size;
use crate::{Device, Group, Parameter, Result, Tensor, refuse};

/// A parameter from [`Builder::token_table`](crate::Builder::token_table). All its ranks must make the same calls.
#[derive(Clone)]
pub struct SplitTable {
    weight: Parameter,
    tp: Group,
    /// A group of one unless the rows are sharded.
    shard: Group,
    /// This tensor-parallel rank's part of the vocabulary.
    slice: Range<usize>,
}

impl SplitTable {
    /// `None` if this rank has all the rows.
    pub fn of(weight: &Parameter) -> Option<Self> {
        let mesh = weight.mesh();
        let is_sliced = weight.tp_placement() == TpPlacement::Rows;
        if !is_sliced && !weight.has_sharded_rows() {
            return None;
        }
        let tp = if is_sliced { mesh.tp.clone() } else { Group::default() };
        let shard = if weight.has_sharded_rows() { mesh.shard.clone() } else { Group::default() };
        let slice = even_range(weight.shape()[0], tp.rank(), tp.size());
        Some(Self { weight: weight.clone(), tp, shard, slice })
    }

    /// The ids whose rows a rank of the shard group has.
    fn ids_of(&self, shard_rank: usize) -> Range<usize> {
        let rows = even_range(self.slice.len(), shard_rank, self.shard.size());
        self.slice.start + rows.start..self.slice.start + rows.end
    }

    /// The rank of the shard group that has an id of the slice.
    fn owner_of(&self, id: usize) -> usize {
        // The longer shards come first.
        let short = self.slice.len() / self.shard.size();
        let long_shards = self.slice.len() % self.shard.size();
        let row = id - self.slice.start;
        if row < long_shards * (short + 1) { row / (short + 1) } else { (row - long_shards) / short }
    }

    fn check_id(&self, id: i64) -> Result<usize> {
        let vocab_size = self.weight.shape()[0];
        match usize::try_from(id) {
            Ok(id) if id < vocab_size => Ok(id),
            _ => refuse!("the token id {id} is out of bounds for the {vocab_size} rows of {}", self.weight.name()),
        }
    }

    /// `[ids, embedding_dim]`, on `device`. The row `padding_idx` gets no gradient.
    pub(crate) fn look_up(&self, ids: &[i64], padding_idx: Option<usize>, device: Device) -> Result<Tensor> {
        let ids = ids.iter().map(|id| self.check_id(*id)).collect::<Result<Vec<_>>>()?;
        let mut distinct: Vec<_> = ids.iter().copied().filter(|id| self.slice.contains(id)).collect();
        distinct.sort_unstable();
        distinct.dedup();
        let (rows, rows_per_owner) = self.fetch_rows(&distinct, padding_idx, device)?;

        let position = |id: &usize| {
            let index = distinct.binary_search(id).ok()?;
            let owner = self.owner_of(*id);
            Some(owner * rows_per_owner + index - within(&distinct, &self.ids_of(owner)).start)
        };
        let positions: Vec<_> = ids.iter().map(|id| position(id).unwrap_or(0) as i64).collect();
        let embeds = rows.embedding(&Tensor::from_slice(&positions, &[ids.len()], device)?, None)?;
        if self.tp.size() == 1 {
            return Ok(embeds);
        }
        let is_here: Vec<_> = ids.iter().map(|id| u8::from(self.slice.contains(id))).collect();
        let mask = Tensor::from_slice(&is_here, &[ids.len(), 1], device)?.to_dtype(embeds.dtype())?;
        all_reduce_in_forward(&self.tp, embeds.mul(&mask)?, "the embeddings")
    }

    /// The rows of these sorted ids, owner by owner. Each owner's are padded to one number, which this also gives.
    fn fetch_rows(&self, ids: &[usize], padding_idx: Option<usize>, device: Device) -> Result<(Tensor, usize)> {
        let ranks = self.shard.size();
        let wanted = self.shard.all_gather_object("the tokens to look up", &ids.to_vec())?;
        let counts = wanted.iter().flat_map(|ids| (0..ranks).map(|owner| within(ids, &self.ids_of(owner)).len()));
        let rows_per_owner = padded_size(counts.max().unwrap_or(0).max(1), device);

        let own = self.ids_of(self.shard.rank());
        let mut rows = Vec::new();
        for (rank, ids) in wanted.iter().enumerate() {
            rows.extend(ids[within(ids, &own)].iter().map(|id| (id - own.start) as i64));
            rows.resize((rank + 1) * rows_per_owner, 0);
        }
        let padding_row = padding_idx.filter(|id| own.contains(id)).map(|id| (id - own.start) as i64);
        let found = self.read_rows(&rows, padding_row)?;
        let counts = vec![rows_per_owner; ranks];
        let received =
            all_to_all(&self.shard, &found.to(device, found.dtype())?, counts.clone(), counts, "the embeddings")?;
        Ok((received, rows_per_owner))
    }

    /// Some of this rank's rows. Their gradients are added where they belong, with no table of zeros around them.
    fn read_rows(&self, rows: &[i64], padding_row: Option<i64>) -> Result<Tensor> {
        let table = self.weight.tensor();
        let device = table.device();
        let found = table.detach()?.embedding(&Tensor::from_slice(rows, &[rows.len()], device)?, None)?;
        let this = self.clone();
        let rows = rows.to_vec();
        with_backward(&[&table], found, [], move |[], grad_found| {
            // Each row is summed first, because a GPU adds to one row twice in no fixed order.
            let mut distinct = rows.clone();
            distinct.sort_unstable();
            distinct.dedup();
            distinct.resize(padded_size(distinct.len(), device), distinct[distinct.len() - 1]);
            let position = |row: i64| distinct.partition_point(|other| *other < row) as i64;
            let positions: Vec<_> = rows.iter().copied().map(position).collect();
            let skipped = padding_row.filter(|row| rows.contains(row)).map_or(-1, position);
            let positions = Tensor::from_slice(&positions, &[positions.len()], device)?;
            let scale_grad_by_freq = false;
            let sums = operator!(
                "aten::embedding_dense_backward",
                grad_found,
                positions,
                distinct.len(),
                skipped,
                scale_grad_by_freq
            )?;
            if let Some(gradient) = this.gradient()? {
                operator!(
                    "aten::index_add_",
                    gradient,
                    0_i64,
                    Tensor::from_slice(&distinct, &[distinct.len()], device)?,
                    sums[0]
                )?;
            }
            Ok(vec![None])
        })
    }

    /// The gradient of this rank's rows, if they are trained, for backward to add to in place. Through autograd each use
    /// would make another of that size.
    fn gradient(&self) -> Result<Option<Tensor>> {
        let rows = self.weight.tensor();
        if rows.requires_grad() && rows.grad()?.is_none() {
            rows.set_grad(&rows.detach()?.zeros_like()?)?;
        }
        rows.grad()
    }

    /// All the rows at once, on `device`, for a loss that cannot take them in pieces. It has a gradient.
    pub fn whole(&self, device: Device) -> Result<Tensor> {
        let own = self.weight.tensor();
        let whole = without_autocast(device, || self.weight.gather_within_stage())?;
        let table = self.clone();
        with_backward(&[&own], whole, [], move |[], grad| {
            // The tensor-parallel ranks have the same gradient, and the ranks of a shard group each a term of it.
            let slice = grad.narrow(0, table.slice.start, table.slice.len())?.copy()?;
            let sum = table.shard.all_reduce_async(&slice, table.gradient_name())?.wait()?;
            let ids = table.ids_of(table.shard.rank());
            let rows = sum.narrow(0, ids.start - table.slice.start, ids.len())?.copy()?;
            Ok(vec![Some(rows.to(table.weight.tensor().device(), rows.dtype())?)])
        })
    }

    fn gradient_name(&self) -> String {
        format!("the gradient of {}", self.weight.name())
    }
}

/// The positions of those sorted ids that are in `range`.
fn within(ids: &[usize], range: &Range<usize>) -> Range<usize> {
    ids.partition_point(|id| *id < range.start)..ids.partition_point(|id| *id < range.end)
}
