//! Each collective, against values that every process can work out by itself.

use hasten::{Accelerator, DeviceHandle, Precision, Reduction, Result, Settings, Tensor, refuse};

pub(super) fn check(device: &DeviceHandle, asked: &Settings) -> Result<String> {
    let mut settings = Settings::default();
    (settings.ranks, settings.timeout, settings.precision) =
        (asked.ranks.clone(), asked.timeout, Some(Precision::Fp32));
    let accelerator = Accelerator::on(device.clone(), settings)?;
    let (group, ranks) = (accelerator.group(), &asked.ranks);
    let size = ranks.size;
    let of_rank = |rank: usize| (0..size).map(|at| (rank * size + at) as f32).collect::<Vec<_>>();
    let sums: Vec<f32> = (0..size).map(|at| (0..size).map(|rank| of_rank(rank)[at]).sum()).collect();
    let own = Tensor::from_slice(&of_rank(ranks.rank), &[size], device.device())?;
    let cases = [
        ("sum", group.reduce(&own, Reduction::Sum)?, sums.clone()),
        ("mean", group.reduce(&own, Reduction::Mean)?, sums.iter().map(|sum| sum / size as f32).collect()),
        ("broadcast", group.broadcast(&own, size - 1)?, of_rank(size - 1)),
        ("reduce-scatter", group.sum_and_scatter(&own)?, vec![sums[ranks.rank]]),
        ("gather", group.gather(&own)?, (0..size).flat_map(of_rank).collect()),
    ];
    for (name, found, expected) in &cases {
        let expected: Vec<f64> = expected.iter().copied().map(f64::from).collect();
        if found.device() != own.device() || super::distance(&found.to_vec()?, &expected) > 1e-6 {
            refuse!("{name} gave {:?} on {:?}, and not {expected:?}", found.to_vec::<f32>()?, found.device());
        }
    }
    Ok(format!(
        "{} over {} among {size} processes",
        cases.map(|(name, ..)| name).join(", "),
        group.backend().unwrap_or_default()
    ))
}
