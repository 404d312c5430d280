//! Decode steps as graphs. A step launches hundreds of small kernels, and a graph launches them all at once.
//!
//! A graph has fixed shapes and addresses. So the sequences and their keys are padded to one of a few sizes, and all
//! that differs between steps is in one tensor, which is filled before each.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use hasten::ops::Repeated;
use hasten::{Pass, Result, Tensor};

use crate::Model;
use crate::batch::{PackedBatch, StepInputs};
use crate::kv_cache::CacheSize;

/// Attention to fewer keys would take no less time.
const MIN_KEYS: usize = 256;

pub(super) struct ReplayedSteps {
    /// By their sequences and their keys.
    steps: HashMap<(usize, usize), Step>,
    /// That of the cache which the steps were captured on.
    cache_size: Option<CacheSize>,
}

struct Step {
    repeated: Repeated,
    inputs: Rc<StepInputs>,
}

impl ReplayedSteps {
    /// `None` if the device or the model cannot replay a step.
    pub(super) fn new(model: &Model, pass: &Pass) -> Result<Option<Self>> {
        let can_replay = model.network.decodes_from_step_inputs() && Repeated::can_be_captured(pass)?;
        Ok(can_replay.then(|| Self { steps: HashMap::new(), cache_size: None }))
    }

    /// The result of `forward`, which has a row for each sequence of the batch.
    pub(super) fn run(
        &mut self,
        pass: &Pass,
        batch: PackedBatch,
        cache_size: CacheSize,
        forward: impl Fn(&PackedBatch) -> Result<Tensor>,
    ) -> Result<Tensor> {
        // A cache that has grown lies elsewhere.
        if self.cache_size.replace(cache_size) != Some(cache_size) {
            self.steps.clear();
        }
        let sequences = batch.num_sequences();
        let rows = sequences.next_power_of_two().min(cache_size.rows);
        let key_len = batch.max_seq_len().next_power_of_two().max(MIN_KEYS).min(cache_size.tokens);
        let step = match self.steps.entry((rows, key_len)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let inputs = Rc::new(StepInputs::new(rows, key_len, pass.device())?);
                place.insert(Step { repeated: Repeated::default(), inputs })
            }
        };
        let batch = batch.through(&step.inputs)?;
        step.repeated.run(pass, &|| forward(&batch))?.narrow(0, 0, sequences)
    }
}
