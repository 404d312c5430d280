//! Dividing a batch among the data-parallel replicas.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::num::NonZeroUsize;

/// For each replica, the positions in `sizes` of its examples, in order. A replica may get none.
///
/// Each example, from the largest down, goes to the replica with the least load (Graham's LPT rule, 1969). So no two
/// loads differ by more than one example's size, and usually by less than the smallest one's.
pub fn balance_batch(sizes: &[usize], replicas: NonZeroUsize) -> Vec<Vec<usize>> {
    let mut largest_first: Vec<usize> = (0..sizes.len()).collect();
    largest_first.sort_by_key(|&position| Reverse(sizes[position]));
    let mut assigned = vec![Vec::new(); replicas.get()];
    let mut by_load: BinaryHeap<_> = (0..replicas.get()).map(|replica| Reverse((0_usize, 0_usize, replica))).collect();
    for position in largest_first {
        if let Some(Reverse((load, examples, replica))) = by_load.pop() {
            assigned[replica].push(position);
            by_load.push(Reverse((load.saturating_add(sizes[position]), examples + 1, replica)));
        }
    }
    for positions in &mut assigned {
        positions.sort_unstable();
    }
    assigned
}
