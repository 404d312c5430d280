//! Where a record has its label or its labels. A problem is worded to follow "line N".

use std::fmt;

use hasten_data::Record;
use serde_json::Value;

use super::columns::{find, kind_of, missing, shortened};
use super::label_list::{LabelList, is_present};
use super::labels::{is_missing_value, is_no_class};

#[derive(Clone, Debug)]
pub(crate) enum LabelSource {
    /// A column with one label, or with a list of them.
    Column { name: String, separator: Option<String> },
    /// For each label, a column of that name with 0 or 1.
    Indicators(Vec<String>),
}

impl LabelSource {
    pub(super) fn columns(&self) -> &[String] {
        match self {
            Self::Column { name, .. } => std::slice::from_ref(name),
            Self::Indicators(names) => names,
        }
    }

    /// The column that `--target` would name.
    pub(super) fn target(&self) -> Option<String> {
        match self {
            Self::Column { name, .. } => Some(name.clone()),
            Self::Indicators(_) => None,
        }
    }

    /// One label as it is written, or several as the JSON of a [`LabelList`]. It is empty if the record does not say.
    pub(super) fn read(&self, record: &Record) -> Result<String, String> {
        match self {
            Self::Column { name, separator } => read_column(record, name, separator.as_deref()),
            Self::Indicators(names) => read_indicators(record, names),
        }
    }
}

fn read_column(record: &Record, column: &str, separator: Option<&str>) -> Result<String, String> {
    let written = match find(record, column) {
        None | Some(Value::Null) => return Ok(String::new()),
        Some(Value::String(text)) => text.trim().to_owned(),
        Some(plain @ (Value::Number(_) | Value::Bool(_))) => plain.to_string(),
        Some(several) if LabelList::of_json(several).is_some() => return Ok(several.to_string()),
        Some(other) => {
            return Err(format!(
                "has {} in `{column}` that does not hold labels. It needs one label, a list of names or numbers, or an \
                 object with 0 or 1 for each name.",
                kind_of(other)
            ));
        }
    };
    let Some(separator) = separator else { return Ok(written) };
    // No labels, joined, are a blank cell. So only the other spellings stand for a missing value.
    if LabelList::parse(&written).is_some()
        || is_no_class(&written)
        || (!written.is_empty() && is_missing_value(&written))
    {
        return Ok(written);
    }
    // A list that was written out with no quotes, as in `[a, b]`.
    let inner = written.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let cell = match inner {
        Some(inner) if !inner.contains(['[', ']']) => inner,
        _ => &written,
    };
    Ok(cell.split(separator).map(str::trim).filter(|name| !name.is_empty()).collect::<Value>().to_string())
}

fn read_indicators(record: &Record, columns: &[String]) -> Result<String, String> {
    let mut indicators = Record::new();
    for column in columns {
        let Some(value) = find(record, column) else { return Err(missing(record, column)) };
        let written = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
        // Data sets write -1 in the rows that nobody has labelled.
        if is_missing_value(&written) || written == "-1" {
            return Ok(String::new());
        }
        let Some(is_present) = is_present(&written) else {
            return Err(format!("has {:?} in `{column}`, where 0 or 1 is needed.", shortened(&written)));
        };
        indicators.insert(column.clone(), u8::from(is_present).into());
    }
    Ok(Value::Object(indicators).to_string())
}

impl fmt::Display for LabelSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Column { name, separator: None } => write!(formatter, "`{name}`"),
            Self::Column { name, separator: Some(separator) } => write!(formatter, "`{name}`, split at {separator:?},"),
            Self::Indicators(names) => write!(formatter, "`{}`", names.join("`, `")),
        }
    }
}
