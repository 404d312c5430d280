//! Saving a model: written whole into a staging folder, and only then moved in.

use std::path::{Path, PathBuf};

use hasten::{Error, Result};
use hasten_models::Model;

use super::lock::rescue_folder;
use super::model_files::{self, holds_weights};
use super::record::{OutputRecord, SavedRun, Stage};
use super::{Output, metrics, pages};
use crate::describe_with_flags;
use crate::finetune::processes::run_on_main;

const STAGING: &str = ".saving";
const SAVING: &str = "saving the model";

impl Output {
    /// If the folder fails, the model goes wherever it can and the error says where, so that the training is not lost.
    pub(in crate::finetune) fn save(&mut self, model: &Model, max_shard_size: u64, run: &SavedRun) -> Result<()> {
        let cause = match self.save_in_folder(model, max_shard_size, run) {
            Ok(()) => return Ok(()),
            Err(error @ Error::Collective(_)) => return Err(error),
            Err(error) => describe_with_flags(&error),
        };
        let rescued = self.rescue(model, Path::new(".")).or_else(|| self.rescue(model, &std::env::temp_dir()));
        let outcome = match rescued {
            Some(folder) => format!("The trained model is in {} instead.", folder.display()),
            None => "The working folder and the temporary folder failed too, so the model is lost.".to_owned(),
        };
        let outcome = self.group.broadcast_value(&outcome, 0)?;
        Err(Error::Other(format!("cannot save to {}: {cause}\n{outcome}", self.folder.display()).into()))
    }

    fn save_in_folder(&mut self, model: &Model, max_shard_size: u64, run: &SavedRun) -> Result<()> {
        self.replace_if_lost()?;
        self.replace(|staging| model.save_in_shards(staging, max_shard_size), Some(run))?;
        self.remove_previous_checkpoints();
        Ok(())
    }

    /// Saves the model in a new folder under `parent`. Every rank takes part, and only rank 0 learns the folder's name.
    fn rescue(&self, model: &Model, parent: &Path) -> Option<PathBuf> {
        let folder = run_on_main(&self.group, SAVING, || Ok(rescue_folder(parent)?)).ok()?;
        let Some(folder) = folder else {
            model.save(Path::new("")).ok()?;
            return Some(PathBuf::new());
        };
        model.save(folder.path()).ok()?;
        Some(folder.keep())
    }

    /// Replaces the folder's model with one that no run here has made.
    pub(crate) fn replace_model(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        self.replace(write, None)
    }

    /// A failure to write leaves any earlier model as it was, and no staging folder.
    fn replace(&self, write: impl FnOnce(&Path) -> Result<()>, run: Option<&SavedRun>) -> Result<()> {
        let staging = self.folder.join(STAGING);
        let outcome = self.stage_and_move_in(&staging, write, run);
        if outcome.is_err() && self.is_held() {
            let _ = fs_err::remove_dir_all(staging);
        }
        outcome
    }

    fn stage_and_move_in(
        &self,
        staging: &Path,
        write: impl FnOnce(&Path) -> Result<()>,
        run: Option<&SavedRun>,
    ) -> Result<()> {
        run_on_main(&self.group, SAVING, || {
            self.check_is_held()?;
            Ok(fresh_staging(&self.folder)?)
        })?;
        write(staging)?;
        run_on_main(&self.group, SAVING, || self.move_in(staging, run))?;
        Ok(())
    }

    fn move_in(&self, staging: &Path, run: Option<&SavedRun>) -> Result<()> {
        self.check_is_held()?;
        let mut record = OutputRecord::read(&self.folder)?;
        let had_weights = holds_weights(&self.folder)?;
        record.run = run.map(|run| SavedRun { stage: Stage::Saving, ..run.clone() });
        model_files::move_in(staging, &self.folder, &mut record)?;
        record.run = run.cloned();
        if run.is_none() {
            pages::remove(&self.folder, &mut record)?;
        }
        if had_weights {
            metrics::remove_previous(&self.folder, &mut record)?;
        }
        Ok(record.write(&self.folder)?)
    }

    fn check_is_held(&self) -> Result<()> {
        if self.is_held() {
            return Ok(());
        }
        let message = format!("{} was removed or moved while the model was being saved", self.folder.display());
        Err(Error::Other(message.into()))
    }
}

/// Makes an empty staging folder in the output folder.
pub(super) fn fresh_staging(output: &Path) -> std::io::Result<PathBuf> {
    let staging = output.join(STAGING);
    if staging.exists() {
        fs_err::remove_dir_all(&staging)?;
    }
    fs_err::create_dir(&staging)?;
    Ok(staging)
}
