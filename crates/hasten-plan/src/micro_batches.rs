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
