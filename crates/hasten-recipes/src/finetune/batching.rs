//! How many examples go through the model at once, in training and in scoring.

use hasten::dispatch::Room;
use hasten::internal::micro_batches_to_fill;
use hasten::{Axis, Device, Loader, Result};
use hasten_data::counted;
use hasten_models::ModelImpl;

use super::announce::{self, say};
use super::memory::{Load, MemoryEstimate};
use super::plan::TrainingPlan;
use super::prepacking;
use super::traffic::StepWork;
use crate::data::{Item, Items, Survey};
use crate::scoring::choose_batches;

/// For a model that pads: about the tokens that cost as much as reading the weights for one more micro-batch.
const MAX_PADDING_ON_HOST: usize = 128;
const MAX_PADDING_ON_ACCELERATOR: usize = 2048;

/// How a rank cuts its part of a batch for gradient accumulation.
pub(super) struct MicroBatches {
    pub(super) step: StepSize,
    /// The estimate for one process that trains on the largest micro-batch, in bytes.
    pub(super) memory: u64,
    /// Whether that includes packed copies of the frozen weights.
    pub(super) prepacks_weights: bool,
}

#[derive(Clone, Copy)]
enum MicroBatchLimit {
    /// `--micro-batch-size`.
    Examples(usize),
    /// A token budget that bounds memory.
    Tokens(usize),
    /// The optimizer in backward cannot accumulate gradients.
    WholeBatch,
}

/// The work that a step gives one replica.
#[derive(Clone, Copy)]
pub(super) struct StepSize {
    limit: MicroBatchLimit,
    /// The tokens that memory allows in one pass, whatever the limit.
    pub(super) token_budget: usize,
    pub(super) largest: Load,
    pub(super) usual: StepWork,
}

impl StepSize {
    /// On the estimate's mesh. It refuses a model that cannot fit.
    pub(super) fn of(plan: &TrainingPlan, estimate: &MemoryEstimate, survey: &Survey) -> Result<Self> {
        let longest = with_completions(plan, survey).as_ref().unwrap_or(survey).most_tokens(1);
        Ok(Self::with_budget(plan, estimate, survey, estimate.token_budget(longest as u64)?))
    }

    pub(super) fn with_budget(
        plan: &TrainingPlan,
        estimate: &MemoryEstimate,
        survey: &Survey,
        token_budget: usize,
    ) -> Self {
        let with_completions = with_completions(plan, survey);
        let survey = with_completions.as_ref().unwrap_or(survey);
        let mesh = estimate.layout().mesh;
        let limit = match plan.flags.fixed_micro_batch_size() {
            Some(examples) => MicroBatchLimit::Examples(examples),
            None if plan.flags.engine.optimizer_in_backward => MicroBatchLimit::WholeBatch,
            None => MicroBatchLimit::Tokens(token_budget),
        };

        let per_replica = plan.examples_per_batch().div_ceil(mesh.size(Axis::Data));
        let longest = survey.most_tokens(1);
        let usual_tokens = survey.usual_tokens(per_replica);
        let (tokens, examples_per_pass) = match limit {
            MicroBatchLimit::Examples(examples) => (survey.most_tokens(examples.min(per_replica)), examples),
            MicroBatchLimit::Tokens(budget) => {
                let parts = micro_batches_to_fill(mesh.size(Axis::Pipeline));
                let most = survey.most_tokens(per_replica).div_ceil(parts).min(budget);
                let usual_examples = per_replica.div_ceil(parts).min(budget / survey.usual_tokens(1).max(1));
                (most.max(longest), usual_examples.max(1))
            }
            MicroBatchLimit::WholeBatch => (survey.most_tokens(per_replica), per_replica),
        };
        let passes = per_replica.div_ceil(examples_per_pass) as u64;
        let largest = Load { tokens: tokens as u64, longest: longest as u64, passes };
        Self { limit, token_budget, largest, usual: StepWork { tokens: usual_tokens as u64, passes } }
    }
}

/// The lengths of what goes through the model, if the objective samples completions of the data's prompts.
fn with_completions(plan: &TrainingPlan, survey: &Survey) -> Option<Survey> {
    plan.objective.needs().completions.map(|each| survey.with_completions(each.per_prompt, each.max_tokens))
}

impl MicroBatches {
    /// Sizes the micro-batches, and says what they will need.
    pub(super) fn choose(plan: &TrainingPlan, survey: &Survey) -> Result<Self> {
        let step = StepSize::of(plan, &plan.estimate, survey)?;
        if let MicroBatchLimit::Tokens(budget) = step.limit {
            say(format_args!("Micro-batches: up to {} (chosen to bound memory)", counted(budget, "token")));
        }
        let memory = plan.estimate.total(step.largest);
        let usual_tokens = step.usual.tokens.div_ceil(step.usual.passes).min(step.largest.tokens);
        let prepacked_bytes = prepacking::choose(plan, usual_tokens as usize, memory)?;
        let memory = memory.saturating_add(prepacked_bytes.unwrap_or(0));
        announce::memory(&plan.estimate, memory, step.largest.tokens as usize);
        Ok(Self { step, memory, prepacks_weights: prepacked_bytes.is_some() })
    }

    pub(super) fn loader(&self, plan: &TrainingPlan, items: Items) -> Loader<Items> {
        let mut loader = Loader::new(items, plan.hyperparameters.batch_size)
            .shuffle(!plan.flags.no_shuffle)
            .prefetch(true)
            .balance(Item::tokens);
        if plan.pretrained.implementation().model_impl() == ModelImpl::Transformers {
            let is_on_host = plan.accelerator.device().device() == Device::CPU;
            loader =
                loader.padded(if is_on_host { MAX_PADDING_ON_HOST } else { MAX_PADDING_ON_ACCELERATOR }, Item::tokens);
        }
        let loader = match self.step.limit {
            MicroBatchLimit::Examples(examples) => loader.micro_batch_size(examples),
            MicroBatchLimit::Tokens(budget) => loader.token_budget(budget, Item::tokens),
            MicroBatchLimit::WholeBatch => loader,
        };
        loader.max_steps(plan.hyperparameters.steps)
    }
}

/// How the held-out examples are batched.
pub(super) struct ScoringBatches {
    pub(super) batch_size: usize,
    /// The estimate for one process that scores beside its optimizer's state, in bytes.
    memory: u64,
}

impl ScoringBatches {
    pub(super) fn choose(plan: &TrainingPlan) -> Result<Self> {
        let model_size = plan.pretrained.model_size(&plan.load_options)?;
        let Some(held_out) = &plan.held_out else { return Ok(Self { batch_size: 1, memory: 0 }) };
        let model_state = plan.estimate.model_state_bytes();
        let spare = plan.estimate.spare_for_inference();
        // A causal model is scored by its loss alone.
        let generation = if plan.pretrained.is_encoder_decoder() { held_out.generation.as_ref() } else { None };
        let batches = choose_batches(&held_out.data, generation, &model_size, &plan.accelerator, spare);
        let memory = model_state.saturating_add(batches.workload.bytes(&model_size, &plan.accelerator));
        Ok(Self { batch_size: batches.batch_size, memory })
    }
}

/// What training or scoring needs on the device beside the frozen weights.
pub(super) fn activation_room(plan: &TrainingPlan, training: &MicroBatches, scoring: &ScoringBatches) -> Room {
    let mut room = Room::default();
    room.activations = training.memory.max(scoring.memory).saturating_sub(plan.estimate.frozen_weight_bytes());
    room
}
