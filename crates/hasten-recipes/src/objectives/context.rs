//! What an objective is given: when it is planned, and when it runs.

use hasten::internal::split_by_budget;
use hasten::{Accelerator, Pass, Result};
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
    /// The tokens of one pass without gradients. It is the same on every rank.
    pub(crate) token_budget: usize,
    /// The bytes that such a pass may take, if the memory is known.
    pub(crate) spare_memory: Option<u64>,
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
            |share: &[Item]| split_by_budget(&share.iter().map(Item::tokens).collect::<Vec<_>>(), self.token_budget);
        self.accelerator.evaluate_in_parts(items, cut, body)
    }
}
