//! The reward functions of GRPO: what `--reward` names, and how it scores completions.

mod answers;
mod builtin;
mod model;
mod numbers;
mod python;
#[cfg(test)]
mod tests;
mod weighted;
mod worker;

use std::collections::BTreeSet;
use std::time::Duration;

use hasten::torch::printable;
use hasten::{Result, refuse};
use hasten_data::Record;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::builtin::Builtin;
use self::python::{PythonReward, Target};
pub(crate) use self::weighted::Rewards;

const KINDS: &str = "A reward is one of exact_answer[:COLUMN], last_number[:COLUMN], pattern:REGEX, length[:TOKENS], \
                     valid_json, FILE.py:FUNCTION, MODULE:FUNCTION and model:MODEL.";

/// One prompt's completions.
pub(crate) struct Group<'a> {
    /// Where the record is, for messages, such as "line 7 of train.jsonl".
    pub(crate) place: &'a str,
    /// A string, or a list of messages with `role` and `content`.
    pub(crate) prompt: &'a Value,
    /// The record's other columns.
    pub(crate) columns: &'a Record,
    /// Those of the columns whose texts stand for numbers.
    pub(crate) numeric_columns: &'a BTreeSet<String>,
    pub(crate) completions: &'a [Completion],
}

pub(crate) struct Completion {
    /// Without special tokens.
    pub(crate) text: String,
    /// With the end token, if there is one.
    pub(crate) ids: Vec<u32>,
}

/// How far training has come.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Progress {
    /// The steps done.
    pub(crate) step: usize,
    pub(crate) total_steps: usize,
    pub(crate) epoch: f64,
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub(crate) struct Scored {
    /// By group, then by completion. Each is finite, or `None` where the reward does not apply.
    pub(crate) rewards: Vec<Vec<Option<f64>>>,
    /// For each name that the function gave to `log_metric`, the mean of its values.
    pub(crate) metrics: Vec<(String, f64)>,
}

pub(crate) trait Reward {
    /// A short name for metrics: `last_number`, or the function's name. Never a path or a pattern.
    fn name(&self) -> &str;

    /// Looks at a record's columns before training. The problem is worded to follow "line N".
    fn check(&self, _columns: &Record) -> Result<(), String> {
        Ok(())
    }

    /// The error is a whole sentence that names the reward, the record's place, the cause and the remedy.
    fn score(&self, groups: &[Group], progress: Progress) -> Result<Scored, String>;
}

/// The function that `--reward SPEC` names. `target` is the column of the right answers, if `--target` names one.
///
/// `timeout` limits one call of a Python function.
fn open(spec: &str, target: Option<&str>, timeout: Duration) -> Result<Box<dyn Reward>> {
    match open_kind(spec, target, timeout) {
        Ok(reward) => Ok(reward),
        Err(problem) => refuse!("{}", printable(&format!("--reward {spec}: {problem}"))),
    }
}

fn open_kind(spec: &str, target: Option<&str>, timeout: Duration) -> Result<Box<dyn Reward>, String> {
    let (name, argument) = match spec.split_once(':') {
        Some((name, argument)) => (name, Some(argument)),
        None => (spec, None),
    };
    let name = name.trim().to_lowercase().replace('-', "_");
    if let Some(builtin) = Builtin::parse(&name, argument, target)? {
        return Ok(Box::new(builtin));
    }
    match Target::parse(spec) {
        Some(target) => Ok(Box::new(PythonReward::open(target, timeout)?)),
        None => Err(format!("there is no such reward. {KINDS}")),
    }
}
