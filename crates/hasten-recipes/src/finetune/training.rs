//! The loop: steps, metrics, checkpoints, and stopping at a signal.

use std::time::{Duration, Instant};

use hasten::{Accelerator, Checkpoints, Error, Result, Run};
use hasten_models::{Example, Model};

use super::metrics::Metrics;
use super::output::Output;
use super::progress::Progress;
use super::signals::{self, Signals};

const SAVE_INTERVAL: Duration = Duration::from_mins(15);

pub(super) struct Training<'a> {
    pub(super) accelerator: &'a Accelerator,
    pub(super) model: &'a Model,
    pub(super) output: &'a Output,
    /// `None` if the machines share no folder for them.
    pub(super) checkpoints: Option<Checkpoints>,
    pub(super) save_every: Option<usize>,
    pub(super) signals: Signals,
}

impl Training<'_> {
    /// Returns the last loss that was finite.
    pub(super) fn train(mut self, run: &mut Run<Vec<Example>>) -> Result<f64> {
        let (world, device) = (self.accelerator.group(), self.accelerator.device());
        let start = || Ok((self.output.start(run.steps_done())?, Progress::start(run.steps_done(), run.total_steps())));
        let mut log: Option<(Metrics, Progress)> =
            world.agree("starting the log", world.is_main().then(start).transpose())?;
        let (mut loss, mut last_save) =
            (log.as_ref().map_or(f64::NAN, |(metrics, _)| metrics.last_loss), Instant::now());
        while let Some(batch) = run.next_batch()? {
            let step = run.step(&batch, |pass, examples| self.model.loss(pass, examples))?;
            loss = if step.loss.is_finite() { step.loss } else { loss };

            // A signal and the clock reach the processes at different moments, and they must act together.
            let own = (self.signals.caught(), last_save.elapsed() >= SAVE_INTERVAL, device.peak_memory()?);
            let all = world.exchange(&format!("the check for a stop after step {}", step.number), &own)?;
            if let Some((metrics, progress)) = &mut log {
                metrics.append(&step, all.iter().filter_map(|(_, _, peak)| *peak).max(), device);
                progress.advance(&step);
            }
            // After the last step, the model itself is about to be saved.
            let signal = all.iter().find_map(|(signal, ..)| *signal).filter(|_| step.number < run.total_steps());
            let is_due = self.save_every.map_or(all[0].1, |steps| steps > 0 && step.number.is_multiple_of(steps));
            if is_due || signal.is_some() {
                self.save(run, signal, log.as_ref())?;
                last_save = Instant::now();
            }
        }
        run.check_weights()?;
        Ok(loss)
    }

    /// A checkpoint that cannot be written is no reason to lose a run.
    fn save(&mut self, run: &Run<Vec<Example>>, signal: Option<i32>, log: Option<&(Metrics, Progress)>) -> Result<()> {
        if let Some((metrics, _)) = log {
            metrics.sync();
        }
        let (step, saved) = (run.steps_done(), self.checkpoints.as_mut().map(|checkpoints| checkpoints.save(run)));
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
                let resumable =
                    || Error::Interrupted { signal, message: format!("{message}. To go on, add --resume.") };
                return Err(if is_saved { resumable() } else { Error::Other(message.into()) });
            }
            (None, Some((_, progress))) if is_saved => progress.note(format_args!("Saved step {step}: {words}")),
            (None, Some((_, progress))) => progress.note(format_args!("Warning: {words} Training goes on.")),
            (None, None) => {}
        }
        Ok(())
    }
}
