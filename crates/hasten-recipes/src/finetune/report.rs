//! What a run says on stdout when it ends.

use std::fmt;

use hasten_models::Example;
use serde::Serialize;

use super::flags::Task;
use crate::data::Counts;
use crate::scoring::show;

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
    pub(super) batch_size: usize,
    pub(super) lr: f64,
    #[serde(skip_serializing_if = "is_one")]
    pub(super) processes: usize,
    #[serde(flatten)]
    pub(super) plan: Option<Plan>,
    #[serde(flatten)]
    pub(super) trained: Option<Trained>,
    #[serde(skip)]
    pub(super) as_json: bool,
    #[serde(skip)]
    pub(super) is_main: bool,
}

/// What only a dry run says.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Plan {
    /// The estimate for one process, in bytes.
    pub(super) memory: u64,
    /// The first, as the model sees it.
    pub(super) example: String,
    /// The examples that the first record gave.
    pub(super) first_record: Vec<Tokens>,
}

/// An example's source and then its target.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Tokens {
    ids: Vec<u32>,
    trained: Vec<bool>,
}

impl Tokens {
    /// None of a classifier's is trained.
    pub(super) fn of(example: &Example) -> Self {
        let mut trained = vec![false; example.tokens()];
        if example.label.is_none() {
            for position in example.trained_positions() {
                trained[example.source.len() + position] = true;
            }
        }
        Self { ids: [&example.source[..], &example.target].concat(), trained }
    }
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
    /// Each held-out score, before training and after it.
    #[serde(flatten, serialize_with = "as_two_objects")]
    pub(super) scores: Vec<(String, [f64; 2])>,
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde takes this signature")]
fn is_one(count: &usize) -> bool {
    *count == 1
}

fn as_two_objects<S: serde::Serializer>(scores: &[(String, [f64; 2])], serializer: S) -> Result<S::Ok, S::Error> {
    let object =
        |at: usize| scores.iter().map(|(name, values)| (name.clone(), values[at])).collect::<serde_json::Value>();
    serializer.collect_map([("before", object(0)), ("after", object(1))].into_iter().filter(|_| !scores.is_empty()))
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
            Some(Trained { output, loss, skipped_steps, seconds, scores, .. }) => {
                let skipped = if *skipped_steps > 0 { format!(" ({skipped_steps} skipped)") } else { String::new() };
                write!(
                    formatter,
                    "Saved to {output} after {steps} steps{skipped} in {seconds:.1} s; the last loss was {loss:.4}"
                )?;
                let line = |(name, [before, after]): &(String, [f64; 2])| {
                    write!(formatter, "\n{name}: {} before, {} after", show(name, *before), show(name, *after))
                };
                scores.iter().try_for_each(line)
            }
            None => write!(
                formatter,
                "Would train {steps} steps on {records} records: {tokens} tokens, {trained_tokens} trained"
            ),
        }
    }
}
