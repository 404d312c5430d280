//! Properties of the plans, on seeded random inputs.

use std::num::NonZeroUsize;

use hasten_plan::{
    BatchPlan, Decay, MAX_BUCKETS, Rounding, Schedule, length_buckets, rounded_buckets, split_by_budget,
    split_into_rectangles,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn plan(examples: usize, batch_size: usize, seed: Option<u64>) -> BatchPlan {
    BatchPlan::new(NonZeroUsize::new(examples).unwrap(), NonZeroUsize::new(batch_size).unwrap(), seed)
}

fn epoch(plan: &BatchPlan, epoch: usize) -> Vec<usize> {
    let steps = plan.steps_per_epoch();
    (epoch * steps..(epoch + 1) * steps).flat_map(|step| plan.batch(step)).collect()
}

#[test]
fn a_batch_of_short_examples_is_padded_less_than_one_that_has_a_long_one() {
    let first_side = |lengths: &[(usize, usize)]| rounded_buckets(lengths, Rounding::FewShapes)[0].keys;
    assert_eq!(first_side(&[(5, 5), (12, 12)]), 16);
    assert_eq!(first_side(&[(5, 5), (20, 20)]), 32);
    assert_eq!(first_side(&[(5, 5), (500, 500)]), 64);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_epoch_uses_each_example_once(examples in 1..300_usize, batch_size in 1..40_usize, seed: Option<u64>) {
        let mut seen = epoch(&plan(examples, batch_size, seed), 3);
        prop_assert_eq!(&seen, &epoch(&plan(examples, 1, seed), 3), "the batch size changed the order");
        seen.sort_unstable();
        prop_assert_eq!(seen, (0..examples).collect::<Vec<_>>());
    }

    #[test]
    fn micro_batches_cover_the_batch_within_the_budget(sizes in vec(0..50_usize, 0..30), budget in 1..120_usize) {
        let runs = split_by_budget(&sizes, budget);
        prop_assert_eq!(runs.iter().cloned().flatten().collect::<Vec<_>>(), (0..sizes.len()).collect::<Vec<_>>());
        for run in runs {
            prop_assert!(run.len() == 1 || sizes[run].iter().sum::<usize>() <= budget);
        }
    }

    #[test]
    fn rounded_buckets_are_few_and_hold_each_example(lengths in vec((1..3000_usize, 1..3000_usize), 0..60)) {
        for rounding in [Rounding::Aligned, Rounding::FewShapes] {
            let buckets = rounded_buckets(&lengths, rounding);
            prop_assert!(buckets.len() <= MAX_BUCKETS);
            let mut seen = Vec::new();
            for bucket in buckets {
                let holds = |&example: &usize| lengths[example].0 <= bucket.queries && lengths[example].1 <= bucket.keys;
                prop_assert!(bucket.examples.iter().all(holds) && bucket.examples.len() <= bucket.rows);
                prop_assert!(bucket.queries % 16 == 0 && bucket.keys % 16 == 0);
                seen.extend(bucket.examples);
            }
            seen.sort_unstable();
            prop_assert_eq!(seen, (0..lengths.len()).collect::<Vec<_>>());
        }
    }

    #[test]
    fn buckets_hold_each_example_with_bounded_padding(lengths in vec((1..60_usize, 1..60_usize), 0..30), cost in 0..2000_usize) {
        let mut seen = Vec::new();
        for bucket in length_buckets(&lengths, cost) {
            let members = || bucket.examples.iter().map(|&example| lengths[example]);
            prop_assert!(members().all(|(queries, keys)| queries <= bucket.queries && keys <= bucket.keys));
            let padding: usize = members().map(|(queries, keys)| bucket.queries * bucket.keys - queries * keys).sum();
            prop_assert!(padding <= cost);
            seen.extend(bucket.examples);
        }
        seen.sort_unstable();
        prop_assert_eq!(seen, (0..lengths.len()).collect::<Vec<_>>());
    }
}

#[test]
fn the_order_depends_on_seed_and_epoch_and_never_changes() {
    assert_eq!(epoch(&plan(10, 4, Some(42)), 0), [4, 0, 5, 3, 8, 7, 2, 9, 6, 1]);
    assert_ne!(epoch(&plan(10, 4, Some(42)), 1), epoch(&plan(10, 4, Some(42)), 0));
    assert_ne!(epoch(&plan(10, 4, Some(43)), 0), epoch(&plan(10, 4, Some(42)), 0));
    assert_eq!(plan(10, 4, None).batch(5), [8, 9]);
}

#[test]
fn any_example_is_as_likely_to_come_first() {
    let mut firsts = [0; 7];
    for seed in 0..7000 {
        firsts[plan(7, 1, Some(seed)).batch(0)[0]] += 1;
    }
    assert!(firsts.iter().all(|count| (880..1120).contains(count)), "{firsts:?}");
}

#[test]
fn micro_batches_are_even() {
    assert_eq!(split_by_budget(&[10; 6], 50), [0..3, 3..6]);
}

#[test]
fn padded_micro_batches_bound_their_area_and_their_padding() {
    let sizes = [90, 30, 30, 28, 10, 9];
    assert_eq!(split_into_rectangles(&sizes, 60, usize::MAX), [0..1, 1..3, 3..5, 5..6]);
    assert_eq!(split_into_rectangles(&sizes, 1000, 20), [0..1, 1..4, 4..6]);
}

#[test]
fn schedules_warm_up_then_decay() {
    for (decay, expected) in [
        (Decay::Constant, [0.0, 0.5, 1.0, 1.0, 1.0]),
        (Decay::Linear, [0.0, 0.5, 1.0, 2.0 / 3.0, 1.0 / 3.0]),
        (Decay::Cosine, [0.0, 0.5, 1.0, 0.75, 0.25]),
    ] {
        for (updates, factor) in expected.into_iter().enumerate() {
            assert!((Schedule::new(decay, 2).factor(updates, 5) - factor).abs() < 1e-12, "{decay:?} at {updates}");
        }
    }
}

#[test]
fn sizes_round_up_to_few_values_with_little_waste() {
    assert_eq!([0, 16, 17, 24, 25, 700, 769].map(hasten_plan::round_size), [16, 16, 24, 24, 32, 768, 1024]);
    assert!((16..5000).all(|size| (size..size * 3 / 2).contains(&hasten_plan::round_size(size))));
}

#[test]
fn memory_sizes_take_decimal_and_binary_units() {
    let parsed = ["4096", "200MB", "1.5GiB", "2 gb", "8Mi", "3k"].map(|text| hasten_plan::parse_bytes(text).unwrap());
    assert_eq!(parsed, [4096, 200_000_000, 3 << 29, 2_000_000_000, 8 << 20, 3000]);
    for text in ["", "0", "-1GB", "GB", "1XB", "1iB", "nan", "inf", "1e30", "9999999TB"] {
        assert!(hasten_plan::parse_bytes(text).is_err(), "{text}");
    }
}

#[test]
fn ranks_come_from_the_launcher_that_started_several_processes() {
    let read = |variables: &str| {
        let find = |name: &str| variables.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        hasten_plan::Ranks::read(find).map(|ranks| [ranks.rank, ranks.size, ranks.local_rank, ranks.local_size])
    };
    assert_eq!(read("LOCAL_RANK=-1"), Ok([0, 1, 0, 1]));
    assert_eq!(read("LOCAL_RANK=3"), Ok([0, 1, 3, 4]));
    assert_eq!(read("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4"), Ok([5, 8, 1, 4]));
    assert_eq!(read("WORLD_SIZE=1 PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1"), Ok([1, 2, 1, 2]));
    assert!(read("RANK=2 WORLD_SIZE=2").unwrap_err().contains("below WORLD_SIZE"));
    assert!(read("WORLD_SIZE=two").unwrap_err().contains("WORLD_SIZE=two"));
}

#[test]
fn a_quadratic_warmup_is_axolotls() {
    let schedule = Schedule::new(Decay::Cosine, 4).with_quadratic_warmup(true);
    for (updates, factor) in [(0, 0.0), (1, 0.0625), (2, 0.25), (4, 1.0), (6, 0.5)] {
        assert!((schedule.factor(updates, 8) - factor).abs() < 1e-12, "at {updates}");
    }
}
