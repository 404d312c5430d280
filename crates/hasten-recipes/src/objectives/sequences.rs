//! From tokens' log-probabilities to whole sequences', and the figures that preference objectives share.

use std::collections::BTreeMap;

use hasten::ops::padded_size;
use hasten::torch::operator;
use hasten::{Device, Loss, Pass, Result, Tensor};
use hasten_models::{Example, Model};

use crate::data::{Item, sequences_of};

/// A smaller margin may be only the rounding of sums in fp32.
const TIE: f64 = 1e-4;

/// The log-probability of each of the items' sequences, given its source. Each item has as many as the first.
pub(super) fn sequence_log_probs(model: &Model, pass: &Pass, items: &[Item]) -> Result<Tensor> {
    let sequences = sequences_of(items);
    pass.set_sequences_per_example(sequences.len() / items.len().max(1));
    let log_probs = model.predict_sharing_prompts(pass, &sequences)?.log_probs(1.0)?;
    sum_groups(&log_probs, &token_rows(&sequences))
}

/// Where each sequence's trained tokens lie among those of all.
pub(super) fn token_rows(sequences: &[Example]) -> Vec<Vec<usize>> {
    let mut end = 0;
    let rows_of = |sequence: &Example| {
        let start = end;
        end += sequence.trained();
        (start..end).collect()
    };
    sequences.iter().map(rows_of).collect()
}

/// For each group of positions in a vector, the sum of its values.
///
/// The groups are gathered into a rectangle, because `index_add` sums in no fixed order on a GPU.
pub(super) fn sum_groups(values: &Tensor, groups: &[Vec<usize>]) -> Result<Tensor> {
    let device = values.device();
    let width = padded_size(groups.iter().map(Vec::len).max().unwrap_or(0), device);
    let zero_position = values.numel() as i64;
    let mut positions = Vec::new();
    for group in groups {
        positions.extend(group.iter().map(|position| *position as i64));
        positions.resize(positions.len() + width - group.len(), zero_position);
    }
    let with_zero = operator!("aten::constant_pad_nd", values, [0_i64, 1])?.remove(0);
    let gathered = with_zero.index_select(0, &Tensor::from_slice(&positions, &[positions.len()], device)?)?;
    gathered.reshape(&[groups.len(), width])?.sum_over(&[1], false)
}

/// A vector in 32 bits.
pub(super) fn vector(values: impl IntoIterator<Item = f64>, device: Device) -> Result<Tensor> {
    let values: Vec<f32> = values.into_iter().map(|value| value as f32).collect();
    Tensor::from_slice(&values, &[values.len()], device)
}

/// Of a vector that has `count` values for each item, the vector of each item's first, that of its second, and so on.
pub(super) fn unzip<const COUNT: usize>(values: &Tensor) -> Result<[Tensor; COUNT]> {
    let columns = operator!("aten::unbind.int", values.reshape(&[values.numel() / COUNT, COUNT])?, 1_i64)?;
    Ok(std::array::from_fn(|column| columns[column].clone()))
}

pub(super) fn log_sigmoid(values: &Tensor) -> Result<Tensor> {
    Ok(operator!("aten::log_sigmoid", values)?.remove(0))
}

/// How many of the margins are above zero. A tie counts as half, which is what chance would give.
pub(super) fn count_wins(margins: &Tensor) -> Result<Tensor> {
    let beyond_rounding = operator!("aten::hardshrink", margins.detach()?, TIE)?.remove(0);
    operator!("aten::sign", beyond_rounding)?[0].add_scalar(1.0)?.scale(0.5)?.sum()
}

/// The loss of pairs, with the metrics of their chosen and rejected answers' rewards.
pub(super) fn loss_of_pairs(sum: Tensor, chosen_rewards: &Tensor, rejected_rewards: &Tensor) -> Result<Loss> {
    let pairs = chosen_rewards.numel();
    let chosen_rewards = chosen_rewards.detach()?;
    let rejected_rewards = rejected_rewards.detach()?;
    Ok(Loss::new(sum, pairs)
        .with_metric("reward_accuracy", count_wins(&chosen_rewards.sub(&rejected_rewards)?)?, pairs)
        .with_metric("reward_chosen", chosen_rewards.sum()?, pairs)
        .with_metric("reward_rejected", rejected_rewards.sum()?, pairs))
}

/// A batch with no answer of one kind takes that kind's reward to be the reference's, which is 0.
pub(super) fn add_reward_margin(metrics: &mut BTreeMap<String, f64>) {
    let reward = |name: &str| metrics.get(name).copied().unwrap_or(0.0);
    let margin = reward("reward_chosen") - reward("reward_rejected");
    metrics.insert("reward_margin".to_owned(), margin);
}
