//! A model in training: its state, how it starts, and its batches. The step is in `step.rs`.

use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use hasten_plan::{BatchPlan, micro_batches_to_fill};

use super::loader::{Budget, LocalBatch};
use super::optimizer_in_backward::OptimizerInBackward;
use super::sharded_optimizer::ShardedOptimizer;
use super::stats::Counts;
use super::user_state::UserState;
use crate::accelerator::RngStream;
use crate::checkpoint::manifest::Progress;
use crate::model::pass::Readers;
use crate::model::stage::Stage;
use crate::parallel::reducer::Reducer;
use crate::parallel::replicas::parameter_fact;
use crate::parallel::unit_hooks::UnitHooks;
use crate::parallel_config::ParallelConfig;
use crate::precision::loss_scale::LossScale;
use crate::{
    Accelerator, Dataset, Loader, Metric, Optimizer, Parameter, Parameters, Pass, Precision, Remedy, Result, Schedule,
    Tensor, refuse,
};

/// How many steps [`Run::largest_batch`] looks through.
const MOST_BATCHES_SEARCHED: usize = 100_000;

/// A model in training. [`Self::step`] does a whole step; [`Self::backward`] and [`Self::update`] are its parts.
///
/// In a job of several processes, each has a run and makes the same calls on it.
pub struct Run<D: Dataset> {
    pub(super) accelerator: Accelerator,
    parameters: Parameters,
    /// This stage's parameters that are trained. The optimizer and the reducer know them by their index here.
    pub(super) trainable: Vec<Parameter>,
    pub(super) optimizer: Rc<ShardedOptimizer>,
    pub(super) optimizer_in_backward: Option<Rc<OptimizerInBackward>>,
    pub(super) schedule: Schedule,
    pub(super) max_grad_norm: Option<f64>,
    /// `None` if no gradients travel: in one replica without offload, or under Local SGD.
    pub(super) reducer: Option<Rc<Reducer>>,
    pub(super) hooks: UnitHooks,
    pub(super) pass: Pass,

    pub(super) loader: Loader<D>,
    /// The loader's micro-batch budget, before memory ever ran out.
    pub(super) first_budget: Budget,
    batch_plan: BatchPlan,
    /// For each example of this rank's latest batch, its position in the global batch, which keys its dropout masks.
    pub(super) batch_positions: Rc<[usize]>,
    /// A whole batch that was made ahead of its step, with its number.
    prefetched: Option<(usize, Vec<D::Example>)>,

    pub(super) total_steps: usize,
    pub(super) progress: Progress,
    /// `None` between steps.
    pub(super) state: Option<StepState>,
    pub(super) user_state: UserState,
}

/// What this rank has accumulated in the step under way, beside the gradients.
pub(super) struct StepState {
    pub(super) started: Instant,
    /// It stays on the device, so that no micro-batch waits for it.
    pub(super) loss_sum: Option<Tensor>,
    /// Those of each micro-batch.
    pub(super) metrics: Vec<Metric>,
    pub(super) counts: Counts,
    /// Where the next micro-batch starts in this rank's batch.
    pub(super) next_example: usize,
    /// The partial norms of the gradients that the optimizer in backward has already applied and freed.
    pub(super) consumed_grad_norms: Vec<Tensor>,
}

impl Accelerator {
    /// Starts training the trainable ones of `parameters`.
    pub fn prepare<D: Dataset>(
        &self,
        parameters: Parameters,
        optimizer: impl Into<Optimizer>,
        loader: Loader<D>,
    ) -> Result<Run<D>> {
        self.device().select()?;
        Run::new(self, parameters, optimizer.into(), loader)
    }
}

impl<D: Dataset> Run<D> {
    fn new(
        accelerator: &Accelerator,
        parameters: Parameters,
        optimizer: Optimizer,
        mut loader: Loader<D>,
    ) -> Result<Self> {
        let parallel = &accelerator.parallel;
        let settings = accelerator.settings();
        optimizer.rule().check()?;
        let (batch_plan, total_steps) = loader.plan(accelerator.seed(RngStream::Order))?;
        loader.wanted_parts = micro_batches_to_fill(parallel.mesh.stages());
        check_model(parallel, &parameters)?;
        if parallel.mesh.world.size() > 1 {
            synchronize_ranks(parallel, &parameters, &mut loader, total_steps)?;
        }

        let trainable: Vec<_> = parameters.trainable_here().collect();
        let rounding_seed = accelerator.seed(RngStream::Rounding);
        let optimizer = Rc::new(ShardedOptimizer::new(optimizer, &trainable, parallel, rounding_seed)?);
        let optimizer_in_backward = if settings.optimizer_in_backward {
            Some(OptimizerInBackward::attach(&optimizer, &parameters, settings.activation_checkpointing)?)
        } else {
            None
        };
        let reducer =
            if parallel.reduces_gradients() { Some(Rc::new(Reducer::new(parallel, &parameters)?)) } else { None };
        let hooks = UnitHooks::new(parallel, reducer.clone());
        let loss_scale = if accelerator.precision() == Precision::Fp16 { Some(LossScale::new()) } else { None };

        let mut run = Self {
            accelerator: accelerator.clone(),
            parameters,
            trainable,
            optimizer,
            optimizer_in_backward,
            schedule: Schedule::default(),
            max_grad_norm: None,
            reducer,
            pass: accelerator.pass(true, Readers::LastStage, accelerator.seed(RngStream::Dropout), &hooks)?,
            hooks,
            first_budget: loader.budget,
            prefetched: None,
            loader,
            batch_plan,
            batch_positions: Rc::default(),
            total_steps,
            progress: Progress { loss_scale, ..Progress::default() },
            state: None,
            user_state: UserState::default(),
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
        for param in &self.optimizer.params {
            param.decays.set(decays(&param.parameter));
        }
    }

    /// Multiplies each parameter's learning rate by what `ratio` gives for it. By default that is 1.
    pub fn set_lr_ratios(&mut self, ratio: impl Fn(&Parameter) -> f64) {
        for param in &self.optimizer.params {
            param.lr_ratio.set(ratio(&param.parameter));
        }
    }

    /// Scales each step's gradient down to at most this norm. There is no clipping by default.
    pub fn set_max_grad_norm(&mut self, limit: Option<f64>) -> Result<()> {
        if let Some(limit) = limit {
            if limit.is_nan() || limit <= 0.0 {
                refuse!("the largest gradient norm must be above 0, not {limit}");
            }
            if self.optimizer_in_backward.is_some() {
                refuse!("the optimizer in backward cannot be used with clipping, which needs all the gradients first");
            }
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

    /// How many of the steps so far fp16 skipped.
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
        let batch = match self.take_prefetched() {
            Some(whole) => self.loader.share_of(whole, &self.parallel().mesh.data),
            None => self.local_batch(self.progress.batches_drawn)?,
        };
        Ok(Some(self.draw(batch)))
    }

    /// All of the next step's examples, or `None` when the run is over. It is for a step that needs something of the
    /// whole batch, such as a baseline or samples. The run stays where it is until [`Self::next_share`].
    pub fn peek_whole_batch(&mut self) -> Result<Option<Vec<D::Example>>> {
        if self.progress.batches_drawn >= self.total_steps {
            return Ok(None);
        }
        match self.take_prefetched() {
            Some(whole) => Ok(Some(whole)),
            None => self.whole_batch(self.progress.batches_drawn).map(Some),
        }
    }

    /// As [`Self::next_batch`], with `whole` in place of the loader's batch. It must be the same in every process, and
    /// may have other examples, and more or fewer.
    pub fn next_share(&mut self, whole: Vec<D::Example>) -> Vec<D::Example> {
        let batch = self.loader.share_of(whole, &self.parallel().mesh.data);
        self.draw(batch)
    }

    /// The indices in the dataset of all the examples of a step, which counts from 0.
    pub fn batch_indices(&self, step: usize) -> Vec<usize> {
        self.batch_plan.batch(step)
    }

    fn draw(&mut self, batch: LocalBatch<D::Example>) -> Vec<D::Example> {
        self.batch_positions = batch.positions.into();
        self.progress.batches_drawn += 1;
        batch.examples
    }

    fn take_prefetched(&mut self) -> Option<Vec<D::Example>> {
        let (number, whole) = self.prefetched.take()?;
        (number == self.progress.batches_drawn).then_some(whole)
    }

    /// The batch whose examples' sizes add up to the most, among the first 100,000, for [`Self::rehearse`].
    pub fn largest_batch(&self, size: fn(&D::Example) -> usize) -> Result<Vec<D::Example>> {
        let mut largest_size = 0;
        let mut largest_step = 0;
        for step in 0..self.total_steps.min(MOST_BATCHES_SEARCHED) {
            let batch_size: usize = self.local_batch(step)?.examples.iter().map(size).sum();
            if batch_size >= largest_size {
                largest_size = batch_size;
                largest_step = step;
            }
        }
        Ok(self.local_batch(largest_step)?.examples)
    }

    /// Writes the weights to `model.safetensors` in `folder`, which [`WeightFiles`](crate::WeightFiles) reads.
    ///
    /// Every process must call it. It returns when rank 0 has written the file.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        const STAGE: &str = "saving the model";
        let folder = folder.as_ref();
        let world = self.accelerator.group();
        world.run_on_main(STAGE, || Ok(fs_err::create_dir_all(folder)?))?;
        world.agree(STAGE, self.parameters.save(folder.join("model.safetensors")))
    }

    pub(super) fn parallel(&self) -> &ParallelConfig {
        &self.accelerator.parallel
    }

    /// The learning rate of the next update. The schedule stands still in a step that is skipped.
    pub(super) fn lr(&self) -> f64 {
        let updates = self.progress.steps_done - self.progress.steps_skipped;
        self.optimizer.rule().base_lr() * self.schedule.factor(updates, self.total_steps)
    }

    /// A failure is not this step's, so it is left for [`Self::next_batch`] to meet again.
    pub(super) fn prefetch_batch(&mut self) {
        let number = self.progress.batches_drawn;
        if self.loader.prefetches && number < self.total_steps && self.prefetched.is_none() {
            self.prefetched = self.whole_batch(number).ok().map(|batch| (number, batch));
        }
    }

    fn whole_batch(&self, step: usize) -> Result<Vec<D::Example>> {
        self.batch_plan.batch(step).into_iter().map(|index| self.loader.dataset.example(index)).collect()
    }

    fn local_batch(&self, step: usize) -> Result<LocalBatch<D::Example>> {
        self.loader.local_batch(&self.batch_plan.batch(step), &self.parallel().mesh.data)
    }
}

fn check_model(parallel: &ParallelConfig, parameters: &Parameters) -> Result<()> {
    if parameters.trainable().next().is_none() {
        refuse!("the model has no trainable parameter. Make its parameters before calling `parameters()`.");
    }
    let has_split_layers = parameters.all().any(|parameter| parameter.tp_placement().shard_dim().is_some());
    if parallel.mesh.tp.size() > 1 && !has_split_layers {
        refuse!("tensor parallelism needs a model with split layers, and this has none. See `Builder::split`.");
    }
    if parallel.mesh.stages() > 1 && parameters.trainable().any(|parameter| parameter.stage() == Stage::Every) {
        refuse!(
            remedy: Remedy::ShardInstead { axis: "pipeline".to_owned() },
            "pipeline parallelism is for the decoders of hasten-models, and this model has no stages."
        );
    }
    Ok(())
}

/// Checks that all ranks have one model and one plan, and gives them rank 0's weights and the least micro-batch budget.
fn synchronize_ranks<D: Dataset>(
    parallel: &ParallelConfig,
    parameters: &Parameters,
    loader: &mut Loader<D>,
    total_steps: usize,
) -> Result<()> {
    const STAGE: &str = "the start of the run";
    let mesh = &parallel.mesh;
    let order = if loader.shuffle { "shuffled" } else { "in order" };
    let mut facts = vec![format!(
        "{total_steps} steps of {} from {} examples ({order})",
        loader.batch_size,
        loader.dataset.count()
    )];
    for parameter in parameters.all() {
        // A frozen weight that never travels is kept in whichever type suits its own card.
        let travels = parameter.is_trainable() || parallel.sharding.shards_parameters();
        let dtype = if travels { Some(parameter.dtype()) } else { None };
        facts.push(parameter_fact(parameter.name(), dtype, &parameter.shape(), parameter.is_trainable()));
    }
    mesh.world.check_same_facts(STAGE, &facts)?;
    loader.budget = mesh.world.all_gather_object(STAGE, &loader.budget)?.into_iter().fold(loader.budget, Budget::min);

    // Before any rehearsal, which must find the memory as a step will.
    mesh.warm_up(parallel.device)?;
    for parameter in parameters.trainable_here() {
        if parameter.shard().is_none() && !parameter.has_sharded_rows() {
            mesh.reduce.broadcast_from_main(&parameter.tensor().detach()?, parameter.name())?;
        }
    }
    Ok(())
}
