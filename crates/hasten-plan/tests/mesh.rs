//! Properties of the mesh's groups, of a pipeline's stages and schedule, and of the split of heads, on seeded random inputs.

use std::collections::BTreeSet;

use hasten_plan::{
    Axis, Degrees, HeadSplit, MeshShape, Turn, balance_stages, most_in_flight, one_forward_one_backward,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

prop_compose! {
    fn any_mesh()(pipeline in 1..4_usize, data in 1..5_usize, context in 1..4_usize, tensor in 1..4_usize, choice: prop::sample::Index)
        -> MeshShape
    {
        let sizes: Vec<_> = hasten_plan::divisors(data * context).collect();
        let degrees = Degrees { pipeline, context, tensor, shard_group: Some(*choice.get(&sizes)) };
        MeshShape::new(pipeline * data * context * tensor, degrees).unwrap()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_groups_of_each_axis_hold_every_rank_once(mesh in any_mesh()) {
        for axis in Axis::ALL {
            let groups = mesh.groups(axis);
            let mut members = groups.concat();
            members.sort_unstable();
            prop_assert_eq!(members, (0..mesh.processes()).collect::<Vec<_>>());
            for group in groups {
                for (position, rank) in group.iter().enumerate() {
                    prop_assert_eq!((mesh.coordinate(*rank, axis), &mesh.group(*rank, axis)), (position, &group));
                }
            }
        }
    }

    #[test]
    fn a_rank_is_known_by_its_coordinates_and_moves_along_one_axis_at_a_time(mesh in any_mesh()) {
        for pair in [[Axis::Replicate, Axis::Shard], [Axis::Data, Axis::Context]] {
            let axes = [Axis::Pipeline, pair[0], pair[1], Axis::Tensor];
            let place = |rank: usize| axes.map(|axis| mesh.coordinate(rank, axis));
            prop_assert_eq!((0..mesh.processes()).map(place).collect::<BTreeSet<_>>().len(), mesh.processes());
            for (index, axis) in axes.into_iter().enumerate() {
                for group in mesh.groups(axis) {
                    let others = |rank: &usize| [&place(*rank)[..index], &place(*rank)[index + 1..]].concat();
                    prop_assert!(group.iter().all(|rank| others(rank) == others(&group[0])));
                }
            }
            // Summing along both axes is summing over all who reduce.
            for group in mesh.groups(Axis::Reduce) {
                let reached = mesh.group(group[0], pair[0]).into_iter().flat_map(|rank| mesh.group(rank, pair[1]));
                prop_assert_eq!(reached.collect::<Vec<_>>(), group);
            }
        }
    }

    #[test]
    fn each_replica_reports_its_loss_once_and_in_order(mesh in any_mesh()) {
        let reporting = (0..mesh.processes()).filter(|rank| mesh.reports_loss(*rank));
        let replicas: Vec<_> = reporting.map(|rank| mesh.coordinate(rank, Axis::Data)).collect();
        prop_assert_eq!(replicas, (0..mesh.size(Axis::Data)).collect::<Vec<_>>());
        prop_assert_eq!(MeshShape::new(mesh.processes(), mesh.degrees()), Ok(mesh));
    }

    /// A stage sends without waiting only while its last message in that direction has been received.
    #[test]
    fn no_schedule_deadlocks_or_holds_more_than_it_says(stages in 1..7_usize, micro_batches in 0..12_usize) {
        let turns: Vec<_> = (0..stages).map(|stage| one_forward_one_backward(stage, stages, micro_batches)).collect();
        let mut forwards = vec![0; stages];
        let mut backwards = vec![0; stages];
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            for stage in 0..stages {
                let (before, after) = (stage.checked_sub(1), (stage + 1 < stages).then_some(stage + 1));
                let (done, from, to, index) = match turns[stage].get(forwards[stage] + backwards[stage]) {
                    Some(&Turn::Forward(index)) => (&mut forwards, before, after, index),
                    Some(&Turn::Backward(index)) => (&mut backwards, after, before, index),
                    None => continue,
                };
                prop_assert_eq!(index, done[stage]);
                if from.is_none_or(|from| done[from] > index) && to.is_none_or(|to| done[to] >= index) {
                    done[stage] += 1;
                    has_moved = true;
                }
                prop_assert!((0..=most_in_flight(stage, stages)).contains(&forwards[stage].wrapping_sub(backwards[stage])));
            }
        }
        prop_assert_eq!(backwards, vec![micro_batches; stages]);
    }

    #[test]
    fn no_cut_has_a_cheaper_dearest_stage(costs in vec(0..100_u64, 1..9), stages in 1..9_usize) {
        let Some(runs) = balance_stages(&costs, stages) else {
            prop_assert!(stages > costs.len());
            return Ok(());
        };
        prop_assert!(runs.len() == stages && runs.iter().all(|run| !run.is_empty()));
        prop_assert!(runs.iter().cloned().flatten().eq(0..costs.len()));
        let dearest = runs.iter().map(|run| costs[run.clone()].iter().sum::<u64>()).max();

        // Each bit of `cuts` says whether a stage ends after that cost.
        let all_cuts = (0..1_u32 << (costs.len() - 1)).filter(|cuts| cuts.count_ones() as usize == stages - 1);
        let dearest_of = |cuts: u32| {
            let mut sums = vec![0; stages];
            for (index, cost) in costs.iter().enumerate() {
                sums[(cuts & ((1 << index) - 1)).count_ones() as usize] += cost;
            }
            sums.into_iter().max()
        };
        prop_assert_eq!(Some(dearest), all_cuts.map(dearest_of).min());
    }

    #[test]
    fn each_query_head_goes_to_one_rank_with_its_key_value_head(kv_heads in 1..9_usize, group in 1..9_usize, ranks in 1..12_usize) {
        let heads = kv_heads * group;
        let Some(split) = HeadSplit::new(heads, kv_heads, ranks) else {
            prop_assert!(heads < ranks);
            return Ok(());
        };
        prop_assert!((0..ranks).flat_map(|rank| split.query_heads(rank)).eq(0..heads));
        for rank in 0..ranks {
            let (queries, keys) = (split.query_heads(rank), split.kv_heads(rank));
            prop_assert!(!keys.is_empty() && (!heads.is_multiple_of(ranks) || queries.len() == heads / ranks));
            for (index, head) in queries.clone().enumerate() {
                let repeated_head = keys.start + index / (queries.len() / keys.len());
                prop_assert_eq!(repeated_head / split.kv_repeats, head / group);
            }
        }
    }
}

#[test]
fn a_misfit_shows_the_arithmetic() {
    let misfit = |processes, pipeline, context, tensor, shard_group| {
        MeshShape::new(processes, Degrees { pipeline, context, tensor, shard_group }).unwrap_err()
    };
    assert_eq!(
        misfit(12, 2, 1, 4, None),
        "pipeline parallelism of 2 × tensor parallelism of 4 needs a multiple of 8 processes, and the job has 12."
    );
    assert_eq!(
        misfit(12, 2, 3, 1, Some(4)),
        "a shard group of 4 does not divide the 6 processes that have the same weights (12 ÷ pipeline parallelism of 2). \
         It can be 1 or 2 or 3 or 6."
    );
    assert!(misfit(4, 1, 0, 1, None).contains("context parallelism must be 1 or more"));
    assert!(misfit(4, usize::MAX, 2, 1, None).contains("the job has 4"));
    assert!(misfit(usize::MAX, 1, 1, 1, Some(2)).contains("at most"));
}
