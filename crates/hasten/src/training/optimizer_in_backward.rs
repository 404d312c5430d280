//! Updating each weight as soon as backward has its gradient, so that the gradients never all exist at once.
//!
//! See Lv et al., 2023, "Full Parameter Fine-tuning for Large Language Models with Limited Resources".

use std::cell::RefCell;
use std::rc::Rc;

use super::fp16::check_finite;
use super::sharded_optimizer::{ShardedOptimizer, StepArgs};
use crate::ops::partial_norms::partial_norms;
use crate::{Dataset, Loss, Parameter, Parameters, Result, Run, Tensor, refuse};

pub(super) struct OptimizerInBackward {
    optimizer: Rc<ShardedOptimizer>,
    /// `None` outside a run's own backward passes, when the hooks do nothing.
    backward: RefCell<Option<BackwardPass>>,
}

struct BackwardPass {
    mode: Mode,
    /// For each trained parameter, the partial norms of its gradient, once that has been used.
    grad_norms: Vec<Option<Tensor>>,
}

enum Mode {
    Update(StepArgs),
    /// Gradients are freed at the same moments, and no weight changes.
    Rehearsal,
}

impl<D: Dataset> Run<D> {
    /// Refuses a step of several micro-batches, if the first would already update the weights.
    pub(super) fn check_accumulation(&self, accumulates: bool) -> Result<()> {
        if accumulates && self.optimizer_in_backward.is_some() {
            refuse!("the optimizer in backward cannot be used with accumulation: a step must be one micro-batch");
        }
        Ok(())
    }

    /// Runs backward and updates the weights on the way. Gives the gradients' partial norms.
    pub(super) fn backward_and_update(&self, hooks: &OptimizerInBackward, loss: &Loss) -> Result<Vec<Tensor>> {
        // Afterwards it would be too late.
        check_finite("loss", loss.sum.item()?, self.progress.steps_done + 1)?;
        let args = self.optimizer.step_args(self.progress.steps_done, self.lr(), loss.count as f64)?;
        hooks.run(Mode::Update(args), || loss.sum.backward())
    }
}

impl OptimizerInBackward {
    /// Hooks the trained parameters.
    ///
    /// With activation checkpointing each unit has a backward pass of its own, so the root's parameters, which units may
    /// share, get no hook and wait for the end.
    pub(super) fn attach(
        optimizer: &Rc<ShardedOptimizer>,
        parameters: &Parameters,
        has_activation_checkpointing: bool,
    ) -> Result<Rc<Self>> {
        let this = Rc::new(Self { optimizer: Rc::clone(optimizer), backward: RefCell::new(None) });
        let trained_in_root = parameters.units()[0].parameters().into_iter().filter(Parameter::is_trainable).count();
        let first_hooked = if has_activation_checkpointing { trained_in_root } else { 0 };
        for (index, param) in optimizer.params.iter().enumerate().skip(first_hooked) {
            let this = Rc::downgrade(&this);
            param.parameter.set_post_accumulate_grad_hook(move |grad| match this.upgrade() {
                Some(this) => this.consume_grad(index, grad),
                None => Ok(()),
            })?;
        }
        Ok(this)
    }

    pub(super) fn rehearse(&self, backward: impl FnOnce() -> Result<()>) -> Result<()> {
        self.run(Mode::Rehearsal, backward)?;
        Ok(())
    }

    fn run(&self, mode: Mode, backward: impl FnOnce() -> Result<()>) -> Result<Vec<Tensor>> {
        self.backward.replace(Some(BackwardPass { mode, grad_norms: vec![None; self.optimizer.params.len()] }));
        let outcome = backward().and_then(|()| self.consume_remaining_grads());
        let finished = self.backward.take();
        outcome?;
        Ok(finished.into_iter().flat_map(|pass| pass.grad_norms).flatten().collect())
    }

    fn consume_remaining_grads(&self) -> Result<()> {
        for (index, param) in self.optimizer.params.iter().enumerate() {
            if let Some(grad) = param.parameter.tensor().grad()? {
                self.consume_grad(index, &grad)?;
            }
        }
        Ok(())
    }

    fn consume_grad(&self, index: usize, grad: &Tensor) -> Result<()> {
        let mut backward = self.backward.borrow_mut();
        let Some(BackwardPass { mode, grad_norms }) = backward.as_mut() else { return Ok(()) };
        let parameter = &self.optimizer.params[index].parameter;
        if grad_norms[index].is_some() {
            refuse!(
                "{} got a second gradient after the optimizer in backward had updated it. Make a parameter that \
                 several units use in the root unit.",
                parameter.name()
            );
        }
        grad_norms[index] = Some(partial_norms(std::slice::from_ref(grad))?);
        if let Mode::Update(args) = mode {
            self.optimizer.apply(&[(index, grad.clone())], args)?;
        }
        parameter.tensor().clear_grad()
    }
}
