//! Cutting a batch into parts that fit in memory.

use std::ops::Range;

/// Cuts `sizes` into the fewest consecutive runs that each sum to at most `budget`, as evenly as it can.
///
/// An example larger than the budget gets a run to itself.
pub fn split_by_budget(sizes: &[usize], budget: usize) -> Vec<Range<usize>> {
    // The smallest budget that needs no more runs gives the lowest peak memory for the same number of passes.
    let fewest = fill_greedily(sizes, budget).len();
    let mut low = 0;
    let mut high = budget;
    while low < high {
        let middle = low.midpoint(high);
        if fill_greedily(sizes, middle).len() <= fewest {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    fill_greedily(sizes, high)
}

/// Cuts `sizes` into consecutive runs that are each padded to their largest, and then hold at most `budget` in all and
/// `max_padding` of padding. Sorted sizes need the fewest.
///
/// An example larger than the budget gets a run to itself.
pub fn split_into_rectangles(sizes: &[usize], budget: usize, max_padding: usize) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    let mut largest = 0;
    let mut used = 0_usize;
    for (index, &size) in sizes.iter().enumerate() {
        largest = size.max(largest);
        used = used.saturating_add(size);
        if let Some(run) = runs.last_mut() {
            let area = largest.saturating_mul(run.len() + 1);
            if area <= budget && area - used <= max_padding {
                run.end += 1;
                continue;
            }
        }
        runs.push(index..index + 1);
        largest = size;
        used = size;
    }
    runs
}

fn fill_greedily(sizes: &[usize], budget: usize) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    let mut used = 0_usize;
    for (index, &size) in sizes.iter().enumerate() {
        used = used.saturating_add(size);
        match runs.last_mut() {
            Some(run) if used <= budget => run.end += 1,
            _ => {
                runs.push(index..index + 1);
                used = size;
            }
        }
    }
    runs
}
