//! What a run puts in a checkpoint.

use std::path::Path;
use std::sync::Once;

use hasten_torch::{Generator, note};

use super::extras::pack;
use super::manifest::{FileEntry, Grid, Manifest, ParameterEntry, file_name};
use crate::{Dataset, Device, Result, Run, Tensor, save_tensors};

pub(super) const WEIGHT: &str = "weight";
pub(super) const UPDATES: &str = "updates";
pub(super) const BUDGETS: &str = "budgets";

/// A plug-in may not offer its own through libtorch's common interface. The run does not need it to resume.
fn global_generator(device: Device) -> Option<Generator> {
    static WARNING: Once = Once::new();
    match Generator::global(device).and_then(|generator| generator.state().map(|_| generator)) {
        Ok(generator) => Some(generator),
        Err(error) => {
            let cause = error.to_string();
            WARNING.call_once(|| {
                note(format_args!(
                    "Warning: checkpoints leave out the global generator of {device:?}, which hasten itself does not \
                     depend on: {}",
                    cause.lines().next().unwrap_or_default()
                ));
            });
            None
        }
    }
}

impl<D: Dataset> Run<D> {
    pub(super) fn grid(&self) -> Grid {
        let (layout, mesh) = (self.layout(), &self.layout().mesh);
        Grid { replicas: mesh.data.size(), tensor_parts: mesh.tensor.size(), local_sgd: layout.local_steps.is_some() }
    }

    /// The global generators, which only the program draws from, each with its name in a file.
    pub(super) fn generators(&self) -> Result<Vec<(String, Generator)>> {
        let device = self.accelerator.device();
        let mut generators = vec![("random/host".to_owned(), Generator::global(Device::CPU)?)];
        if device.device() != Device::CPU {
            let origin = if device.is_simulated() { "simulated-" } else { "" };
            let name = format!("random/{origin}{}", device.kind());
            generators.extend(global_generator(device.device()).map(|generator| (name, generator)));
        }
        Ok(generators)
    }

    /// Writes this process's file, and reads it back for its checksum.
    pub(super) fn write_part(&self, folder: &Path) -> Result<FileEntry> {
        let (slots, mut tensors) = (&self.updater.slots, Vec::new());
        for slot in slots {
            let kinds = [WEIGHT].iter().chain(self.updater.optimizer.names().1);
            for (kind, tensor) in kinds.zip([&slot.value].into_iter().chain(&slot.state)) {
                if let Some(own) = slot.own_part(tensor, self.layout())?.filter(|own| own.numel() > 0) {
                    tensors.push((format!("{kind}/{}", slot.parameter.name()), own.flatten(0, -1)?));
                }
            }
        }
        let updates: Vec<i64> = slots.iter().map(|slot| slot.updates.get() as i64).collect();
        tensors.push((UPDATES.to_owned(), Tensor::from_slice(&updates, &[updates.len()], Device::CPU)?));
        tensors.push((BUDGETS.to_owned(), pack(&[self.first_budget, self.loader.budget])?));
        for (name, generator) in self.generators()? {
            let state = generator.state()?;
            tensors.push((name, Tensor::from_slice(&state, &[state.len()], Device::CPU)?));
        }
        for (name, state) in &self.extras.states {
            tensors.push((format!("user/{name}"), state.store()?));
        }
        let name = file_name(self.accelerator.group().rank());
        save_tensors(folder.join(&name), tensors)?;
        Ok(FileEntry::of(folder, name)?)
    }

    pub(super) fn manifest(&self, files: Vec<FileEntry>) -> Manifest {
        let parameters = self.updater.slots.iter().map(|slot| ParameterEntry {
            name: slot.parameter.name().to_owned(),
            shape: slot.parameter.shape(),
            split_dimension: slot.parameter.role().dimension(),
        });
        Manifest {
            progress: self.progress,
            identity: self.identity(),
            settings: self.settings(),
            notes: self.extras.notes.clone(),
            grid: self.grid(),
            parameters: parameters.collect(),
            files,
        }
    }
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
