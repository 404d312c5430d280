//! The output folder: checked before training, and changed only when there is something whole to put in it.

mod checkpoints;
mod completions;
mod lock;
mod metrics;
mod model_files;
mod not_data;
mod overwrite;
mod pages;
mod record;
mod saving;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hasten::torch::note;
use hasten::{Error, Group, Result};
use hasten_report::Summary;

use self::model_files::holds_weights;
pub(crate) use self::not_data::output_filter;
pub(crate) use self::overwrite::OverwritePolicy;
pub(super) use self::overwrite::check_is_no_step_back;
use self::record::OutputRecord;
pub(super) use self::record::{SavedRun, Stage};
use super::processes::run_on_main;

pub(crate) const CHECKPOINTS: &str = "checkpoints";
const PREVIOUS_CHECKPOINTS: &str = "checkpoints/previous";
const TENSORBOARD: &str = "tensorboard";

/// A folder that this run has to itself. Only rank 0 changes it.
pub(crate) struct Output {
    /// The folder that the user named.
    named: PathBuf,
    /// Where the run saves: the named folder, unless that was lost during the run.
    folder: PathBuf,
    group: Group,
    /// The open folder, by which rank 0 holds the lock.
    handle: Option<fs_err::File>,
    /// Rank 0's open metrics file, which can still be read when it has been removed.
    metrics: Option<fs_err::File>,
}

impl Output {
    /// Makes the folder, locks it, and proves that it takes files and has room for `bytes`.
    pub(crate) fn claim(folder: &Path, policy: OverwritePolicy, bytes: u64, group: &Group) -> Result<Self> {
        let handle = run_on_main(group, "claiming the output folder", || lock::claim(folder, policy, bytes))?;
        Ok(Self { named: folder.to_owned(), folder: folder.to_owned(), group: group.clone(), handle, metrics: None })
    }

    /// Where the run saves now.
    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether the run saves elsewhere than in the folder that the user named.
    pub(super) fn has_moved(&self) -> bool {
        self.folder != self.named
    }

    /// The run that made the folder's model, if the model is still there.
    pub(super) fn saved_run(&self) -> Result<Option<SavedRun>> {
        let run = run_on_main(&self.group, "reading the output folder's record", || {
            if !holds_weights(&self.folder)? {
                return Ok(None);
            }
            Ok(OutputRecord::read(&self.folder)?.run)
        })?;
        self.group.broadcast_value(&run.flatten(), 0)
    }

    /// The name of a file of the saved model which is no longer as its run wrote it.
    pub(super) fn damaged_file(&self) -> Result<Option<String>> {
        let name = run_on_main(&self.group, "checking the saved model", || {
            let record = OutputRecord::read(&self.folder)?;
            Ok(model_files::first_damaged(&self.folder, &record))
        })?;
        self.group.broadcast_value(&name.flatten(), 0)
    }

    /// Prepares for training after `step`. At step 0, an earlier run's metrics and checkpoints are set aside.
    pub(super) fn begin_training(&self, step: usize) -> Result<()> {
        run_on_main(&self.group, "preparing the output folder", || {
            let mut record = OutputRecord::read(&self.folder)?;
            record.run = None;
            if step == 0 {
                metrics::rotate(&self.folder, &mut record)?;
                self.set_checkpoints_aside()?;
            }
            Ok(record.write(&self.folder)?)
        })?;
        Ok(())
    }

    /// Records the metrics as they are, for a run that stops at a signal.
    pub(super) fn seal_metrics(&self) {
        self.update_record(|record| metrics::seal(&self.folder, record));
    }

    /// Writes the report and the model card, and records how far the run has come.
    pub(super) fn write_pages(&self, summary: &Summary, run: &SavedRun) {
        self.update_record(|record| {
            pages::write(&self.folder, summary, record)?;
            record.run = Some(run.clone());
            metrics::seal(&self.folder, record)
        });
    }

    /// The weights are safe by the time of such an update, so a failure is only a warning.
    fn update_record(&self, change: impl FnOnce(&mut OutputRecord) -> std::io::Result<()>) {
        if self.is_held()
            && let Err(error) = OutputRecord::update(&self.folder, change)
        {
            note(format_args!("Warning: {error}"));
        }
    }
}

/// When the run began that trained the folder's model to its end.
pub(super) fn start_of_saved_run(folder: &Path) -> Option<SystemTime> {
    Some(OutputRecord::read(folder).ok()?.run?.started)
}

fn unwritable(folder: &Path, error: &std::io::Error) -> Error {
    Error::refused(format!("cannot write to {}: {error}. Choose another --output.", folder.display()))
}
