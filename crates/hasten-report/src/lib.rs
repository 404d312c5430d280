//! Shows whether training helped: scores, trackers that follow a run, and the model card and report that end it.

pub mod scores;
mod summary;
mod trackers;

pub use summary::{Score, Summary};
pub use trackers::{JsonLines, Mlflow, RunStatus, TensorBoard, TrackedRun, Tracker, Trackers, Uploads, Values, Wandb};
