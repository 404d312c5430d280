//! A dataset on the Hub stores its classes as numbers, and their names in its card.

use hasten_data::Record;
use hasten_models::Labels;
use serde_json::Value;

use super::{DataFile, Expected};

pub(super) struct ClassNames {
    column: String,
    names: Vec<String>,
}

impl ClassNames {
    /// Those of the file's label `column`, unless the labels are a model's that calls its classes otherwise.
    pub(super) fn of(file: &DataFile, column: &str, expected: &Expected) -> Option<Self> {
        let (column, names) = file.class_names().iter().find(|(name, _)| name.eq_ignore_ascii_case(column))?;
        let are_wanted = match expected {
            Expected::Exactly(labels) => names.iter().any(|name| labels.names().contains(name)),
            Expected::Any { as_values, .. } => *as_values != Some(true),
        };
        are_wanted.then(|| Self { column: column.clone(), names: names.clone() })
    }

    /// A number that has no name, such as the -1 of unlabelled test data, stays.
    pub(super) fn apply(&self, record: &mut Record) {
        let values = match record.get_mut(&self.column) {
            Some(Value::Array(values)) => &mut values[..],
            Some(value) => std::slice::from_mut(value),
            None => &mut [],
        };
        for value in values {
            let number = value.as_u64().or_else(|| value.as_str()?.parse().ok());
            if let Some(name) = number.and_then(|number| self.names.get(number as usize)) {
                *value = name.as_str().into();
            }
        }
    }
}

/// The datasets' classes in their own order, for a new last layer. `None` if the model's `own` include them all.
pub(super) fn in_datasets_order<'a>(files: impl Iterator<Item = &'a DataFile>, own: Option<&Labels>) -> Option<Labels> {
    let mut has_lists = false;
    let mut names = Vec::new();
    for file in files {
        let Some(classes) = &file.named_classes else { continue };
        has_lists |= file.first.get(&classes.column).is_some_and(Value::is_array);
        for name in &classes.names {
            if !names.contains(name) {
                names.push(name.clone());
            }
        }
    }
    let known = own.map_or(&[][..], Labels::names);
    if names.iter().all(|name| known.contains(name)) {
        return None;
    }
    Some(if has_lists { Labels::MultiLabel(names) } else { Labels::Classes(names) })
}
