//! Which elements of a tensor each process holds, and how they are grouped for a collective.

use std::ops::Range;

/// The elements of a flat tensor that one of `parts` holders has. The last ones may have fewer, or none.
///
/// Checkpoints are laid out by this rule, so it must never change.
pub fn shard_range(length: usize, part: usize, parts: usize) -> Range<usize> {
    let chunk = length.div_ceil(parts.max(1));
    chunk.saturating_mul(part).min(length)..chunk.saturating_mul(part + 1).min(length)
}

/// The same stretch of each holder's shard of one tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The tensor's position among those that were given.
    pub tensor: usize,
    /// The stretch, counted from the start of a shard. A short shard ends before it does.
    pub columns: Range<usize>,
    /// Where the stretch starts in a row of its message.
    pub offset: usize,
}

/// Groups tensors, in order, into messages of about `capacity` elements, each of which has a row for each holder.
///
/// A tensor is its length and its kind, and a message has one kind. A tensor that is larger than a message is cut, unless
/// there is one holder, whose collective can work in place.
pub fn plan_messages<K: PartialEq>(tensors: &[(usize, K)], parts: usize, capacity: usize) -> Vec<Vec<Segment>> {
    let width = (capacity / parts.max(1)).max(1);
    let mut messages: Vec<Vec<Segment>> = Vec::new();
    for (tensor, (length, kind)) in tensors.iter().enumerate() {
        let chunk = shard_range(*length, 0, parts).len();
        let stride = if parts > 1 { width } else { chunk.max(1) };
        for start in (0..chunk).step_by(stride) {
            let columns = start..chunk.min(start + stride);
            let last = messages.last().and_then(|message| message.last());
            let used = last.filter(|last| tensors[last.tensor].1 == *kind).map(|last| last.offset + last.columns.len());
            match (used.filter(|used| used + columns.len() <= width), messages.last_mut()) {
                (Some(offset), Some(message)) => message.push(Segment { tensor, columns, offset }),
                _ => messages.push(vec![Segment { tensor, columns, offset: 0 }]),
            }
        }
    }
    messages
}
