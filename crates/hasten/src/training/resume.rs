//! Putting a run where a checkpoint left off.

use std::collections::BTreeSet;
use std::path::PathBuf;

use hasten_torch::note;

use super::loader::Budget;
use super::local_sgd::average_params;
use super::param_state::{ParamState, all_gather_updated_params};
use super::save::{BUDGETS, UPDATES};
use super::user_state::unpack;
use crate::checkpoint::manifest::Progress;
use crate::checkpoint::read::{ReadRequest, TpSlice};
use crate::checkpoint::write::WEIGHT;
use crate::optim::codes::{decode, encode_nearest};
use crate::{Checkpoint, Checkpoints, Dataset, Result, Run, Tensor, refuse};

impl Checkpoints {
    /// Puts a run where the newest whole checkpoint left off, and gives that one's folder, or `None` if there is none.
    ///
    /// It warns of a damaged checkpoint. It refuses one of another model, data or order, or if all are damaged.
    pub fn resume<D: Dataset>(&mut self, run: &mut Run<D>) -> Result<Option<PathBuf>> {
        run.check_is_between_steps()?;
        let Some(checkpoint) = self.open_newest(run.accelerator.group())? else { return Ok(None) };
        run.restore(&checkpoint)?;
        Ok(Some(checkpoint.path().to_owned()))
    }

    /// Ends a run with the weights of one of its own earlier steps. Gives whether that step has a whole checkpoint.
    ///
    /// The optimizer's state stays as it is, so the run should take no further step.
    pub fn load_weights<D: Dataset>(&self, step: usize, run: &mut Run<D>) -> Result<bool> {
        run.check_is_between_steps()?;
        let world = run.accelerator.group();
        let Some(checkpoint) = self.open_step(step, world)? else { return Ok(false) };
        world.agree("comparing the checkpoint", run.check_is_same_run(&checkpoint))?;
        checkpoint.load_together(|| run.load_weights(&checkpoint))?;
        all_gather_updated_params(&run.optimizer.params, run.parallel())?;
        Ok(true)
    }
}

impl<D: Dataset> Run<D> {
    fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let world = self.accelerator.group().clone();
        world.agree("comparing the checkpoint", self.check_is_same_run(checkpoint))?;
        checkpoint.load_together(|| self.load(checkpoint))?;
        // A run that now ends at the checkpoint owes the average that follows a last step.
        if self.parallel().uses_local_sgd() && self.steps_done() == self.total_steps {
            average_params(&self.optimizer.params, &self.parallel().mesh.reduce)?;
        }
        all_gather_updated_params(&self.optimizer.params, self.parallel())?;
        if world.is_main() {
            self.announce_changed_settings(checkpoint);
        }
        Ok(())
    }

    fn announce_changed_settings(&self, checkpoint: &Checkpoint) {
        for (name, now) in self.changeable_settings() {
            if let Some(saved) = checkpoint.manifest.settings.get(&name)
                && *saved != now
            {
                note(format_args!("Notice: the {name} was `{saved}` in the checkpoint, and is now `{now}`"));
            }
        }
    }

    fn check_is_same_run(&self, checkpoint: &Checkpoint) -> Result<()> {
        let folder = checkpoint.path().display();
        let mut changes = self.changes_of_identity(checkpoint);
        changes.extend(self.change_of_model(checkpoint));
        if !changes.is_empty() {
            refuse!(
                "cannot resume from {folder}, because {}. Give each its earlier value, or start a new run in another folder.",
                changes.join("; and ")
            );
        }
        if checkpoint.step() > self.total_steps {
            refuse!(
                "cannot resume from {folder}, because this run ends after {} steps. Give it more steps or epochs.",
                self.total_steps
            );
        }
        Ok(())
    }

    fn changes_of_identity(&self, checkpoint: &Checkpoint) -> Vec<String> {
        let saved = &checkpoint.manifest.identity;
        let own = self.identity();
        let mut changes = Vec::new();
        for name in saved.keys().chain(own.keys()).collect::<BTreeSet<_>>() {
            if saved.get(name) != own.get(name) {
                let before = saved.get(name).map_or("not stated", String::as_str);
                let now = own.get(name).map_or("not stated", String::as_str);
                changes.push(format!("the {name} has changed (it was {before}, and is {now})"));
            }
        }
        changes
    }

    fn change_of_model(&self, checkpoint: &Checkpoint) -> Option<String> {
        for parameter in self.parameters().trainable() {
            let name = parameter.name();
            let shape = parameter.shape();
            if !checkpoint.entry(name).is_ok_and(|(_, saved)| saved.shape == shape) {
                return Some(format!("the model has changed ({name} of shape {shape:?} was not trained)"));
            }
        }
        let before = checkpoint.manifest.parameters.len();
        let now = self.parameters().trainable().count();
        if before != now {
            return Some(format!("the model has changed ({before} parameters were trained, and now {now})"));
        }
        None
    }

    fn load(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        // On another mesh no saved rank is this one, so all take rank 0's own state.
        let is_same_mesh = checkpoint.manifest.mesh == self.saved_mesh();
        let own_rank = if is_same_mesh { self.accelerator.group().rank() } else { 0 };
        self.load_user_state(checkpoint, own_rank)?;
        self.user_state.resumed_notes.clone_from(&checkpoint.manifest.notes);
        self.load_params(checkpoint, is_same_mesh)?;
        self.load_compression(checkpoint, is_same_mesh)?;

        let [first_budget, latest_budget]: [Budget; 2] = unpack(&checkpoint.required_rank_tensor(own_rank, BUDGETS)?)?;
        // New ranks have no earlier draws to go on from, and must not all draw alike.
        if is_same_mesh {
            self.load_generators(checkpoint, own_rank)?;
            if first_budget == self.first_budget {
                self.loader.budget = latest_budget;
            }
        }

        // The precision may have changed to or from fp16.
        let saved = checkpoint.manifest.progress;
        let loss_scale = self.progress.loss_scale.map(|fresh| saved.loss_scale.unwrap_or(fresh));
        self.progress = Progress { loss_scale, ..saved };
        Ok(())
    }

    fn load_user_state(&self, checkpoint: &Checkpoint, own_rank: usize) -> Result<()> {
        let folder = checkpoint.path().display();
        for (name, state) in &self.user_state.states {
            let Some(saved) = checkpoint.rank_tensor(own_rank, &format!("user/{name}"))? else {
                refuse!("cannot take the state `{name}` from {folder}: it was not saved");
            };
            if let Err(cause) = state.load(&saved) {
                refuse!("cannot take the state `{name}` from {folder}: {cause}");
            }
        }
        Ok(())
    }

    /// Under Local SGD they are the mean of the replicas', as after a last step.
    fn load_weights(&self, checkpoint: &Checkpoint) -> Result<()> {
        for param in &self.optimizer.params {
            let request = self.read_request(param, None);
            copy_saved(&checkpoint.read(WEIGHT, param.parameter.name(), &request)?, &param.value)?;
        }
        Ok(())
    }

    /// This rank's part of a parameter.
    fn read_request(&self, param: &ParamState, replica: Option<usize>) -> ReadRequest {
        let tp = &self.parallel().mesh.tp;
        let shard_dim = param.parameter.tp_placement().shard_dim();
        let tp_slice = shard_dim.map(|dim| TpSlice { dim, rank: tp.rank(), size: tp.size() });
        ReadRequest { tp_slice, range: param.range.clone(), replica }
    }

    fn load_params(&self, checkpoint: &Checkpoint, is_same_mesh: bool) -> Result<()> {
        let replica = if is_same_mesh { Some(self.parallel().mesh.shard.rank()) } else { None };
        let saved_mesh = checkpoint.manifest.mesh;
        let mut updates_by_stage = Vec::new();
        for stage in 0..saved_mesh.stages {
            // Only under Local SGD do the ranks of a stage count differently.
            let is_own = is_same_mesh && saved_mesh.local_sgd;
            let rank = if is_own { self.accelerator.group().rank() } else { saved_mesh.first_rank_of(stage) };
            updates_by_stage.push(checkpoint.required_rank_tensor(rank, UPDATES)?.to_vec::<i64>()?);
        }
        for param in &self.optimizer.params {
            let name = param.parameter.name();
            for (tensor, saved) in self.read_param(checkpoint, param, &self.read_request(param, replica))? {
                copy_saved(&saved, tensor)?;
            }

            let (saved_index, entry) = checkpoint.entry(name)?;
            let Some(Ok(step)) = updates_by_stage[entry.stage].get(saved_index).map(|count| usize::try_from(*count))
            else {
                refuse!("{} has no count of updates for {name}", checkpoint.path().display());
            };
            param.step.set(step);
        }
        Ok(())
    }

    /// A parameter's value and its state, each with what the checkpoint has for it.
    fn read_param<'a>(
        &self,
        checkpoint: &Checkpoint,
        param: &'a ParamState,
        request: &ReadRequest,
    ) -> Result<Vec<(&'a Tensor, Tensor)>> {
        let name = param.parameter.name();
        let averages_replicas = checkpoint.manifest.mesh.local_sgd && request.replica.is_none();
        let mut pairs = Vec::new();
        if averages_replicas && self.optimizer.has_coded_state() {
            pairs.push((&param.value, checkpoint.read(WEIGHT, name, request)?));
            pairs.extend(param.state.iter().zip(self.read_mean_codes(checkpoint, name, request)?));
        } else {
            for (kind, tensor) in self.tensors_by_kind(param) {
                pairs.push((tensor, checkpoint.read(kind, name, request)?));
            }
        }
        Ok(pairs)
    }

    /// The codes of the replicas' mean moments. The mean of the codes themselves would be other moments.
    fn read_mean_codes(&self, checkpoint: &Checkpoint, name: &str, request: &ReadRequest) -> Result<[Tensor; 2]> {
        let kinds = self.optimizer.rule().state_names();
        let read_moments = |replica| {
            let request = ReadRequest { replica: Some(replica), range: request.range.clone(), ..*request };
            decode([&checkpoint.read(kinds[0], name, &request)?, &checkpoint.read(kinds[1], name, &request)?])
        };
        let replicas = checkpoint.manifest.mesh.shards;
        let moments = read_moments(0)?;
        for replica in 1..replicas {
            for (sum, term) in moments.iter().zip(read_moments(replica)?) {
                sum.add_(&term)?;
            }
        }
        for sum in &moments {
            sum.scale_((replicas as f64).recip())?;
        }
        encode_nearest(moments.each_ref())
    }

    /// What PowerSGD has yet to send belongs to one rank's own gradients, so no other mesh can take it over.
    fn load_compression(&self, checkpoint: &Checkpoint, is_same_mesh: bool) -> Result<()> {
        let world = self.accelerator.group();
        let mut is_any_lost = false;
        for (name, tensor) in self.reducer.iter().flat_map(|reducer| reducer.lasting_state()) {
            let saved = if is_same_mesh { checkpoint.rank_tensor(world.rank(), &name)? } else { None };
            match saved {
                Some(saved) if saved.shape() == tensor.shape() => tensor.copy_(&saved)?,
                _ => is_any_lost = true,
            }
        }
        if is_any_lost && world.is_main() {
            note("Notice: PowerSGD starts afresh, because the checkpoint has no state of it for this mesh and rank");
        }
        Ok(())
    }

    fn load_generators(&self, checkpoint: &Checkpoint, own_rank: usize) -> Result<()> {
        for (name, generator) in self.global_generators()? {
            let Some(saved) = checkpoint.rank_tensor(own_rank, &name)? else { continue };
            let state = saved.to_vec::<u8>()?;
            if state.len() == generator.state()?.len() {
                generator.set_state(&state)?;
            } else {
                note(format_args!(
                    "Warning: {name} is not restored, because this PyTorch keeps its state in another form"
                ));
            }
        }
        Ok(())
    }
}

fn copy_saved(saved: &Tensor, target: &Tensor) -> Result<()> {
    target.copy_(&saved.to_dtype(target.dtype())?.reshape(&target.shape())?)
}
