//! `metrics.jsonl`: a line for each step.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use hasten::torch::note;
use hasten::{DeviceHandle, Step};
use serde_json::{Value, json};

pub(super) struct Metrics {
    /// Empty once a write has failed.
    file: Option<fs_err::File>,
    /// The last that was finite.
    pub(super) last_loss: f64,
}

impl Metrics {
    /// Keeps the lines up to `step`, so that the file reads as one unbroken run.
    pub(super) fn open(path: &Path, step: usize) -> std::io::Result<Self> {
        let file = fs_err::OpenOptions::new().read(true).append(true).create(true).open(path)?;
        let (mut kept, mut last_loss, mut line) = (0, f64::NAN, Vec::new());
        let mut reader = BufReader::new(&file);
        while step > 0 && reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            let is_earlier = |entry: &Value| entry["step"].as_u64().is_some_and(|number| number <= step as u64);
            let Some(entry) = serde_json::from_slice::<Value>(&line).ok().filter(is_earlier) else { break };
            last_loss = entry["loss"].as_f64().unwrap_or(last_loss);
            kept += std::mem::take(&mut line).len() as u64;
        }
        if file.metadata()?.len() > kept {
            file.set_len(kept)?;
        }
        Ok(Self { file: Some(file), last_loss })
    }

    /// One write for each line, so that a reader never sees half of one.
    pub(super) fn append(&mut self, step: &Step, peak_memory: Option<u64>, device: &DeviceHandle) {
        let mut line = json!({
            "step": step.number,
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
            });
        }
        self.last_loss = if step.loss.is_finite() { step.loss } else { self.last_loss };
        // A log that fails is no reason to lose a run.
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write_all(format!("{line}\n").as_bytes())) {
            note(format_args!("Warning: {error}. Training goes on without metrics; make room for the model."));
            self.file = None;
        }
    }

    /// Before a checkpoint, whose steps the file must not lose. A device or a pipe cannot be synced.
    pub(super) fn sync(&self) {
        let _ = self.file.as_ref().map(fs_err::File::sync_data);
    }
}
