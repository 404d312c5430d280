//! How many examples go through the model at once, in training and in scoring.

use hasten::dispatch::Room;
use hasten::{Device, Loader, Result};
use hasten_data::counted;
use hasten_models::ModelImpl;

use super::announce::{self, say};
use super::plan::TrainingPlan;
use super::prepacking;
use crate::data::{Item, Items, Survey};
use crate::scoring::choose_batches;

/// For a model that pads: about the tokens that cost as much as reading the weights for one more micro-batch.
const MAX_PADDING_ON_HOST: usize = 128;
const MAX_PADDING_ON_ACCELERATOR: usize = 2048;

/// How a rank cuts its part of a batch for gradient accumulation.
pub(super) struct MicroBatches {
    limit: MicroBatchLimit,
    /// The tokens that memory allows in one pass, whatever the limit.
    pub(super) token_budget: usize,
    /// The tokens of the longest item that a step can have.
    pub(super) longest: usize,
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

impl MicroBatches {
    /// Sizes the micro-batches, and says what they will need.
    pub(super) fn choose(plan: &TrainingPlan, survey: &Survey) -> Result<Self> {
        let completions = plan.objective.needs().completions;
        let with_completions = completions.map(|each| survey.with_completions(each.per_prompt, each.max_tokens));
        let survey = with_completions.as_ref().unwrap_or(survey);
        let longest = survey.most_tokens(1);
        // The budget is computed in every case, because that refuses a model that cannot fit.
        let token_budget = plan.estimate.token_budget(longest as u64)?;
        let limit = match plan.flags.fixed_micro_batch_size() {
            Some(examples) => MicroBatchLimit::Examples(examples),
            None if plan.flags.engine.optimizer_in_backward => MicroBatchLimit::WholeBatch,
            None => {
                say(format_args!("Micro-batches: up to {} (chosen to bound memory)", counted(token_budget, "token")));
                MicroBatchLimit::Tokens(token_budget)
            }
        };

        let per_replica = plan.examples_per_replica();
        let tokens = match limit {
            MicroBatchLimit::Examples(examples) => survey.most_tokens(examples.min(per_replica)),
            MicroBatchLimit::Tokens(budget) => survey.most_tokens(per_replica).min(budget).max(longest),
            MicroBatchLimit::WholeBatch => survey.most_tokens(per_replica),
        };
        let memory = plan.estimate.total(tokens as u64, longest as u64);
        let examples = match limit {
            MicroBatchLimit::Examples(examples) => examples.min(per_replica),
            MicroBatchLimit::Tokens(_) | MicroBatchLimit::WholeBatch => per_replica,
        };
        let usual_tokens = survey.usual_tokens(examples).min(tokens);
        let prepacked_bytes = prepacking::choose(plan, usual_tokens, memory)?;
        let memory = memory.saturating_add(prepacked_bytes.unwrap_or(0));
        announce::memory(&plan.estimate, memory, tokens);
        Ok(Self { limit, token_budget, longest, memory, prepacks_weights: prepacked_bytes.is_some() })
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
        let loader = match self.limit {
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
