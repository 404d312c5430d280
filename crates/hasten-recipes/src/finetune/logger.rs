//! What rank 0 records and shows as a run goes.

use hasten::torch::note;
use hasten::{DeviceHandle, Result, Step};
use hasten_report::{JsonLines, Trackers, Values};
use serde_json::json;

use super::flags::TrackerKind;
use super::output::Output;
use super::progress::Progress;
use crate::scoring::Scores;

pub(super) struct Log {
    trackers: Trackers,
    pub(super) progress: Progress,
    /// The last that was finite, before a resume.
    pub(super) earlier_loss: Option<f64>,
    /// The last step whose scores are in the metrics.
    pub(super) scored_step: Option<usize>,
    has_tensorboard: bool,
}

impl Log {
    /// Takes up the metrics after `step`.
    pub(super) fn start(output: &mut Output, kinds: &[TrackerKind], step: usize, total_steps: usize) -> Result<Self> {
        let metrics = output.open_metrics(step)?;
        let has_tensorboard = kinds.contains(&TrackerKind::Tensorboard);
        Ok(Self {
            earlier_loss: metrics.last("loss"),
            scored_step: metrics.last_step("eval_examples"),
            trackers: trackers(metrics, output, has_tensorboard, step),
            progress: Progress::start(step, total_steps),
            has_tensorboard,
        })
    }

    /// Makes all up to `step` survive a crash, and the loss of the file or the folder that it was logged in.
    pub(super) fn flush(&mut self, output: &mut Output, step: usize) {
        let mut restore = || -> Result<()> {
            if output.restore_metrics()? {
                self.trackers = trackers(output.open_metrics(step)?, output, self.has_tensorboard, step);
            }
            Ok(())
        };
        if let Err(error) = restore() {
            self.progress.note(format_args!("Warning: the metrics are lost: {error}"));
        }
        self.trackers.flush();
    }

    pub(super) fn step(&mut self, step: &Step, peak_memory: Option<u64>, device: &DeviceHandle) {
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
        if let Some(scale) = step.loss_scale {
            (line["loss_scale"], line["skipped"]) = (scale.into(), step.skipped.into());
        }
        if let Some(counts) = device.simulation_counts() {
            line["simulated"] = json!({
                "calls": counts.calls, "shapes": counts.shapes, "waits": counts.waits, "peak_memory": counts.peak_memory,
                "blocking_uploads": counts.blocking_uploads,
            });
        }
        line.as_object().into_iter().for_each(|values| self.trackers.log(step.number, values));
        self.progress.advance(step);
    }

    pub(super) fn scores(&mut self, step: usize, scores: &Scores) {
        let values = scores.values.iter().map(|(name, value)| (format!("eval_{name}"), json!(value)));
        self.trackers
            .log(step, &values.chain([("eval_examples".to_owned(), scores.examples.into())]).collect::<Values>());
        self.scored_step = Some(step);
        let when = if step == 0 { "before training".to_owned() } else { format!("after step {step}") };
        self.progress.note(format_args!("Held out, {when}: {scores}"));
    }
}

fn trackers(metrics: JsonLines, output: &Output, has_tensorboard: bool, step: usize) -> Trackers {
    let mut trackers = Trackers::default();
    trackers.add(metrics);
    if has_tensorboard {
        match output.tensorboard(step) {
            Ok(board) => trackers.add(board),
            Err(error) => note(format_args!("Warning: {error}. Training goes on without TensorBoard.")),
        }
    }
    trackers
}
