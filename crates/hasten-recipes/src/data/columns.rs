//! Which parts of a record are trained on.

use std::fmt;

use serde_json::Value;

use super::Reading;
use super::json_lines::{Record, kind_of};
use crate::finetune::announce::say;

const NAMES_SHOWN: usize = 20;

#[derive(Clone, Debug)]
pub(crate) enum Columns {
    /// The target is trained, given the source.
    Pair { source: String, target: String },
    /// All of it is trained.
    Text(String),
}

impl Columns {
    /// Those that were named, or else the usual ones that the first record has.
    pub(super) fn choose(first: &Record, reading: &Reading, is_encoder_decoder: bool) -> Result<Self, String> {
        let pair = |source: &str, target: &str| Self::Pair { source: source.to_owned(), target: target.to_owned() };
        let has = |name| first.contains_key(name);
        let columns = match (reading.source, reading.target) {
            (Some(source), Some(target)) => pair(source, target),
            (Some(text), None) if !is_encoder_decoder => Self::Text(text.to_owned()),
            (Some(source), None) if has("completion") => pair(source, "completion"),
            (None, Some(target)) if has("prompt") => pair("prompt", target),
            (None, None) if has("prompt") && has("completion") => pair("prompt", "completion"),
            (None, None) if has("text") && !is_encoder_decoder => Self::Text("text".to_owned()),
            _ => {
                let text = if is_encoder_decoder { "" } else { ", or only --source to train on all of one text" };
                return Err(format!("has {}. Pass both --source COLUMN and --target COLUMN{text}.", describe(first)));
            }
        };
        if matches!(&columns, Self::Text(text) if text != "completion" && has("completion")) {
            say("Warning: the `completion` column is not used. To train on it, pass --target completion.");
        }
        // A misspelt name should be one message, not one for each row.
        let names = match &columns {
            Self::Pair { source, target } => vec![source, target],
            Self::Text(text) => vec![text],
        };
        match names.into_iter().find(|name| find(first, name).is_none()) {
            Some(name) => Err(format!("{} Name the columns with --source and --target.", missing(first, name))),
            None => Ok(columns),
        }
    }
}

impl fmt::Display for Columns {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pair { source, target } => write!(formatter, "`{target}` given `{source}`"),
            Self::Text(text) => write!(formatter, "all of `{text}`"),
        }
    }
}

/// The text in a column, which is a name or a dotted path.
pub(super) fn text<'a>(record: &'a Record, column: &str) -> Result<&'a str, String> {
    let value = find(record, column).ok_or_else(|| missing(record, column))?;
    value.as_str().ok_or_else(|| format!("has {} in `{column}`, where a string is needed.", kind_of(value)))
}

fn find<'a>(record: &'a Record, column: &str) -> Option<&'a Value> {
    record.get(column).or_else(|| {
        let mut steps = column.split('.');
        let start = record.get(steps.next()?)?;
        steps.try_fold(start, |value, step| value.get(step).or_else(|| value.get(step.parse::<usize>().ok()?)))
    })
}

fn missing(record: &Record, column: &str) -> String {
    format!("has no `{column}`; it has {}.", describe(record))
}

fn describe(record: &Record) -> String {
    let mut paths = Vec::new();
    for (name, value) in record {
        collect_paths(name, value, &mut paths);
    }
    let more = if paths.len() > NAMES_SHOWN { " and more" } else { "" };
    paths.truncate(NAMES_SHOWN);
    if paths.is_empty() { "no columns".to_owned() } else { format!("the columns {}{more}", paths.join(", ")) }
}

fn collect_paths(path: &str, value: &Value, paths: &mut Vec<String>) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            fields.iter().for_each(|(name, value)| collect_paths(&format!("{path}.{name}"), value, paths));
        }
        Value::Array(items) if !items.is_empty() => collect_paths(&format!("{path}.0"), &items[0], paths),
        _ => paths.push(format!("`{}`", path.chars().take(80).flat_map(char::escape_debug).collect::<String>())),
    }
}
