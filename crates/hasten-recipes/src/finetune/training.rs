//! The loop: steps, metrics, checkpoints, and stopping at a signal.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use hasten::{Checkpoints, Error, PendingSave, Result, Run, Step};
use hasten_data::counted;
use serde::{Deserialize, Serialize};

use super::best_step::{ScoreHistory, StepScore};
use super::held_out::{Scored, check_finite, score_until_signal};
use super::logger::MetricLogger;
use super::output::{CHECKPOINTS, Output, SavedRun, Stage};
use super::periodic_scoring::PeriodicScoring;
use super::plan::TrainingPlan;
use super::processes::run_on_main;
use super::profile::StepProfile;
use super::signals::{self, Signals};
use crate::data::{Item, Items};
use crate::describe_with_flags;
use crate::objectives::{Context, Phase, Prepared, StopRun};

/// The time between checkpoints, without `--save-every`.
const SAVE_INTERVAL: Duration = Duration::from_mins(15);

pub(super) struct Trainer<'a> {
    plan: &'a TrainingPlan<'a>,
    context: Context<'a>,
    output: &'a mut Output,
    /// `None` if the machines share no folder for checkpoints.
    checkpoints: Option<Checkpoints>,
    /// The checkpoint that is being written beside the steps.
    pending_save: Option<PendingSave>,
    scoring: Option<PeriodicScoring<'a>>,
    signals: Signals,
    /// Only rank 0 has a logger, once training has begun.
    logger: Option<MetricLogger>,
}

pub(super) struct TrainedRun {
    /// What the output folder is to record of the run. It has no scores yet.
    pub(super) record: SavedRun,
    /// Rank 0's logger, which has the last scores still to log.
    pub(super) logger: Option<MetricLogger>,
    pub(super) history: Option<ScoreHistory>,
}

/// What a rank tells the others after each step. Signals and clocks differ between ranks, which must act together.
#[derive(Deserialize, Serialize)]
struct Status {
    signal: Option<i32>,
    is_time_to_save: bool,
    is_checkpoint_written: bool,
    peak_memory: Option<u64>,
}

enum CheckpointOutcome {
    Saved(PathBuf),
    Failed(Error),
    /// The machines share no folder for checkpoints.
    NoFolder,
}

impl<'a> Trainer<'a> {
    pub(super) fn new(
        plan: &'a TrainingPlan<'a>,
        context: Context<'a>,
        output: &'a mut Output,
        checkpoints: Option<Checkpoints>,
        scoring: Option<PeriodicScoring<'a>>,
        signals: Signals,
    ) -> Self {
        Self { plan, context, output, checkpoints, pending_save: None, scoring, signals, logger: None }
    }

    /// Trains to the end, and leaves the model with the weights to save. Its last scoring is left until it has been saved.
    pub(super) fn train(mut self, run: &mut Run<Items>) -> Result<TrainedRun> {
        let clock = Instant::now();
        let profile = self.start_profiler(run)?;
        self.output.begin_training(run.steps_done())?;
        self.start_logger(run)?;

        let outcome = match self.run_steps(run, profile.as_ref()) {
            Err(error) if StopRun::is(&error) => return Err(self.save_and_fail(run, &error)),
            outcome => outcome,
        };
        // After any other error some ranks may be elsewhere, and would never answer.
        let is_alone = self.plan.accelerator.group().size() == 1;
        if is_alone || matches!(outcome, Ok(_) | Err(Error::NotFinite { .. })) {
            self.finish_pending_save()?;
        }
        let last_finite_loss = outcome?;
        let best_step = self.go_back_to_best(run)?;
        run.check_weights()?;

        let record = SavedRun {
            stage: Stage::Saved,
            settings: run.description(),
            started: self.plan.started,
            checkpoint: self.output.newest_checkpoint(),
            loss: last_finite_loss,
            best_step,
            stopped_at: (run.steps_done() < run.total_steps()).then(|| run.steps_done()),
            skipped_steps: run.steps_skipped(),
            seconds: clock.elapsed().as_secs_f64(),
            held_out: None,
            scores: Vec::new(),
            classes: None,
        };
        Ok(TrainedRun { record, logger: self.logger, history: self.scoring.map(|scoring| scoring.history) })
    }

    /// Gives the last loss that was finite.
    fn run_steps(&mut self, run: &mut Run<Items>, profile: Option<&StepProfile>) -> Result<Option<f64>> {
        if let Some(signal) = self.score_resumed_step(run)? {
            return Err(self.save_and_stop(run, signal));
        }
        self.save_if_best(run)?;
        let mut last_finite_loss = self.logger.as_ref().and_then(|logger| logger.earlier_loss);
        let mut last_save = Instant::now();
        while !self.stops_early(run)
            && let Some(batch) = run.peek_whole_batch()?
        {
            let step = match profile {
                Some(profile) if profile.step == run.steps_done() + 1 => profile.trace(|| self.step(run, batch))?,
                _ => self.step(run, batch)?,
            };
            if step.loss.is_finite() {
                last_finite_loss = Some(step.loss);
            }

            let status = self.all_gather_status(step.number, last_save)?;
            if let Some(logger) = &mut self.logger {
                logger.log_step(&step, status.peak_memory, self.plan.accelerator.device());
            }
            if status.is_checkpoint_written {
                self.finish_pending_save()?;
            }

            // After the last step there is nothing to stop: the model itself is about to be saved, and then scored.
            if step.number != run.total_steps()
                && let Some(signal) = status.signal
            {
                return Err(self.save_and_stop(run, signal));
            }
            // Scoring comes before the checkpoint, whose metrics must be whole.
            if let Some(signal) = self.score_if_due(run)? {
                return Err(self.save_and_stop(run, signal));
            }
            if self.save_if_best(run)? {
                last_save = Instant::now();
                continue;
            }

            let is_save_due = match self.plan.hyperparameters.save_every {
                Some(steps) => steps > 0 && step.number.is_multiple_of(steps),
                None => status.is_time_to_save,
            };
            if is_save_due {
                self.save_and_go_on(run)?;
                last_save = Instant::now();
            }
        }
        Ok(last_finite_loss)
    }

    /// The objective prepares the whole batch. Then come forward, backward and the optimizer's update on this rank's share.
    fn step(&mut self, run: &mut Run<Items>, batch: Vec<Item>) -> Result<Step> {
        let started = Instant::now();
        let objective = &self.plan.objective;
        let context = &self.context;
        let progress = self.plan.hyperparameters.progress_after(run.steps_done());
        let examples = batch.len();
        let Prepared { items, tokens, trained_tokens, metrics, completions } =
            objective.prepare(context, Phase::Training(progress), batch)?;

        let share = run.next_share(items);
        let mut step = run.step(&share, |pass, items| objective.loss(context, pass, items))?;

        // The engine knows only what went through it.
        step.examples = examples;
        step.tokens = tokens;
        step.count = trained_tokens;
        step.seconds = started.elapsed().as_secs_f64();
        step.metrics.extend(metrics.values());
        objective.derive_metrics(&mut step.metrics);
        if let Some(logger) = &mut self.logger {
            logger.log_completions(step.number, &completions);
        }
        Ok(step)
    }

    fn start_profiler(&self, run: &Run<Items>) -> Result<Option<StepProfile>> {
        let accelerator = &self.plan.accelerator;
        let profile = run_on_main(accelerator.group(), "starting the profiler", || {
            StepProfile::from_env(accelerator.device(), run.steps_done(), run.total_steps())
        })?;
        Ok(profile.flatten())
    }

    fn start_logger(&mut self, run: &Run<Items>) -> Result<()> {
        self.logger = MetricLogger::start_on_main(self.plan, self.output, run.steps_done(), run.total_steps())?;
        if run.steps_done() == 0
            && let Some(logger) = &mut self.logger
            && let Some(scoring) = &self.scoring
        {
            logger.log_scores(0, scoring.baseline);
        }
        Ok(())
    }

    /// The status of the whole job: any rank's signal, rank 0's clock, the slowest disk, and the highest peak of memory.
    fn all_gather_status(&self, step: usize, last_save: Instant) -> Result<Status> {
        let accelerator = &self.plan.accelerator;
        let local = Status {
            signal: self.signals.caught(),
            is_time_to_save: last_save.elapsed() >= SAVE_INTERVAL,
            is_checkpoint_written: self.pending_save.as_ref().is_none_or(PendingSave::is_written),
            peak_memory: accelerator.device().peak_memory()?,
        };
        let operation = format!("the check for a stop after step {step}");
        let by_rank = accelerator.group().all_gather_object(&operation, &local)?;
        Ok(Status {
            signal: by_rank.iter().find_map(|status| status.signal),
            is_time_to_save: by_rank[0].is_time_to_save,
            is_checkpoint_written: by_rank.iter().all(|status| status.is_checkpoint_written),
            peak_memory: by_rank.iter().filter_map(|status| status.peak_memory).max(),
        })
    }

    /// A signal does not wait for a scoring, so the step that a run resumes after may lack its scores.
    fn score_resumed_step(&mut self, run: &mut Run<Items>) -> Result<Option<i32>> {
        let step = run.steps_done();
        if step == 0 {
            return Ok(None);
        }
        let is_logged = self.logger.as_ref().is_some_and(|logger| logger.scored_step == Some(step));
        let is_in_history = self.scoring.as_ref().is_some_and(|scoring| scoring.history.has_scored(step));
        if self.plan.accelerator.group().broadcast_value(&is_logged, 0)? && is_in_history {
            return Ok(None);
        }
        self.score_if_due(run)
    }

    /// Gives the signal that cut the scoring short, if one did.
    fn score_if_due(&mut self, run: &mut Run<Items>) -> Result<Option<i32>> {
        let Some(scoring) = &mut self.scoring else { return Ok(None) };
        let step = run.steps_done();
        // The last step's weights are saved before they are scored, unless another step's may be saved instead.
        let is_due = if step == run.total_steps() {
            self.plan.flags.best.keeps_best()
        } else {
            step.is_multiple_of(self.plan.hyperparameters.eval_every)
        };
        if !is_due {
            return Ok(None);
        }
        scoring.scorer.progress = self.plan.hyperparameters.progress_after(step);
        let scores = match score_until_signal(&scoring.scorer, &self.signals) {
            Ok(Scored::Whole(scores)) => scores,
            Ok(Scored::CutShortBy(signal)) => return Ok(Some(signal)),
            // With no other rank to keep in step with, a failure costs only the scores.
            Err(error) if self.plan.accelerator.group().size() == 1 && !StopRun::is(&error) => {
                self.note(format_args!("Warning: scoring failed: {}. Training goes on.", describe_with_flags(&error)));
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        if let Err(error) = check_finite(&scores) {
            self.note(format_args!("Warning: after step {step}, {error} Training goes on."));
            return Ok(None);
        }
        scoring.history.add(step, &scores);
        // The ranks must all stop or save at the same step, whatever their rounding.
        scoring.history = self.plan.accelerator.group().broadcast_value(&scoring.history, 0)?;
        scoring.record(run, self.checkpoints.as_mut());
        if let Some(logger) = &mut self.logger
            && logger.scored_step != Some(step)
        {
            logger.log_scores(step, &scores);
            if scoring.history.scores_since_best() == 1
                && let Some(setback) = scoring.history.setback()
            {
                logger.progress.note(format_args!("Notice: {setback}"));
            }
        }
        Ok(None)
    }

    fn stops_early(&self, run: &Run<Items>) -> bool {
        let Some((scoring, patience)) = self.scoring.as_ref().zip(self.plan.flags.best.early_stopping) else {
            return false;
        };
        let misses = scoring.history.scores_since_best();
        if misses < patience || run.steps_done() == run.total_steps() {
            return false;
        }
        self.note(format_args!(
            "Stopping early, after step {} of {}: the last {} brought no gain (--early-stopping)",
            run.steps_done(),
            run.total_steps(),
            counted(misses, "held-out score")
        ));
        true
    }

    /// The best step is an ordinary checkpoint, so no resume starts from before it. Gives whether this step became it.
    fn save_if_best(&mut self, run: &mut Run<Items>) -> Result<bool> {
        let step = run.steps_done();
        let score = self.scoring.as_ref().and_then(|scoring| scoring.history.to_keep(step));
        if !self.plan.flags.best.keeps_best() || score.is_none() {
            return Ok(false);
        }
        self.finish_pending_save()?;
        self.follow_output_folder()?;
        let earlier = self.set_kept(run, score);
        let saved = self.with_checkpoints(step, |checkpoints| checkpoints.save(run));
        let is_saved = saved.is_ok();
        if !is_saved {
            self.set_kept(run, earlier);
        }
        self.report_checkpoint(step, saved)?;
        Ok(is_saved)
    }

    /// Gives the step that was kept before.
    fn set_kept(&mut self, run: &mut Run<Items>, score: Option<StepScore>) -> Option<StepScore> {
        let scoring = self.scoring.as_mut()?;
        let earlier = std::mem::replace(&mut scoring.history.kept, score);
        scoring.record(run, self.checkpoints.as_mut());
        earlier
    }

    /// With `--keep-best`, gives the model the weights of the best step, and gives that step.
    fn go_back_to_best(&self, run: &mut Run<Items>) -> Result<Option<usize>> {
        if !self.plan.flags.best.keeps_best() {
            return Ok(None);
        }
        if let Some((scoring, checkpoints)) = self.scoring.as_ref().zip(self.checkpoints.as_ref())
            && let Some(kept) = scoring.history.kept
            && checkpoints.load_weights(kept.step, run)?
        {
            self.note(format_args!("Best: {}. That is the model to be saved.", scoring.history.describe(kept)));
            return Ok(Some(kept.step));
        }
        self.note("Warning: the best step has no whole checkpoint, so the last step is saved in its place");
        Ok(None)
    }

    /// Starts a checkpoint, which is written while training goes on. That of the last step has nothing to go beside.
    fn save_and_go_on(&mut self, run: &Run<Items>) -> Result<()> {
        self.finish_pending_save()?;
        let step = run.steps_done();
        let failed_or_saved = if step == run.total_steps() {
            self.with_checkpoints(step, |checkpoints| checkpoints.save(run))
        } else {
            match self.with_checkpoints(step, |checkpoints| checkpoints.start_save(run)) {
                Ok(pending) => {
                    self.pending_save = pending;
                    return Ok(());
                }
                Err(error) => Err(error),
            }
        };
        self.report_checkpoint(step, failed_or_saved)
    }

    /// Waits for the checkpoint that is being written, if any.
    fn finish_pending_save(&mut self) -> Result<()> {
        let Some(pending) = self.pending_save.take() else { return Ok(()) };
        let step = pending.step();
        // Its files went with the folder, whose name may be another job's by now.
        if self.follow_output_folder()? {
            return Ok(());
        }
        let saved = self.checkpoints.as_mut().map(|checkpoints| checkpoints.finish_save(pending));
        self.report_checkpoint(step, saved.transpose())
    }

    /// Takes a new output folder if the run has lost its own, and says whether it has.
    fn follow_output_folder(&mut self) -> Result<bool> {
        let is_new = self.output.replace_if_lost()?;
        if is_new && self.checkpoints.is_some() {
            let folder = self.output.folder().join(CHECKPOINTS);
            self.checkpoints = Some(Checkpoints::new(folder).keep(self.plan.flags.keep_checkpoints));
            if let Some(scoring) = &mut self.scoring {
                scoring.history.kept = None;
            }
        }
        Ok(is_new)
    }

    /// A checkpoint that cannot be written is no reason to lose a run.
    fn report_checkpoint(&self, step: usize, saved: Result<Option<PathBuf>>) -> Result<()> {
        let outcome = self.outcome_of(saved)?;
        let description = outcome.describe(step);
        match outcome {
            CheckpointOutcome::Saved(_) => self.note(format_args!("Saved step {step}: {description}")),
            CheckpointOutcome::Failed(_) => self.note(format_args!("Warning: {description} Training goes on.")),
            CheckpointOutcome::NoFolder => {}
        }
        Ok(())
    }

    /// Gives the error that ends the run, which is [`Error::Interrupted`] only if the run can be resumed from here.
    fn save_and_stop(&mut self, run: &Run<Items>, signal: i32) -> Error {
        let stopped = format!("stopped by {} after step {}", signals::name(signal), run.steps_done());
        match self.save_to_stop(run) {
            Ok((ending, true)) => Error::Interrupted { signal, message: format!("{stopped}; {ending}") },
            Ok((ending, false)) => Error::Other(format!("{stopped}; {ending}").into()),
            Err(fatal) => fatal,
        }
    }

    /// Gives the error that ends a run whose objective has failed.
    fn save_and_fail(&mut self, run: &Run<Items>, cause: &Error) -> Error {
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
    fn outcome_of(&self, saved: Result<Option<PathBuf>>) -> Result<CheckpointOutcome> {
        match saved {
            Ok(Some(folder)) => {
                self.output.remove_previous_checkpoints();
                Ok(CheckpointOutcome::Saved(folder))
            }
            Ok(None) => Ok(CheckpointOutcome::NoFolder),
            Err(fatal @ (Error::Collective(_) | Error::NotFinite { .. })) => Err(fatal),
            Err(error) => Ok(CheckpointOutcome::Failed(error)),
        }
    }

    /// Makes the output folder ready for a checkpoint of this step, and calls `save`. `None` if the run has no checkpoints.
    fn with_checkpoints<T>(
        &mut self,
        step: usize,
        save: impl FnOnce(&mut Checkpoints) -> Result<T>,
    ) -> Result<Option<T>> {
        self.follow_output_folder()?;
        if let Some(logger) = &mut self.logger {
            logger.flush(self.output, step);
        }
        let Some(checkpoints) = &mut self.checkpoints else { return Ok(None) };
        save(checkpoints).map(Some)
    }

    /// Prints a line above rank 0's progress bar.
    fn note(&self, message: impl std::fmt::Display) {
        if let Some(logger) = &self.logger {
            logger.progress.note(message);
        }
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
            Self::NoFolder => "no checkpoint can be saved".to_owned(),
        }
    }
}
