//! Putting a run where a checkpoint left off.

use hasten_torch::note;

use super::extras::unpack;
use super::read::{Checkpoint, Want};
use super::write::{BUDGETS, UPDATES, WEIGHT};
use crate::training::loader::Budget;
use crate::training::run::Progress;
use crate::training::slot::{average, publish};
use crate::{Dataset, Result, Run, refuse};

impl<D: Dataset> Run<D> {
    pub(super) fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let world = self.accelerator.group().clone();
        world.agree("comparing the checkpoint", self.check_is_own(checkpoint))?;
        world.agree("loading the checkpoint", self.load(checkpoint))?;
        if self.layout().local_steps.is_some() && self.steps_done() == self.total_steps {
            average(&self.updater.slots, self.layout())?;
        }
        publish(&self.updater.slots, self.layout())?;
        for (name, now) in self.settings().iter().filter(|_| world.is_main()) {
            if let Some(saved) = checkpoint.manifest.settings.get(name).filter(|saved| *saved != now) {
                note(format_args!("Notice: the {name} was `{saved}` in the checkpoint, and is now `{now}`"));
            }
        }
        Ok(())
    }

    fn check_is_own(&self, checkpoint: &Checkpoint) -> Result<()> {
        let (saved, own) = (&checkpoint.manifest.identity, self.identity());
        let names: std::collections::BTreeSet<_> = saved.keys().chain(own.keys()).collect();
        let shown = |value: Option<&String>| value.map_or("not stated", String::as_str).to_owned();
        let unlike = names.into_iter().filter(|name| saved.get(*name) != own.get(*name));
        let mut changes: Vec<_> = unlike
            .map(|name| {
                format!("the {name} has changed (it was {}, and is {})", shown(saved.get(name)), shown(own.get(name)))
            })
            .collect();

        let slots = &self.updater.slots;
        let fits = |name: &str, shape: Vec<usize>| checkpoint.entry(name).is_ok_and(|(_, entry)| entry.shape == shape);
        if let Some(slot) = slots.iter().find(|slot| !fits(slot.parameter.name(), slot.parameter.shape())) {
            changes.push(format!(
                "the model has changed ({} of shape {:?} was not trained)",
                slot.parameter.name(),
                slot.parameter.shape()
            ));
        } else if slots.len() != checkpoint.manifest.parameters.len() {
            changes.push(format!(
                "the model has changed ({} parameters were trained, and now {})",
                checkpoint.manifest.parameters.len(),
                slots.len()
            ));
        }
        if !changes.is_empty() {
            refuse!(
                "cannot resume from {}, because {}. Give each its earlier value, or start a new run in another folder.",
                checkpoint.path().display(),
                changes.join("; and ")
            );
        }
        if checkpoint.step() > self.total_steps {
            refuse!(
                "cannot resume from {}, because this run ends after {} steps. Give it more steps or epochs.",
                checkpoint.path().display(),
                self.total_steps
            );
        }
        Ok(())
    }

    fn load(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let mesh = &self.accelerator.layout.mesh;
        let is_same_grid = checkpoint.manifest.grid == self.grid();
        let file = checkpoint.file(if is_same_grid { mesh.world.rank() } else { 0 })?;
        for (name, state) in &self.extras.states {
            let key = format!("user/{name}");
            let loaded = if file.shape(&key).is_some() {
                state.load(&file.get(&key)?)
            } else {
                Err(crate::Error::Refused("it was not saved".to_owned()))
            };
            loaded.or_else(|cause| {
                refuse!("cannot take the state `{name}` from {}: {cause}", checkpoint.path().display())
            })?;
        }

        let updates = file.get(UPDATES)?.to_vec::<i64>()?;
        for slot in &self.updater.slots {
            let (name, peers) = (slot.parameter.name(), &mesh.tensor);
            let want = Want {
                split: slot.parameter.role().dimension().map(|dimension| (dimension, peers.rank(), peers.size())),
                range: slot.range.clone(),
                replica: is_same_grid.then(|| mesh.data.rank()),
            };
            let kinds = [WEIGHT].iter().chain(self.updater.optimizer.names().1);
            for (kind, tensor) in kinds.zip([&slot.value].into_iter().chain(&slot.state)) {
                tensor
                    .copy_(&checkpoint.read(kind, name, &want)?.to_dtype(tensor.dtype())?.reshape(&tensor.shape())?)?;
            }
            let Some(updates) = updates.get(checkpoint.entry(name)?.0).and_then(|count| usize::try_from(*count).ok())
            else {
                refuse!("{} has no count of updates for {name}", checkpoint.path().display());
            };
            slot.updates.set(updates);
        }

        // Other processes than before have no earlier draws to go on from, and must not all draw alike.
        for (name, generator) in
            self.generators()?.iter().filter(|(name, _)| is_same_grid && file.shape(name).is_some())
        {
            let state = file.get(name)?.to_vec::<u8>()?;
            if state.len() == generator.state()?.len() {
                generator.set_state(&state)?;
            } else {
                note(format_args!(
                    "Warning: {name} is not restored, because this PyTorch keeps its state in another form"
                ));
            }
        }
        let [first, latest]: [Budget; 2] = unpack(&file.get(BUDGETS)?)?;
        if is_same_grid && first == self.first_budget {
            self.loader.budget = latest;
        }
        let (saved, fresh) = (checkpoint.manifest.progress, self.progress.loss_scale);
        self.progress = Progress { loss_scale: fresh.and(saved.loss_scale.or(fresh)), ..saved };
        Ok(())
    }
}
