//! A run's training data and its held-out data, from the flags to open sources.

use std::path::PathBuf;

use hasten::{Result, refuse};
use hasten_hub::is_local_path;

use super::flags::Flags;
use crate::data::{FileFlag, Source, Sources};

/// Only the first records have been read.
pub(super) struct Inputs {
    pub(super) training: Sources,
    /// `None` also if a share of the training data is held out.
    pub(super) held_out: Option<Sources>,
}

impl Flags {
    pub(super) fn has_held_out(&self) -> bool {
        !self.eval_data.is_empty() || self.eval_split.is_some() || self.division.eval_fraction.is_some()
    }

    /// A folder has no revisions, so beside one `--revision` can only mean a dataset's.
    pub(super) fn give_revision_to_datasets(&mut self) -> Result<()> {
        if self.model.as_deref().is_some_and(is_local_path)
            && self.datasets.data_revision.is_none()
            && self.training_sources()?.iter().any(Source::is_on_hub)
        {
            self.datasets.data_revision = self.implementation.revision.take();
        }
        Ok(())
    }

    pub(super) fn training_sources(&self) -> Result<Vec<Source>> {
        self.datasets.sources(&self.data, self.rows.split.as_ref())
    }

    fn held_out_sources(&self) -> Result<Vec<Source>> {
        if self.eval_data.is_empty() && self.eval_split.is_some() {
            let mut sources = self.training_sources()?;
            for source in &mut sources {
                source.split.clone_from(&self.eval_split);
            }
            return Ok(sources);
        }
        self.datasets.sources(&self.eval_data, self.eval_split.as_ref())
    }

    /// Each local source's path, with the flag that names it.
    pub(super) fn local_paths(&self) -> Result<Vec<(&'static str, PathBuf)>> {
        let mut paths = Vec::new();
        for (flag, sources) in [("--data", self.training_sources()?), ("--eval-data", self.held_out_sources()?)] {
            paths.extend(sources.iter().filter_map(Source::path).map(|path| (flag, path.clone())));
        }
        Ok(paths)
    }

    pub(super) fn check_sources(&self) -> Result<()> {
        let training = self.training_sources()?;
        self.datasets.check_apply_to(training.iter().chain(&self.held_out_sources()?))?;
        let weights = self.division.data_weights.len();
        if weights > 0 && weights != training.len() {
            refuse!("--data-weights has {weights} and --data has {}. Give one weight for each source.", training.len());
        }
        if self.division.eval_fraction.is_some() && (!self.eval_data.is_empty() || self.eval_split.is_some()) {
            refuse!(
                "--eval-fraction holds out a share of --data, so it cannot go with --eval-data or --eval-split. Leave \
                 one out; eval_fraction=null overrides a config."
            );
        }
        Ok(())
    }

    pub(super) fn check_has_held_out(&self) -> Result<()> {
        let flag = if self.eval_every.is_some() {
            Some("--eval-every")
        } else if self.timing.evals_per_epoch.is_some() {
            Some("--evals-per-epoch")
        } else {
            self.best.first_given()
        };
        if let Some(flag) = flag
            && !self.has_held_out()
        {
            refuse!("{flag} needs --eval-data or other held-out data: --eval-split, or --eval-fraction.");
        }
        if self.best.are_in_use() && !self.best.keeps_best() && self.engine.settings()?.local_sgd.is_some() {
            refuse!("under --local-sgd the replicas differ when a run stops early. Leave out --keep-best=false.");
        }
        Ok(())
    }

    pub(super) fn open_inputs(&self) -> Result<Inputs> {
        let options = self.file_options();
        let columns = self.rows.columns();
        let sources = self.training_sources()?;
        let training = Sources::open(&sources, &columns, FileFlag::Data, &options)?;
        let held_out_sources = self.held_out_sources()?;
        if held_out_sources.is_empty() {
            return Ok(Inputs { training, held_out: None });
        }
        // The columns of the only source are the run's.
        let columns = if sources.len() == 1 { training.first_columns() } else { &columns };
        let held_out = Sources::open(&held_out_sources, columns, FileFlag::EvalData, &options)?;
        held_out.check_is_apart_from(&training)?;
        Ok(Inputs { training, held_out: Some(held_out) })
    }
}
