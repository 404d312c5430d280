//! A step's gradients between backward and the update: collecting them, measuring them and dropping them.

use std::time::Instant;

use super::run::StepState;
use super::stats::{Means, RankStats, Report};
use crate::model::sharding::TpPlacement;
use crate::model::stage::Stage;
use crate::ops::partial_norms::{partial_norms, total_norm};
use crate::parallel::grad_sync::is_used;
use crate::parallel::tensor_parallel::all_reduce_partial_grads;
use crate::{DType, Dataset, Result, Run, Tensor, refuse};

/// A step whose gradients have been summed over the ranks, and whose weights are still as they were.
pub(super) struct ReducedGradients {
    /// For each trained parameter, the gradient of the part that this rank updates.
    pub(super) grads: Vec<Option<Tensor>>,
    /// From each rank of the job.
    pub(super) reports: Vec<Report>,
    /// Whether the optimizer in backward has already applied and freed the gradients.
    pub(super) is_already_applied: bool,
    pub(super) started: Instant,
}

impl ReducedGradients {
    pub(super) fn check_any_gradient(&self) -> Result<()> {
        let has_any = self.is_already_applied
            || self.reports.iter().any(|report| report.count_unused() < report.stats.parameters);
        if !has_any {
            refuse!("the loss does not depend on any parameter that this run trains");
        }
        Ok(())
    }

    /// The gradients, by their parameters' indices, that any of these ranks added to. The others are only zeros.
    pub(super) fn used_by(&self, reports: &[Report]) -> Vec<(usize, Tensor)> {
        let mut used = Vec::new();
        for (index, grad) in self.grads.iter().enumerate() {
            if let Some(grad) = grad
                && is_used(reports, index)
            {
                used.push((index, grad.clone()));
            }
        }
        used
    }
}

impl<D: Dataset> Run<D> {
    /// Each trained parameter's summed gradient, with the device, type and shape of what the optimizer updates.
    pub(super) fn collect_grads(&self) -> Result<Vec<Option<Tensor>>> {
        let mut grads: Vec<Option<Tensor>> = match &self.reducer {
            Some(reducer) => reducer.wait_for_sums()?.into_iter().map(Some).collect(),
            None => self.trainable.iter().map(|parameter| parameter.tensor().grad()).collect::<Result<_>>()?,
        };
        let mut partial_grads = Vec::new();
        for (grad, param) in grads.iter_mut().zip(&self.optimizer.params) {
            let Some(grad) = grad else { continue };
            *grad = grad.to(param.value.device(), param.value.dtype())?;
            if grad.shape() != param.value.shape() {
                *grad = grad.reshape(&param.value.shape())?;
            }
            if param.parameter.stage() == Stage::FirstAndLast && !param.range.is_empty() {
                let of = format_args!("the gradient of {}", param.parameter.name());
                *grad = self.parallel().mesh.pipeline_ends.all_reduce_async(&grad.contiguous()?, of)?.wait()?;
            }
            if param.parameter.tp_placement() == TpPlacement::Partial && !param.range.is_empty() {
                partial_grads.push(grad);
            }
        }
        all_reduce_partial_grads(&self.parallel().mesh.tp, partial_grads)?;
        Ok(grads)
    }

    /// This rank's loss and metrics, and the norm of the gradient elements that it owns. All reach the host in one copy.
    pub(super) fn measure(&self, state: &StepState, grads: &[Option<Tensor>]) -> Result<RankStats> {
        let mut owned = Vec::new();
        for (param, grad) in self.optimizer.params.iter().zip(grads) {
            if let Some(grad) = grad {
                owned.extend(param.owned_part(grad, self.parallel())?);
            }
        }
        let mut norms = state.consumed_grad_norms.clone();
        if !owned.is_empty() {
            norms.push(partial_norms(&owned)?);
        }

        let device = self.parallel().optimizer_device();
        let zero = || Tensor::full(&[], 0.0, DType::F32, device);
        let loss_sum = match &state.loss_sum {
            Some(sum) => sum.to(device, DType::F32)?,
            None => zero()?,
        };
        let grad_norm = if norms.is_empty() { zero()? } else { total_norm(&norms)? };
        let mut scalars = vec![loss_sum, grad_norm];
        for metric in &state.metrics {
            scalars.push(metric.sum.to(device, DType::F32)?);
        }
        let on_host = Tensor::stack(&scalars, 0)?.to_vec::<f32>()?;
        let mut metrics = Means::default();
        for (metric, sum) in state.metrics.iter().zip(&on_host[2..]) {
            metrics.add(metric.name, f64::from(*sum), metric.count);
        }
        Ok(RankStats {
            loss_sum: on_host[0],
            grad_norm: on_host[1],
            parameters: grads.len(),
            counts: state.counts,
            metrics,
        })
    }

    /// PyTorch's `zero_grad`, which also drops whatever else the step under way holds.
    pub(super) fn discard_gradients(&mut self) -> Result<()> {
        self.state = None;
        self.pass.abandon_sends();
        if let Some(reducer) = &self.reducer {
            reducer.reset();
        }
        self.hooks.end_pass()?;
        for parameter in &self.trainable {
            parameter.tensor().clear_grad()?;
        }
        Ok(())
    }

    /// Runs a part of a step, so that a failure leaves no gradient for the next step to add to.
    pub(super) fn discard_gradients_on_error<T>(&mut self, part: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = part(self);
        if outcome.is_err() {
            self.discard_gradients()?;
        }
        outcome
    }
}
