//! An epoch in which each source has the share that `--data-weights` gives it. Sources are repeated, and never cut.

use hasten::{Result, refuse};

/// An epoch may have this many records, or this many times the data's, whichever is more.
const MOST_RECORDS: usize = 1_000_000;
const MOST_GROWTH: usize = 10;

/// The records that each source gives to an epoch: the shortest epoch that has each record at least once.
pub(super) fn epoch_sizes(sizes: &[usize], weights: &[f64]) -> Result<Vec<usize>> {
    let per_weight = sizes.iter().zip(weights).map(|(size, weight)| *size as f64 / weight).fold(0.0, f64::max);
    let wanted: Vec<_> = weights.iter().map(|weight| (weight * per_weight).round()).collect();
    let total: f64 = wanted.iter().sum();
    let records: usize = sizes.iter().sum();
    if total > MOST_RECORDS.max(records * MOST_GROWTH) as f64 {
        refuse!(
            "with these --data-weights, an epoch that has all the {records} records would have {total:.0}. Raise the \
             weight of the large source, or take a slice of it, as in 'NAME,split=train[:10000]'."
        );
    }
    Ok(wanted.into_iter().map(|records| records as usize).collect())
}

/// One of an epoch's records.
pub(super) struct Draw {
    pub(super) source: usize,
    /// Its position among that source's records.
    pub(super) record: usize,
    pub(super) is_repeat: bool,
}

/// The sources take turns, so that any stretch of an unshuffled epoch has their shares too.
pub(super) fn interleave<'a>(sizes: &'a [usize], epoch_sizes: &'a [usize]) -> impl Iterator<Item = Draw> + 'a {
    let mut drawn = vec![0; sizes.len()];
    std::iter::from_fn(move || {
        let progress = |source: &usize| (drawn[*source] as f64 + 0.5) / epoch_sizes[*source] as f64;
        let unfinished = (0..sizes.len()).filter(|&source| drawn[source] < epoch_sizes[source]);
        let source = unfinished.min_by(|first, second| progress(first).total_cmp(&progress(second)))?;
        let size = sizes[source];
        let pass = drawn[source] / size;
        let position = drawn[source] % size;
        drawn[source] += 1;
        // A last pass that is short is spread over the source, which may be sorted.
        let in_pass = size.min(epoch_sizes[source] - pass * size);
        Some(Draw { source, record: position * size / in_pass, is_repeat: pass > 0 })
    })
}
