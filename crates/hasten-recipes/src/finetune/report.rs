//! What a run says on stdout when it ends.

use std::fmt;

use hasten_data::counted;
use hasten_models::{Example, ModelImpl, Task};
use hasten_report::scores::ClassScores;
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::mesh_plan::MeshPlan;
use crate::data::Counts;
use crate::scoring::{Scores, format_score};

/// The outcome of [`finetune`](crate::finetune). It displays as a sentence, or with the `json` option as JSON.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub(super) counts: Counts,
    pub(super) task: Task,
    pub(super) objective: &'static str,
    pub(super) model_impl: ModelImpl,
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
    pub(super) dry_run: Option<DryRun>,
    #[serde(flatten)]
    pub(super) trained: Option<Trained>,
    #[serde(skip)]
    pub(super) as_json: bool,
    #[serde(skip)]
    pub(super) is_main: bool,
}

/// What only a dry run says.
#[derive(Clone, Debug, Serialize)]
pub(super) struct DryRun {
    /// The estimate for one process, in bytes.
    pub(super) memory: u64,
    #[serde(flatten)]
    pub(super) mesh: Option<MeshPlan>,
    /// The first example, as the model sees it.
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
    /// None of a classifier's tokens is trained.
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
    /// The last finite loss.
    pub(super) loss: f64,
    pub(super) skipped_steps: usize,
    pub(super) seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) resumed_from: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) best_step: Option<usize>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) stopped_early: bool,
    /// The address of its repository on the Hub.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) pushed_to: Option<String>,
    #[serde(flatten, serialize_with = "as_two_objects")]
    pub(super) scores: Vec<ScoreChange>,
    #[serde(flatten, serialize_with = "as_in_evaluate")]
    pub(super) classes: Option<ClassScores>,
}

/// A held-out score, before training and after it.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(from = "StoredScore", into = "StoredScore")]
pub(super) struct ScoreChange {
    pub(super) name: String,
    pub(super) before: f64,
    pub(super) after: f64,
}

/// The form in which an output folder's record has it: `["loss", [before, after]]`.
type StoredScore = (String, [f64; 2]);

impl From<StoredScore> for ScoreChange {
    fn from((name, [before, after]): StoredScore) -> Self {
        Self { name, before, after }
    }
}

impl From<ScoreChange> for StoredScore {
    fn from(change: ScoreChange) -> Self {
        (change.name, [change.before, change.after])
    }
}

impl ScoreChange {
    pub(super) fn between(before: &Scores, after: &Scores) -> Vec<Self> {
        let change = |(name, before): &(String, f64)| {
            let (_, after) = after.values.iter().find(|(other, _)| other == name)?;
            Some(Self { name: name.clone(), before: *before, after: *after })
        };
        before.values.iter().filter_map(change).collect()
    }
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde takes this signature")]
fn is_one(count: &usize) -> bool {
    *count == 1
}

/// `"before": {name: value}` and `"after": {name: value}`, or nothing if there are no scores.
fn as_two_objects<S: serde::Serializer>(scores: &[ScoreChange], serializer: S) -> Result<S::Ok, S::Error> {
    let mut objects = serializer.serialize_map(None)?;
    if !scores.is_empty() {
        let before: Value = scores.iter().map(|score| (score.name.clone(), score.before)).collect();
        let after: Value = scores.iter().map(|score| (score.name.clone(), score.after)).collect();
        objects.serialize_entry("before", &before)?;
        objects.serialize_entry("after", &after)?;
    }
    objects.end()
}

#[expect(clippy::ref_option, reason = "serde takes this signature")]
fn as_in_evaluate<S: serde::Serializer>(classes: &Option<ClassScores>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(classes.iter().flat_map(ClassScores::to_json))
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
        let steps = counted(self.steps, "step");
        let Some(Trained { output, loss, skipped_steps, seconds, best_step, scores, classes, pushed_to, .. }) =
            &self.trained
        else {
            let records = counted(self.counts.records, "record");
            let tokens = counted(self.counts.tokens, "token");
            let trained_tokens = self.counts.trained_tokens;
            return write!(formatter, "Would train {steps} on {records}: {tokens}, {trained_tokens} trained");
        };
        let skipped = if *skipped_steps > 0 { format!(" ({skipped_steps} skipped)") } else { String::new() };
        write!(formatter, "Saved to {output} after {steps}{skipped} in {seconds:.1} s; the last loss was {loss:.4}")?;
        if let Some(step) = best_step {
            write!(formatter, "\nThe saved model is that of step {step}, which had the best held-out score")?;
        }
        for ScoreChange { name, before, after } in scores {
            write!(
                formatter,
                "\n{name}: {} before, {} after",
                format_score(name, *before),
                format_score(name, *after)
            )?;
        }
        if let Some(classes) = classes {
            write!(formatter, "\n\n{classes}")?;
        }
        if let Some(url) = pushed_to {
            write!(formatter, "\nPushed to {url}")?;
        }
        Ok(())
    }
}
