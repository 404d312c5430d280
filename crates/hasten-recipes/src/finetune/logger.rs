//! What rank 0 records and shows as a run goes.

use std::rc::Rc;

use hasten::torch::note;
use hasten::{DeviceHandle, Result, Step};
use hasten_report::{JsonLines, Trackers, Values};
use serde_json::json;

use super::output::Output;
use super::plan::TrainingPlan;
use super::processes::run_on_main;
use super::progress::ProgressDisplay;
use super::tracker_flags::TrackerKind;
use super::tracking::Tracking;
use crate::describe_with_flags;
use crate::scoring::Scores;

pub(super) struct MetricLogger {
    trackers: Trackers,
    /// Where sample completions go. It is empty for an objective that makes none.
    completions: Trackers,
    pub(super) progress: ProgressDisplay,
    /// The last finite loss before a resume.
    pub(super) earlier_loss: Option<f64>,
    /// The last step whose scores are in the metrics.
    pub(super) scored_step: Option<usize>,
    has_tensorboard: bool,
    /// MLflow and W&B, which follow the metrics' file on threads of their own.
    tracking: Rc<Tracking>,
}

impl MetricLogger {
    /// Continues the metrics after `step`. Every rank calls this, and only rank 0 gets a logger.
    pub(super) fn start_on_main(
        plan: &TrainingPlan,
        output: &mut Output,
        step: usize,
        total_steps: usize,
    ) -> Result<Option<Self>> {
        run_on_main(plan.accelerator.group(), "starting the log", || {
            let metrics = output.open_metrics(step)?;
            let has_tensorboard = plan.flags.trackers.has(TrackerKind::Tensorboard);
            plan.tracking.start(plan, output, step);
            Ok(Self {
                earlier_loss: metrics.last("loss"),
                scored_step: metrics.last_step("eval_examples"),
                trackers: open_trackers(metrics, output, has_tensorboard, step),
                completions: open_completions(plan, output, step),
                progress: ProgressDisplay::start(step, total_steps),
                has_tensorboard,
                tracking: Rc::clone(&plan.tracking),
            })
        })
    }

    /// Makes all up to `step` survive a crash, and the loss of the file or the folder that it was logged in.
    pub(super) fn flush(&mut self, output: &mut Output, step: usize) {
        if let Err(error) = self.reopen_if_lost(output, step) {
            self.progress.note(format_args!("Warning: the metrics are lost: {}", describe_with_flags(&error)));
        }
        self.trackers.flush();
        self.completions.flush();
    }

    fn reopen_if_lost(&mut self, output: &mut Output, step: usize) -> Result<()> {
        if output.restore_metrics()? {
            self.trackers = open_trackers(output.open_metrics(step)?, output, self.has_tensorboard, step);
            self.tracking.follow_restored(output, step)?;
        }
        Ok(())
    }

    pub(super) fn log_step(&mut self, step: &Step, peak_memory: Option<u64>, device: &DeviceHandle) {
        let mut line = json!({
            "loss": step.loss,
            "grad_norm": step.grad_norm,
            "lr": step.lr,
            "examples": step.examples,
            "tokens": step.tokens,
            "trained_tokens": step.count,
            "seconds": step.seconds,
            "micro_batches": step.micro_batches,
            "peak_memory": peak_memory,
        });
        for (name, value) in &step.metrics {
            line[name] = json!(value);
        }
        if let Some(scale) = step.loss_scale {
            line["loss_scale"] = scale.into();
            line["skipped"] = step.skipped.into();
        }
        if let Some(counts) = device.simulation_counts() {
            line["simulated"] = json!({
                "calls": counts.calls,
                "shapes": counts.shapes,
                "waits": counts.waits,
                "peak_memory": counts.peak_memory,
                "bytes": counts.bytes,
                "blocking_uploads": counts.blocking_uploads,
            });
        }
        if let Some(values) = line.as_object() {
            self.trackers.log(step.number, values);
        }
        self.progress.advance(step);
        for message in self.tracking.take_messages() {
            self.progress.note(message);
        }
    }

    pub(super) fn log_completions(&mut self, step: usize, completions: &[Values]) {
        for completion in completions {
            self.completions.log(step, completion);
        }
    }

    pub(super) fn log_scores(&mut self, step: usize, scores: &Scores) {
        let mut values = Values::new();
        for (name, value) in &scores.values {
            values.insert(format!("eval_{name}"), json!(value));
        }
        values.insert("eval_examples".to_owned(), scores.examples.into());
        self.trackers.log(step, &values);
        self.scored_step = Some(step);

        let when = if step == 0 { "before training".to_owned() } else { format!("after step {step}") };
        self.progress.note(format_args!("Held out, {when}: {scores}"));
    }
}

fn open_trackers(metrics: JsonLines, output: &Output, has_tensorboard: bool, step: usize) -> Trackers {
    let mut trackers = Trackers::default();
    trackers.add(metrics);
    if has_tensorboard {
        match output.open_tensorboard(step) {
            Ok(board) => trackers.add(board),
            Err(error) => note(format_args!("Warning: {error}. Training goes on without TensorBoard.")),
        }
    }
    trackers
}

fn open_completions(plan: &TrainingPlan, output: &Output, step: usize) -> Trackers {
    let mut trackers = Trackers::default();
    if plan.objective.needs().completions.is_none() {
        return trackers;
    }
    match output.open_completions(step) {
        Ok((lines, path)) => {
            note(format_args!("Completions: samples are kept outside the output folder, in {}", path.display()));
            trackers.add(lines);
        }
        Err(error) => note(format_args!("Warning: {error}. Training goes on without keeping completions.")),
    }
    trackers
}
