//! Local SGD: each replica updates its own weights, and every few steps all take their mean. No gradients travel.
//!
//! See Stich, 2019, "Local SGD Converges Fast and Communicates Little".

use super::param_state::ParamState;
use super::stats::Report;
use crate::{DType, Dataset, Group, Result, Run};

impl<D: Dataset> Run<D> {
    /// The reports of the ranks whose gradients were summed with this rank's: all, or under Local SGD its own replica's.
    pub(super) fn ranks_summed_with<'a>(&self, reports: &'a [Report]) -> &'a [Report] {
        if !self.parallel().uses_local_sgd() {
            return reports;
        }
        let mesh = &self.parallel().mesh;
        let first_rank = mesh.reduce.rank() * mesh.tp.size();
        &reports[first_rank..first_rank + mesh.tp.size()]
    }

    /// Under Local SGD there is no one gradient, so a step reports the mean of the replicas' norms.
    pub(super) fn local_sgd_grad_norm(&self, reports: &[Report]) -> Option<f64> {
        if !self.parallel().uses_local_sgd() {
            return None;
        }
        let mesh = &self.parallel().mesh;
        let sum: f64 = reports.chunks(mesh.tp.size()).map(|replica| self.mean_gradient(replica).norm).sum();
        Some(sum / mesh.reduce.size() as f64)
    }

    /// Averages the weights after every few steps, and after the run's last.
    pub(super) fn average_replicas_if_due(&self) -> Result<()> {
        let Some(interval) = self.parallel().local_sgd_steps else { return Ok(()) };
        let step = self.progress.steps_done;
        if step.is_multiple_of(interval) || step >= self.total_steps {
            average_params(&self.optimizer.params, &self.parallel().mesh.reduce)?;
        }
        Ok(())
    }
}

/// Gives each parameter its mean over the replicas, summed in 32 bits.
pub(crate) fn average_params(params: &[ParamState], dp: &Group) -> Result<()> {
    for param in params {
        let value = param.value.to_dtype(DType::F32)?;
        let sum = dp.all_reduce_async(&value, format_args!("the weights of {}", param.parameter.name()))?.wait()?;
        param.value.copy_(&sum.scale((dp.size() as f64).recip())?)?;
    }
    Ok(())
}
