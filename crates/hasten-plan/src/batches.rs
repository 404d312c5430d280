//! The examples of each step.

use std::num::NonZeroUsize;

use crate::random::{derive_seed, permute};

/// Says which examples a step trains on, from the seed, the batch size and the step's number alone.
///
/// Each epoch uses every example once, so its last batch may be short.
#[derive(Clone, Debug)]
pub struct BatchPlan {
    examples: usize,
    batch_size: usize,
    shuffle_seed: Option<u64>,
}

impl BatchPlan {
    /// Without a seed, every epoch takes the examples in order.
    pub fn new(examples: NonZeroUsize, batch_size: NonZeroUsize, shuffle_seed: Option<u64>) -> Self {
        Self { examples: examples.get(), batch_size: batch_size.get(), shuffle_seed }
    }

    /// The steps that one pass over the examples takes.
    pub fn steps_per_epoch(&self) -> usize {
        self.examples.div_ceil(self.batch_size)
    }

    /// The indices of the examples of `step`, which counts from 0 across epochs.
    pub fn batch(&self, step: usize) -> Vec<usize> {
        let epoch = step / self.steps_per_epoch();
        let start = step % self.steps_per_epoch() * self.batch_size;
        let positions = start..self.examples.min(start.saturating_add(self.batch_size));
        let Some(shuffle_seed) = self.shuffle_seed else { return positions.collect() };
        let epoch_seed = derive_seed(shuffle_seed, epoch as u64);
        positions.map(|position| permute(position as u64, self.examples as u64, epoch_seed) as usize).collect()
    }
}
