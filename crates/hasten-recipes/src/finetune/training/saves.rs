//! The loop's checkpoints: beside the steps, at a signal, and after a failure.

use std::path::PathBuf;

use hasten::{Checkpoints, Error, Result, Run};

use super::Trainer;
use crate::data::Items;
use crate::describe_with_flags;
use crate::finetune::output::CHECKPOINTS;
use crate::finetune::signals;

enum CheckpointOutcome {
    Saved(PathBuf),
    Failed(Error),
}

impl Trainer<'_> {
    /// Starts a checkpoint, which is written while training goes on. That of the last step has nothing to go beside.
    pub(super) fn save_and_go_on(&mut self, run: &Run<Items>) -> Result<()> {
        self.finish_pending_save()?;
        let step = run.steps_done();
        let failed_or_saved = if step == run.total_steps() {
            self.with_checkpoints(step, |checkpoints| checkpoints.save(run))
        } else {
            match self.with_checkpoints(step, |checkpoints| checkpoints.start_save(run)) {
                Ok(pending) => {
                    self.pending_save = Some(pending);
                    return Ok(());
                }
                Err(error) => Err(error),
            }
        };
        self.report_checkpoint(step, failed_or_saved)
    }

    /// Waits for the checkpoint that is being written, if any.
    pub(super) fn finish_pending_save(&mut self) -> Result<()> {
        let Some(pending) = self.pending_save.take() else { return Ok(()) };
        let step = pending.step();
        // Its files went with the folder, whose name may be another job's by now.
        if self.follow_output_folder()? {
            return Ok(());
        }
        let saved = self.checkpoints.finish_save(pending);
        self.report_checkpoint(step, saved)
    }

    /// Takes a new output folder if the run has lost its own, and says whether it has.
    pub(super) fn follow_output_folder(&mut self) -> Result<bool> {
        let is_new = self.output.replace_if_lost()?;
        if is_new {
            let folder = self.output.folder().join(CHECKPOINTS);
            self.checkpoints = Checkpoints::new(folder).keep(self.plan.flags.keep_checkpoints);
            if let Some(scoring) = &mut self.scoring {
                scoring.history.kept = None;
            }
        }
        Ok(is_new)
    }

    /// A checkpoint that cannot be written is no reason to lose a run.
    pub(super) fn report_checkpoint(&self, step: usize, saved: Result<PathBuf>) -> Result<()> {
        let outcome = self.outcome_of(saved)?;
        let description = outcome.describe(step);
        match outcome {
            CheckpointOutcome::Saved(_) => self.note(format_args!("Saved step {step}: {description}")),
            CheckpointOutcome::Failed(_) => self.note(format_args!("Warning: {description} Training goes on.")),
        }
        Ok(())
    }

    /// Gives the error that ends the run, which is [`Error::Interrupted`] only if the run can be resumed from here.
    pub(super) fn save_and_stop(&mut self, run: &Run<Items>, signal: i32) -> Error {
        let stopped = format!("stopped by {} after step {}", signals::name(signal), run.steps_done());
        match self.save_to_stop(run) {
            Ok((ending, true)) => Error::Interrupted { signal, message: format!("{stopped}; {ending}") },
            Ok((ending, false)) => Error::Other(format!("{stopped}; {ending}").into()),
            Err(fatal) => fatal,
        }
    }

    /// Gives the error that ends a run whose objective has failed.
    pub(super) fn save_and_fail(&mut self, run: &Run<Items>, cause: &Error) -> Error {
        match self.save_to_stop(run) {
            Ok((ending, _)) => {
                Error::Other(format!("{cause}\nThe run stopped after step {}; {ending}", run.steps_done()).into())
            }
            Err(fatal) => Error::Other(format!("{cause}\nNo checkpoint could be saved: {fatal}").into()),
        }
    }

    /// Gives what became of the last checkpoint in words, and whether the run can be resumed from it.
    fn save_to_stop(&mut self, run: &Run<Items>) -> Result<(String, bool)> {
        let step = run.steps_done();
        self.finish_pending_save()?;
        let saved = self.with_checkpoints(step, |checkpoints| checkpoints.save(run));
        let outcome = self.outcome_of(saved)?;
        self.output.seal_metrics();

        let description = outcome.describe(step);
        if !matches!(outcome, CheckpointOutcome::Saved(_)) {
            return Ok((description, false));
        }
        let remedy = if self.output.has_moved() {
            format!("pass --output {} --resume", self.output.folder().display())
        } else {
            "add --resume".to_owned()
        };
        Ok((format!("{description}. To go on, {remedy}."), true))
    }

    /// Fails only if training could not go on either.
    fn outcome_of(&self, saved: Result<PathBuf>) -> Result<CheckpointOutcome> {
        match saved {
            Ok(folder) => {
                self.output.remove_previous_checkpoints();
                Ok(CheckpointOutcome::Saved(folder))
            }
            Err(fatal @ (Error::Collective(_) | Error::NotFinite { .. })) => Err(fatal),
            Err(error) => Ok(CheckpointOutcome::Failed(error)),
        }
    }

    /// Makes the output folder ready for a checkpoint of this step, and calls `save`.
    pub(super) fn with_checkpoints<T>(
        &mut self,
        step: usize,
        save: impl FnOnce(&mut Checkpoints) -> Result<T>,
    ) -> Result<T> {
        self.follow_output_folder()?;
        if let Some(logger) = &mut self.logger {
            logger.flush(self.output, step);
        }
        save(&mut self.checkpoints)
    }
}

impl CheckpointOutcome {
    fn describe(&self, step: usize) -> String {
        match self {
            Self::Saved(folder) => format!("the checkpoint is in {}", folder.display()),
            Self::Failed(error) => format!(
                "the checkpoint of step {step} could not be saved: {}. Any earlier one is kept.",
                describe_with_flags(error)
            ),
        }
    }
}
