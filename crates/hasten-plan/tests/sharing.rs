//! Properties of what processes share, on seeded random inputs.

use std::num::NonZeroUsize;

use hasten_plan::{BatchPlan, balance_batch, plan_comm_buckets, shard_range};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_epoch_gives_each_example_to_one_process_and_each_as_many_tokens(
        sizes in vec(0..500_usize, 1..120), batch_size in 1..40_usize, hands in 1..9_usize, seed: Option<u64>,
    ) {
        let positive = |number| NonZeroUsize::new(number).unwrap();
        let plan = BatchPlan::new(positive(sizes.len()), positive(batch_size), seed);
        let mut seen = Vec::new();
        for batch in (plan.steps_per_epoch()..2 * plan.steps_per_epoch()).map(|step| plan.batch(step)) {
            let sizes: Vec<_> = batch.iter().map(|index| sizes[*index]).collect();
            let dealt = balance_batch(&sizes, positive(hands));
            let load = |hand: &Vec<usize>| hand.iter().map(|at| sizes[*at]).sum::<usize>();
            let lightest = dealt.iter().map(load).min().unwrap();
            for hand in &dealt {
                let smallest = hand.iter().map(|at| sizes[*at]).filter(|size| *size > 0).min().unwrap_or(0);
                prop_assert!(load(hand) - lightest <= smallest, "moving an example would be fairer");
            }
            seen.extend(dealt.into_iter().flatten().map(|at| batch[at]));
        }
        seen.sort_unstable();
        prop_assert_eq!(seen, (0..sizes.len()).collect::<Vec<_>>());
    }

    #[test]
    fn shards_tile_a_tensor(length in 0..200_usize, parts in 1..40_usize) {
        prop_assert!((0..parts).flat_map(|part| shard_range(length, part, parts)).eq(0..length));
    }

    #[test]
    fn messages_carry_each_element_once_and_keep_to_their_size(
        tensors in vec((0..300_usize, 0..2_u8), 0..20), parts in 1..6_usize, capacity in 6..200_usize,
    ) {
        let messages = plan_comm_buckets(&tensors, parts, capacity);
        let sent = messages.iter().flatten().flat_map(|it| it.columns.clone().map(|column| (it.tensor, column)));
        let all = tensors.iter().enumerate().flat_map(|(at, (length, _))| (0..length.div_ceil(parts)).map(move |column| (at, column)));
        prop_assert!(sent.eq(all));
        for message in messages {
            let mut width = 0;
            for segment in &message {
                prop_assert_eq!((segment.offset, tensors[segment.tensor].1), (width, tensors[message[0].tensor].1));
                width += segment.columns.len();
            }
            prop_assert!(width * parts <= capacity || (parts, message.len()) == (1, 1));
        }
    }
}
