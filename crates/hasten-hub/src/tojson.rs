//! The `tojson` filter of chat templates, which is Python's `json.dumps`.
//!
//! Its spacing ends up in the tokens, and the built-in filter also escapes HTML.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

use crate::tokenizer::QUOTE;

const WIDEST_INDENT: usize = 64;

#[expect(clippy::needless_pass_by_value, reason = "minijinja passes keyword arguments by value")]
pub(crate) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let invalid = |problem: String| Error::new(ErrorKind::InvalidOperation, format!("tojson: {problem}"));
    if value.is_undefined() {
        return Err(invalid("the value is undefined".into()));
    }
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(indent) if indent.kind() == ValueKind::String => Some(indent.to_string()),
        Some(indent) => Some(" ".repeat(usize::try_from(indent)?.min(WIDEST_INDENT))),
        None => None,
    };
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(invalid("separators must be a pair of strings".into())),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let mut json = serde_json::to_value(value).map_err(|problem| invalid(problem.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    Ok(Style { indent, comma, colon, ensure_ascii }.value(&json, 0))
}

/// What Python's `json.dumps(value, ensure_ascii=False)` gives.
pub fn python_json(value: &Json) -> String {
    Style { indent: None, comma: ", ".to_owned(), colon: ": ".to_owned(), ensure_ascii: false }.value(value, 0)
}

struct Style {
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
}

impl Style {
    fn value(&self, value: &Json, depth: usize) -> String {
        match value {
            Json::Array(items) => {
                format!("[{}]", self.join(items.iter().map(|item| self.value(item, depth + 1)), depth))
            }
            Json::Object(fields) => {
                let fields =
                    fields.iter().map(|(key, item)| self.string(key) + &self.colon + &self.value(item, depth + 1));
                format!("{{{}}}", self.join(fields, depth))
            }
            Json::String(text) => self.string(text),
            Json::Number(number) if number.is_f64() => number.as_f64().map(float).unwrap_or_default(),
            _ => value.to_string(),
        }
    }

    fn join(&self, items: impl Iterator<Item = String>, depth: usize) -> String {
        let items: Vec<_> = items.collect();
        if items.is_empty() {
            return String::new();
        }
        let Some(indent) = &self.indent else { return items.join(&self.comma) };
        let inner = indent.repeat(depth + 1);
        let outer = indent.repeat(depth);
        format!("\n{inner}{}\n{outer}", items.join(&format!("{}\n{inner}", self.comma)))
    }

    fn string(&self, text: &str) -> String {
        let quoted = Json::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte) if byte < 0x7f => char::from(byte).to_string(),
            _ if u32::from(unit) == u32::from(QUOTE) => QUOTE.to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}

/// Rust switches to an exponent where Python does, but writes `1e-7` for Python's `1e-07`.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
