//! What an objective is given: when it is planned, and when it runs.

use hasten::internal::split_by_budget;
use hasten::{Accelerator, Group, Pass, Result};
use hasten_models::{LoadOptions, Model, Pretrained};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::data::{Item, Reading};
use crate::finetune::flags::Flags;
use crate::rewards::Progress;

/// A run that is being planned.
pub(crate) struct Setup<'a> {
    pub(crate) flags: &'a Flags,
    pub(crate) model_name: &'a str,
    pub(crate) accelerator: &'a Accelerator,
    pub(crate) pretrained: &'a Pretrained,
    pub(crate) load_options: &'a LoadOptions,
    pub(crate) reading: &'a Reading,
}

/// A model with its weights, among the job's processes.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) accelerator: &'a Accelerator,
    pub(crate) pretrained: &'a Pretrained,
    pub(crate) load_options: &'a LoadOptions,
    pub(crate) model: &'a Model,
    /// The items of a whole batch.
    pub(crate) batch_size: usize,
    pub(crate) budget: InferenceBudget,
}

/// What one pass without gradients may take. It is the same on every rank, so that all cut a batch alike.
#[derive(Clone, Copy)]
pub(crate) struct InferenceBudget {
    pub(crate) tokens: usize,
    /// `None` if the memory is not known.
    pub(crate) bytes: Option<u64>,
}

impl InferenceBudget {
    /// The least that any rank has.
    pub(crate) fn agreed(self, group: &Group) -> Result<Self> {
        let by_rank = group.all_gather_object("the budgets of memory", &(self.tokens, self.bytes))?;
        let tokens = by_rank.iter().map(|(tokens, _)| *tokens).fold(self.tokens, usize::min);
        Ok(Self { tokens, bytes: by_rank.iter().filter_map(|(_, bytes)| *bytes).min() })
    }
}

/// What a batch is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    Training(Progress),
    HeldOut,
}

impl Context<'_> {
    /// Runs `body` without gradients on each of a whole batch's items, once among the processes. All get every result.
    pub(crate) fn evaluate<T: Serialize + DeserializeOwned>(
        &self,
        items: &[Item],
        body: impl FnMut(&Pass, &[Item]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let cut =
            |share: &[Item]| split_by_budget(&share.iter().map(Item::tokens).collect::<Vec<_>>(), self.budget.tokens);
        self.accelerator.evaluate_in_parts(items, cut, body)
    }
}
