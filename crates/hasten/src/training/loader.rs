//! A run's examples, and how they are cut into batches and micro-batches.

use std::cmp::Reverse;
use std::num::NonZeroUsize;
use std::ops::Range;

use hasten_plan::{BatchPlan, balance_batch, split_by_budget, split_into_rectangles};
use serde::{Deserialize, Serialize};

use crate::{Group, Result, bug, refuse};

/// Examples that can be fetched in any order.
pub trait Dataset {
    /// One example.
    type Example;

    /// How many there are.
    fn count(&self) -> usize;

    /// The example at `index`, which is below [`Self::count`].
    fn example(&self, index: usize) -> Result<Self::Example>;
}

impl<T: Clone> Dataset for Vec<T> {
    type Example = T;

    fn count(&self) -> usize {
        self.len()
    }

    fn example(&self, index: usize) -> Result<T> {
        match self.get(index) {
            Some(example) => Ok(example.clone()),
            None => bug!("there is no example {index} among {}", self.len()),
        }
    }
}

/// A dataset, and how a run goes through it. By default: one shuffled epoch, and each batch in one piece.
pub struct Loader<D: Dataset> {
    pub(super) dataset: D,
    pub(super) batch_size: usize,
    pub(super) shuffle: bool,
    pub(super) prefetches: bool,
    epochs: usize,
    max_steps: Option<usize>,
    pub(super) budget: Budget,
    tokens: Option<fn(&D::Example) -> usize>,
    /// If the model pads, the padding that costs as much as one more micro-batch.
    max_padding: Option<usize>,
    /// The micro-batches that a batch is cut into at the least, unless a number of examples is given for them.
    pub(super) wanted_parts: usize,
}

/// One replica's part of a batch.
pub(super) struct LocalBatch<T> {
    pub(super) examples: Vec<T>,
    /// Where each example lies in the whole batch.
    pub(super) positions: Vec<usize>,
}

/// The most that a micro-batch may hold.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) enum Budget {
    Examples(usize),
    Tokens(usize),
}

impl std::fmt::Display for Budget {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Examples(count) => write!(formatter, "{count} examples"),
            Self::Tokens(count) => write!(formatter, "{count} tokens"),
        }
    }
}

impl<D: Dataset> Loader<D> {
    /// `batch_size` is the number of examples in each update, over all the processes. An epoch's last batch may be short.
    pub fn new(dataset: D, batch_size: usize) -> Self {
        Self {
            dataset,
            batch_size,
            shuffle: true,
            prefetches: false,
            epochs: 1,
            max_steps: None,
            budget: Budget::Examples(usize::MAX),
            tokens: None,
            max_padding: None,
            wanted_parts: 1,
        }
    }

    /// Whether each epoch has its own random order.
    #[must_use]
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Makes all of each batch during the step before it, while the device is busy with that step's backward pass.
    ///
    /// The dataset must then give the same examples whenever it is asked, or a resumed run would get others.
    #[must_use]
    pub fn prefetch(self, prefetches: bool) -> Self {
        Self { prefetches, ..self }
    }

    /// How many times to go through the dataset.
    #[must_use]
    pub fn epochs(self, epochs: usize) -> Self {
        Self { epochs, ..self }
    }

    /// Runs this many steps, whatever the epochs.
    #[must_use]
    pub fn max_steps(self, steps: usize) -> Self {
        Self { max_steps: Some(steps), ..self }
    }

    /// Cuts each batch into parts of at most this many examples. It changes memory and speed, not the update.
    #[must_use]
    pub fn micro_batch_size(self, examples: usize) -> Self {
        Self { budget: Budget::Examples(examples), ..self }
    }

    /// Cuts each batch into parts of at most `budget` tokens. A longer example is a part by itself.
    #[must_use]
    pub fn token_budget(self, budget: usize, tokens: fn(&D::Example) -> usize) -> Self {
        Self { budget: Budget::Tokens(budget), ..self.balance(tokens) }
    }

    /// Divides each batch so that the processes get equal numbers of tokens, and not of examples. A token budget does too.
    #[must_use]
    pub fn balance(self, tokens: fn(&D::Example) -> usize) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// For a model that pads a micro-batch to its longest example. Examples of similar length then go together, and a
    /// token budget counts the padding too. It also ends a micro-batch before that holds `max_padding` tokens of padding.
    #[must_use]
    pub fn padded(self, max_padding: usize, tokens: fn(&D::Example) -> usize) -> Self {
        Self { max_padding: Some(max_padding), ..self.balance(tokens) }
    }

    /// The plan, and the steps of the whole run.
    pub(super) fn plan(&self, seed: u64) -> Result<(BatchPlan, usize)> {
        let (Budget::Examples(budget) | Budget::Tokens(budget)) = self.budget;
        at_least_one(budget, "the size of a micro-batch")?;
        let examples = at_least_one(self.dataset.count(), "the number of examples")?;
        let batch_size = at_least_one(self.batch_size, "the batch size")?;
        let shuffle_seed = if self.shuffle { Some(seed) } else { None };
        let plan = BatchPlan::new(examples, batch_size, shuffle_seed);
        let steps = self.max_steps.unwrap_or(self.epochs.saturating_mul(plan.steps_per_epoch()));
        at_least_one(steps, "the number of steps")?;
        Ok((plan, steps))
    }

    /// Of the examples at `indices`, those that this replica trains on.
    pub(super) fn local_batch(&self, indices: &[usize], dp: &Group) -> Result<LocalBatch<D::Example>> {
        let fetch = |index: &usize| self.dataset.example(*index);
        if self.tokens.is_some() {
            return Ok(self.share_of(indices.iter().map(fetch).collect::<Result<_>>()?, dp));
        }
        // With no sizes to balance, the other replicas' examples need not be made.
        let positions = self.own_positions(&vec![1; indices.len()], dp);
        let examples = positions.iter().map(|position| fetch(&indices[*position]));
        Ok(LocalBatch { examples: examples.collect::<Result<_>>()?, positions })
    }

    /// Of a whole batch, the examples that this replica trains on.
    pub(super) fn share_of(&self, whole: Vec<D::Example>, dp: &Group) -> LocalBatch<D::Example> {
        let sizes: Vec<usize> = whole.iter().map(|example| self.tokens.map_or(1, |tokens| tokens(example))).collect();
        let positions = self.own_positions(&sizes, dp);
        let mut whole: Vec<_> = whole.into_iter().map(Some).collect();
        let examples = positions.iter().filter_map(|position| whole[*position].take()).collect();
        LocalBatch { examples, positions }
    }

    fn own_positions(&self, sizes: &[usize], dp: &Group) -> Vec<usize> {
        let replicas = NonZeroUsize::new(dp.size()).unwrap_or(NonZeroUsize::MIN);
        let mut positions = balance_batch(sizes, replicas).swap_remove(dp.rank());
        if self.max_padding.is_some() {
            positions.sort_by_key(|position| Reverse(sizes[*position]));
        }
        positions
    }

    pub(super) fn tokens(&self, examples: &[D::Example]) -> usize {
        self.tokens.map_or(0, |tokens| examples.iter().map(tokens).fold(0, usize::saturating_add))
    }

    /// From now on a micro-batch is at most half the size of this one, which was too large.
    pub(super) fn halve(&mut self, too_large: &[D::Example]) {
        self.budget = match (self.budget, self.tokens(too_large)) {
            (Budget::Tokens(_), tokens @ 2..) => Budget::Tokens(tokens.div_ceil(2)),
            // With fewer tokens, their sizes say nothing about their cost.
            _ => Budget::Examples(too_large.len().div_ceil(2)),
        };
    }

    pub(super) fn micro_batches(&self, batch: &[D::Example]) -> Vec<Range<usize>> {
        match self.budget {
            Budget::Examples(usize::MAX) => {
                split_by_budget(&vec![1; batch.len()], batch.len().div_ceil(self.wanted_parts).max(1))
            }
            Budget::Examples(budget) => split_by_budget(&vec![1; batch.len()], budget),
            Budget::Tokens(budget) => {
                let budget = match self.wanted_parts {
                    1 => budget,
                    parts => budget.min(self.tokens(batch).div_ceil(parts).max(1)),
                };
                let sizes: Vec<usize> = batch.chunks(1).map(|one| self.tokens(one)).collect();
                match self.max_padding {
                    Some(max_padding) => split_into_rectangles(&sizes, budget, max_padding),
                    None => split_by_budget(&sizes, budget),
                }
            }
        }
    }
}

fn at_least_one(value: usize, what: &str) -> Result<NonZeroUsize> {
    match NonZeroUsize::new(value) {
        Some(value) => Ok(value),
        None => refuse!("{what} must be at least 1"),
    }
}
