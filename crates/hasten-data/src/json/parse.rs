//! From one JSON value to a record, or to what is wrong with it.

use serde_json::Value;

use crate::error::{JsonMistake, RowError};
use crate::row::{Record, text_record};

pub(super) fn line(text: &str) -> Result<Value, RowError> {
    serde_json::from_str(text).map_err(|error| {
        let near = text.as_bytes().get(error.column().saturating_sub(1)..).unwrap_or_default();
        invalid(&error, error.column(), mistake(near))
    })
}

/// `near` starts at the byte that the parser did not accept.
pub(super) fn mistake(near: &[u8]) -> Option<JsonMistake> {
    if near.starts_with(b"NaN") || near.starts_with(b"Infinity") {
        Some(JsonMistake::NonFiniteNumber)
    } else if near.starts_with(b"'") {
        Some(JsonMistake::SingleQuotes)
    } else {
        None
    }
}

pub(super) fn invalid(error: &serde_json::Error, column: usize, mistake: Option<JsonMistake>) -> RowError {
    // `serde_json` gives its reason only as text, followed by a place that does not count from the file's start.
    let message = error.to_string();
    match message.rsplit_once(" at line ").map_or(&*message, |(reason, _)| reason) {
        "recursion limit exceeded" => RowError::TooDeep,
        reason => RowError::InvalidJson { reason: reason.to_owned(), column, mistake },
    }
}

pub(super) fn object(value: Value) -> Result<Record, RowError> {
    let found = match value {
        Value::Object(record) => return Ok(record),
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
    };
    Err(RowError::NotAnObject { found })
}

/// Within an array, a list or a string is a record too.
pub(super) fn element(value: Value) -> Result<Record, RowError> {
    match value {
        Value::Array(values) => Ok((1_usize..).map(|column| column.to_string()).zip(values).collect()),
        Value::String(text) => Ok(text_record(text)),
        other => object(other),
    }
}
