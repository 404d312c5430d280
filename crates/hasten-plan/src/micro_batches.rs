//! Cutting a batch into parts that fit in memory.

use std::ops::Range;

/// Cuts `sizes` into the fewest consecutive runs that each sum to at most `budget`, as evenly as it can.
///
/// An example larger than the budget gets a run to itself.
pub fn split_by_budget(sizes: &[usize], budget: usize) -> Vec<Range<usize>> {
    // The smallest budget that needs no more runs gives the lowest peak memory for the same number of passes.
    let fewest = fill(sizes, budget).len();
    let (mut low, mut high) = (0, budget);
    while low < high {
        let middle = low.midpoint(high);
        if fill(sizes, middle).len() <= fewest {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    fill(sizes, high)
}

fn fill(sizes: &[usize], budget: usize) -> Vec<Range<usize>> {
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
