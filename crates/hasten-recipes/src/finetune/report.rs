//! What a run says on stdout when it ends.

use std::fmt;

use serde::Serialize;

use super::flags::Task;
use crate::data::Counts;

/// The outcome of [`finetune`](crate::finetune). It displays as a sentence, or with the `json` option as JSON.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub(super) counts: Counts,
    pub(super) task: Task,
    pub(super) device: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) simulated: bool,
    pub(super) precision: String,
    pub(super) steps: usize,
    #[serde(skip_serializing_if = "is_one")]
    pub(super) processes: usize,
    #[serde(flatten)]
    pub(super) trained: Option<Trained>,
    #[serde(skip)]
    pub(super) as_json: bool,
    #[serde(skip)]
    pub(super) is_main: bool,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Trained {
    pub(super) output: String,
    /// The last that was finite.
    pub(super) loss: f64,
    pub(super) skipped_steps: usize,
    pub(super) seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) resumed_from: Option<usize>,
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde takes this signature")]
fn is_one(count: &usize) -> bool {
    *count == 1
}

impl Report {
    /// Whether this process is rank 0, which alone should print it.
    pub fn is_main(&self) -> bool {
        self.is_main
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.as_json {
            return formatter.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?);
        }
        let Counts { records, tokens, trained_tokens, .. } = self.counts;
        let steps = self.steps;
        match &self.trained {
            Some(Trained { output, loss, skipped_steps, seconds, .. }) => {
                let skipped = if *skipped_steps > 0 { format!(" ({skipped_steps} skipped)") } else { String::new() };
                write!(
                    formatter,
                    "Saved to {output} after {steps} steps{skipped} in {seconds:.1} s; the last loss was {loss:.4}"
                )
            }
            None => write!(
                formatter,
                "Would train {steps} steps on {records} records: {tokens} tokens, {trained_tokens} trained"
            ),
        }
    }
}
