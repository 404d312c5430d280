//! Sharing a batch among processes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::num::NonZeroUsize;

/// For each hand, the positions in `sizes` of its examples, in order. A hand may be empty.
///
/// Each example, from the largest down, goes to the lightest hand. So no two hands differ by more than one example's
/// size, and usually by less than the smallest one's.
pub fn deal(sizes: &[usize], hands: NonZeroUsize) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..sizes.len()).collect();
    order.sort_by_key(|&position| Reverse(sizes[position]));
    let mut dealt = vec![Vec::new(); hands.get()];
    let mut lightest: BinaryHeap<_> = (0..hands.get()).map(|hand| Reverse((0_usize, 0_usize, hand))).collect();
    for position in order {
        if let Some(Reverse((load, count, hand))) = lightest.pop() {
            dealt[hand].push(position);
            lightest.push(Reverse((load.saturating_add(sizes[position]), count + 1, hand)));
        }
    }
    for hand in &mut dealt {
        hand.sort_unstable();
    }
    dealt
}
