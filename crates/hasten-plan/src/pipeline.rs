//! A pipeline's decisions: which layers each stage has, and in what order it runs its micro-batches.

use std::ops::Range;

/// What a stage does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// The forward pass of this micro-batch.
    Forward(usize),
    /// The backward pass of this one, which is the oldest that has run forward.
    Backward(usize),
}

/// The most micro-batches whose activations a stage holds at once.
pub fn most_in_flight(stage: usize, stages: usize) -> usize {
    stages - stage
}

/// The micro-batches with which a pipeline is idle for less than a fifth of a step.
pub fn micro_batches_to_fill(stages: usize) -> usize {
    if stages > 1 { 4 * stages } else { 1 }
}

/// A stage's turns under the 1F1B schedule (Narayanan et al., 2021, "Efficient Large-Scale Language Model Training on GPU
/// Clusters Using Megatron-LM"). It runs forward until the later stages all have work, and then one of each in turn.
///
/// With one stage this is plain gradient accumulation.
pub fn one_forward_one_backward(stage: usize, stages: usize, micro_batches: usize) -> Vec<Turn> {
    let warm_up = (most_in_flight(stage, stages) - 1).min(micro_batches);
    let mut turns: Vec<_> = (0..warm_up).map(Turn::Forward).collect();
    for index in warm_up..micro_batches {
        turns.extend([Turn::Forward(index), Turn::Backward(index - warm_up)]);
    }
    turns.extend((micro_batches - warm_up..micro_batches).map(Turn::Backward));
    turns
}

/// Cuts a row of costs into `stages` runs, none empty, so that the dearest is as cheap as it can be.
///
/// `None` if there are fewer costs than stages.
pub fn balance_stages(costs: &[u64], stages: usize) -> Option<Vec<Range<usize>>> {
    if stages == 0 || costs.len() < stages {
        return None;
    }
    let sum = |run: Range<usize>| costs[run].iter().map(|cost| u128::from(*cost)).sum::<u128>();
    // `best[stage][end]` is the best way to give the first `end` costs to the stages up to that one.
    let mut best: Vec<Vec<Option<Cut>>> = vec![vec![None; costs.len() + 1]; stages];
    for (end, cut) in best[0].iter_mut().enumerate().skip(1) {
        *cut = Some(Cut::default().followed_by(0, sum(0..end)));
    }
    for stage in 1..stages {
        for end in stage + 1..=costs.len() {
            let cuts =
                (stage..end).filter_map(|start| Some(best[stage - 1][start]?.followed_by(start, sum(start..end))));
            best[stage][end] = cuts.min();
        }
    }

    let mut runs = Vec::new();
    let mut end = costs.len();
    for of_stage in best.iter().rev() {
        let start = of_stage[end]?.last_start;
        runs.push(start..end);
        end = start;
    }
    runs.reverse();
    Some(runs)
}

/// A way to cut some costs, in the order of preference.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cut {
    dearest: u128,
    /// Where one stage is dear whatever the cut, this keeps the others even.
    sum_of_squares: u128,
    /// Among equal cuts the later stages get more, since they hold fewer micro-batches.
    last_start: usize,
}

impl Cut {
    fn followed_by(self, start: usize, cost: u128) -> Self {
        let sum_of_squares = self.sum_of_squares.saturating_add(cost.saturating_mul(cost));
        Self { dearest: self.dearest.max(cost), sum_of_squares, last_start: start }
    }
}
