//! What follows the last step: the model, the last scoring, the card and the report. `--resume` finishes what is left.

use std::collections::{BTreeMap, BTreeSet};

use hasten::internal::DEFAULT_MAX_SHARD_SIZE;
use hasten::{Checkpoints, Error, Result, refuse};
use hasten_models::{Hub, Model, Pretrained, hub_error};
use hasten_report::{Score, Summary};

use super::announce::say;
use super::best_step::ScoreHistory;
use super::held_out::{Evaluation, HeldOut, Scored};
use super::logger::MetricLogger;
use super::output::{Output, SavedRun, Stage};
use super::plan::TrainingPlan;
use super::report::{Report, ScoreChange, Trained};
use super::signals::{self, Signals};
use super::summary::{show_samples, summarize};
use crate::describe_with_flags;
use crate::scoring::Scores;

const PRECISION: &str = "precision";

pub(super) struct Ending<'a> {
    pub(super) plan: &'a TrainingPlan<'a>,
    pub(super) held_out: Option<&'a HeldOut<'a>>,
    /// No signal is caught until training begins.
    pub(super) signals: Signals,
    /// The held-out scores between steps, if this process has trained.
    pub(super) history: Option<ScoreHistory>,
}

impl Ending<'_> {
    /// At a resume, the earlier run with these `settings` if it has saved its model.
    pub(super) fn find_saved_run(
        &self,
        output: &Output,
        mut settings: BTreeMap<String, String>,
        checkpoints: &Checkpoints,
    ) -> Result<Option<SavedRun>> {
        let Some(saved) = output.saved_run()? else { return Ok(None) };
        let group = self.plan.accelerator.group();
        let newest = group.agree("listing the checkpoints", checkpoints.steps())?.pop();
        let newest = group.broadcast_value(&newest, 0)?;
        let may_train_again = newest.is_some() || self.plan.flags.overwrite;

        // A job may be requeued on other hardware, which chooses another precision.
        if self.plan.accelerator.settings().precision.is_none()
            && let Some(precision) = saved.settings.get(PRECISION)
        {
            settings.insert(PRECISION.to_owned(), precision.clone());
        }
        if saved.settings != settings {
            if !may_train_again {
                refuse!(
                    "{} holds a finished run and no checkpoint to go on from, and {}. Give each its earlier value, choose \
                     another --output, or pass --overwrite to train again.",
                    output.folder().display(),
                    describe_changes(&saved.settings, &settings)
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
        if let Some(name) = output.damaged_file()? {
            if !may_train_again {
                refuse!(
                    "{} is no longer as the finished run saved it, and there is no checkpoint to go on from. Put it back, \
                     choose another --output, or pass --overwrite to train again.",
                    output.folder().join(name).display()
                );
            }
            return Ok(None);
        }
        Ok(Some(saved))
    }

    /// Does what a run that has saved its model left undone. `base` has the weights that the run began with.
    pub(super) fn finish_saved_run(self, output: &mut Output, mut saved: SavedRun, base: Model) -> Result<Report> {
        let steps = self.last_step(&saved);
        say(format_args!(
            "Resuming after step {steps}: the run in {} has trained to its end",
            output.folder().display()
        ));
        if let Some(held_out) = self.held_out
            && saved.held_out != Some(held_out.digest())
        {
            let baseline = held_out.evaluate(&base)?;
            drop(base);
            let model = self.load_saved_model(output)?;
            let logger = MetricLogger::start_on_main(self.plan, output, steps, steps)?;
            return self.score_and_describe(output, &model, saved, Some(baseline), logger, Some(steps));
        }
        if saved.stage != Stage::Finished {
            saved.stage = Stage::Finished;
            self.write_pages(output, &saved);
        }
        self.plan.tracking.catch_up(self.plan, output);
        Ok(self.report(output, saved, Some(steps)))
    }

    fn last_step(&self, saved: &SavedRun) -> usize {
        saved.stopped_at.unwrap_or(self.plan.hyperparameters.steps)
    }

    fn load_saved_model(&self, output: &Output) -> Result<Model> {
        let Some(folder) = output.folder().to_str() else {
            refuse!(
                "{} cannot be opened as a model, because its name is not UTF-8. Rename it.",
                output.folder().display()
            );
        };
        let mut load_options = self.plan.load_options.clone();
        // A saved adapter has its own shape.
        load_options.lora = None;
        let trained = Pretrained::open_with(
            &Hub::from_env().map_err(hub_error)?,
            folder,
            self.plan.flags.implementation.open_options(),
        )?;
        trained.load(&self.plan.accelerator, &load_options)
    }

    pub(super) fn save_model(
        &self,
        output: &mut Output,
        model: &Model,
        saved: &SavedRun,
        logger: Option<&mut MetricLogger>,
    ) -> Result<()> {
        let max_shard_size = self.plan.flags.max_shard_size.unwrap_or(DEFAULT_MAX_SHARD_SIZE);
        output.save(model, max_shard_size, saved)?;
        if let Some(logger) = logger {
            logger.flush(output, self.last_step(saved));
        }
        Ok(())
    }

    /// Scores a model that is saved, and writes its card and its report.
    pub(super) fn score_and_describe(
        mut self,
        output: &mut Output,
        model: &Model,
        mut saved: SavedRun,
        baseline: Option<Evaluation>,
        mut logger: Option<MetricLogger>,
        resumed_from: Option<usize>,
    ) -> Result<Report> {
        let steps = self.last_step(&saved);
        // A model that cannot be scored still gets its card and its report.
        let mut scoring_error = None;
        if let Some(held_out) = self.held_out
            && let Some(before) = baseline
        {
            let after = match held_out.evaluate_until_signal(model, saved.best_step.unwrap_or(steps), &self.signals) {
                Ok(Scored::Whole(after)) => Some(after),
                Ok(Scored::CutShortBy(signal)) => return Err(stop_in_last_scoring(output, signal)),
                Err(error @ Error::Collective(_)) => return Err(saved_but_not_scored(output, &error)),
                Err(error) => {
                    scoring_error = Some(error);
                    None
                }
            };
            // Scoring can take long enough for the folder to be lost meanwhile.
            if output.replace_if_lost()? {
                self.save_model(output, model, &saved, logger.as_mut())?;
            }
            if let Some(after) = after {
                if let Some(logger) = &mut logger
                    && logger.scored_step != Some(steps)
                    && saved.best_step.is_none()
                {
                    logger.log_scores(steps, &after.scores);
                    logger.flush(output, steps);
                }
                show_samples(&before.samples, &after.samples);
                self.remark_on_scores(&saved, &after.scores);
                saved.scores = ScoreChange::between(&before.scores, &after.scores);
                saved.classes = after.scores.classes;
                saved.held_out = Some(held_out.digest());
            }
        }
        drop(logger);

        saved.stage = Stage::Finished;
        self.write_pages(output, &saved);
        if let Some(error) = scoring_error {
            return Err(saved_but_not_scored(output, &error));
        }
        if output.has_moved() {
            let message = format!(
                "the output folder was removed or moved during the run, and its name is in use again. The trained model is \
                 in {} instead.",
                output.folder().display()
            );
            return Err(Error::Other(message.into()));
        }
        Ok(self.report(output, saved, resumed_from))
    }

    /// Says whether an earlier step was better than the one that is saved, or training did only harm.
    fn remark_on_scores(&mut self, saved: &SavedRun, scores: &Scores) {
        let step = self.last_step(saved);
        let Some(history) = &mut self.history else { return };
        if saved.best_step.is_none() {
            history.add(step, scores);
            if let Some(setback) = history.setback() {
                say(format_args!(
                    "Notice: {setback}, which is the step that is saved. A new run with --keep-best saves the best one."
                ));
            }
        }
        if let Some(problem) = history.lack_of_gain() {
            say(format_args!("Warning: {problem}. Check the data, or lower --lr."));
        }
    }

    fn write_pages(&self, output: &Output, saved: &SavedRun) {
        let scores = saved.scores.iter().map(|change| Score {
            name: change.name.clone(),
            before: Some(change.before),
            after: change.after,
        });
        let mut summary = Summary {
            scores: scores.collect(),
            class_scores: saved.classes.clone(),
            has_generation_config: output.folder().join("generation_config.json").is_file(),
            ..summarize(self.plan)
        };
        if let Some(step) = saved.stopped_at {
            summary.facts.push(("Stopped early".to_owned(), format!("after step {step}")));
        }
        if let Some(step) = saved.best_step {
            summary.facts.push(("Saved step".to_owned(), format!("{step}, the best on held-out data")));
        }
        output.write_pages(&summary, saved);
    }

    fn report(&self, output: &Output, saved: SavedRun, resumed_from: Option<usize>) -> Report {
        let steps = self.last_step(&saved);
        let trained = Trained {
            output: output.folder().display().to_string(),
            loss: saved.loss.unwrap_or(f64::NAN),
            skipped_steps: saved.skipped_steps,
            seconds: saved.seconds,
            resumed_from,
            best_step: saved.best_step,
            stopped_early: saved.stopped_at.is_some(),
            pushed_to: None,
            scores: saved.scores,
            classes: saved.classes,
        };
        Report { steps, trained: Some(trained), ..self.plan.report.clone() }
    }
}

fn saved_but_not_scored(output: &Output, error: &Error) -> Error {
    let cause = describe_with_flags(error);
    Error::Other(format!("the model is saved in {}, and scoring it failed: {cause}", output.folder().display()).into())
}

fn stop_in_last_scoring(output: &Output, signal: i32) -> Error {
    output.seal_metrics();
    let message = format!(
        "stopped by {} in its last scoring; the model is saved in {}. To finish, add --resume.",
        signals::name(signal),
        output.folder().display()
    );
    Error::Interrupted { signal, message }
}

fn describe_changes(saved: &BTreeMap<String, String>, current: &BTreeMap<String, String>) -> String {
    let names: BTreeSet<_> = saved.keys().chain(current.keys()).collect();
    let mut changes = Vec::new();
    for name in names {
        let before = saved.get(name).map_or("not stated", String::as_str);
        let after = current.get(name).map_or("not stated", String::as_str);
        if before != after {
            changes.push(format!("the {name} has changed (it was {before}, and is {after})"));
        }
    }
    changes.join("; and ")
}
