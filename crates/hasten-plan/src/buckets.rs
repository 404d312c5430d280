//! Grouping examples of similar length, so that attention makes few calls and pads little.

/// Examples that attention treats as one rectangle.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bucket {
    /// Their positions in the batch.
    pub examples: Vec<usize>,
    /// The most queries that any of them has.
    pub queries: usize,
    /// The most keys that any of them has.
    pub keys: usize,
}

/// Groups examples, given as counts of queries and keys, in the order of each bucket's first example.
///
/// A bucket holds at most `call_cost` attention scores on padding: the price, in scores, of making another call.
pub fn length_buckets(lengths: &[(usize, usize)], call_cost: usize) -> Vec<Bucket> {
    let mut order: Vec<usize> = (0..lengths.len()).collect();
    order.sort_by_key(|&example| lengths[example]);
    let mut buckets: Vec<Bucket> = Vec::new();
    let mut useful = 0;
    for example in order {
        let (queries, keys) = lengths[example];
        useful += queries * keys;
        if let Some(bucket) = buckets.last_mut() {
            let (grown_queries, grown_keys) = (bucket.queries.max(queries), bucket.keys.max(keys));
            if (bucket.examples.len() + 1) * grown_queries * grown_keys - useful <= call_cost {
                bucket.examples.push(example);
                (bucket.queries, bucket.keys) = (grown_queries, grown_keys);
                continue;
            }
        }
        buckets.push(Bucket { examples: vec![example], queries, keys });
        useful = queries * keys;
    }
    for bucket in &mut buckets {
        bucket.examples.sort_unstable();
    }
    buckets.sort_by_key(|bucket| bucket.examples[0]);
    buckets
}
