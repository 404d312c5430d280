//! Finding a column in a record. A problem is worded to follow "line N".

use hasten_data::Record;
use serde_json::Value;

const NAMES_SHOWN: usize = 20;

/// A column is a name or a dotted path, in any letter case.
pub(super) fn find<'a>(record: &'a Record, column: &str) -> Option<&'a Value> {
    field(record, column).or_else(|| {
        let mut steps = column.split('.');
        let start = field(record, steps.next()?)?;
        steps.try_fold(start, |value, step| match value {
            Value::Object(fields) => field(fields, step),
            _ => value.get(step.parse::<usize>().ok()?),
        })
    })
}

/// Of two names that differ from it only in case, neither is taken.
fn field<'a>(fields: &'a Record, name: &str) -> Option<&'a Value> {
    fields.get(name).or_else(|| {
        let name = name.to_lowercase();
        let mut alike = fields.iter().filter(|(key, _)| key.trim().to_lowercase() == name);
        alike.next().filter(|_| alike.next().is_none()).map(|(_, value)| value)
    })
}

pub(super) fn value<'a>(record: &'a Record, column: &str) -> Result<&'a Value, String> {
    find(record, column).ok_or_else(|| missing(record, column))
}

pub(super) fn text<'a>(record: &'a Record, column: &str) -> Result<&'a str, String> {
    let value = value(record, column)?;
    value.as_str().ok_or_else(|| format!("has {} in `{column}`, where a string is needed.", kind_of(value)))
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

pub(super) fn missing(record: &Record, column: &str) -> String {
    format!("has no `{column}`; it has {}.", describe(record))
}

pub(super) fn describe(record: &Record) -> String {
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
