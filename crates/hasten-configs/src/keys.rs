//! A config as a flat list of dotted keys, and the record of what becomes of each.
//!
//! A method that takes `patterns` takes names with spaces between. A name also matches all the keys beneath it, and one
//! that ends in `*` matches all that begin so. The first method to claim a key settles it.

use std::collections::BTreeSet;
use std::fmt::Display;

use serde_json::Value;

use crate::{ALTERNATIVES, Context, Setting, Tool, Translation};

const MOST_KEYS: usize = 1000;
const LONGEST_SHOWN: usize = 100;
const IS_OFF: &str = "empty or off";

pub(crate) struct Keys<'a> {
    pub(crate) tool: Tool,
    pub(crate) context: &'a Context<'a>,
    /// The keys that `${...}` refers to.
    pub(crate) variables: BTreeSet<String>,
    /// The keys that the user has overridden.
    pub(crate) typed: Vec<String>,
    entries: Vec<Entry>,
    translation: Translation,
}

struct Entry {
    key: String,
    /// Null also for a key that is absent, and whose default has set an option.
    value: Value,
    fate: Fate,
}

#[derive(PartialEq)]
enum Fate {
    Unclaimed,
    /// Options and remarks, for a line of its own.
    Became(Vec<String>),
    /// It sets nothing, for this reason. Keys with the same reason share a line.
    Unused(String),
    /// Another key or option leaves it without effect, for this reason. That is an error if the user has typed it.
    Overruled(String),
    Notice(String),
    Refused,
}

impl<'a> Keys<'a> {
    pub(crate) fn new(tool: Tool, config: &Value, context: &'a Context) -> Result<Self, String> {
        let mut entries = Vec::new();
        flatten("", config, &mut entries);
        if entries.len() > MOST_KEYS {
            return Err(format!("a config may have at most {MOST_KEYS} keys. Is this the data file?"));
        }
        Ok(Self {
            tool,
            context,
            variables: BTreeSet::new(),
            typed: Vec::new(),
            entries,
            translation: Translation::default(),
        })
    }

    /// Whether the user gave this option of hasten's, if only to return it to its default.
    pub(crate) fn user_gave(&self, option: &str) -> bool {
        self.context.options.contains_key(option)
    }

    /// Whether the user has overridden this key of the tool's.
    pub(crate) fn is_typed(&self, key: &str) -> bool {
        is_beneath_any(&self.typed, key)
    }

    /// The value that an option has so far, from the user or from the config.
    pub(crate) fn option(&self, option: &str) -> Option<&str> {
        let from_config = self.translation.settings.iter().find(|setting| setting.option == option);
        let values = self.context.options.get(option).or(from_config.map(|setting| &setting.values))?;
        values.first().map(String::as_str)
    }

    /// Whether any of the keys has a value.
    pub(crate) fn has(&self, patterns: &str) -> bool {
        self.entries.iter().any(|entry| matches(patterns, &entry.key) && !entry.value.is_null())
    }

    /// The names of the mappings in a list, such as `datasets.0`, or the key itself if it holds one mapping.
    pub(crate) fn items(&self, key: &str) -> Vec<String> {
        let items: Vec<_> =
            (0..MOST_KEYS).map(|index| format!("{key}.{index}")).take_while(|item| self.has(item)).collect();
        if items.is_empty() && self.has(key) { vec![key.to_owned()] } else { items }
    }

    pub(crate) fn value(&self, key: &str) -> Option<&Value> {
        let entry = self.entries.iter().find(|entry| entry.key == key)?;
        if entry.value.is_null() { None } else { Some(&entry.value) }
    }

    pub(crate) fn text(&mut self, key: &str) -> Option<String> {
        self.read(key, "one value", as_text)
    }

    pub(crate) fn number(&mut self, key: &str) -> Option<f64> {
        self.read(key, "a number, 0 or more", |value| as_text(value)?.parse().ok().filter(|number| *number >= 0.0))
    }

    pub(crate) fn count(&mut self, key: &str) -> Option<usize> {
        self.read(key, "a whole number, 1 or more", |value| {
            let number: f64 = as_text(value)?.parse().ok()?;
            (number >= 1.0 && number.fract() == 0.0).then_some(number as usize)
        })
    }

    pub(crate) fn switch(&mut self, key: &str) -> Option<bool> {
        self.read(key, "true or false", as_bool)
    }

    /// A switch that is off by default. If it is off, that settles it.
    pub(crate) fn is_on(&mut self, key: &str) -> bool {
        let is_on = self.switch(key) == Some(true);
        if !is_on {
            self.unused(key, IS_OFF);
        }
        is_on
    }

    /// A list, or one value as a list of one.
    pub(crate) fn list(&mut self, key: &str) -> Vec<String> {
        let items = self.read(key, "a list of plain values", |value| match value {
            Value::Array(items) => items.iter().map(as_text).collect(),
            value => Some(vec![as_text(value)?]),
        });
        items.unwrap_or_default()
    }

    /// A list, or names with commas between.
    pub(crate) fn names(&mut self, key: &str) -> Vec<String> {
        self.list(key).iter().flat_map(|item| item.split(',')).map(|name| name.trim().to_owned()).collect()
    }

    fn read<T>(&mut self, key: &str, expected: &str, convert: impl Fn(&Value) -> Option<T>) -> Option<T> {
        let converted = convert(self.value(key)?);
        if converted.is_none() {
            self.refuse(key, format!("it must be {expected}"));
        }
        converted
    }

    /// Has `key`, or its default if it is absent, set one of hasten's options.
    pub(crate) fn set(&mut self, key: &str, option: &'static str, value: impl Display) {
        self.set_list(key, option, vec![value.to_string()]);
    }

    pub(crate) fn set_list(&mut self, key: &str, option: &'static str, values: Vec<String>) {
        let alternatives = ALTERNATIVES.iter().filter(|pair| pair.contains(&option)).flatten();
        if let Some(given) = alternatives.chain([&option]).find(|name| self.user_gave(name)) {
            self.replaced_by(given, key);
            return;
        }
        if self.tool == Tool::Torchtune && values.iter().any(|value| value.contains("${")) {
            self.refuse(key, "it must refer to a key of the config. hasten runs none of OmegaConf's resolvers");
            return;
        }
        self.remark(key, format!("{option}={}", values.join(",")));
        self.translation.settings.retain(|setting| setting.option != option);
        self.translation.settings.push(Setting { key: key.to_owned(), option, values });
    }

    /// Passes a value on as it is. hasten's own parser checks it.
    pub(crate) fn copy(&mut self, key: &str, option: &'static str) {
        if let Some(value) = self.text(key) {
            self.set(key, option, value);
        }
    }

    pub(crate) fn copy_or(&mut self, key: &str, option: &'static str, default: impl Display) {
        let value = self.text(key).unwrap_or_else(|| default.to_string());
        self.set(key, option, value);
    }

    pub(crate) fn copy_switch(&mut self, key: &str, option: &'static str) {
        if self.is_on(key) {
            self.set(key, option, true);
        }
    }

    pub(crate) fn copy_names(&mut self, key: &str, option: &'static str) {
        let names = self.names(key);
        if !names.is_empty() {
            self.set_list(key, option, names);
        }
    }

    /// Adds to the key's line.
    pub(crate) fn remark(&mut self, key: &str, remark: impl Display) {
        let entry = self.entry(key);
        match &mut entry.fate {
            Fate::Unclaimed => entry.fate = Fate::Became(vec![remark.to_string()]),
            Fate::Became(remarks) => remarks.push(remark.to_string()),
            Fate::Unused(_) | Fate::Overruled(_) | Fate::Notice(_) | Fate::Refused => {}
        }
    }

    /// Says where the run differs from the tool's, and claims no key.
    pub(crate) fn differs(&mut self, key: &str, difference: impl Display) {
        self.translation.notices.push(format!("{key}: {difference}"));
    }

    /// Keys that have no bearing on the run.
    pub(crate) fn unused(&mut self, patterns: &str, reason: impl Display) {
        for entry in self.unclaimed(patterns) {
            entry.fate = Fate::Unused(if entry.value.is_null() { IS_OFF.to_owned() } else { reason.to_string() });
        }
    }

    pub(crate) fn replaced_by(&mut self, option: &str, patterns: &str) {
        self.overruled(patterns, &format!("replaced by your `{option}`"));
    }

    pub(crate) fn of_something_off(&mut self, patterns: &str) {
        self.overruled(patterns, "settings of something that is off");
    }

    fn overruled(&mut self, patterns: &str, reason: &str) {
        for entry in self.unclaimed(patterns) {
            entry.fate = if entry.value.is_null() {
                Fate::Unused(IS_OFF.to_owned())
            } else {
                Fate::Overruled(reason.to_owned())
            };
        }
    }

    /// Keys that hasten does not follow, and without which the model learns the same.
    pub(crate) fn notice(&mut self, patterns: &str, reason: impl Display) {
        for entry in self.unclaimed(patterns) {
            entry.fate =
                if is_off(&entry.value) { Fate::Unused(IS_OFF.to_owned()) } else { Fate::Notice(reason.to_string()) };
        }
    }

    pub(crate) fn only_speed(&mut self, patterns: &str) {
        self.notice(patterns, format!("left out, as tuning only {}'s speed or memory", self.tool));
    }

    pub(crate) fn only_logging(&mut self, patterns: &str) {
        self.unused(patterns, "not needed, since hasten writes its own logs and report");
    }

    /// Refuses each of the keys that is turned on.
    pub(crate) fn lacks(&mut self, patterns: &str, feature: &str) {
        let mut refused = Vec::new();
        for entry in self.unclaimed(patterns) {
            if is_off(&entry.value) {
                entry.fate = Fate::Unused(IS_OFF.to_owned());
            } else {
                entry.fate = Fate::Refused;
                refused.push(format!("`{}`", shorten(&entry.key)));
            }
        }
        if !refused.is_empty() {
            self.translation.problems.push(format!("{}: hasten has no {feature}.", refused.join(", ")));
        }
    }

    /// Refuses the key unless it is empty or has one of the values, which are what hasten does anyway.
    pub(crate) fn must_be(&mut self, key: &str, allowed: &[&str]) {
        let Some(value) = self.value(key).map(show) else { return };
        if allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(&value)) {
            self.unused(key, "what hasten does anyway");
        } else {
            self.refuse(key, format!("hasten has only {}", allowed.join(" or ")));
        }
    }

    pub(crate) fn refuse(&mut self, key: &str, reason: impl Display) {
        let entry = self.entry(key);
        if entry.fate == Fate::Refused {
            return;
        }
        entry.fate = Fate::Refused;
        let value = if entry.value.is_null() { String::new() } else { format!(" is {}", show(&entry.value)) };
        self.translation.problems.push(format!("`{key}`{value}: {reason}."));
    }

    /// Refuses a key for all those that go with it, which then need no line of their own.
    pub(crate) fn refuse_with(&mut self, key: &str, reason: impl Display, patterns: &str) {
        self.refuse(key, reason);
        for entry in self.unclaimed(patterns) {
            entry.fate = Fate::Refused;
        }
    }

    fn unclaimed(&mut self, patterns: &str) -> impl Iterator<Item = &mut Entry> {
        self.entries.iter_mut().filter(move |entry| entry.fate == Fate::Unclaimed && matches(patterns, &entry.key))
    }

    fn entry(&mut self, key: &str) -> &mut Entry {
        let index = self.entries.iter().position(|entry| entry.key == key).unwrap_or(self.entries.len());
        if index == self.entries.len() {
            self.entries.push(Entry { key: key.to_owned(), value: Value::Null, fate: Fate::Unclaimed });
        }
        &mut self.entries[index]
    }

    pub(crate) fn finish(self) -> Translation {
        let Self { tool, variables, typed, entries, mut translation, .. } = self;
        let mut unused = Groups::default();
        let mut notices = Groups::default();
        let with_values = entries.iter().filter(|entry| !entry.value.is_null());
        let blocks: BTreeSet<_> =
            with_values.filter_map(|entry| Some(entry.key.split_once('.')?.0.to_owned())).collect();
        for Entry { key, value, fate } in entries {
            match fate {
                Fate::Became(remarks) => {
                    let origin = match value {
                        Value::Null if blocks.contains(&key) => String::new(),
                        Value::Null => " is not set".to_owned(),
                        value => format!(": {}", show(&value)),
                    };
                    translation.lines.push(format!("{key}{origin} → {}", remarks.join("; ")));
                }
                Fate::Overruled(reason) if is_beneath_any(&typed, &key) => translation.problems.push(format!(
                    "`{}`: your override would have no effect ({reason}). Leave it out, or change what overrules it.",
                    shorten(&key)
                )),
                Fate::Unused(reason) | Fate::Overruled(reason) => unused.add(key, reason),
                Fate::Notice(reason) => notices.add(key, reason),
                Fate::Refused => {}
                Fate::Unclaimed if value.is_null() => unused.add(key, IS_OFF.to_owned()),
                Fate::Unclaimed if variables.contains(&key) => unused.add(key, "filled into other keys".to_owned()),
                Fate::Unclaimed => translation.problems.push(format!(
                    "`{}`: hasten knows no such key of {tool}'s, and no such option of its own.",
                    shorten(&key)
                )),
            }
        }
        translation.lines.extend(unused.0.iter().map(|(keys, reason)| format!("{} → {reason}", keys.join(", "))));
        translation.notices.extend(notices.0.iter().map(|(keys, reason)| format!("{}: {reason}", keys.join(", "))));
        translation
    }
}

/// Keys by the reason that they share.
#[derive(Default)]
struct Groups(Vec<(Vec<String>, String)>);

impl Groups {
    fn add(&mut self, key: String, reason: String) {
        match self.0.iter_mut().find(|(_, other)| *other == reason) {
            Some((keys, _)) => keys.push(key),
            None => self.0.push((vec![key], reason)),
        }
    }
}

/// A list of plain values stays one value. Whatever is empty becomes null.
fn flatten(key: &str, value: &Value, entries: &mut Vec<Entry>) {
    let beneath = |name: &dyn Display| if key.is_empty() { name.to_string() } else { format!("{key}.{name}") };
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            for (name, field) in fields {
                flatten(&beneath(name), field, entries);
            }
        }
        Value::Array(items) if items.iter().any(Value::is_object) => {
            for (index, item) in items.iter().enumerate() {
                flatten(&beneath(&index), item, entries);
            }
        }
        _ => {
            let is_empty = value.is_object() || value.as_array().is_some_and(Vec::is_empty) || value == "";
            let value = if is_empty { Value::Null } else { value.clone() };
            entries.push(Entry { key: key.to_owned(), value, fate: Fate::Unclaimed });
        }
    }
}

fn matches(patterns: &str, key: &str) -> bool {
    patterns.split_whitespace().any(|pattern| match pattern.strip_suffix('*') {
        Some(start) => key.starts_with(start),
        None => key.strip_prefix(pattern).is_some_and(|rest| rest.is_empty() || rest.starts_with('.')),
    })
}

fn is_beneath_any(parents: &[String], key: &str) -> bool {
    parents.iter().any(|parent| matches(parent, key))
}

/// `3.0` becomes `3`, so that it can be a count.
pub(crate) fn as_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) if number.is_f64() => number.as_f64().map(|number| number.to_string()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// The tools read YAML 1.1, which has these words too.
fn as_bool(value: &Value) -> Option<bool> {
    match as_text(value)?.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

fn is_off(value: &Value) -> bool {
    value.is_null() || as_bool(value) == Some(false) || as_text(value).is_some_and(|text| text.parse() == Ok(0.0))
}

fn show(value: &Value) -> String {
    shorten(&as_text(value).unwrap_or_else(|| value.to_string()))
}

/// On one line, and not too long.
fn shorten(text: &str) -> String {
    let start: String = text.chars().take(LONGEST_SHOWN).collect();
    let ellipsis = if start.len() < text.len() { "…" } else { "" };
    format!("{}{ellipsis}", start.replace('\n', "\\n"))
}
