//! The checkpoints in the output folder: this run's, and those of a run that `--overwrite` has set aside.

use hasten::internal::{format_bytes, set_aside};
use hasten::torch::note;
use hasten::{Checkpoints, Result};

use super::lock::free_space;
use super::{CHECKPOINTS, Output, PREVIOUS_CHECKPOINTS};
use crate::describe_with_flags;

impl Output {
    /// The run's checkpoints. It warns if the disk has too little room for them.
    pub(in crate::finetune) fn checkpoints(
        &self,
        keep: usize,
        keeps_best: bool,
        bytes_each: u64,
    ) -> Result<Checkpoints> {
        let checkpoints = Checkpoints::new(self.folder.join(CHECKPOINTS)).keep(keep);
        // A new checkpoint is whole before an old one goes.
        let most_at_once = (keep as u64).saturating_add(1 + u64::from(keeps_best));
        let to_come = most_at_once.saturating_sub(checkpoints.steps()?.len() as u64).max(1);
        let needed = bytes_each.saturating_mul(to_come);
        if let Some(free) = self.handle.as_ref().and_then(free_space)
            && free < needed
        {
            note(format_args!(
                "Warning: checkpoints may need {} in {}, and {} are free. Make room, or lower --keep-checkpoints.",
                format_bytes(needed),
                self.folder.display(),
                format_bytes(free)
            ));
        }
        Ok(checkpoints)
    }

    /// The step of the newest checkpoint, if one can be found.
    pub(in crate::finetune) fn newest_checkpoint(&self) -> Option<usize> {
        Checkpoints::new(self.folder.join(CHECKPOINTS)).steps().ok()?.pop()
    }

    /// The old checkpoints stay inside their folder, because it may be a link to another disk.
    pub(super) fn set_checkpoints_aside(&self) -> Result<()> {
        let checkpoints = Checkpoints::new(self.folder.join(CHECKPOINTS));
        if checkpoints.steps()?.is_empty() {
            return Ok(());
        }
        self.remove_previous_checkpoints();
        let previous = self.folder.join(PREVIOUS_CHECKPOINTS);
        if previous.is_symlink() || previous.is_file() {
            set_aside(&previous)?;
        }
        checkpoints.move_to(&previous)
    }

    /// Removes the checkpoints that were set aside, once this run has saved something of its own.
    pub(in crate::finetune) fn remove_previous_checkpoints(&self) {
        let previous = self.folder.join(PREVIOUS_CHECKPOINTS);
        if !self.group.is_main() || previous.is_symlink() {
            return;
        }
        if let Err(error) = Checkpoints::new(&previous).remove_all() {
            note(format_args!("Warning: an old checkpoint is left: {}", describe_with_flags(&error)));
        }
        // The folder stays if the user has files there.
        let _ = fs_err::remove_dir(previous);
    }
}
