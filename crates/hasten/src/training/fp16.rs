//! Numbers that are not finite. In fp16 the loss is scaled and a step that overflows is skipped, as with PyTorch's
//! `GradScaler`. In any other precision such a step is an error.

use hasten_torch::with_grad;

use super::stats::combined_norm;
use crate::ops::partial_norms::{partial_norms, total_norm};
use crate::precision::loss_scale::with_current;
use crate::{Dataset, Error, Result, Run, Step, Tensor};

/// By then the scale has fallen a millionfold, and no smaller one will help.
const MOST_SKIPS_IN_A_ROW: usize = 20;

impl<D: Dataset> Run<D> {
    /// In fp16, the factor on the loss's sum.
    pub(super) fn loss_scale_factor(&self) -> Option<f64> {
        self.progress.loss_scale.map(|scale| scale.factor)
    }

    /// Runs a forward pass that knows the loss scale, which the fused head needs because it makes its gradients there.
    pub(super) fn with_loss_scale<T>(&self, forward: impl FnOnce() -> T) -> T {
        with_current(self.progress.loss_scale, forward)
    }

    pub(super) fn scale_loss(&self, loss: &Tensor) -> Result<Tensor> {
        match self.loss_scale_factor() {
            Some(factor) => with_grad(true, || loss.scale(factor)),
            None => Ok(loss.clone()),
        }
    }

    /// Whether fp16 is to skip this step's update. It also moves the loss scale.
    pub(super) fn check_overflow(&mut self, step: &Step) -> Result<bool> {
        let Some(scale) = &mut self.progress.loss_scale else {
            check_finite("loss", step.loss, step.number)?;
            check_finite("gradient norm", step.grad_norm, step.number)?;
            return Ok(false);
        };
        let overflowed = !step.loss.is_finite() || !step.grad_norm.is_finite();
        scale.record(overflowed);
        if scale.skips_in_a_row >= MOST_SKIPS_IN_A_ROW {
            return Err(overflow_error(scale.skips_in_a_row, step.number));
        }
        Ok(overflowed)
    }

    pub(super) fn count_overflows(&mut self, step: &Step) {
        if step.skipped {
            self.progress.steps_skipped += 1;
        }
        if step.loss.is_finite() {
            self.progress.bad_losses_in_a_row = 0;
        } else {
            self.progress.bad_losses_in_a_row += 1;
        }
    }

    /// Fails if a trained weight is not finite, or if fp16 skipped every step or lost the last two losses. A step checks
    /// only what earlier updates did, so call this at the end.
    pub fn check_weights(&self) -> Result<()> {
        let progress = &self.progress;
        if progress.steps_skipped > 0 && progress.steps_skipped == progress.steps_done {
            return Err(overflow_error(progress.steps_skipped, progress.steps_done));
        }
        if progress.bad_losses_in_a_row > 1 {
            return Err(overflow_error(progress.bad_losses_in_a_row, progress.steps_done));
        }
        self.check_weights_are_finite()
    }

    pub(super) fn check_weights_are_finite(&self) -> Result<()> {
        let weights: Vec<_> = self.optimizer.params.iter().map(|param| param.value.clone()).collect();
        // A pipeline's stage may be all frozen.
        let own_norm = if weights.is_empty() { 0.0 } else { total_norm(&[partial_norms(&weights)?])?.item()? as f32 };
        let norms = self.accelerator.group().all_gather_object("the check of the weights", &own_norm)?;
        check_finite("norm of the weights", combined_norm(norms.into_iter()), self.progress.steps_done)
    }
}

pub(super) fn check_finite(quantity: &'static str, value: f64, step: usize) -> Result<()> {
    if value.is_finite() { Ok(()) } else { Err(Error::NotFinite { quantity, value, step }) }
}

fn overflow_error(steps: usize, last_step: usize) -> Error {
    let message = format!(
        "the loss or its gradient was not finite in {steps} steps in a row, up to step {last_step}. This model overflows \
         in fp16: use bf16, or a lower learning rate."
    );
    Error::Other(message.into())
}
