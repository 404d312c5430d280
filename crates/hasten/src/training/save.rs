//! What a run puts in a checkpoint. `resume.rs` takes it out again.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Once;

use hasten_hardware::Host;
use hasten_torch::{Generator, note};
use sha2::{Digest, Sha256};

use super::param_state::ParamState;
use super::user_state::pack;
use crate::checkpoint::manifest::{ParameterEntry, SavedMesh};
use crate::checkpoint::write::{ShardedTensor, StateDict, WEIGHT};
use crate::{Checkpoints, Compression, Dataset, Device, Parameter, PendingSave, Result, Run, Tensor, bug};

/// How many updates each trained parameter has had.
pub(super) const UPDATES: &str = "updates";
/// The micro-batch budget at the start of the run, and the latest.
pub(super) const BUDGETS: &str = "budgets";

impl Checkpoints {
    /// Saves a run between two steps, and gives the new checkpoint's folder. A failure leaves the earlier ones as they were.
    pub fn save<D: Dataset>(&mut self, run: &Run<D>) -> Result<PathBuf> {
        run.check_can_be_saved()?;
        self.write(run.accelerator.group(), run.steps_done(), run.state_dict())
    }

    /// As [`Self::save`], but returns once the run's state is copied, so that training can go on while it is written.
    /// [Finish](Self::finish_save) one save before the next starts.
    ///
    /// A process that has too little memory for the copy writes its part before this returns.
    pub fn start_save<D: Dataset>(&mut self, run: &Run<D>) -> Result<PendingSave> {
        run.check_can_be_saved()?;
        self.start_writing(run.accelerator.group(), run.steps_done(), run.state_dict(), run.room_for_a_copy())
    }
}

impl<D: Dataset> Run<D> {
    fn check_can_be_saved(&self) -> Result<()> {
        self.check_is_between_steps()?;
        // A run that has diverged would push its good checkpoints out.
        self.check_weights_are_finite()
    }

    /// The bytes of the host's memory that a copy of this rank's state may take.
    fn room_for_a_copy(&self) -> u64 {
        // A run shards in order to hold less, and on a CPU the copy would undo that.
        if self.accelerator.device().device() == Device::CPU && self.parallel().sharding.shards_optimizer() {
            return 0;
        }
        Host::current().spare_memory(self.accelerator.settings().ranks.local_size).unwrap_or(0) / 2
    }

    fn state_dict(&self) -> Result<StateDict> {
        let mut sharded = Vec::new();
        for param in &self.optimizer.params {
            let parameter = entry_of(&param.parameter);
            for (kind, tensor) in self.tensors_by_kind(param) {
                sharded.push(ShardedTensor {
                    kind: kind.to_owned(),
                    parameter: parameter.clone(),
                    local: tensor.clone(),
                });
            }
        }

        let parameters: Vec<_> = self.parameters().trainable().map(|parameter| entry_of(&parameter)).collect();
        let own_updates: BTreeMap<_, _> =
            self.optimizer.params.iter().map(|param| (param.parameter.name(), param.step.get() as i64)).collect();
        let updates: Vec<_> =
            parameters.iter().map(|entry| own_updates.get(&*entry.name).copied().unwrap_or(0)).collect();
        let mut per_rank = vec![
            (UPDATES.to_owned(), Tensor::from_slice(&updates, &[updates.len()], Device::CPU)?),
            (BUDGETS.to_owned(), pack(&[self.first_budget, self.loader.budget])?),
        ];
        for (name, generator) in self.global_generators()? {
            let state = generator.state()?;
            per_rank.push((name, Tensor::from_slice(&state, &[state.len()], Device::CPU)?));
        }
        for (name, state) in &self.user_state.states {
            per_rank.push((format!("user/{name}"), state.store()?));
        }
        per_rank.extend(self.reducer.iter().flat_map(|reducer| reducer.lasting_state()));

        Ok(StateDict {
            progress: self.progress,
            identity: self.identity(),
            settings: self.changeable_settings(),
            notes: self.user_state.notes.clone(),
            mesh: self.saved_mesh(),
            parameters,
            sharded,
            per_rank,
        })
    }

    /// A parameter's value and its optimizer state, each with its kind in a checkpoint.
    pub(super) fn tensors_by_kind<'a>(&self, param: &'a ParamState) -> Vec<(&'static str, &'a Tensor)> {
        let mut tensors = vec![(WEIGHT, &param.value)];
        tensors.extend(self.optimizer.rule().state_names().iter().copied().zip(&param.state));
        tensors
    }

    pub(super) fn saved_mesh(&self) -> SavedMesh {
        SavedMesh::of(self.parallel().mesh.shape, self.parallel().uses_local_sgd())
    }

    /// The global generators, which only the program draws from, each with its name in a file.
    pub(super) fn global_generators(&self) -> Result<Vec<(String, Generator)>> {
        let device = self.accelerator.device();
        let mut generators = vec![("random/host".to_owned(), Generator::global(Device::CPU)?)];
        if device.device() != Device::CPU
            && let Some(generator) = global_generator(device.device())
        {
            let origin = if device.is_simulated() { "simulated-" } else { "" };
            generators.push((format!("random/{origin}{}", device.kind()), generator));
        }
        Ok(generators)
    }

    /// All that a checkpoint would say of how this run trains, by name.
    #[doc(hidden)]
    pub fn description(&self) -> BTreeMap<String, String> {
        let mut digest = Sha256::new();
        for parameter in self.parameters().trainable() {
            digest.update(format!("{} {:?}\n", parameter.name(), parameter.shape()));
        }
        let mut description = self.identity();
        description.extend(self.changeable_settings());
        description.insert("set of trained parameters".to_owned(), format!("{:.16x}", digest.finalize()));
        description
    }

    /// What must not change between a save and a resume.
    pub(super) fn identity(&self) -> BTreeMap<String, String> {
        let mut identity = self.user_state.identity.clone();
        let mut add = |name: &str, value: String| identity.insert(name.to_owned(), value);
        add("seed", self.accelerator.settings().seed.to_string());
        add("number of examples", self.loader.dataset.count().to_string());
        add("batch size", self.loader.batch_size.to_string());
        add("shuffling", self.loader.shuffle.to_string());
        add("optimizer", self.optimizer.rule().name().to_owned());
        identity
    }

    /// What may change between a save and a resume, with a notice.
    pub(super) fn changeable_settings(&self) -> BTreeMap<String, String> {
        let mut settings = self.user_state.settings.clone();
        let mut add = |name: &str, value: String| settings.insert(name.to_owned(), value);
        add("number of steps", self.total_steps.to_string());
        add("update rule", self.optimizer.rule().describe());
        add("schedule", self.schedule.to_string());
        add("largest gradient norm", or_none(self.max_grad_norm));
        add("precision", self.accelerator.precision().to_string());
        add("gradient compression", self.describe_compression());
        add("interval of Local SGD", or_none(self.parallel().local_sgd_steps));
        settings
    }

    fn describe_compression(&self) -> String {
        let parallel = self.parallel();
        match parallel.compression {
            Compression::PowerSgd => format!("{} of rank {}", parallel.compression, parallel.powersgd_rank),
            other => other.to_string(),
        }
    }

    pub(super) fn check_is_between_steps(&self) -> Result<()> {
        if self.state.is_some() {
            bug!("a checkpoint cannot be saved or loaded in the middle of a step. Call `update` first.");
        }
        Ok(())
    }
}

fn entry_of(parameter: &Parameter) -> ParameterEntry {
    ParameterEntry {
        name: parameter.name().to_owned(),
        shape: parameter.shape(),
        split_dimension: parameter.tp_placement().shard_dim(),
        stage: parameter.stage().owner(),
        sharded_by_rows: parameter.is_sharded_by_rows_on_its_stage(),
    }
}

fn or_none(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "none".to_owned(), |value| value.to_string())
}

/// A plug-in may not offer its own through libtorch's common interface. The run does not need it to resume.
fn global_generator(device: Device) -> Option<Generator> {
    static WARNING: Once = Once::new();
    let usable = Generator::global(device).and_then(|generator| {
        generator.state()?;
        Ok(generator)
    });
    if let Err(error) = &usable {
        WARNING.call_once(|| {
            note(format_args!(
                "Warning: checkpoints leave out the global generator of {device:?}, which hasten itself does not depend \
                 on: {}",
                error.to_string().lines().next().unwrap_or_default()
            ));
        });
    }
    usable.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_has_no_global_generator_is_left_out() {
        assert!(global_generator(Device::CPU).is_some());
        assert!(global_generator(Device::META).is_none());
    }
}
