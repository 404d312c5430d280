//! The YAML that opens a dataset's README: its configs, their files, and the names of its classes.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::patterns::SplitPatterns;

/// Options of `datasets`' readers that would give other records than hasten reads.
const UNSUPPORTED: [&str; 14] = [
    "column_names",
    "columns",
    "comment",
    "escapechar",
    "filters",
    "header",
    "names",
    "nrows",
    "quotechar",
    "quoting",
    "sample_by",
    "skipfooter",
    "skiprows",
    "usecols",
];
pub(super) const DEFAULT_CONFIG: &str = "default";

#[derive(Default)]
pub(super) struct Card(Map<String, Value>);

/// One entry of `configs`.
#[derive(Clone, Copy)]
pub(super) struct ConfigEntry<'a>(&'a Value);

/// A value that may be one item or a list of them.
fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}

/// YAML makes a number of a name such as `2019`.
fn as_name(value: &Value) -> Option<String> {
    match value {
        Value::String(name) => Some(name.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

fn config_name(entry: &Value) -> String {
    as_name(&entry["config_name"]).unwrap_or_else(|| DEFAULT_CONFIG.to_owned())
}

/// What stands between the `---` lines that open a README.
pub(super) fn front_matter(readme: &str) -> &str {
    let after_opening = readme.trim_start_matches('\u{feff}').trim_start().strip_prefix("---");
    after_opening.and_then(|rest| rest.split_once("\n---")).map_or("", |(yaml, _)| yaml)
}

impl Card {
    /// The keys of `yaml` replace those that the card has.
    pub(super) fn add(&mut self, yaml: &str) -> Result<(), String> {
        let options = serde_saphyr::options! {
            strict_booleans: true,
            with_snippet: false,
            duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        };
        let keys = serde_saphyr::from_str_with_options(yaml, options).map_err(|error| error.to_string())?;
        if let Value::Object(keys) = keys {
            self.0.extend(keys);
        }
        Ok(())
    }

    pub(super) fn configs(&self) -> Vec<ConfigEntry<'_>> {
        self.0.get("configs").map_or(&[][..], items).iter().map(ConfigEntry).collect()
    }

    /// For each column of a `ClassLabel` or of a list of them, what its numbers stand for.
    pub(super) fn class_names(&self, config: &str) -> BTreeMap<String, Vec<String>> {
        let infos = self.0.get("dataset_info").map_or(&[][..], items);
        let Some(info) = infos.iter().find(|info| config_name(info) == config) else { return BTreeMap::new() };
        let named = |feature: &Value| Some((as_name(&feature["name"])?, classes_of(feature)?));
        items(&info["features"]).iter().filter_map(named).collect()
    }
}

fn classes_of(feature: &Value) -> Option<Vec<String>> {
    let names = ["dtype", "sequence", "list"].iter().find_map(|key| feature[key].pointer("/class_label/names"))?;
    match names {
        Value::Array(names) => names.iter().map(as_name).collect(),
        Value::Object(names) => (0..names.len()).map(|id| as_name(names.get(&id.to_string())?)).collect(),
        _ => None,
    }
}

impl<'a> ConfigEntry<'a> {
    pub(super) fn name(self) -> String {
        config_name(self.0)
    }

    pub(super) fn is_default(self) -> bool {
        self.0["default"] == true || self.name() == DEFAULT_CONFIG
    }

    pub(super) fn text(self, key: &str) -> Option<&'a str> {
        self.0[key].as_str()
    }

    pub(super) fn unsupported_option(self) -> Option<&'static str> {
        // `header: null` says that the first row is a record.
        UNSUPPORTED.into_iter().find(|&key| self.0.get(key).is_some_and(|value| key == "header" || !value.is_null()))
    }

    /// Its `data_files`. Patterns with no split are `train`. `None` if an entry has neither form.
    pub(super) fn patterns(self) -> Option<SplitPatterns> {
        let texts = |value: &Value| items(value).iter().map(|item| item.as_str().map(str::to_owned)).collect();
        let entries = &self.0["data_files"];
        if entries.is_null() {
            return Some(Vec::new());
        }
        if let Some(patterns) = texts(entries) {
            return Some(vec![("train".to_owned(), patterns)]);
        }
        items(entries).iter().map(|entry| Some((as_name(&entry["split"])?, texts(&entry["path"])?))).collect()
    }
}
