//! How context parallelism shares attention's heads among its ranks.

use std::ops::Range;

use crate::even_range;

/// The ranks get whole groups of query heads, each with its key-value head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadSplit {
    /// How often each key-value head is repeated, so that there are groups enough.
    pub kv_repeats: usize,
    groups: usize,
    heads_per_group: usize,
    ranks: usize,
}

impl HeadSplit {
    /// Repeats key-value heads as seldom as gives the ranks equal shares. Where nothing does, shares differ by a group.
    ///
    /// `None` if there are fewer query heads than ranks.
    pub fn new(num_heads: usize, num_kv_heads: usize, ranks: usize) -> Option<Self> {
        let mut repeats = crate::divisors(num_heads.checked_div(num_kv_heads)?);
        let for_equal_shares = repeats.clone().find(|repeats| (num_kv_heads * repeats).is_multiple_of(ranks));
        let kv_repeats = for_equal_shares.or_else(|| repeats.find(|repeats| num_kv_heads * repeats >= ranks))?;
        let groups = num_kv_heads * kv_repeats;
        Some(Self { kv_repeats, groups, heads_per_group: num_heads / groups, ranks })
    }

    /// A rank's key-value heads, counted after they are repeated.
    pub fn kv_heads(&self, rank: usize) -> Range<usize> {
        even_range(self.groups, rank, self.ranks)
    }

    /// A rank's query heads.
    pub fn query_heads(&self, rank: usize) -> Range<usize> {
        let groups = self.kv_heads(rank);
        groups.start * self.heads_per_group..groups.end * self.heads_per_group
    }
}
