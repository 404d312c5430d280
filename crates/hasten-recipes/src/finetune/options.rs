//! What the user asked for, in layers: a config file, then flags, then overrides.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::error::Error as _;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, CommandFactory, FromArgMatches};
use hasten::{Error, Result, refuse};
use serde_json::Value;

use super::flags::Flags;
use super::{config_file, other_tools};
use crate::remedies::{describe_with_flags, refusal_at};

/// The options of [`finetune`](crate::finetune). A key is a flag's name with underscores, and a later value wins.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(super) values: BTreeMap<String, Vec<OsString>>,
    pub(super) catches_signals: bool,
    /// A config could not be read, so what is missing here may well be in it.
    has_unread_config: bool,
}

impl Options {
    /// The flags, for a command line to offer.
    #[doc(hidden)]
    pub fn flags() -> Vec<Arg> {
        Flags::command().get_arguments().cloned().map(adjust).collect()
    }

    /// Sets each of [`Self::flags`] that was typed.
    #[doc(hidden)]
    pub fn apply_flags(&mut self, matches: &ArgMatches) -> Result<()> {
        let mut outcomes = Vec::new();
        for flag in Self::flags() {
            let key = flag.get_id().as_str();
            if matches.value_source(key) == Some(ValueSource::CommandLine) {
                outcomes.push(self.set(key, matches.get_raw(key).into_iter().flatten()));
            }
        }
        all_of(outcomes)
    }

    /// Refuses with every one of `earlier` that failed, and with all else that is wrong with the options that were set.
    #[doc(hidden)]
    pub fn check_after(&self, earlier: impl IntoIterator<Item = Result<()>>) -> Result<()> {
        if self.has_unread_config {
            return all_of(earlier);
        }
        all_of(earlier.into_iter().chain([self.resolve().and_then(|flags| flags.check())]))
    }

    /// Refuses a key that is no option, with what to use instead if that can be told.
    #[doc(hidden)]
    pub fn check_key(key: &str) -> Result<()> {
        let key = key.replace('-', "_");
        let flags = Self::flags();
        if flags.iter().any(|flag| flag.get_id() == &key) {
            return Ok(());
        }
        if let Some(advice) = other_tools::advice(&key) {
            refuse!("there is no option `{key}`. {advice}");
        }
        let names = flags.iter().filter(|flag| !flag.is_hide_set()).map(|flag| flag.get_id().as_str());
        let names = names.chain(["config", "help"]);
        let suggestion = misspelt(&key, names).map(|name| format!(" (did you mean `{name}`?)")).unwrap_or_default();
        refuse!("there is no option `{key}`{suggestion}. `hasten finetune --help` lists them.")
    }

    /// Sets an option to a value, or a list of them. With none, it returns to its default.
    pub fn set(&mut self, key: &str, values: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<()> {
        let key = key.replace('-', "_");
        let values: Vec<OsString> = values.into_iter().map(|value| value.as_ref().to_owned()).collect();
        Self::check_key(&key)?;
        parse(as_flags(&key, &values)).map_err(|error| describe(&key, &error))?;
        self.values.insert(key, values);
        Ok(())
    }

    /// Sets an option from `key=value`. The value `null` returns it to its default, and `[a,b]` is a list.
    pub fn apply_override(&mut self, assignment: &str) -> Result<()> {
        let Some((key, value)) = assignment.split_once('=') else {
            refuse!(
                "`{assignment}` is neither a flag nor key=value. Quote a value that has spaces, and put commas between the names in a list."
            );
        };
        if value == "null" {
            return self.set(key, None::<&str>);
        }
        if takes_list(key)
            && let Some(list) = value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'))
        {
            return self.set(key, [list]);
        }
        self.set(key, [value])
    }

    /// Sets each option in a YAML file.
    pub fn apply_file(&mut self, path: &Path) -> Result<()> {
        let entries = match config_file::read(path) {
            Ok(entries) => entries,
            Err(problem) => {
                self.has_unread_config = true;
                refuse!("{}: {problem}", path.display());
            }
        };
        let mut outcomes = Vec::new();
        for (key, value) in entries {
            // A nested value under an unknown key is two mistakes, and each gets a line.
            if value.is_object() {
                outcomes.push(Self::check_key(&key));
                outcomes.push(Err(nested(&key)));
            } else {
                outcomes.push(self.set_from_config(&key, value));
            }
        }
        all_of(outcomes.into_iter().map(|outcome| outcome.map_err(|error| refusal_at(path.display(), error))))
    }

    fn set_from_config(&mut self, key: &str, value: Value) -> Result<()> {
        Self::check_key(key)?;
        let items = match value {
            Value::Null => Vec::new(),
            Value::Array(items) => items,
            value => vec![value],
        };
        let mut texts = Vec::new();
        for item in items {
            match item {
                Value::String(text) => texts.push(text),
                // YAML has already turned `1.10` into 1.1.
                Value::Number(_) if takes_text(key) => refuse!("`{key}` takes text. Put its value in quotes."),
                Value::Number(_) | Value::Bool(_) => texts.push(item.to_string()),
                _ => return Err(nested(key)),
            }
        }
        self.set(key, texts)
    }

    /// Makes SIGTERM and Ctrl-C save a checkpoint and stop the run. They stay caught for the rest of the process.
    #[doc(hidden)]
    pub fn catch_signals(&mut self) {
        self.catches_signals = true;
    }

    pub(super) fn parse(&self) -> Result<Flags> {
        parse(self.values.iter().flat_map(|(key, values)| as_flags(key, values)))
            .map_err(|error| describe("options", &error))
    }
}

fn nested(key: &str) -> Error {
    Error::refused(format!("`{key}` is nested, but options are plain values at the top level"))
}

/// One refusal with a line for each, so that a user need not find them one by one. Any other failure is given as it is.
pub(super) fn all_of(outcomes: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let mut problems = Vec::new();
    for outcome in outcomes {
        match outcome {
            Ok(()) => {}
            Err(refusal @ Error::Refused(_)) => problems.push(describe_with_flags(&refusal)),
            Err(failure) => return Err(failure),
        }
    }
    problems.dedup();
    if problems.is_empty() { Ok(()) } else { Err(Error::refused(problems.join("\n"))) }
}

/// A copy of an outcome's refusal for [`all_of`], where the outcome itself is still needed.
pub(super) fn refusal_in<T>(outcome: &Result<T>) -> Result<()> {
    match outcome {
        Err(Error::Refused(problem)) => Err(Error::Refused(problem.clone())),
        _ => Ok(()),
    }
}

/// Lets each flag be spelt with underscores, and each switch be given bare or as `--switch=false`.
pub fn adjust(flag: Arg) -> Arg {
    let key = flag.get_id().to_string();
    let flag = if key.contains('_') { flag.alias(key) } else { flag };
    let is_switch = flag.get_value_parser().type_id() == TypeId::of::<bool>();
    if is_switch { as_switch(flag) } else { flag.allow_negative_numbers(true) }
}

fn as_switch(flag: Arg) -> Arg {
    // clap requires the flag of a `bool` field. That of an `Option<bool>` has no default, and leaves the choice to others.
    let default = if flag.is_required_set() { Some("false") } else { None };
    let switch = flag.action(ArgAction::Set).required(false).num_args(0..=1).require_equals(true).value_name("BOOL");
    let switch = switch.value_parser(clap::builder::BoolishValueParser::new()).hide_possible_values(true);
    switch.default_values(default).hide_default_value(true).default_missing_value("true")
}

fn takes_list(key: &str) -> bool {
    Options::flags().iter().any(|flag| flag.get_id() == &key.replace('-', "_") && flag.get_value_delimiter().is_some())
}

fn takes_text(key: &str) -> bool {
    let is_text = |flag: &Arg| {
        [TypeId::of::<String>(), TypeId::of::<PathBuf>()].iter().any(|text| flag.get_value_parser().type_id() == *text)
    };
    Options::flags().iter().any(|flag| flag.get_id() == &key.replace('-', "_") && is_text(flag))
}

fn parse(arguments: impl Iterator<Item = OsString>) -> Result<Flags, clap::Error> {
    Flags::from_arg_matches(&Flags::command().mut_args(adjust).try_get_matches_from(arguments)?)
}

fn as_flags(key: &str, values: &[OsString]) -> impl Iterator<Item = OsString> {
    let flag = OsString::from(format!("--{}=", key.replace('_', "-")));
    values.iter().map(move |value| [&*flag, value].into_iter().collect())
}

/// The name that `key` is a slip for. One that merely looks alike would send the user to the wrong option.
fn misspelt<'a>(key: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let distances = names.map(|name| (strsim::osa_distance(&key.to_lowercase(), name), name));
    let (distance, name) = distances.min()?;
    (name != key && distance <= (key.len() / 4).min(2)).then_some(name)
}

/// Words what clap found as clap would, but with no advice on the command line, since it may come from a config.
fn describe(key: &str, error: &clap::Error) -> Error {
    if error.kind() == ErrorKind::ArgumentConflict {
        return Error::refused(format!("{key} takes one value, not a list"));
    }
    let Some(value) = error.get(ContextKind::InvalidValue).map(ToString::to_string) else {
        return Error::refused(format!("{key}: {}", error.kind()));
    };
    let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let problem = match error.source() {
        Some(reason) => format!("invalid value '{value}' for '{flag}': {reason}"),
        None if value.is_empty() => format!("a value is required for '{flag}' but none was supplied"),
        None => format!("invalid value '{value}' for '{flag}'"),
    };
    match error.get(ContextKind::ValidValue).map(ToString::to_string) {
        Some(values) if !values.is_empty() => Error::refused(format!("{key}: {problem} [possible values: {values}]")),
        _ => Error::refused(format!("{key}: {problem}")),
    }
}
