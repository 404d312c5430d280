//! Which columns of a CSV file hold numbers. Its cells are read as texts, where `datasets` gives TRL's rewards numbers.

use std::collections::{BTreeMap, BTreeSet};

use hasten_data::Record;
use serde_json::{Number, Value};

/// For each column that has had a value, whether all its values so far are numbers.
#[derive(Default)]
pub(super) struct ColumnTypes(BTreeMap<String, bool>);

/// A number as JSON writes them, so that a code such as 007 stays text.
fn number(text: &str) -> Option<Number> {
    text.trim().parse().ok()
}

impl ColumnTypes {
    pub(super) fn add(&mut self, record: &Record) {
        for (name, value) in record {
            if let Some(text) = value.as_str().filter(|text| !text.trim().is_empty()) {
                *self.0.entry(name.clone()).or_insert(true) &= number(text).is_some();
            }
        }
    }

    pub(super) fn numeric(self) -> BTreeSet<String> {
        self.0.into_iter().filter(|(_, is_numeric)| *is_numeric).map(|(name, _)| name).collect()
    }
}

/// The record with a number for each text of a `numeric` column, and null for a blank one.
pub(crate) fn with_numbers(record: &Record, numeric: &BTreeSet<String>) -> Record {
    let mut typed = record.clone();
    for (_, value) in typed.iter_mut().filter(|(name, _)| numeric.contains(*name)) {
        match value.as_str() {
            Some(text) if text.trim().is_empty() => *value = Value::Null,
            Some(text) if let Some(number) = number(text) => *value = number.into(),
            _ => {}
        }
    }
    typed
}
