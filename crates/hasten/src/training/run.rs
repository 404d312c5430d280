//! A model in training. `passes.rs` holds the first half of its step, and `conclusion.rs` the second.

use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use hasten_plan::BatchPlan;
use serde::{Deserialize, Serialize};

use super::in_backward::InBackward;
use super::loader::{Budget, Share};
use super::update::Updater;
use crate::accelerator::Stream;
use crate::checkpoint::extras::Extras;
use crate::parallel::boundary::Boundary;
use crate::parallel::layout::Layout;
use crate::parallel::reducer::Reducer;
use crate::precision::loss_scale::LossScale;
use crate::{
    Accelerator, Dataset, Loader, Optimizer, Parameter, Parameters, Pass, Precision, Result, Schedule, Tensor, refuse,
};

/// A model in training. [`Self::step`] does a whole step; [`Self::backward`] and [`Self::update`] are its parts.
///
/// In a job of several processes, each has a run and makes the same calls on it.
pub struct Run<D: Dataset> {
    pub(crate) accelerator: Accelerator,
    parameters: Parameters,
    pub(crate) updater: Rc<Updater>,
    pub(super) in_backward: Option<Rc<InBackward>>,
    pub(super) boundary: Boundary,
    pub(crate) schedule: Schedule,
    pub(crate) max_grad_norm: Option<f64>,
    pub(crate) loader: Loader<D>,
    /// The loader's, before memory ever ran out.
    pub(crate) first_budget: Budget,
    plan: BatchPlan,
    pub(crate) total_steps: usize,
    pub(crate) progress: Progress,
    pub(super) pass: Pass,
    /// For each example of the latest share, its position in the whole batch, which keys its dropout masks.
    pub(super) batch_positions: Rc<[usize]>,
    pub(crate) pending: Option<Pending>,
    pub(crate) extras: Extras,
}

/// How far a run has come, which is the same on every process. Checkpoints store it by these names.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Progress {
    pub(crate) batches_drawn: usize,
    pub(crate) steps_done: usize,
    pub(crate) steps_skipped: usize,
    /// The latest steps whose forward pass overflowed, which no loss scale cures.
    pub(crate) bad_losses_in_a_row: usize,
    pub(crate) loss_scale: Option<LossScale>,
}

/// This process's part of the step under way.
pub(crate) struct Pending {
    pub(super) started: Instant,
    pub(super) loss: Option<Tensor>,
    pub(super) tally: Tally,
    /// Where the next micro-batch starts in the share.
    pub(super) next_example: usize,
    /// With the optimizer in backward, the partial norms of the gradients that it has used up.
    pub(super) applied: Vec<Tensor>,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct Tally {
    pub(super) count: usize,
    pub(super) examples: usize,
    pub(super) tokens: usize,
    pub(super) micro_batches: usize,
    pub(super) retries: usize,
}

impl<D: Dataset> Run<D> {
    pub(crate) fn new(
        accelerator: &Accelerator,
        parameters: Parameters,
        optimizer: Optimizer,
        mut loader: Loader<D>,
    ) -> Result<Self> {
        optimizer.check()?;
        let (plan, total_steps) = loader.plan(accelerator.seed(Stream::Order))?;
        let (layout, settings) = (&accelerator.layout, accelerator.settings());
        if parameters.trainable().next().is_none() {
            refuse!("the model has no trainable parameter. Make its parameters before calling `parameters()`.");
        }
        if layout.mesh.tensor.size() > 1 && parameters.all().all(|each| each.role().dimension().is_none()) {
            refuse!("tensor parallelism needs a model with split layers, and this has none. See `Builder::split`.");
        }
        start_alike(layout, &parameters, &mut loader, total_steps)?;

        let rounding_seed = accelerator.seed(Stream::Rounding);
        let updater = Rc::new(Updater::new(optimizer, parameters.trainable(), layout, rounding_seed)?);
        let attach = || InBackward::attach(&updater, &parameters, settings.activation_checkpointing);
        let reducer = layout.reduces().then(|| Rc::new(Reducer::new(layout, &parameters)));
        let boundary = Boundary { reducer, ..accelerator.boundary() };
        let loss_scale = (accelerator.precision() == Precision::Fp16).then(LossScale::new);
        let mut run = Self {
            accelerator: accelerator.clone(),
            in_backward: settings.optimizer_in_backward.then(attach).transpose()?,
            pass: accelerator.pass(true, accelerator.seed(Stream::Dropout), &boundary)?,
            batch_positions: Rc::default(),
            parameters,
            updater,
            boundary,
            schedule: Schedule::default(),
            max_grad_norm: None,
            first_budget: loader.budget,
            loader,
            plan,
            total_steps,
            progress: Progress { loss_scale, ..Progress::default() },
            pending: None,
            extras: Extras::default(),
        };
        run.discard_gradients()?;
        Ok(run)
    }

    /// Varies the learning rate, which is otherwise constant.
    pub fn set_schedule(&mut self, schedule: Schedule) {
        self.schedule = schedule;
    }

    /// Applies the optimizer's weight decay only to the parameters that `decays` picks. By default it applies to all.
    pub fn limit_weight_decay(&mut self, decays: impl Fn(&Parameter) -> bool) {
        for slot in &self.updater.slots {
            slot.decays.set(decays(&slot.parameter));
        }
    }

    /// Scales each step's gradient down to at most this norm. There is no clipping by default.
    pub fn set_max_grad_norm(&mut self, limit: Option<f64>) -> Result<()> {
        if let Some(limit) = limit.filter(|limit| limit.is_nan() || *limit <= 0.0) {
            refuse!("the largest gradient norm must be above 0, not {limit}");
        }
        if limit.is_some() && self.in_backward.is_some() {
            refuse!("the optimizer in backward cannot be used with clipping, which needs all the gradients first");
        }
        self.max_grad_norm = limit;
        Ok(())
    }

    /// The steps of the whole run.
    pub fn total_steps(&self) -> usize {
        self.total_steps
    }

    /// The steps so far, those before a resume too.
    pub fn steps_done(&self) -> usize {
        self.progress.steps_done
    }

    /// Those of them that fp16 skipped.
    pub fn steps_skipped(&self) -> usize {
        self.progress.steps_skipped
    }

    /// The model's parameters.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// This process's share of the next step's examples, or `None` when the run is over.
    ///
    /// Among several processes the share may be empty. It must still be given to [`Self::step`].
    pub fn next_batch(&mut self) -> Result<Option<Vec<D::Example>>> {
        if self.progress.batches_drawn >= self.total_steps {
            return Ok(None);
        }
        let share = self.share(self.progress.batches_drawn)?;
        self.batch_positions = share.positions.into();
        self.progress.batches_drawn += 1;
        Ok(Some(share.examples))
    }

    /// The batch whose examples' sizes add up to the most, among the first 100,000, for [`Self::rehearse`].
    pub fn largest_batch(&self, size: fn(&D::Example) -> usize) -> Result<Vec<D::Example>> {
        let mut largest = (0, 0);
        for step in 0..self.total_steps.min(100_000) {
            largest = largest.max((self.share(step)?.examples.iter().map(size).sum(), step));
        }
        Ok(self.share(largest.1)?.examples)
    }

    fn share(&self, step: usize) -> Result<Share<D::Example>> {
        self.loader.share(&self.plan.batch(step), &self.layout().mesh.data)
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.accelerator.layout
    }

    pub(super) fn discard_gradients(&mut self) -> Result<()> {
        self.pending = None;
        self.boundary.reducer.iter().for_each(|reducer| reducer.reset());
        self.boundary.clear()?;
        self.updater.slots.iter().try_for_each(|slot| slot.parameter.tensor().clear_grad())
    }

    /// Writes the weights to `model.safetensors` in `folder`, which [`WeightFiles`](crate::WeightFiles) reads.
    ///
    /// Every process must call it. It returns when rank 0 has written the file.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let world = self.accelerator.group();
        let made = if world.is_main() { fs_err::create_dir_all(folder.as_ref()) } else { Ok(()) };
        world.agree("saving the model", made.map_err(Into::into))?;
        world.agree("saving the model", self.parameters.save(folder.as_ref().join("model.safetensors")))
    }
}

/// Checks that all the processes have one model and one plan, and gives them rank 0's weights and the least budget.
fn start_alike<D: Dataset>(
    layout: &Layout,
    parameters: &Parameters,
    loader: &mut Loader<D>,
    steps: usize,
) -> Result<()> {
    if layout.mesh.world.size() == 1 {
        return Ok(());
    }
    let outline: Vec<_> =
        parameters.all().map(|each| (each.name().to_owned(), each.shape(), each.is_trainable())).collect();
    let terms = format!(
        "{steps} steps of {} from {} examples ({}) for {} parameters (outline {:08x})",
        loader.batch_size,
        loader.dataset.count(),
        if loader.shuffle { "shuffled" } else { "in order" },
        outline.len(),
        crc32fast::hash(format!("{outline:?}").as_bytes())
    );
    let all = layout.mesh.world.exchange("the start of the run", &(terms, loader.budget))?;
    if let Some(rank) = all.iter().position(|(terms, _)| *terms != all[0].0) {
        refuse!(
            "rank 0 would train {}, and rank {rank} {}. Give all the same model, data and options.",
            all[0].0,
            all[rank].0
        );
    }
    loader.budget = all.into_iter().map(|(_, budget)| budget).fold(loader.budget, Budget::min);
    // Before any rehearsal, which must find the memory as a step will.
    layout.mesh.data.connect()?;
    layout.mesh.tensor.connect()?;
    let mut copies = parameters.trainable().filter(|each| each.shard().is_none());
    copies.try_for_each(|each| layout.mesh.data.follow_main(&each.tensor().detach()?, each.name()))
}
