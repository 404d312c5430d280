//! Refusing an output folder in which a run would destroy earlier work. Nothing here changes a file.

use std::path::Path;

use hasten::{Checkpoints, Result, refuse};
use hasten_data::counted;

use super::model_files::{holds_weights, model_files};
use super::not_data::check_is_not_output;
use super::record::OutputRecord;
use super::{CHECKPOINTS, PREVIOUS_CHECKPOINTS, metrics, unwritable};
use crate::finetune::flags::Flags;

/// What may become of an earlier run in the folder.
#[derive(Clone, Copy)]
pub(crate) struct OverwritePolicy {
    pub(crate) may_overwrite: bool,
    pub(crate) may_resume: bool,
}

impl Flags {
    pub(in crate::finetune) fn overwrite_policy(&self) -> OverwritePolicy {
        OverwritePolicy { may_overwrite: self.overwrite, may_resume: self.resume }
    }

    /// Refuses a folder that holds an earlier run, or the data under a name that this run would write.
    pub(in crate::finetune) fn check_output(&self, folder: &Path) -> Result<()> {
        check_is_usable(folder, self.overwrite_policy())?;
        for (flag, path) in self.local_paths()? {
            check_is_not_output(flag, &path, folder)?;
        }
        Ok(())
    }
}

pub(super) fn check_is_usable(folder: &Path, policy: OverwritePolicy) -> Result<()> {
    let name = folder.display();
    let checkpoints = folder.join(CHECKPOINTS);
    if let Some(existing) = checkpoints.ancestors().find(|path| path.exists())
        && !existing.is_dir()
    {
        refuse!("cannot write to {name}: {} is a file. Choose another --output.", existing.display());
    }
    let files = model_files(folder).map_err(|error| unwritable(folder, &error))?;
    let newest_checkpoint = Checkpoints::new(&checkpoints).steps()?.pop();
    if policy.may_overwrite {
        return Ok(());
    }

    if let Some(step) = newest_checkpoint {
        if policy.may_resume {
            return Ok(());
        }
        refuse!(
            "{name} already holds a run's checkpoints, up to step {step}. Pass --resume to go on from there, or \
             --overwrite to start again, or choose another --output."
        );
    }
    if !Checkpoints::new(folder.join(PREVIOUS_CHECKPOINTS)).steps()?.is_empty() {
        refuse!(
            "{name}/{PREVIOUS_CHECKPOINTS} holds the checkpoints of a run that --overwrite set aside. Move them up one \
             folder to resume that run, or pass --overwrite to give them up."
        );
    }

    if files.is_empty() {
        return Ok(());
    }
    if !policy.may_resume {
        refuse!(
            "{name} already holds a model's files: {}. Choose another --output, or pass --overwrite to replace them.",
            files.join(", ")
        );
    }
    if OutputRecord::read(folder)?.run.is_none() {
        refuse!(
            "{name} already holds a model's files, and no checkpoint or record of the run that made them. Choose \
             another --output, or pass --overwrite to train again."
        );
    }
    Ok(())
}

/// A resume may replace a model, but not with one that has trained less.
pub(in crate::finetune) fn check_is_no_step_back(folder: &Path, steps: usize) -> Result<()> {
    if let Some(last) = metrics::last_step(folder)
        && last > steps as u64
        && holds_weights(folder)?
    {
        refuse!(
            "the run in {} has reached step {last}, and this one ends after {}. Give it more steps, or pass \
             --overwrite to go back.",
            folder.display(),
            counted(steps, "step")
        );
    }
    Ok(())
}
