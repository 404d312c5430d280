//! A dataset on the Hub stores its classes as numbers, and their names in its card.

use hasten::{Result, refuse};
use hasten_data::Record;
use hasten_models::Labels;
use serde_json::Value;

use super::columns::find;
use super::labels::are_placeholders;
use super::remarks::{MOST_NAMED, list};
use super::{DataFile, Expected};
use crate::finetune::announce::say;

pub(super) struct ClassNames {
    column: String,
    names: Vec<String>,
}

impl ClassNames {
    /// Those of the file's label `column`, unless the labels are a model's that calls its classes otherwise.
    pub(super) fn of(file: &DataFile, column: &str, expected: &Expected) -> Option<Self> {
        let (column, names) = file.class_names().iter().find(|(name, _)| name.eq_ignore_ascii_case(column))?;
        let own = match expected {
            Expected::Exactly(labels) => labels.names(),
            Expected::Any { as_values: Some(true), .. } => return None,
            Expected::Any { own, .. } => own.map_or(&[][..], Labels::names),
        };
        let names: Vec<_> = names.iter().map(|name| as_spelt_in(own, name).clone()).collect();
        if matches!(expected, Expected::Exactly(_)) && !names.iter().any(|name| own.contains(name)) {
            if !are_placeholders(own) && own.iter().any(|name| name.parse::<f64>().is_err()) {
                say(format_args!(
                    "Warning: {} calls its classes {}, and the model {}. Check that they are in the same order.",
                    file.name,
                    list(names, MOST_NAMED).unwrap_or_default(),
                    list(own.to_vec(), MOST_NAMED).unwrap_or_default()
                ));
            }
            return None;
        }
        Some(Self { column: column.clone(), names })
    }

    /// Refuses a source beside this one whose classes are bare numbers, which would all be classes of their own.
    pub(super) fn check_goes_with(&self, file: &DataFile, column: &str) -> Result<()> {
        let first = find(&file.first, column).and_then(|label| label.as_array().map_or(Some(label), |all| all.first()));
        if let Some(number) = first.and_then(as_position)
            && !self.names.contains(&number.to_string())
        {
            let named = self.names.iter().enumerate().map(|(position, name)| format!("{position} is {name:?}"));
            refuse!(
                "{} has numbers for classes, and another source has names, where {}. Write those names in it too.",
                file.name,
                list(named.collect(), MOST_NAMED).unwrap_or_default()
            );
        }
        Ok(())
    }

    /// A number that has no name, such as the -1 of unlabelled test data, stays.
    pub(super) fn apply(&self, record: &mut Record) {
        let values = match record.get_mut(&self.column) {
            Some(Value::Array(values)) => &mut values[..],
            Some(value) => std::slice::from_mut(value),
            None => &mut [],
        };
        for value in values {
            if let Some(name) = as_position(value).and_then(|number| self.names.get(number as usize)) {
                *value = name.as_str().into();
            }
        }
    }
}

fn as_position(label: &Value) -> Option<u64> {
    label.as_u64().or_else(|| label.as_str()?.parse().ok())
}

/// The model's class of this name, whatever the letter case, or else the name itself.
fn as_spelt_in<'a>(own: &'a [String], name: &'a String) -> &'a String {
    if own.contains(name) {
        return name;
    }
    own.iter().find(|class| class.to_lowercase() == name.to_lowercase()).unwrap_or(name)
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
