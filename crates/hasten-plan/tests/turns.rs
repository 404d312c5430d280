//! Sharing out another library's batches.

use hasten_plan::{Tail, Turns};
use proptest::prelude::*;

/// Each round's batch for each process, of the examples `0..examples`.
fn epoch(turns: Turns, examples: usize, size: usize) -> Vec<Vec<Option<Vec<usize>>>> {
    let all: Vec<_> = (0..examples).collect();
    let rounds: Vec<_> = all.chunks(size * turns.batches_per_round()).collect();
    let sizes = |round: &[usize]| round.chunks(size).map(<[_]>::len).collect::<Vec<_>>();
    let deal = |(at, round): (usize, &&[usize])| {
        let (first, items) = ((at + 1 == rounds.len()).then(|| sizes(rounds[0])), [round, rounds[0]].concat());
        let own =
            |rank| Some(turns.share(rank, &sizes(round), first.as_deref())?.iter().map(|at| items[*at]).collect());
        (0..turns.processes).map(own).collect()
    };
    rounds.iter().enumerate().map(deal).collect()
}

proptest! {
    #[test]
    fn examples_come_in_order_and_the_length_is_true(
        examples in 1..60_usize, each in 1..5_usize, processes in 2..6_usize, splits: bool,
        tail in prop::sample::select(vec![Tail::Filled, Tail::Uneven, Tail::Dropped]),
    ) {
        let size = if splits { each * processes } else { each };
        let turns = Turns { processes, batch_size: Some(size), splits, tail };
        let rounds = epoch(turns, examples, size);
        let count = match tail {
            Tail::Filled => examples.next_multiple_of(each * processes),
            Tail::Uneven => examples,
            Tail::Dropped => examples - examples % (each * processes),
        };
        let seen: Vec<_> = rounds.iter().flatten().flatten().flatten().copied().collect();
        prop_assert_eq!(seen, (0..examples).cycle().take(count).collect::<Vec<_>>());
        for rank in 0..processes {
            let length = turns.length(rank, examples.div_ceil(size), (examples - 1) % size + 1);
            prop_assert_eq!(length, rounds.iter().filter(|round| round[rank].is_some()).count());
        }
    }
}
