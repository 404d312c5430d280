//! Each collective, against values that every process can work out by itself.

use hasten::{Accelerator, DeviceHandle, Group, Precision, Reduction, Result, Settings, Tensor};

use super::{distance, mismatch};

pub(super) fn check(device: &DeviceHandle, asked: &Settings) -> Result<String> {
    let mut settings = Settings::default();
    settings.ranks = asked.ranks.clone();
    settings.timeout = asked.timeout;
    settings.precision = Some(Precision::Fp32);
    let accelerator = Accelerator::on(device.clone(), settings)?;
    let group = accelerator.group();
    let ranks = &asked.ranks;
    let size = ranks.size;
    let of_rank = |rank: usize| (0..size).map(|index| (rank * size + index) as f32).collect::<Vec<_>>();
    let sums: Vec<f32> = (0..size).map(|index| (0..size).map(|rank| of_rank(rank)[index]).sum()).collect();
    let own_of_each: Vec<f32> = (0..size).map(|rank| of_rank(rank)[ranks.rank]).collect();
    let local = Tensor::from_slice(&of_rank(ranks.rank), &[size], device.device())?;
    let cases = [
        ("sum", group.reduce(&local, Reduction::Sum)?, sums.clone()),
        ("mean", group.reduce(&local, Reduction::Mean)?, sums.iter().map(|sum| sum / size as f32).collect()),
        ("broadcast", group.broadcast(&local, size - 1)?, of_rank(size - 1)),
        ("reduce-scatter", group.sum_and_scatter(&local)?, vec![sums[ranks.rank]]),
        ("gather", group.gather(&local)?, (0..size).flat_map(of_rank).collect()),
        ("all-to-all", group.all_to_all(&local, &vec![1; size])?, own_of_each),
        ("send and receive", pass_along(group, &local)?, of_rank(0)),
    ];
    for (name, found, expected) in &cases {
        let expected: Vec<f64> = expected.iter().copied().map(f64::from).collect();
        if found.device() != local.device() || distance(&found.to_vec()?, &expected) > 1e-6 {
            let values = found.to_vec::<f32>()?;
            return Err(mismatch(format!("{name} gave {values:?} on {:?}, and not {expected:?}", found.device())));
        }
    }
    Ok(format!(
        "{} over {} among {size} processes",
        cases.map(|(name, ..)| name).join(", "),
        group.backend().unwrap_or_default()
    ))
}

/// Rank 0's tensor, which goes from each rank to the next as in a pipeline.
fn pass_along(group: &Group, local: &Tensor) -> Result<Tensor> {
    let rank = group.rank();
    let message = if rank == 0 { local.clone() } else { group.receive(local, rank - 1)? };
    if rank + 1 < group.size() {
        group.send(&message, rank + 1)?;
    }
    Ok(message)
}
