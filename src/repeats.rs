//! Flags that take one value and were given several. clap keeps the last, which must not happen in silence.

use std::collections::HashMap;
use std::ffi::OsString;

use clap::{ArgAction, Command, value_parser};
use hasten::{Error, Result};

/// These flags name what a job reads, so whoever repeats one may mean both. Of any other, the last value wins.
const INPUTS: [&str; 8] = ["config", "data_config", "deepspeed", "eval_split", "input", "model", "split", "target"];

/// All the values that an option was given in one spelling.
struct Given {
    key: String,
    /// `--flag` or `key=`.
    spelling: String,
    values: Vec<String>,
}

/// Refuses a repeated input, and gives a notice for each other repeated option. `typed` has been parsed by `command`.
pub(crate) fn check(command: Command, typed: &[OsString]) -> Result<Vec<String>> {
    let mut problems = Vec::new();
    let mut notices = Vec::new();
    for Given { key, spelling, mut values } in all_given(command, typed)? {
        values.dedup();
        let [_, .., last] = &values[..] else { continue };
        let repeat = format!("{spelling} was given more than once, as {values:?}");
        if INPUTS.contains(&key.as_str()) {
            problems.push(format!("{repeat}, and takes one value. Leave out all but one."));
        } else {
            notices.push(format!("{repeat}. The last, {last:?}, applies."));
        }
    }
    if problems.is_empty() { Ok(notices) } else { Err(Error::refused(problems.join("\n"))) }
}

/// Parses the line again, this time keeping every value of each option that takes one.
fn all_given(command: Command, typed: &[OsString]) -> Result<Vec<Given>> {
    let takes_one = |flag: &&clap::Arg| matches!(flag.get_action(), ArgAction::Set) && !flag.is_positional();
    let keys: Vec<_> = command.get_arguments().filter(takes_one).map(|flag| flag.get_id().to_string()).collect();
    let keeps_all = command.args_override_self(true).mut_args(|flag| {
        if flag.get_action().takes_values() {
            flag.action(ArgAction::Append).value_parser(value_parser!(OsString))
        } else {
            flag
        }
    });
    let matches = keeps_all.try_get_matches_from(typed).map_err(|error| Error::refused(error.to_string()))?;

    let mut given = Vec::new();
    for key in &keys {
        let values = matches.get_raw(key).into_iter().flatten().map(|value| value.to_string_lossy().into_owned());
        given.push(Given {
            key: key.clone(),
            spelling: format!("--{}", key.replace('_', "-")),
            values: values.collect(),
        });
    }
    let mut overrides = HashMap::<String, Vec<String>>::new();
    for assignment in matches.try_get_raw("overrides").ok().flatten().into_iter().flatten() {
        if let Some((key, value)) = assignment.to_string_lossy().split_once('=') {
            overrides.entry(key.replace('-', "_")).or_default().push(value.to_owned());
        }
    }
    for key in keys {
        let values = overrides.remove(&key).unwrap_or_default();
        given.push(Given { spelling: format!("{key}="), key, values });
    }
    Ok(given)
}
