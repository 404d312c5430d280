//! The one training loop's step.

use std::path::Path;
use std::time::Instant;

use hasten_plan::{BatchPlan, derive_seed};
use hasten_torch::{operator, with_grad};

use super::optimizer::Slot;
use crate::accelerator::Stream;
use crate::{
    Accelerator, DType, Dataset, Error, Loader, Optimizer, Parameters, Pass, Result, Schedule, Tensor, refuse,
};

/// What a model returns for a micro-batch: a sum, and how many tokens or examples it is over.
///
/// The step divides by the count of the whole batch, which a mean for each part would not allow.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loss {
    /// A scalar.
    pub sum: Tensor,
    /// The terms in it.
    pub count: usize,
}

impl Loss {
    /// A scalar that sums `count` terms.
    pub fn new(sum: Tensor, count: usize) -> Self {
        Self { sum, count }
    }
}

/// What one step did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// Its number, from 1.
    pub number: usize,
    /// The mean loss, before the update.
    pub loss: f64,
    /// The terms that the mean is over. With none, the loss is 0 and nothing was updated.
    pub count: usize,
    /// The norm of the mean loss's gradient, before clipping.
    pub grad_norm: f64,
    /// The learning rate of the update.
    pub lr: f64,
    /// The wall time since the step began.
    pub seconds: f64,
}

/// A model in training. [`Self::step`] does a whole step; [`Self::backward`] and [`Self::update`] are its parts.
pub struct Run<D: Dataset> {
    parameters: Parameters,
    optimizer: Optimizer,
    slots: Vec<Slot>,
    schedule: Schedule,
    max_grad_norm: Option<f64>,
    loader: Loader<D>,
    plan: BatchPlan,
    total_steps: usize,
    batches_drawn: usize,
    steps_done: usize,
    pass: Pass,
    dropout_seed: u64,
    pending: Option<Pending>,
}

/// The step under way.
struct Pending {
    started: Instant,
    losses: Vec<Tensor>,
    count: usize,
}

impl<D: Dataset> Run<D> {
    pub(crate) fn new(
        accelerator: &Accelerator,
        parameters: Parameters,
        optimizer: Optimizer,
        loader: Loader<D>,
    ) -> Result<Self> {
        optimizer.check()?;
        let (plan, total_steps) = loader.plan(accelerator.seed(Stream::Order))?;
        let slots = parameters.trainable().map(|parameter| optimizer.slot(parameter)).collect::<Result<Vec<_>>>()?;
        if slots.is_empty() {
            refuse!("the model has no trainable parameter. Make its parameters before calling `parameters()`.");
        }
        let dropout_seed = accelerator.seed(Stream::Dropout);
        let mut run = Self {
            parameters,
            optimizer,
            slots,
            schedule: Schedule::default(),
            max_grad_norm: None,
            loader,
            plan,
            total_steps,
            batches_drawn: 0,
            steps_done: 0,
            pass: accelerator.pass(true, dropout_seed)?,
            dropout_seed,
            pending: None,
        };
        run.discard_gradients()?;
        Ok(run)
    }

    /// Varies the learning rate, which is otherwise constant.
    pub fn set_schedule(&mut self, schedule: Schedule) {
        self.schedule = schedule;
    }

    /// Scales each step's gradient down to at most this norm. There is no clipping by default.
    pub fn set_max_grad_norm(&mut self, limit: Option<f64>) -> Result<()> {
        if let Some(limit) = limit.filter(|limit| limit.is_nan() || *limit <= 0.0) {
            refuse!("the largest gradient norm must be above 0, not {limit}");
        }
        self.max_grad_norm = limit;
        Ok(())
    }

    /// The steps of the whole run.
    pub fn total_steps(&self) -> usize {
        self.total_steps
    }

    /// The model's parameters.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// The next step's examples, or `None` when the run is over.
    pub fn next_batch(&mut self) -> Result<Option<Vec<D::Example>>> {
        if self.batches_drawn == self.total_steps {
            return Ok(None);
        }
        let indices = self.plan.batch(self.batches_drawn);
        let batch = indices.into_iter().map(|index| self.loader.dataset.example(index)).collect::<Result<_>>()?;
        self.batches_drawn += 1;
        Ok(Some(batch))
    }

    /// Trains on one batch: calls `loss` on each micro-batch, adds up the gradients, and updates the weights.
    ///
    /// If `loss` fails or is not finite, the weights stay as they were and no gradient is kept.
    pub fn step(
        &mut self,
        batch: &[D::Example],
        mut loss: impl FnMut(&Pass, &[D::Example]) -> Result<Loss>,
    ) -> Result<Step> {
        for part in self.loader.micro_batches(batch) {
            self.backward(|pass| loss(pass, &batch[part]))?;
        }
        self.update()
    }

    /// Adds the gradient of a loss's sum to each parameter's. On failure, drops all gradients since the last update.
    pub fn backward(&mut self, loss: impl FnOnce(&Pass) -> Result<Loss>) -> Result<()> {
        let outcome = self.accumulate(loss);
        if outcome.is_err() {
            self.discard_gradients()?;
        }
        outcome
    }

    fn accumulate(&mut self, loss: impl FnOnce(&Pass) -> Result<Loss>) -> Result<()> {
        if self.pending.is_none() {
            // A step's masks then depend on its number, and not on what earlier steps drew.
            self.pass.generator().seed(derive_seed(self.dropout_seed, self.steps_done as u64))?;
        }
        let pending =
            self.pending.get_or_insert_with(|| Pending { started: Instant::now(), losses: Vec::new(), count: 0 });
        let Loss { sum, count } = with_grad(true, || loss(&self.pass))?;
        if count > 0 {
            sum.backward()?;
            pending.losses.push(sum.detach()?.reshape(&[])?.to_dtype(DType::F32)?);
            pending.count += count;
        }
        Ok(())
    }

    /// Ends a step: divides the gradients by the total count, clips them, updates the weights and frees the gradients.
    pub fn update(&mut self) -> Result<Step> {
        let Some(pending) = self.pending.take() else {
            refuse!("there is nothing to update with: the batch was empty, or `backward` was not called");
        };
        let outcome = self.apply(&pending);
        self.discard_gradients()?;
        let step = outcome?;
        self.steps_done += 1;
        Ok(Step { seconds: pending.started.elapsed().as_secs_f64(), ..step })
    }

    fn apply(&self, pending: &Pending) -> Result<Step> {
        let lr = self.optimizer.peak_lr() * self.schedule.factor(self.steps_done, self.total_steps);
        let mut step =
            Step { number: self.steps_done + 1, loss: 0.0, count: pending.count, grad_norm: 0.0, lr, seconds: 0.0 };
        if pending.count == 0 {
            return Ok(step);
        }
        let (mut slots, mut gradients) = (Vec::new(), Vec::new());
        for slot in &self.slots {
            if let Some(gradient) = slot.parameter.tensor().grad()? {
                slots.push(slot);
                gradients.push(gradient);
            }
        }
        if gradients.is_empty() {
            refuse!("the loss does not depend on any parameter that this run trains");
        }

        // Both come back in one copy, which is the step's only wait for the device.
        let totals =
            Tensor::stack(&[Tensor::stack(&pending.losses, 0)?.sum()?, norm(&gradients)?], 0)?.to_vec::<f32>()?;
        let count = pending.count as f64;
        (step.loss, step.grad_norm) = (f64::from(totals[0]) / count, f64::from(totals[1]) / count);
        for (quantity, value) in [("loss", step.loss), ("gradient norm", step.grad_norm)] {
            if !value.is_finite() {
                return Err(Error::NotFinite { quantity, value, step: step.number });
            }
        }

        // The small term is that of PyTorch's `clip_grad_norm_`.
        let excess = self.max_grad_norm.map_or(1.0, |limit| ((step.grad_norm + 1e-6) / limit).max(1.0));
        let divisor = Tensor::full(&[], count * excess, DType::F32, self.pass.device())?;
        self.optimizer.apply(&slots, &gradients, &divisor, lr)?;
        Ok(step)
    }

    fn discard_gradients(&mut self) -> Result<()> {
        self.pending = None;
        self.slots.iter().try_for_each(|slot| slot.parameter.tensor().clear_grad())
    }

    /// Fails if a trained weight is not finite. A step checks only what earlier updates did, so call this at the end.
    pub fn check_weights(&self) -> Result<()> {
        let weights = self.slots.iter().map(|slot| slot.parameter.tensor().detach()).collect::<Result<Vec<_>>>()?;
        match norm(&weights)?.item()? {
            value if value.is_finite() => Ok(()),
            value => Err(Error::NotFinite { quantity: "norm of the weights", value, step: self.steps_done }),
        }
    }

    /// Writes the weights to `model.safetensors` in `folder`, which [`WeightFiles`](crate::WeightFiles) reads.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        fs_err::create_dir_all(folder.as_ref())?;
        self.parameters.save(folder.as_ref().join("model.safetensors"))
    }
}

/// The Euclidean norm of all the tensors together. It goes row by row, because one running sum over millions of
/// elements loses digits and uses one thread.
fn norm(tensors: &[Tensor]) -> Result<Tensor> {
    let mut rows = Vec::new();
    for tensor in tensors {
        rows.push(operator!("aten::linalg_vector_norm", tensor, 2_i64, [-1_i64])?.remove(0).flatten(0, -1)?);
    }
    Tensor::cat(&rows, 0)?.square()?.sum()?.sqrt()
}
