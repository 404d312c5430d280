//! The second half of a step: the processes add up what each has found, and update the weights.

use serde::{Deserialize, Serialize};

use super::run::{Pending, Tally};
use super::slot::{average, publish};
use crate::ops::partial_norms::{partial_norms, total_norm};
use crate::parallel::reducer::Reducer;
use crate::parallel::split::Role;
use crate::precision::loss_scale::MOST_SKIPS_IN_A_ROW;
use crate::{DType, Dataset, Error, Result, Run, Step, Tensor, refuse};

/// What one process tells the others at the end of a step.
#[derive(Deserialize, Serialize)]
struct Share {
    loss: f32,
    /// That of its own part of the gradient.
    norm: f32,
    tally: Tally,
    /// The slots that it had no gradient for, in order.
    unused: Vec<usize>,
    has_unsent: bool,
}

/// A step whose gradients have been added up, and whose weights are as they were.
pub(super) struct Sums {
    pending: Pending,
    /// For each slot.
    gradients: Vec<Option<Tensor>>,
    /// From each process.
    shares: Vec<Share>,
}

fn joint_norm(parts: impl Iterator<Item = f32>) -> f64 {
    parts.map(|norm| f64::from(norm).powi(2)).sum::<f64>().sqrt()
}

impl<D: Dataset> Run<D> {
    /// Ends a step: divides the gradients by the total count, clips them, updates the weights and frees the gradients.
    pub fn update(&mut self) -> Result<Step> {
        let sums = self.sum_step()?;
        self.finish_step(sums)
    }

    /// Waits for the device and for the other processes. On failure it drops the step's gradients.
    pub(super) fn sum_step(&mut self) -> Result<Sums> {
        let pending = match self.pending.take() {
            Some(pending) => pending,
            None if self.layout().mesh.data.size() > 1 => self.begin_step()?,
            None => refuse!("there is nothing to update with: the batch was empty, or `backward` was not called"),
        };
        match self.add_up(&pending) {
            Ok((gradients, shares)) => Ok(Sums { pending, gradients, shares }),
            Err(error) => self.discard_gradients().and(Err(error)),
        }
    }

    pub(super) fn finish_step(&mut self, sums: Sums) -> Result<Step> {
        let started = sums.pending.started;
        let outcome = self.conclude(sums);
        self.discard_gradients()?;
        let (step, progress) = (outcome?, &mut self.progress);
        progress.steps_done += 1;
        progress.steps_skipped += usize::from(step.skipped);
        progress.bad_losses_in_a_row = if step.loss.is_finite() { 0 } else { progress.bad_losses_in_a_row + 1 };

        let is_due = |steps: usize| step.number.is_multiple_of(steps) || step.number >= self.total_steps;
        if self.layout().local_steps.is_some_and(is_due) {
            average(&self.updater.slots, self.layout())?;
        }
        publish(&self.updater.slots, self.layout())?;
        Ok(Step { seconds: started.elapsed().as_secs_f64(), ..step })
    }

    pub(super) fn lr(&self) -> f64 {
        let updates = self.progress.steps_done - self.progress.steps_skipped;
        self.updater.optimizer.peak_lr() * self.schedule.factor(updates, self.total_steps)
    }

    fn conclude(&mut self, Sums { pending, gradients, shares }: Sums) -> Result<Step> {
        let mesh = &self.accelerator.layout.mesh;
        let replicas: Vec<&[Share]> = shares.chunks(mesh.tensor.size()).collect();
        let tallies = || replicas.iter().map(|replica| replica[0].tally);
        let mut step = Step {
            number: self.progress.steps_done + 1,
            loss: 0.0,
            count: tallies().map(|tally| tally.count).sum(),
            grad_norm: 0.0,
            lr: self.lr(),
            seconds: 0.0,
            skipped: false,
            loss_scale: self.progress.loss_scale.map(|scale| scale.factor),
            micro_batches: tallies().map(|tally| tally.micro_batches).max().unwrap_or(0),
            retries: tallies().map(|tally| tally.retries).max().unwrap_or(0),
            examples: tallies().map(|tally| tally.examples).sum(),
            tokens: tallies().map(|tally| tally.tokens).sum(),
        };
        if step.count == 0 {
            return Ok(step);
        }
        if pending.applied.is_empty() && shares.iter().all(|share| share.unused.len() == gradients.len()) {
            refuse!("the loss does not depend on any parameter that this run trains");
        }
        step.loss = replicas.iter().map(|replica| f64::from(replica[0].loss)).sum::<f64>() / step.count as f64;

        // What divides the gradient of some processes' sums, and the norm after that.
        let measure = |shares: &[Share]| {
            let count: usize = shares.iter().step_by(mesh.tensor.size()).map(|share| share.tally.count).sum();
            let divisor = count.max(1) as f64 * step.loss_scale.unwrap_or(1.0);
            (divisor, joint_norm(shares.iter().map(|share| share.norm)) / divisor)
        };
        let is_local = self.layout().local_steps.is_some();
        let partners = if is_local { replicas[mesh.data.rank()] } else { &shares[..] };
        let (divisor, norm) = measure(partners);
        let mean_of_norms = || replicas.iter().map(|replica| measure(replica).1).sum::<f64>() / replicas.len() as f64;
        step.grad_norm = if is_local { mean_of_norms() } else { norm };

        let finite =
            self.check_finite("loss", step.loss).and_then(|()| self.check_finite("gradient norm", step.grad_norm));
        match &mut self.progress.loss_scale {
            Some(scale) => {
                step.skipped = finite.is_err();
                scale.record(step.skipped);
                if scale.skips_in_a_row >= MOST_SKIPS_IN_A_ROW {
                    return Err(overflow(scale.skips_in_a_row, step.number));
                }
            }
            None => finite?,
        }
        let is_used = |slot: &usize| partners.iter().any(|share| share.unused.binary_search(slot).is_err());
        let gradients: Vec<_> = gradients
            .into_iter()
            .enumerate()
            .filter_map(|(slot, it)| Some((slot, it.filter(|_| is_used(&slot))?)))
            .collect();
        if !step.skipped && !gradients.is_empty() {
            // The small term is that of PyTorch's `clip_grad_norm_`.
            let excess = self.max_grad_norm.map_or(1.0, |limit| ((norm + 1e-6) / limit).max(1.0));
            self.updater
                .apply(&gradients, &self.updater.stride(self.progress.steps_done, step.lr, divisor * excess)?)?;
        }
        Ok(step)
    }

    /// Each slot's gradient, summed over the processes, and each process's share of the step.
    fn add_up(&self, pending: &Pending) -> Result<(Vec<Option<Tensor>>, Vec<Share>)> {
        let (layout, reducer) = (self.layout(), self.boundary.reducer.as_deref());
        let mut is_owed = reducer.is_some_and(Reducer::owes_round);
        loop {
            if is_owed && let Some(reducer) = reducer {
                reducer.round(pending.tally.count, false, || Ok(()))?;
            }
            let (gradients, unused) = self.gradients()?;
            let mut own_parts = Vec::new();
            for (slot, gradient) in self.updater.slots.iter().zip(&gradients) {
                if let Some(gradient) = gradient {
                    own_parts.extend(slot.own_part(gradient, layout)?);
                }
            }
            let mut norms = pending.applied.clone();
            if !own_parts.is_empty() {
                norms.push(partial_norms(&own_parts)?);
            }
            // Both come back in one copy, which is the step's only wait for the device.
            let device = layout.optimizer_device();
            let zero = || Tensor::full(&[], 0.0, DType::F32, device);
            let loss = pending.loss.as_ref().map_or_else(zero, |loss| loss.to(device, DType::F32))?;
            let norm = if norms.is_empty() { zero() } else { total_norm(&norms) }?;
            let totals = Tensor::stack(&[loss, norm], 0)?.to_vec::<f32>()?;

            let has_unsent = !reducer.map(Reducer::unsent).transpose()?.unwrap_or_default().is_empty();
            let own = Share { loss: totals[0], norm: totals[1], tally: pending.tally, unused, has_unsent };
            let shares =
                layout.mesh.world.exchange(&format!("the end of step {}", self.progress.steps_done + 1), &own)?;
            is_owed = shares.iter().any(|share| share.has_unsent);
            if !is_owed {
                return Ok((gradients, shares));
            }
        }
    }

    /// The gradients, each like its slot's value, and the slots to which this process has added nothing.
    fn gradients(&self) -> Result<(Vec<Option<Tensor>>, Vec<usize>)> {
        let slots = &self.updater.slots;
        let found: Vec<(Option<Tensor>, bool)> = match &self.boundary.reducer {
            Some(reducer) => reducer.sums()?.into_iter().map(|(sum, is_used)| (Some(sum), is_used)).collect(),
            None => slots
                .iter()
                .map(|slot| slot.parameter.tensor().grad().map(|it| (it.clone(), it.is_some())))
                .collect::<Result<_>>()?,
        };
        let unused = (0..slots.len()).filter(|slot| !found[*slot].1).collect();
        let fit = |gradient: Tensor, value: &Tensor| {
            let gradient = gradient.to(value.device(), value.dtype())?;
            if gradient.shape() == value.shape() { Ok(gradient) } else { gradient.reshape(&value.shape()) }
        };
        let fitted = found.into_iter().zip(slots).map(|((it, _), slot)| it.map(|it| fit(it, &slot.value)).transpose());
        let mut gradients = fitted.collect::<Result<Vec<_>>>()?;

        let is_term = |slot: usize| slots[slot].parameter.role() == Role::Partial && !slots[slot].range.is_empty();
        let mut terms: Vec<&mut Tensor> =
            gradients.iter_mut().enumerate().filter_map(|(slot, it)| it.as_mut().filter(|_| is_term(slot))).collect();
        let flat = terms.iter().map(|term| term.flatten(0, -1)).collect::<Result<Vec<_>>>()?;
        if !flat.is_empty() {
            let sum =
                self.layout().mesh.tensor.start_sum(&Tensor::cat(&flat, 0)?, "the shared layers' gradients")?.wait()?;
            for (term, sum) in terms.iter_mut().zip(sum.split(&flat.iter().map(Tensor::numel).collect::<Vec<_>>(), 0)?)
            {
                **term = sum.reshape(&term.shape())?;
            }
        }
        Ok((gradients, unused))
    }

    pub(super) fn check_finite(&self, quantity: &'static str, value: f64) -> Result<()> {
        if value.is_finite() {
            Ok(())
        } else {
            Err(Error::NotFinite { quantity, value, step: self.progress.steps_done + 1 })
        }
    }

    /// Fails if a trained weight is not finite, or if fp16 skipped every step or lost the last two losses. A step checks
    /// only what earlier updates did, so call this at the end.
    pub fn check_weights(&self) -> Result<()> {
        let progress = &self.progress;
        if progress.steps_skipped > 0 && progress.steps_skipped == progress.steps_done {
            return Err(overflow(progress.steps_skipped, progress.steps_done));
        }
        if progress.bad_losses_in_a_row > 1 {
            return Err(overflow(progress.bad_losses_in_a_row, progress.steps_done));
        }
        self.check_norm_of_weights()
    }

    pub(crate) fn check_norm_of_weights(&self) -> Result<()> {
        let weights: Vec<_> = self.updater.slots.iter().map(|slot| slot.value.clone()).collect();
        let own = total_norm(&[partial_norms(&weights)?])?.item()? as f32;
        match joint_norm(self.accelerator.group().exchange("the check of the weights", &own)?.into_iter()) {
            value if value.is_finite() => Ok(()),
            value => Err(Error::NotFinite { quantity: "norm of the weights", value, step: self.progress.steps_done }),
        }
    }
}

fn overflow(steps: usize, last: usize) -> Error {
    let message = format!(
        "the loss or its gradient was not finite in {steps} steps in a row, up to step {last}. This model overflows in \
         fp16: use bf16, or a lower learning rate."
    );
    Error::Other(message.into())
}
