//! Flat shards in the buckets of collectives, and the all-gather that makes sharded tensors whole.
//!
//! A bucket is one buffer of `[ranks, columns]` for several tensors. Row `r` holds a segment of rank `r`'s shard of each.

use std::collections::VecDeque;
use std::ops::Range;

use hasten_plan::{Segment, even_range, plan_comm_buckets, shard_range};

use super::Work;
use crate::{DType, Device, Group, Result, Tensor};

/// For Gloo: large enough for the network's full speed, and small enough that copies of a bucket cost little memory.
pub(crate) const BUCKET_ELEMENTS: usize = 4 << 20;
/// One bucket travels while the next is filled.
pub(crate) const BUCKETS_IN_FLIGHT: usize = 2;

pub(crate) fn bucket_columns(bucket: &[Segment]) -> usize {
    bucket.last().map_or(0, |last| last.offset + last.columns.len())
}

/// How many of a segment's columns a shard of this length has. The last ranks' shards may be short or empty.
pub(crate) fn filled_columns(columns: &Range<usize>, shard_length: usize) -> usize {
    columns.end.min(shard_length).saturating_sub(columns.start)
}

/// The same elements, as a view of a full flat tensor and as a view of a bucket's buffer.
pub(crate) struct ViewPair {
    pub(crate) in_tensor: Tensor,
    pub(crate) in_bucket: Tensor,
}

/// Where one segment's elements lie in a full flat tensor and in its bucket's buffer. Padding is in neither view.
pub(crate) fn segment_views(flat: &Tensor, buffer: &Tensor, segment: &Segment) -> Result<Vec<ViewPair>> {
    let [ranks, _] = buffer.dims()?;
    let shard_length = shard_range(flat.numel(), 0, ranks).len();
    let full_shards = flat.numel() / shard_length;
    let short_shard_length = flat.numel() % shard_length;

    // One pair of views serves all the shards of full length, and another the short one after them.
    let mut views = Vec::new();
    for (first_row, rows, row_length) in [(0, full_shards, shard_length), (full_shards, 1, short_shard_length)] {
        let columns = filled_columns(&segment.columns, row_length);
        if columns == 0 {
            continue;
        }
        let shards = flat.narrow(0, first_row * shard_length, rows * row_length)?.reshape(&[rows, row_length])?;
        views.push(ViewPair {
            in_tensor: shards.narrow(1, segment.columns.start, columns)?,
            in_bucket: buffer.narrow(0, first_row, rows)?.narrow(1, segment.offset, columns)?,
        });
    }
    Ok(views)
}

/// Joins the ranks' [even](even_range) shares of a tensor that has `total_rows` in its first dimension.
pub(crate) fn all_gather_rows(group: &Group, own: &Tensor, total_rows: usize, of: &str) -> Result<Tensor> {
    if group.size() == 1 {
        return Ok(own.clone());
    }
    let mut shape = own.shape();
    let row_length: usize = shape[1..].iter().product();
    shape[0] = total_rows;
    let whole = Tensor::empty(&shape, own.dtype(), own.device())?;

    // In buckets, because a backend may copy what it gathers.
    let share_of = |rank: usize| even_range(total_rows, rank, group.size());
    let rows_per_bucket = (BUCKET_ELEMENTS / (row_length * group.size()).max(1)).max(1);
    for start in (0..share_of(0).len()).step_by(rows_per_bucket) {
        let rows_of = |rank: usize| (share_of(rank).len() - start).min(rows_per_bucket);
        let own_rows = padded_rows(&own.narrow(0, start, rows_of(group.rank()))?, rows_of(0))?;
        let bucket = group.all_gather_async(&own_rows, of)?.wait()?;
        for rank in 0..group.size() {
            let rows = bucket.narrow(0, rank * rows_of(0), rows_of(rank))?;
            whole.narrow(0, share_of(rank).start + start, rows_of(rank))?.copy_(&rows)?;
        }
    }
    Ok(whole)
}

/// A contiguous tensor, with rows of zeros after its own up to this number.
pub(crate) fn padded_rows(tensor: &Tensor, rows: usize) -> Result<Tensor> {
    let mut shape = tensor.shape();
    if shape[0] == rows {
        return tensor.contiguous();
    }
    shape[0] = rows - shape[0];
    Tensor::cat(&[tensor.clone(), Tensor::full(&shape, 0.0, tensor.dtype(), tensor.device())?], 0)
}

/// A tensor to fill from each rank's shard.
pub(crate) struct GatherTarget {
    /// For errors.
    pub(crate) name: String,
    /// This rank's flat shard.
    pub(crate) shard: Tensor,
    /// Contiguous, and of the type in which the shards travel.
    pub(crate) full: Tensor,
}

/// An all-gather of several tensors' shards, which is under way.
pub(crate) struct ShardAllGather {
    group: Group,
    targets: Vec<GatherTarget>,
    unsent: VecDeque<Vec<Segment>>,
    in_flight: VecDeque<(Vec<Segment>, Work)>,
}

impl ShardAllGather {
    /// Sends the first buckets. The others follow as those arrive, so that few buffers exist at once.
    pub(crate) fn start(group: &Group, targets: Vec<GatherTarget>) -> Result<Self> {
        Self::start_with(group, targets, BUCKET_ELEMENTS, BUCKETS_IN_FLIGHT)
    }

    /// Sends every bucket now, so that they can arrive while other work runs.
    pub(crate) fn prefetch(group: &Group, targets: Vec<GatherTarget>) -> Result<Self> {
        // On a vendor's backend each collective costs launches, so the tensors of one type make one bucket.
        let bucket_elements = if group.has_vendor_backend() { usize::MAX } else { BUCKET_ELEMENTS };
        Self::start_with(group, targets, bucket_elements, usize::MAX)
    }

    fn start_with(
        group: &Group,
        targets: Vec<GatherTarget>,
        bucket_elements: usize,
        most_in_flight: usize,
    ) -> Result<Self> {
        let tensors: Vec<(usize, (DType, Device))> =
            targets.iter().map(|target| (target.full.numel(), (target.full.dtype(), target.full.device()))).collect();
        let unsent = plan_comm_buckets(&tensors, group.size(), bucket_elements).into();
        let mut all_gather = Self { group: group.clone(), targets, unsent, in_flight: VecDeque::new() };
        for _ in 0..most_in_flight.min(all_gather.unsent.len()) {
            all_gather.send_next_bucket()?;
        }
        Ok(all_gather)
    }

    fn send_next_bucket(&mut self) -> Result<()> {
        let Some(bucket) = self.unsent.pop_front() else { return Ok(()) };
        let first = &self.targets[bucket[0].tensor];
        let own_row = Tensor::full(&[1, bucket_columns(&bucket)], 0.0, first.full.dtype(), first.full.device())?;
        for segment in &bucket {
            let shard = &self.targets[segment.tensor].shard;
            let columns = filled_columns(&segment.columns, shard.numel());
            if columns > 0 {
                own_row.narrow(1, segment.offset, columns)?.copy_(&shard.narrow(
                    0,
                    segment.columns.start,
                    columns,
                )?)?;
            }
        }
        let work = self.group.all_gather_async(&own_row, format_args!("the weights from {}", first.name))?;
        self.in_flight.push_back((bucket, work));
        Ok(())
    }

    /// Gives the full tensors, in the order of their targets.
    pub(crate) fn wait(mut self) -> Result<Vec<Tensor>> {
        while let Some((bucket, work)) = self.in_flight.pop_front() {
            let buffer = work.wait()?;
            self.send_next_bucket()?;
            for segment in &bucket {
                let flat = self.targets[segment.tensor].full.flatten(0, -1)?;
                for views in segment_views(&flat, &buffer, segment)? {
                    views.in_tensor.copy_(&views.in_bucket)?;
                }
            }
        }
        Ok(self.targets.into_iter().map(|target| target.full).collect())
    }
}
