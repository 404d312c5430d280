//! Finding a column in a record. A problem is worded to follow "line N".

use hasten_data::Record;
use serde_json::Value;

const NAMES_SHOWN: usize = 20;

/// A column is a name or a dotted path, in any letter case.
pub(crate) fn find<'a>(record: &'a Record, column: &str) -> Option<&'a Value> {
    field(record, column).or_else(|| {
        let mut steps = column.split('.');
        let start = field(record, steps.next()?)?;
        steps.try_fold(start, |value, step| match value {
            Value::Object(fields) => field(fields, step),
            _ => value.get(step.parse::<usize>().ok()?),
        })
    })
}

/// Of two keys that differ from `name` only in case, neither is taken.
fn field<'a>(fields: &'a Record, name: &str) -> Option<&'a Value> {
    fields.get(name).or_else(|| {
        let mut alike = fields.iter().filter(|(key, _)| folded(key.trim()).eq(folded(name)));
        match (alike.next(), alike.next()) {
            (Some((_, value)), None) => Some(value),
            _ => None,
        }
    })
}

/// A name in lower case. Nothing is allocated, because each record is searched for many columns.
fn folded(name: &str) -> impl Iterator<Item = char> {
    name.chars().flat_map(char::to_lowercase)
}

pub(super) fn value<'a>(record: &'a Record, column: &str) -> Result<&'a Value, String> {
    find(record, column).ok_or_else(|| missing(record, column))
}

pub(super) fn text(record: &Record, column: &str) -> Result<String, String> {
    as_text(value(record, column)?, column)
}

/// A number or a boolean is its text, as it would be in a CSV file.
pub(crate) fn as_text(value: &Value, column: &str) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        plain @ (Value::Number(_) | Value::Bool(_)) => Ok(plain.to_string()),
        other => Err(format!("has {} in `{column}`, where a string is needed.", kind_of(other))),
    }
}

/// Lists and objects are often JSON inside a string.
pub(super) fn parsed(value: &Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| value.clone())
}

pub(crate) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => matches!(text.trim(), "" | "[]" | "{}"),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// As much of a name from the file as a message shows.
pub(crate) fn shortened(name: &str) -> String {
    name.chars().take(80).collect()
}

pub(super) fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}

pub(crate) fn missing(record: &Record, column: &str) -> String {
    format!("has no `{column}`; it has {}.", describe(record))
}

pub(crate) fn describe(record: &Record) -> String {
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
            for (name, value) in fields {
                collect_paths(&format!("{path}.{name}"), value, paths);
            }
        }
        Value::Array(items) if !items.is_empty() => collect_paths(&format!("{path}.0"), &items[0], paths),
        _ => paths.push(format!("`{}`", shortened(path).escape_debug())),
    }
}
