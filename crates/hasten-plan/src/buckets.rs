//! Grouping examples of similar length, so that attention makes few calls and pads little.

use std::collections::BTreeMap;

use crate::round_size;

/// Examples that attention treats as one rectangle.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bucket {
    /// The examples' positions in the batch.
    pub examples: Vec<usize>,
    /// The most queries that any example has, or more.
    pub queries: usize,
    /// The most keys that any example has, or more.
    pub keys: usize,
    /// The rectangle's rows: one for each example, and any filler.
    pub rows: usize,
}

/// The most buckets that [`rounded_buckets`] makes.
pub const MAX_BUCKETS: usize = 4;

/// How the rectangles for an accelerator are sized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// Sides are multiples of 16, which fused kernels take without a copy.
    Aligned,
    /// For a device that compiles each new shape: sides of a few sizes, and rows that are a power of two.
    FewShapes,
}

impl Rounding {
    /// The padded scores per head that cost as much as the launches for one more bucket.
    fn call_cost(self) -> usize {
        match self {
            Self::Aligned => 1 << 18,
            // Such a device seldom has fused attention, so its padding is also kept for backward.
            Self::FewShapes => 1 << 14,
        }
    }

    fn bucket(self, examples: Vec<usize>, queries: usize, keys: usize, min_side: usize) -> Bucket {
        match self {
            Self::Aligned => Bucket {
                queries: queries.next_multiple_of(16),
                keys: keys.next_multiple_of(16),
                rows: examples.len(),
                examples,
            },
            Self::FewShapes => {
                let longer = round_size(queries.max(keys).max(min_side));
                // The shorter side of cross-attention has fewer sizes, because its shapes multiply with the other's.
                let side = |size: usize| size.max(min_side).next_power_of_two().min(longer);
                Bucket { queries: side(queries), keys: side(keys), rows: examples.len().next_power_of_two(), examples }
            }
        }
    }

    fn merge(self, first: &Bucket, second: &Bucket) -> Bucket {
        let examples = [&first.examples[..], &second.examples].concat();
        // Their sides are rounded already.
        self.bucket(examples, first.queries.max(second.queries), first.keys.max(second.keys), 0)
    }
}

impl Bucket {
    /// The attention scores of one head, padding included.
    pub fn scores(&self) -> usize {
        self.rows * self.queries * self.keys
    }
}

/// Groups examples, given as counts of queries and keys, into at most [`MAX_BUCKETS`] rectangles of rounded sizes.
pub fn rounded_buckets(lengths: &[(usize, usize)], rounding: Rounding) -> Vec<Bucket> {
    let mut by_size = BTreeMap::<usize, Vec<usize>>::new();
    for (example, &(queries, keys)) in lengths.iter().enumerate() {
        by_size.entry(round_size(queries.max(keys))).or_default().push(example);
    }
    // Small sides would add shapes and save little, unless the whole batch is short.
    let longest = lengths.iter().map(|&(queries, keys)| queries.max(keys)).max().unwrap_or(0);
    let min_side = longest.clamp(16, 64).next_power_of_two();
    let mut buckets = Vec::new();
    for examples in by_size.into_values() {
        let queries = examples.iter().map(|&example| lengths[example].0).max().unwrap_or(0);
        let keys = examples.iter().map(|&example| lengths[example].1).max().unwrap_or(0);
        buckets.push(rounding.bucket(examples, queries, keys, min_side));
    }
    // The neighbours that add the least padding merge, until no merge is needed or worth its padding.
    loop {
        let padding = |pair: &[Bucket]| {
            rounding.merge(&pair[0], &pair[1]).scores().saturating_sub(pair[0].scores() + pair[1].scores())
        };
        let Some((added_padding, index)) = buckets.windows(2).map(padding).zip(0..).min() else { return buckets };
        if buckets.len() <= MAX_BUCKETS && added_padding > rounding.call_cost() {
            return buckets;
        }
        let second = buckets.remove(index + 1);
        buckets[index] = rounding.merge(&buckets[index], &second);
    }
}

/// Groups examples, given as counts of queries and keys, in the order of each bucket's first example.
///
/// A bucket holds at most `call_cost` attention scores on padding: the price, in scores, of making another call.
pub fn length_buckets(lengths: &[(usize, usize)], call_cost: usize) -> Vec<Bucket> {
    let mut order: Vec<usize> = (0..lengths.len()).collect();
    order.sort_by_key(|&example| lengths[example]);
    let mut buckets: Vec<Bucket> = Vec::new();
    let mut real_scores = 0;
    for example in order {
        let (queries, keys) = lengths[example];
        real_scores += queries * keys;
        if let Some(bucket) = buckets.last_mut() {
            let grown_queries = bucket.queries.max(queries);
            let grown_keys = bucket.keys.max(keys);
            if (bucket.examples.len() + 1) * grown_queries * grown_keys - real_scores <= call_cost {
                bucket.examples.push(example);
                bucket.queries = grown_queries;
                bucket.keys = grown_keys;
                continue;
            }
        }
        buckets.push(Bucket { examples: vec![example], queries, keys, rows: 1 });
        real_scores = queries * keys;
    }
    for bucket in &mut buckets {
        bucket.examples.sort_unstable();
        bucket.rows = bucket.examples.len();
    }
    buckets.sort_by_key(|bucket| bucket.examples[0]);
    buckets
}
