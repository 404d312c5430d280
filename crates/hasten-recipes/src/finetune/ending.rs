//! What follows the last step: the model, the last scoring, the card and the report. `--resume` finishes what is left.

use std::collections::BTreeMap;

use hasten::{Accelerator, Checkpoints, Error, Result, refuse};
use hasten_models::{Hub, LoadOptions, Model, Pretrained, hub_error};
use hasten_report::{Score, Summary};

use super::announce::say;
use super::flags::Flags;
use super::held_out::{Evaluation, HeldOut};
use super::log::Log;
use super::output::{Output, SavedRun, Stage};
use super::report::{Report, Trained};
use super::signals::{self, Signals};
use super::summary::show_samples;

const PRECISION: &str = "precision";

pub(super) struct Ending<'a> {
    pub(super) accelerator: &'a Accelerator,
    pub(super) flags: &'a Flags,
    pub(super) held_out: Option<&'a HeldOut<'a>>,
    /// Without the scores.
    pub(super) summary: Summary,
    pub(super) report: Report,
    /// None are caught until training begins.
    pub(super) signals: Signals,
}

impl Ending<'_> {
    /// At a resume, the earlier run with these `settings` if it has saved its model.
    pub(super) fn already_trained(
        &self,
        output: &Output,
        mut settings: BTreeMap<String, String>,
        checkpoints: Option<&Checkpoints>,
    ) -> Result<Option<SavedRun>> {
        let Some(checkpoints) = checkpoints.filter(|_| self.flags.resume) else { return Ok(None) };
        let Some(saved) = output.saved_run()? else { return Ok(None) };
        let group = self.accelerator.group();
        let newest = group.agree("listing the checkpoints", checkpoints.steps())?.pop();
        let newest = group.broadcast_value(&newest, 0)?;
        // A job may be requeued on other hardware, which chooses another precision.
        if self.accelerator.settings().precision.is_none()
            && let Some(precision) = saved.settings.get(PRECISION)
        {
            settings.insert(PRECISION.to_owned(), precision.clone());
        }
        if saved.settings != settings {
            if newest.is_none() && !self.flags.overwrite {
                refuse!(
                    "{} holds a finished run and no checkpoint to go on from, and {}. Give each its earlier value, choose \
                     another --output, or pass --overwrite to train again.",
                    output.folder().display(),
                    changes(&saved.settings, &settings)
                );
            }
            return Ok(None);
        }
        // Removing the newest checkpoints takes a run back, and a damaged one is written again.
        if let Some(step) = newest
            && (newest != saved.checkpoint || !checkpoints.is_whole(step, group)?)
        {
            return Ok(None);
        }
        if saved.stage == Stage::Saving {
            return Ok(None);
        }
        match output.damaged_file()? {
            Some(name) if newest.is_none() && !self.flags.overwrite => refuse!(
                "{} is no longer as the finished run saved it, and there is no checkpoint to go on from. Put it back, \
                 choose another --output, or pass --overwrite to train again.",
                output.folder().join(name).display()
            ),
            Some(_) => Ok(None),
            None => Ok(Some(saved)),
        }
    }

    /// Does what such a run has left undone. `base` has the weights that it began with.
    pub(super) fn take_up(
        self,
        output: &mut Output,
        mut saved: SavedRun,
        base: Model,
        mut load_options: LoadOptions,
    ) -> Result<Report> {
        let steps = self.report.steps;
        say(format_args!(
            "Resuming after step {steps}: the run in {} has trained to its end",
            output.folder().display()
        ));
        let Some(held_out) = self.held_out.filter(|held_out| saved.held_out != Some(held_out.data.survey.digest()))
        else {
            if saved.stage != Stage::Finished {
                saved.stage = Stage::Finished;
                self.describe(output, &saved);
            }
            return Ok(self.into_report(output, saved, Some(steps)));
        };
        let before = held_out.evaluate(&base)?;
        drop(base);
        let Some(folder) = output.folder().to_str() else {
            refuse!(
                "{} cannot be opened as a model, because its name is not UTF-8. Rename it.",
                output.folder().display()
            );
        };
        // A saved adapter has its own shape.
        load_options.lora = None;
        let trained = Pretrained::open(&Hub::from_env().map_err(hub_error)?, folder)?;
        let model = trained.load(self.accelerator, &load_options)?;
        let group = self.accelerator.group();
        let start = || Log::start(output, &self.flags.tracker, steps, steps);
        let log = group.agree("starting the log", group.is_main().then(start).transpose())?;
        self.finish(output, &model, saved, Some(before), log, Some(steps))
    }

    pub(super) fn save(
        &self,
        output: &mut Output,
        model: &Model,
        saved: &SavedRun,
        log: Option<&mut Log>,
    ) -> Result<()> {
        output.save(model, saved)?;
        if let Some(log) = log {
            log.flush(output, self.report.steps);
        }
        Ok(())
    }

    /// Scores and describes a model that is saved.
    pub(super) fn finish(
        self,
        output: &mut Output,
        model: &Model,
        mut saved: SavedRun,
        before: Option<Evaluation>,
        mut log: Option<Log>,
        resumed_from: Option<usize>,
    ) -> Result<Report> {
        let steps = self.report.steps;
        let mut scored = Ok(());
        if let Some((held_out, before)) = self.held_out.zip(before) {
            let after = match held_out.evaluate_until(model, &self.signals) {
                Err(error @ Error::Collective(_)) => return Err(unscored(output, &error)),
                Err(Error::Interrupted { signal, .. }) => return Err(stopped(output, signal)),
                after => after,
            };
            // Scoring can take long.
            if output.replace_if_lost()? {
                self.save(output, model, &saved, log.as_mut())?;
            }
            scored = after.map(|after| {
                if let Some(log) = log.as_mut().filter(|log| log.scored_step != Some(steps)) {
                    log.scores(steps, &after.scores);
                    log.flush(output, steps);
                }
                show_samples(&before.samples, &after.samples);
                let pairs = before.scores.values.into_iter().zip(after.scores.values);
                saved.scores = pairs.map(|((name, before), (_, after))| (name.to_owned(), [before, after])).collect();
                saved.held_out = Some(held_out.data.survey.digest());
            });
        }
        drop(log);
        saved.stage = Stage::Finished;
        self.describe(output, &saved);
        scored.map_err(|error| unscored(output, &error))?;
        if output.is_aside() {
            let message = format!(
                "the output folder was removed or moved during the run, and its name is in use again. The trained model is \
                 in {} instead.",
                output.folder().display()
            );
            return Err(Error::Other(message.into()));
        }
        Ok(self.into_report(output, saved, resumed_from))
    }

    fn describe(&self, output: &Output, saved: &SavedRun) {
        let score = |(name, [before, after]): &(String, [f64; 2])| Score {
            name: name.clone(),
            before: Some(*before),
            after: *after,
        };
        let summary = Summary {
            scores: saved.scores.iter().map(score).collect(),
            has_generation_config: output.folder().join("generation_config.json").is_file(),
            ..self.summary.clone()
        };
        output.describe(&summary, saved);
    }

    fn into_report(self, output: &Output, saved: SavedRun, resumed_from: Option<usize>) -> Report {
        let trained = Trained {
            output: output.folder().display().to_string(),
            loss: saved.loss.unwrap_or(f64::NAN),
            skipped_steps: saved.skipped_steps,
            seconds: saved.seconds,
            resumed_from,
            scores: saved.scores,
        };
        Report { trained: Some(trained), ..self.report }
    }
}

fn unscored(output: &Output, error: &Error) -> Error {
    Error::Other(format!("the model is saved in {}, and scoring it failed: {error}", output.folder().display()).into())
}

fn stopped(output: &Output, signal: i32) -> Error {
    output.pause();
    let message = format!(
        "stopped by {} in its last scoring; the model is saved in {}. To finish, add --resume.",
        signals::name(signal),
        output.folder().display()
    );
    Error::Interrupted { signal, message }
}

fn changes(saved: &BTreeMap<String, String>, now: &BTreeMap<String, String>) -> String {
    let names: std::collections::BTreeSet<_> = saved.keys().chain(now.keys()).collect();
    let mut changes = Vec::new();
    for name in names {
        let [before, after] = [saved, now].map(|settings| settings.get(name).map_or("not stated", String::as_str));
        if before != after {
            changes.push(format!("the {name} has changed (it was {before}, and is {after})"));
        }
    }
    changes.join("; and ")
}
