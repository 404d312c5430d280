//! What rank 0 records and shows as a run goes.

use hasten::torch::note;
use hasten::{DeviceHandle, Result, Step};
use hasten_report::{Trackers, Values};
use serde_json::json;

use super::flags::TrackerKind;
use super::output::Output;
use super::progress::Progress;
use crate::scoring::Scores;

pub(super) struct Log {
    pub(super) trackers: Trackers,
    pub(super) progress: Progress,
    /// The last that was finite, before a resume.
    pub(super) earlier_loss: Option<f64>,
}

impl Log {
    pub(super) fn start(output: &Output, kinds: &[TrackerKind], step: usize, total_steps: usize) -> Result<Self> {
        let (metrics, mut trackers) = (output.start(step)?, Trackers::default());
        let earlier_loss = metrics.last("loss");
        trackers.add(metrics);
        match kinds.contains(&TrackerKind::Tensorboard).then(|| output.tensorboard(step)) {
            Some(Ok(board)) => trackers.add(board),
            Some(Err(error)) => note(format_args!("Warning: {error}. Training goes on without TensorBoard.")),
            None => {}
        }
        Ok(Self { trackers, progress: Progress::start(step, total_steps), earlier_loss })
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
        let when = if step == 0 { "before training".to_owned() } else { format!("after step {step}") };
        self.progress.note(format_args!("Held out, {when}: {scores}"));
    }
}
