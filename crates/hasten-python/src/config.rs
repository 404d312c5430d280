//! What a launch config or a DeepSpeed JSON asks of the training itself.

use hasten_plan::configs::{Imported, MixedPrecision, OptimizerKind, Scheduler};
use hasten_plan::{Decay, Schedule};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// A value that is absent or `"auto"` is `None`.
#[pyclass(frozen, module = "hasten._native")]
pub(crate) struct Config {
    #[pyo3(get)]
    notices: Vec<String>,
    #[pyo3(get)]
    precision: Option<&'static str>,
    #[pyo3(get)]
    batch_size: Option<usize>,
    #[pyo3(get)]
    micro_batch_size: Option<usize>,
    #[pyo3(get)]
    accumulation_steps: Option<usize>,
    #[pyo3(get)]
    max_grad_norm: Option<f64>,
    /// The name of its class in `torch.optim`.
    #[pyo3(get)]
    optimizer: Option<&'static str>,
    #[pyo3(get)]
    lr: Option<f64>,
    #[pyo3(get)]
    betas: Option<(f64, f64)>,
    #[pyo3(get)]
    eps: Option<f64>,
    #[pyo3(get)]
    momentum: Option<f64>,
    #[pyo3(get)]
    weight_decay: Option<f64>,
    scheduler: Option<Scheduler>,
}

impl From<Imported> for Config {
    fn from(imported: Imported) -> Self {
        let training = imported.training;
        Self {
            notices: imported.notices,
            precision: imported.precision.map(|precision| match precision {
                MixedPrecision::No => "no",
                MixedPrecision::Fp16 => "fp16",
                MixedPrecision::Bf16 => "bf16",
            }),
            batch_size: training.batch_size,
            micro_batch_size: training.micro_batch_size,
            accumulation_steps: training.accumulation_steps,
            max_grad_norm: training.max_grad_norm,
            optimizer: training.optimizer.map(|kind| match kind {
                OptimizerKind::AdamW if training.couples_decay => "Adam",
                OptimizerKind::AdamW => "AdamW",
                OptimizerKind::Sgd => "SGD",
            }),
            lr: training.lr,
            betas: training.betas.map(Into::into),
            eps: training.epsilon,
            momentum: training.momentum,
            weight_decay: training.weight_decay,
            scheduler: training.scheduler,
        }
    }
}

#[pymethods]
impl Config {
    #[getter]
    fn has_scheduler(&self) -> bool {
        self.scheduler.is_some()
    }

    /// The share of `peak_lr` for the update that follows `updates` others. The counts stand in for `"auto"`.
    fn lr_factor(
        &self,
        peak_lr: f64,
        warmup_steps: usize,
        total_steps: Option<usize>,
        updates: usize,
    ) -> PyResult<f64> {
        let Some(scheduler) = self.scheduler else {
            return Err(PyValueError::new_err("the DeepSpeed config has no scheduler"));
        };
        let total_steps = scheduler.curve.total_steps.or(total_steps);
        if total_steps.is_none() && scheduler.decay != Decay::Constant {
            return Err(PyValueError::new_err(
                "the DeepSpeed config's scheduler has no total_num_steps. Set it there, or pass it to DummyScheduler.",
            ));
        }
        let schedule = Schedule::new(scheduler.decay, scheduler.warmup_steps.unwrap_or(warmup_steps));
        Ok(schedule.with_curve(Some(scheduler.curve(peak_lr))).factor(updates, total_steps.unwrap_or(usize::MAX)))
    }
}
