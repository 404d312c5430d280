//! The loop: steps, metrics, checkpoints, and stopping at a signal.

mod saves;
mod scores;

use std::time::{Duration, Instant};

use hasten::{Checkpoints, Error, PendingSave, Result, Run, Step};
use serde::{Deserialize, Serialize};

use super::best_step::ScoreHistory;
use super::logger::MetricLogger;
use super::output::{Output, SavedRun, Stage};
use super::periodic_scoring::PeriodicScoring;
use super::plan::TrainingPlan;
use super::processes::run_on_main;
use super::profile::StepProfile;
use super::signals::Signals;
use crate::data::{Item, Items};
use crate::objectives::{Context, Phase, Prepared, StopRun};

/// The time between checkpoints, without `--save-every`.
const SAVE_INTERVAL: Duration = Duration::from_mins(15);

pub(super) struct Trainer<'a> {
    plan: &'a TrainingPlan<'a>,
    context: Context<'a>,
    output: &'a mut Output,
    checkpoints: Checkpoints,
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

impl<'a> Trainer<'a> {
    pub(super) fn new(
        plan: &'a TrainingPlan<'a>,
        context: Context<'a>,
        output: &'a mut Output,
        checkpoints: Checkpoints,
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
        if matches!(outcome, Err(Error::NotFinite { .. })) {
            self.point_to_best();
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
        // Scores are always those of the rounded model, so that any two steps can be compared.
        context.model.enable_fake_quantization(run.steps_done() + 1 >= self.plan.flags.rounding.first_step());
        let outcome = run.step(&share, |pass, items| objective.loss(context, pass, items));
        context.model.enable_fake_quantization(true);
        let mut step = outcome?;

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

    /// Prints a line above rank 0's progress bar.
    fn note(&self, message: impl std::fmt::Display) {
        if let Some(logger) = &self.logger {
            logger.progress.note(message);
        }
    }
}
