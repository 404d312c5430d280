//! What the user asked for, in layers: a config file, then flags, then overrides.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::error::Error as _;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};

use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, CommandFactory, FromArgMatches};
use hasten::{Error, Result, refuse};
use hasten_configs::{ALTERNATIVES, source_from_mapping};
use serde_json::{Map, Value};

use super::config_file::{self, Content};
use super::flags::Flags;
use super::other_tools;
use crate::remedies::{describe_with_flags, refusal_at};

const SOURCE_LISTS: [&str; 2] = ["data", "eval_data"];

/// The options of [`finetune`](crate::finetune). A key is a flag's name with underscores, and a later value wins.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(super) values: BTreeMap<String, Vec<OsString>>,
    pub(super) catches_signals: bool,
    /// What became of a config's keys, for the run to say.
    pub(super) config_lines: Vec<String>,
    /// For each option that another tool's config has set, that tool's key.
    pub(super) config_keys: BTreeMap<&'static str, String>,
}

/// What `--config` names.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Config<'a> {
    File(&'a Path),
    Recipe { name: &'a str, text: &'a str },
}

impl Config<'_> {
    fn read(self) -> Result<Content> {
        let content = match self {
            Self::File(path) => config_file::read_text(path).and_then(|text| config_file::parse(&text)),
            Self::Recipe { text, .. } => config_file::parse(text),
        };
        content.or_else(|problem| refuse!("{self}: {problem}"))
    }
}

impl fmt::Display for Config<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(formatter),
            Self::Recipe { name, .. } => formatter.write_str(name),
        }
    }
}

impl Options {
    /// The flags, for a command line to offer.
    #[doc(hidden)]
    pub fn flags() -> Vec<Arg> {
        Flags::command().get_arguments().cloned().map(adjust).collect()
    }

    /// The options of a command line, or a refusal with all that is wrong with them.
    #[doc(hidden)]
    pub fn from_command_line(config: Option<Config>, flags: &ArgMatches, overrides: &[String]) -> Result<Self> {
        let mut options = Self::default();
        let outcome = match config.map(|config| Ok((config, config.read()?))).transpose() {
            Ok(Some((config, Content { tool: Some(tool), entries }))) => {
                options.apply_translated_and_typed(&config.to_string(), tool, entries, flags, overrides)?;
                Ok(())
            }
            Ok(Some((config, Content { tool: None, entries }))) => {
                let outcomes = [options.apply_entries(config, entries), options.apply_typed(flags, overrides)];
                all_of(outcomes)
            }
            Ok(None) => options.apply_typed(flags, overrides),
            // What is missing may well be in the config, so the options are not checked as a whole.
            Err(unread) => return all_of([Err(unread), options.apply_typed(flags, overrides)]).map(|()| options),
        };
        all_of([outcome, options.resolve().and_then(|flags| flags.check())])?;
        if let Some(Config::Recipe { .. }) = config {
            let mut typed = Self::default();
            typed.apply_typed(flags, overrides)?;
            options.drop_absent_columns(&typed)?;
        }
        Ok(options)
    }

    /// Sets each of [`Self::flags`] that was typed, and then the overrides.
    pub(super) fn apply_typed(&mut self, matches: &ArgMatches, overrides: &[String]) -> Result<()> {
        let mut outcomes = Vec::new();
        for flag in Self::flags() {
            let key = flag.get_id().as_str();
            if matches.value_source(key) == Some(ValueSource::CommandLine) {
                outcomes.push(self.set(key, matches.get_raw(key).into_iter().flatten()));
            }
        }
        for assignment in overrides {
            outcomes.push(self.apply_override(assignment));
        }
        // Like a repeated flag, a repeated `data=` adds a source.
        for key in SOURCE_LISTS {
            let assignments = overrides.iter().filter_map(|assignment| assignment.split_once('='));
            let sources = assignments.filter(|(name, _)| name.replace('-', "_") == key).map(|(_, source)| source);
            let sources: Vec<_> = sources.collect();
            if sources.len() > 1 && !sources.contains(&"null") {
                outcomes.push(self.set(key, sources));
            }
        }
        all_of(outcomes)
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
        self.config_keys.remove(key.as_str());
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
    ///
    /// A config of torchtune, Axolotl or LLaMA-Factory is translated, and goes beneath the options that are set.
    /// So set `model`, `data` and `num_processes` first, since the translation depends on them.
    pub fn apply_file(&mut self, path: &Path) -> Result<()> {
        let config = Config::File(path);
        match config.read()? {
            Content { tool: Some(tool), entries } => self.apply_translated(&config.to_string(), tool, entries, &[]),
            Content { tool: None, entries } => self.apply_entries(config, entries),
        }
    }

    fn apply_entries(&mut self, config: Config, entries: Map<String, Value>) -> Result<()> {
        let mut outcomes = Vec::new();
        for (key, value) in entries {
            // A nested value under an unknown key is two mistakes, and each gets a line.
            if value.is_object() && !holds_sources(&key) {
                outcomes.push(Self::check_key(&key));
                outcomes.push(Err(nested(&key)));
            } else {
                outcomes.push(self.set_from_config(&key, value));
            }
        }
        all_of(outcomes.into_iter().map(|outcome| outcome.map_err(|error| refusal_at(config, error))))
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
                Value::Object(mapping) if holds_sources(key) => {
                    texts.push(source_from_mapping(&mapping).or_else(|problem| refuse!("`{key}`: {problem}."))?);
                }
                _ => return Err(nested(key)),
            }
        }
        self.set(key, texts)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(|values| !values.is_empty())
    }

    /// Makes SIGTERM and Ctrl-C save a checkpoint and stop the run. They stay caught for the rest of the process.
    #[doc(hidden)]
    pub fn catch_signals(&mut self) {
        self.catches_signals = true;
    }

    pub(super) fn parse(&self) -> Result<Flags> {
        for [first, second] in ALTERNATIVES {
            if self.has(first) && self.has(second) {
                refuse!("`{first}` and `{second}` say the same thing. Leave one out, or undo it as in {first}=null.");
            }
        }
        let flags = parse(self.values.iter().flat_map(|(key, values)| as_flags(key, values)))
            .map_err(|error| describe("options", &error))?;
        Ok(Flags { config_keys: self.config_keys.clone(), ..flags })
    }
}

fn holds_sources(key: &str) -> bool {
    SOURCE_LISTS.contains(&key.replace('-', "_").as_str())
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
