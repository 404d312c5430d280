//! `hasten test`: whether a machine computes what it should. It needs no model and no data.

mod collectives;
mod kernels;
mod operators;
mod training;

use std::fmt;

use hasten::internal::{Install, KernelCheck, check_kernels};
use hasten::torch::{installation, note};
use hasten::{Error, Precision, Result, Settings};
use serde::Serialize;

use crate::describe_with_flags;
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
    /// The device lacks the feature, and hasten would refuse it or do without.
    Unavailable,
}

/// The checks so far, each announced as it ends.
struct Checklist {
    checks: Vec<Check>,
    is_main: bool,
}

impl Checklist {
    fn add(&mut self, name: &str, status: Status, detail: String) {
        if self.is_main || status == Status::Failed {
            note(format_args!("Checked {name}"));
        }
        self.checks.push(Check { name: name.to_owned(), status, detail });
    }

    fn add_outcome(&mut self, name: &str, outcome: Result<String>) {
        match outcome {
            Ok(detail) => self.add(name, Status::Passed, detail),
            Err(error) => self.add(name, Status::Failed, describe_with_flags(&error)),
        }
    }
}

/// Checks the device that the settings ask for. Only a device that cannot be opened is an error.
pub fn self_check(settings: &Settings) -> Result<SelfCheck> {
    let device = settings.open_device(Install::IfThereIsNone)?;
    announce::device(&device);
    let torch_version = installation()?.version.clone();
    let mut list = Checklist { checks: Vec::new(), is_main: settings.ranks.rank == 0 };

    // First, while the processes are still in step.
    if settings.ranks.size > 1 {
        list.add_outcome("collectives", collectives::check(&device, settings));
    }
    list.add_outcome("operators", operators::check(device.device()));
    list.add_outcome("random state", training::check_random_state(&device));
    for model in training::TINY_MODELS {
        list.add_outcome(&format!("training {}", model.name), model.check_against_host(&device));
    }
    let others = Precision::ALL.iter().copied().filter(|precision| *precision != Precision::Fp32);
    let (possible, absent): (Vec<_>, Vec<_>) =
        others.partition(|precision| device.capabilities().precisions.contains(precision));
    for precision in possible {
        list.add_outcome(&format!("precision {precision}"), training::check_precision(&device, precision));
    }
    for precision in absent {
        list.add(
            &format!("precision {precision}"),
            Status::Unavailable,
            format!("the {} does not have it", device.name()),
        );
    }
    match check_kernels(&device) {
        Ok(forms) => {
            for KernelCheck { form, verdicts } in forms {
                let (status, detail) = kernels::summarise(&verdicts);
                list.add(&format!("kernel {form}"), status, detail);
            }
        }
        Err(error) => list.add("kernels", Status::Failed, describe_with_flags(&error)),
    }
    Ok(SelfCheck {
        passed: list.checks.iter().all(|check| check.status != Status::Failed),
        device: device.kind().to_string(),
        simulated: device.is_simulated(),
        torch_version,
        rank: settings.ranks.rank,
        processes: settings.ranks.size,
        checks: list.checks,
    })
}

/// A check has found the machine at fault, which is neither a refusal nor a bug.
fn mismatch(detail: impl Into<String>) -> Error {
    Error::Other(detail.into().into())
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
        if self.processes > 1 {
            write!(formatter, ", as rank {} of {}", self.rank, self.processes)?;
        }
        Ok(())
    }
}
