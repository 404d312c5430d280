//! Sharding another library's batches.

use hasten_plan::{BatchSharding, LastRound};
use proptest::prelude::*;

/// Each round's batch for each process, of the examples `0..examples`.
fn epoch(sharding: BatchSharding, examples: usize, size: usize) -> Vec<Vec<Option<Vec<usize>>>> {
    let all: Vec<_> = (0..examples).collect();
    let rounds: Vec<_> = all.chunks(size * sharding.batches_per_round()).collect();
    let sizes = |round: &[usize]| round.chunks(size).map(<[_]>::len).collect::<Vec<_>>();
    let deal = |(at, round): (usize, &&[usize])| {
        let first = (at + 1 == rounds.len()).then(|| sizes(rounds[0]));
        let items = [round, rounds[0]].concat();
        let batch_of =
            |rank| Some(sharding.shard(rank, &sizes(round), first.as_deref())?.iter().map(|at| items[*at]).collect());
        (0..sharding.num_processes).map(batch_of).collect()
    };
    rounds.iter().enumerate().map(deal).collect()
}

proptest! {
    #[test]
    fn examples_come_in_order_and_the_length_is_true(
        examples in 1..60_usize, per_process in 1..5_usize, num_processes in 2..6_usize, split_batches: bool,
        last_round in prop::sample::select(vec![LastRound::Filled, LastRound::Uneven, LastRound::Dropped]),
    ) {
        let size = if split_batches { per_process * num_processes } else { per_process };
        let sharding = BatchSharding { num_processes, batch_size: Some(size), split_batches, last_round };
        let rounds = epoch(sharding, examples, size);
        let count = match last_round {
            LastRound::Filled => examples.next_multiple_of(per_process * num_processes),
            LastRound::Uneven => examples,
            LastRound::Dropped => examples - examples % (per_process * num_processes),
        };
        let seen: Vec<_> = rounds.iter().flatten().flatten().flatten().copied().collect();
        prop_assert_eq!(seen, (0..examples).cycle().take(count).collect::<Vec<_>>());
        for rank in 0..num_processes {
            let length = sharding.num_batches(rank, examples.div_ceil(size), (examples - 1) % size + 1);
            prop_assert_eq!(length, rounds.iter().filter(|round| round[rank].is_some()).count());
        }
    }
}
