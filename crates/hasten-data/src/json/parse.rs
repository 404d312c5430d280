//! From the bytes of one JSON value to a record, or to words on what is wrong.

use serde_json::Value;

use crate::row::{Record, text_record, too_deep, utf8};

pub(super) fn value(bytes: &[u8]) -> Result<Value, String> {
    let text = utf8(bytes)?;
    serde_json::from_str(text).map_err(|error| {
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        if cause.starts_with("recursion limit") {
            return too_deep();
        }
        let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
        let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
        let hint = if rest.starts_with("NaN") || rest.starts_with("Infinity") {
            " Python writes NaN and Infinity, which JSON lacks. Replace them with null."
        } else if rest.starts_with('\'') {
            " JSON needs double quotes. In Python, write it with json.dumps."
        } else {
            ""
        };
        let of_line = if text.contains('\n') { format!(" of its line {}", error.line()) } else { String::new() };
        format!("is not valid JSON: {cause} at column {}{of_line}.{hint}", error.column())
    })
}

pub(super) fn object(value: Value) -> Result<Record, String> {
    let kind = match value {
        Value::Object(record) => return Ok(record),
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
    };
    Err(format!(r#"is {kind}, not an object. A record looks like {{"prompt": "...", "completion": "..."}}"#))
}

/// Within an array, a list or a string is a record too.
pub(super) fn element(value: Value) -> Result<Record, String> {
    match value {
        Value::Array(values) => Ok((1_usize..).map(|column| column.to_string()).zip(values).collect()),
        Value::String(text) => Ok(text_record(text)),
        other => object(other),
    }
}
