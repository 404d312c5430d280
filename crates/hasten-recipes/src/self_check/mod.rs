//! `hasten test`: whether a machine computes what it should. It needs no model and no data.

mod collectives;
mod kernels;
mod operators;
mod training;

use std::fmt;

use hasten::internal::{Install, KernelCheck, check_kernels};
use hasten::torch::{installation, note};
use hasten::{Accelerator, DeviceHandle, Precision, Ranks, Result, Settings};
use serde::Serialize;

use crate::finetune::announce;

/// The outcome of [`self_check`]. It displays as text, and serialises as JSON.
#[derive(Debug, Serialize)]
pub struct SelfCheck {
    passed: bool,
    device: String,
    simulated: bool,
    torch_version: String,
    rank: usize,
    processes: usize,
    checks: Vec<Check>,
}

#[derive(Debug, Serialize)]
struct Check {
    name: String,
    status: Status,
    /// What was measured, or what went wrong.
    detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Passed,
    Failed,
    /// The device lacks it, and hasten would refuse it or do without.
    Unavailable,
}

/// Checks the device that the settings ask for. Only a device that cannot be opened is an error.
pub fn self_check(settings: &Settings) -> Result<SelfCheck> {
    let device = settings.open_device(Install::IfThereIsNone)?;
    announce::device(&device);
    let torch_version = installation()?.version.clone();
    let mut checks = Vec::new();
    let mut record = |name: &str, status: Status, detail: String| {
        if settings.ranks.rank == 0 || status == Status::Failed {
            note(format_args!("Checked {name}"));
        }
        checks.push(Check { name: name.to_owned(), status, detail });
    };
    let mut run = |name: &str, outcome: Result<String>| match outcome {
        Ok(detail) => record(name, Status::Passed, detail),
        Err(error) => record(name, Status::Failed, error.to_string()),
    };

    // First, while the processes are still in step.
    if settings.ranks.size > 1 {
        run("collectives", collectives::check(&device, settings));
    }
    run("operators", operators::check(device.device()));
    run("random state", training::check_random_state(&device));
    for job in training::JOBS {
        run(&format!("training {}", job.name), job.check_against_host(&device));
    }
    let others = Precision::ALL.iter().copied().filter(|precision| *precision != Precision::Fp32);
    let (possible, absent): (Vec<_>, Vec<_>) =
        others.partition(|precision| device.capabilities().precisions.contains(precision));
    for precision in possible {
        run(&format!("precision {precision}"), training::check_precision(&device, precision));
    }
    for precision in absent {
        record(
            &format!("precision {precision}"),
            Status::Unavailable,
            format!("the {} does not have it", device.name()),
        );
    }
    match check_kernels(&device) {
        Ok(forms) => {
            for KernelCheck { form, verdicts } in forms {
                let (status, detail) = kernels::summarise(&verdicts);
                record(&format!("kernel {form}"), status, detail);
            }
        }
        Err(error) => record("kernels", Status::Failed, error.to_string()),
    }
    Ok(SelfCheck {
        passed: checks.iter().all(|check| check.status != Status::Failed),
        device: device.kind().to_string(),
        simulated: device.is_simulated(),
        torch_version,
        rank: settings.ranks.rank,
        processes: settings.ranks.size,
        checks,
    })
}

/// Each process trains by itself.
fn accelerator(device: &DeviceHandle, precision: Precision, change: fn(&mut Settings)) -> Result<Accelerator> {
    let mut settings = Settings::default();
    (settings.precision, settings.ranks) = (Some(precision), Ranks::default());
    change(&mut settings);
    Accelerator::on(device.clone(), settings)
}

/// The largest difference over the largest expected value. Anything that is not finite is infinitely far.
fn distance(found: &[f64], expected: &[f64]) -> f64 {
    if found.len() != expected.len() || !found.iter().all(|value| value.is_finite()) {
        return f64::INFINITY;
    }
    let difference = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).fold(0.0, f64::max);
    difference / expected.iter().map(|value| value.abs()).fold(f64::MIN_POSITIVE, f64::max)
}

impl SelfCheck {
    /// Whether no check failed.
    pub fn passed(&self) -> bool {
        self.passed
    }
}

impl fmt::Display for SelfCheck {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Check { name, status, detail } in &self.checks {
            let status = match status {
                Status::Passed => "ok",
                Status::Failed => "FAILED",
                Status::Unavailable => "n/a",
            };
            writeln!(formatter, "{status:<6} {name}: {detail}")?;
        }
        let outcome = if self.passed { "All checks passed" } else { "Some checks failed" };
        let simulated = if self.simulated { "simulated " } else { "" };
        write!(formatter, "{outcome} on {simulated}{} with PyTorch {}", self.device, self.torch_version)?;
        if self.processes > 1 { write!(formatter, ", as rank {} of {}", self.rank, self.processes) } else { Ok(()) }
    }
}
