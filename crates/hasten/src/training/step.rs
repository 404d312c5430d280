//! One training step: forward, backward, reduce, clip, update.
//!
//! Backward adds up the gradients of loss *sums*. They are divided by the whole batch's count only inside the update, so
//! the result is the same however the batch is cut into micro-batches and ranks.

use std::collections::VecDeque;
use std::time::Instant;

use hasten_plan::Turn;
use hasten_torch::with_grad;

use super::gradients::ReducedGradients;
use super::micro_batches::{InFlight, PassKind};
use super::param_state::all_gather_updated_params;
use super::run::StepState;
use crate::parallel::grad_sync::{GradSource, finish_grad_sync};
use crate::{Dataset, Loss, Pass, Result, Run, Step};

/// What PyTorch's `clip_grad_norm_` adds to the norm.
const CLIP_EPSILON: f64 = 1e-6;

impl<D: Dataset> Run<D> {
    /// Trains on one batch: calls `loss` on each micro-batch, adds up the gradients, and updates the weights.
    ///
    /// If memory runs out before other processes wait for this one, micro-batches are halved for the rest of the run and
    /// the step begins again, so `loss` may see an example twice. With full sharding it may also see one that does not
    /// count. If `loss` fails or is not finite, the weights stay as they were and no gradient is kept.
    pub fn step(
        &mut self,
        batch: &[D::Example],
        mut loss: impl FnMut(&Pass, &[D::Example]) -> Result<Loss>,
    ) -> Result<Step> {
        let started = self.state.as_ref().map_or_else(Instant::now, |state| state.started);
        // Nothing in here changes a weight, so it can be tried again.
        let reduced = self.retry_when_out_of_memory(batch, |run, attempt| {
            let micro_batches = run.plan_micro_batches(batch)?;
            // One stage has one micro-batch in flight. A pipeline's earlier stages have several.
            let mut in_flight = VecDeque::new();
            for turn in run.turns(micro_batches.len()) {
                let (Turn::Forward(index) | Turn::Backward(index)) = turn;
                let (range, kind) = micro_batches[index].clone();
                let examples = attempt.begin_micro_batch(range);
                match turn {
                    Turn::Forward(_) if kind == PassKind::Dummy => {
                        in_flight.push_back(run.dummy_forward(batch, &mut loss)?);
                    }
                    Turn::Forward(_) => {
                        in_flight.push_back(Some(
                            run.forward_pass(kind, Some(examples.len()), |pass| loss(pass, examples))?,
                        ));
                    }
                    Turn::Backward(_) => match in_flight.pop_front().flatten() {
                        Some(micro_batch) => run.backward_pass(micro_batch)?,
                        None => run.dummy_reduction()?,
                    },
                }
            }
            run.count_batch(batch, attempt.retries);
            // The device still has work in its queue, and the reduction would only wait for it.
            run.prefetch_batch();
            attempt.begin_reduction();
            run.reduce()
        })?;
        self.finish_step(ReducedGradients { started, ..reduced })
    }

    /// Adds the gradient of a loss's sum to each parameter's. On failure, drops all gradients since the last update.
    ///
    /// It sends nothing to other processes, unless gradients are sharded. Then each must call it as often.
    /// Dropout takes a step's calls to go through this process's examples in order.
    pub fn backward(&mut self, loss: impl FnOnce(&Pass) -> Result<Loss>) -> Result<()> {
        let micro_batch = self.forward_pass(PassKind::Accumulate, None, loss)?;
        self.backward_pass(micro_batch)
    }

    /// As [`Self::backward`], for the last time in a step. Gradients then travel while backward goes on.
    pub fn last_backward(&mut self, loss: impl FnOnce(&Pass) -> Result<Loss>) -> Result<()> {
        let micro_batch = self.forward_pass(PassKind::Last, None, loss)?;
        self.backward_pass(micro_batch)
    }

    /// Ends a step: divides the gradients by the total count, clips them, updates the weights and frees the gradients.
    pub fn update(&mut self) -> Result<Step> {
        let reduced = self.reduce()?;
        self.finish_step(reduced)
    }

    /// Runs one micro-batch forward. `examples` is how many it has, unless the program cut the batch itself.
    pub(super) fn forward_pass(
        &mut self,
        kind: PassKind,
        examples: Option<usize>,
        loss: impl FnOnce(&Pass) -> Result<Loss>,
    ) -> Result<InFlight> {
        self.check_accumulation(self.state.is_some())?;
        self.discard_gradients_on_error(|run| {
            let mut state = run.resume_or_begin_step()?;
            let pass = run.micro_batch_pass(state.next_example, examples);
            let loss = run.forward(|| loss(&pass))?;
            run.check_tokens_were_shared(&pass)?;
            let loss = state.count_micro_batch(kind, &pass, &loss)?;
            run.state = Some(state);
            Ok(InFlight { pass, kind, loss, expected_backwards: run.hooks.end_forward()? })
        })
    }

    pub(super) fn backward_pass(&mut self, micro_batch: InFlight) -> Result<()> {
        let InFlight { pass, kind, loss, expected_backwards } = micro_batch;
        self.discard_gradients_on_error(|run| {
            let mut state = run.resume_or_begin_step()?;
            run.hooks.begin_backward(expected_backwards);
            match &run.reducer {
                // Each bucket of gradients leaves as soon as backward has filled it.
                Some(reducer) if reducer.reduces_in_backward(kind == PassKind::Last) => {
                    reducer.begin_reduction(state.counts.terms, loss.count == 0)?;
                    run.backward_from(&pass, &loss, &mut state)?;
                    reducer.end_reduction()?;
                }
                _ => run.backward_from(&pass, &loss, &mut state)?,
            }
            state.add_loss(&loss)?;
            run.state = Some(state);
            run.hooks.end_pass()
        })
    }

    pub(super) fn forward(&self, loss: impl FnOnce() -> Result<Loss>) -> Result<Loss> {
        with_grad(true, || self.with_loss_scale(|| self.accelerator.policy.autocast(loss)))
    }

    fn backward_from(&self, pass: &Pass, loss: &Loss, state: &mut StepState) -> Result<()> {
        if loss.count == 0 && !self.runs_empty_backwards() {
            return Ok(());
        }
        if !pass.is_last_stage() {
            pass.backward_from_next_stage()?;
        } else if loss.count == 0 {
            with_grad(true, || loss.sum.scale(0.0))?.backward()?;
        } else if let Some(optimizer_in_backward) = &self.optimizer_in_backward {
            state.consumed_grad_norms = self.backward_and_update(optimizer_in_backward, loss)?;
        } else {
            self.scale_loss(&loss.sum)?.backward()?;
        }
        pass.send_gradients_to_previous_stage()
    }

    /// Finishes summing the gradients over the ranks, and learns every rank's loss, count and gradient norm.
    ///
    /// It holds the step's only wait for the device, which is where some devices first say that memory ran out.
    fn reduce(&mut self) -> Result<ReducedGradients> {
        let state = self.end_accumulation()?;
        self.discard_gradients_on_error(|run| {
            let source = match &run.reducer {
                Some(reducer) => {
                    reducer.loss_scale.set(run.loss_scale_factor().unwrap_or(1.0));
                    GradSource::Reducer { reducer, count: state.counts.terms }
                }
                None => GradSource::Local(&run.trainable),
            };
            let name = format!("the end of step {}", run.progress.steps_done + 1);
            if run.parallel().mesh.stages() > 1 {
                run.pass.wait_for_sends()?;
                // A tied table's gradients are summed in place, and so only once: each stage must be done reducing first.
                finish_grad_sync(&run.parallel().mesh.reduce, &name, source, || Ok(()))?;
            }
            let mut grads = Vec::new();
            let reports = finish_grad_sync(run.accelerator.group(), &name, source, || {
                grads = run.collect_grads()?;
                run.measure(&state, &grads)
            })?;
            let is_already_applied = !state.consumed_grad_norms.is_empty();
            Ok(ReducedGradients { grads, reports, is_already_applied, started: state.started })
        })
    }

    fn finish_step(&mut self, reduced: ReducedGradients) -> Result<Step> {
        let started = reduced.started;
        let outcome = self.clip_and_update(&reduced);
        drop(reduced);
        self.discard_gradients()?;
        let is_applied = outcome.as_ref().is_ok_and(|step| !step.skipped);
        if !is_applied && let Some(reducer) = &self.reducer {
            reducer.clear_lasting_gradients()?;
        }
        let step = outcome?;
        self.progress.steps_done += 1;
        self.count_overflows(&step);
        self.average_replicas_if_due()?;
        all_gather_updated_params(&self.optimizer.params, self.parallel())?;
        Ok(Step { seconds: started.elapsed().as_secs_f64(), ..step })
    }

    fn clip_and_update(&mut self, reduced: &ReducedGradients) -> Result<Step> {
        let mut step = self.summarize(&reduced.reports);
        if step.count == 0 {
            return Ok(step);
        }
        reduced.check_any_gradient()?;
        let reports = self.ranks_summed_with(&reduced.reports);
        let mean = self.mean_gradient(reports);
        step.grad_norm = self.local_sgd_grad_norm(&reduced.reports).unwrap_or(mean.norm);
        step.skipped = self.check_overflow(&step)?;
        if step.skipped {
            return Ok(step);
        }

        // Clipping costs no pass of its own: it joins the divisor that the optimizer applies as it goes.
        let clip_divisor = match self.max_grad_norm {
            Some(max_norm) => ((mean.norm + CLIP_EPSILON) / max_norm).max(1.0),
            None => 1.0,
        };
        let grads = reduced.used_by(self.ranks_of_own_stage(reports));
        self.optimizer.step(&grads, self.progress.steps_done, step.lr, mean.divisor * clip_divisor)?;
        Ok(step)
    }
}
