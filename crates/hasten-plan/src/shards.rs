//! Which elements of a tensor each rank holds, and how they are grouped into the buckets of collectives.

use std::ops::Range;

/// The elements of a flat tensor that one rank of a group has. The last ranks may have fewer, or none.
///
/// Checkpoints are laid out by this rule, so it must never change.
pub fn shard_range(length: usize, rank: usize, ranks: usize) -> Range<usize> {
    let chunk = length.div_ceil(ranks.max(1));
    chunk.saturating_mul(rank).min(length)..chunk.saturating_mul(rank + 1).min(length)
}

/// The same stretch of each rank's shard of one tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The tensor's position among those that were given.
    pub tensor: usize,
    /// The stretch, counted from the start of a shard. A short shard ends before the stretch does.
    pub columns: Range<usize>,
    /// Where the stretch starts in a row of its bucket.
    pub offset: usize,
}

/// Groups tensors, in order, into buckets of about `capacity` elements, each of which has a row for each rank.
///
/// A tensor is its length and its kind, and a bucket has one kind. A tensor that is larger than a bucket is cut, unless
/// there is one rank, whose collective can work in place.
pub fn plan_comm_buckets<K: PartialEq>(tensors: &[(usize, K)], ranks: usize, capacity: usize) -> Vec<Vec<Segment>> {
    let max_columns = (capacity / ranks.max(1)).max(1);
    let mut buckets = Vec::new();
    let mut open_bucket: Vec<Segment> = Vec::new();
    let mut used_columns = 0;
    for (tensor, (length, kind)) in tensors.iter().enumerate() {
        let shard_length = shard_range(*length, 0, ranks).len();
        let segment_length = if ranks > 1 { max_columns } else { shard_length.max(1) };
        for start in (0..shard_length).step_by(segment_length) {
            let columns = start..shard_length.min(start + segment_length);
            if let Some(last) = open_bucket.last()
                && (tensors[last.tensor].1 != *kind || used_columns + columns.len() > max_columns)
            {
                buckets.push(std::mem::take(&mut open_bucket));
                used_columns = 0;
            }
            let offset = used_columns;
            used_columns += columns.len();
            open_bucket.push(Segment { tensor, columns, offset });
        }
    }
    if !open_bucket.is_empty() {
        buckets.push(open_bucket);
    }
    buckets
}
