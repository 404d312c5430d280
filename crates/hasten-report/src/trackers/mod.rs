//! Where a run's numbers go while it trains.

mod events;
mod http;
mod json_lines;
mod mlflow;
mod rows;
mod tensorboard;
mod upload;
mod wandb;

use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use json_lines::JsonLines;
pub use mlflow::Mlflow;
pub use tensorboard::TensorBoard;
pub use upload::{RunStatus, TrackedRun, Uploads};
pub use wandb::Wandb;

/// What a step or an evaluation measured, by name. An evaluation's names start with `eval_`.
pub type Values = serde_json::Map<String, serde_json::Value>;

/// Records a run's values somewhere.
pub trait Tracker {
    /// What a warning calls it.
    fn name(&self) -> &str;

    /// Records the values. A step comes twice if it is followed by an evaluation.
    fn log(&mut self, step: usize, values: &Values) -> io::Result<()>;

    /// Makes what was logged survive a crash. Call it before a checkpoint and at the end.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// All the trackers of a run. One that fails or panics is dropped with a warning: a log is no reason to lose a run.
#[derive(Default)]
pub struct Trackers(Vec<Box<dyn Tracker>>);

impl Trackers {
    /// The tracker gets everything that is logged from now on.
    pub fn add(&mut self, tracker: impl Tracker + 'static) {
        self.0.push(Box::new(tracker));
    }

    /// [`Tracker::log`] on each.
    pub fn log(&mut self, step: usize, values: &Values) {
        self.call_each(|tracker| tracker.log(step, values));
    }

    /// [`Tracker::flush`] on each.
    pub fn flush(&mut self) {
        self.call_each(|tracker| tracker.flush());
    }

    fn call_each(&mut self, call: impl Fn(&mut dyn Tracker) -> io::Result<()>) {
        for mut tracker in std::mem::take(&mut self.0) {
            let Err(error) = contain(|| call(tracker.as_mut())) else {
                self.0.push(tracker);
                continue;
            };
            // A broken tracker may panic again when it is named or dropped.
            let _ = contain(move || {
                let cause = error.to_string().replace(['\r', '\n'], " ");
                let cause = cause.trim_end_matches(['.', ' ']);
                let name = tracker.name();
                hasten_terminal::note(format_args!("Warning: {cause}. Training goes on without {name}."));
                Ok(())
            });
        }
    }
}

/// `eval_x` as `eval/x`, and any other `x` as `train/x`. TensorBoard and W&B group their plots by the first part.
fn grouped_name(name: &str) -> String {
    match name.strip_prefix("eval_") {
        Some(score) => format!("eval/{score}"),
        None => format!("train/{name}"),
    }
}

/// Turns a panic into an error.
fn contain(work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(io::Error::other(message.unwrap_or("the tracker panicked")))
    })
}

/// Devices, pipes and some file systems cannot sync, which is no failure.
fn sync(file: &fs_err::File) -> io::Result<()> {
    match file.sync_data() {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        Err(_) if !file.metadata()?.is_file() => Ok(()),
        outcome => outcome,
    }
}
