//! The loop: steps, metrics, checkpoints, and stopping at a signal.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use hasten::{Accelerator, Checkpoints, Error, Result, Run};
use hasten_models::Model;

use super::flags::Flags;
use super::held_out::{Scored, check_finite, score_until};
use super::log::Log;
use super::output::{CHECKPOINTS, Output};
use super::profile::StepProfile;
use super::signals::{self, Signals};
use crate::data::Examples;
use crate::scoring::{Scorer, Scores};

const SAVE_INTERVAL: Duration = Duration::from_mins(15);

pub(super) struct Training<'a> {
    pub(super) accelerator: &'a Accelerator,
    pub(super) model: &'a Model,
    pub(super) output: &'a mut Output,
    /// `None` if the machines share no folder for them.
    pub(super) checkpoints: Option<Checkpoints>,
    pub(super) flags: &'a Flags,
    /// With the steps between scorings, and the scores before training.
    pub(super) held_out: Option<(&'a Scorer<'a>, usize, &'a Scores)>,
    pub(super) signals: Signals,
}

impl Training<'_> {
    /// Returns the last loss that was finite, and rank 0's log. The last scoring is left until the model is safe.
    pub(super) fn train(mut self, run: &mut Run<Examples>) -> Result<(f64, Option<Log>)> {
        let (world, device) = (self.accelerator.group(), self.accelerator.device());
        let profile =
            if world.is_main() { StepProfile::from_env(device, run.steps_done(), run.total_steps()) } else { Ok(None) };
        let profile = world.agree("starting the profiler", profile)?;
        self.output.begin_training(run.steps_done())?;
        let start = || Log::start(self.output, &self.flags.tracker, run.steps_done(), run.total_steps());
        let mut log = world.agree("starting the log", world.is_main().then(start).transpose())?;
        if let Some((log, (_, _, before))) = log.as_mut().zip(self.held_out).filter(|_| run.steps_done() == 0) {
            log.scores(0, before);
        }
        self.score_if_owed(run, log.as_mut())?;
        let mut loss = log.as_ref().and_then(|log| log.earlier_loss).unwrap_or(f64::NAN);
        let mut last_save = Instant::now();
        while let Some(batch) = run.next_batch()? {
            let number = run.steps_done() + 1;
            let mut run_step = || run.step(&batch, |pass, examples| self.model.loss(pass, examples));
            let step = match &profile {
                Some(profile) if profile.step == number => profile.trace(run_step)?,
                _ => run_step()?,
            };
            loss = if step.loss.is_finite() { step.loss } else { loss };

            // A signal and the clock reach the processes at different moments, and they must act together.
            let own = (self.signals.caught(), last_save.elapsed() >= SAVE_INTERVAL, device.peak_memory()?);
            let all = world.all_gather_object(&format!("the check for a stop after step {}", step.number), &own)?;
            if let Some(log) = &mut log {
                log.step(&step, all.iter().filter_map(|(_, _, peak)| *peak).max(), device);
            }
            // After the last step, the model itself is about to be saved.
            let is_last = step.number == run.total_steps();
            let mut signal = all.iter().find_map(|(signal, ..)| *signal).filter(|_| !is_last);
            // Scoring comes before the checkpoint, whose metrics must be whole.
            if !is_last && signal.is_none() {
                signal = self.score(step.number, log.as_mut())?;
            }
            let is_due = self.flags.save_every.map_or(all[0].1, |steps| steps > 0 && step.number.is_multiple_of(steps));
            if is_due || signal.is_some() {
                self.save(run, signal, log.as_mut())?;
                last_save = Instant::now();
            }
        }
        run.check_weights()?;
        Ok((loss, log))
    }

    /// A signal does not wait for a scoring, so the checkpoint's step may lack its scores.
    fn score_if_owed(&mut self, run: &Run<Examples>, mut log: Option<&mut Log>) -> Result<()> {
        let step = run.steps_done();
        let is_scored = log.as_ref().is_some_and(|log| log.scored_step == Some(step));
        if step == 0 || step == run.total_steps() || self.accelerator.group().broadcast_value(&is_scored, 0)? {
            return Ok(());
        }
        match self.score(step, log.as_deref_mut())? {
            Some(signal) => self.save(run, Some(signal), log),
            None => Ok(()),
        }
    }

    /// Scores if it is time to, and gives any signal that cut that short. Alone, a failure only costs the scores.
    fn score(&self, step: usize, log: Option<&mut Log>) -> Result<Option<i32>> {
        let Some((scorer, ..)) = self.held_out.filter(|(_, steps, _)| step.is_multiple_of(*steps)) else {
            return Ok(None);
        };
        match (score_until(scorer, &self.signals), log) {
            (Ok(Scored::CutShortBy(signal)), _) => return Ok(Some(signal)),
            (Ok(Scored::Whole(latest)), Some(log)) => match check_finite(&latest) {
                Ok(()) => log.scores(step, &latest),
                Err(error) => log.progress.note(format_args!("Warning: after step {step}, {error} Training goes on.")),
            },
            (Err(error), Some(log)) if self.accelerator.group().size() == 1 => {
                log.progress.note(format_args!("Warning: scoring failed: {error}. Training goes on."));
            }
            (outcome, _) => drop(outcome?),
        }
        Ok(None)
    }

    /// A checkpoint that cannot be written is no reason to lose a run.
    fn save(&mut self, run: &Run<Examples>, signal: Option<i32>, mut log: Option<&mut Log>) -> Result<()> {
        let step = run.steps_done();
        let saved = self.save_checkpoint(run, log.as_deref_mut()).transpose();
        let (is_saved, words) = match saved {
            Some(Err(error @ (Error::Collective(_) | Error::NotFinite { .. }))) => return Err(error),
            Some(Err(error)) => {
                (false, format!("the checkpoint of step {step} could not be saved: {error}. Any earlier one is kept."))
            }
            Some(Ok(folder)) => (true, format!("the checkpoint is in {}", folder.display())),
            None if signal.is_none() => return Ok(()),
            None => (false, "no checkpoint can be saved".to_owned()),
        };
        if is_saved {
            self.output.forget_previous_checkpoints();
        }
        match (signal, log) {
            (Some(signal), _) => {
                let message = format!("stopped by {} after step {step}; {words}", signals::name(signal));
                let remedy = if self.output.is_aside() {
                    format!("pass --output {} --resume", self.output.folder().display())
                } else {
                    "add --resume".to_owned()
                };
                self.output.pause();
                let resumable = || Error::Interrupted { signal, message: format!("{message}. To go on, {remedy}.") };
                return Err(if is_saved { resumable() } else { Error::Other(message.into()) });
            }
            (None, Some(Log { progress, .. })) if is_saved => progress.note(format_args!("Saved step {step}: {words}")),
            (None, Some(Log { progress, .. })) => progress.note(format_args!("Warning: {words} Training goes on.")),
            (None, None) => {}
        }
        Ok(())
    }

    /// Gives its folder, or `None` if the run has no checkpoints.
    fn save_checkpoint(&mut self, run: &Run<Examples>, log: Option<&mut Log>) -> Result<Option<PathBuf>> {
        if self.output.replace_if_lost()? && self.checkpoints.is_some() {
            let folder = self.output.folder().join(CHECKPOINTS);
            self.checkpoints = Some(Checkpoints::new(folder).keep(self.flags.keep_checkpoints));
        }
        if let Some(log) = log {
            log.flush(self.output, run.steps_done());
        }
        self.checkpoints.as_mut().map(|checkpoints| checkpoints.save(run)).transpose()
    }
}
