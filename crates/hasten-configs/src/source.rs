//! An item of hasten's `data`, which is written `NAME[,key=value]...`.

use std::fmt;
use std::path::Path;

use serde_json::{Map, Value};

use crate::keys::{Keys, as_text};

const KEYS: [&str; 6] = ["config", "split", "revision", "files", "source", "target"];
/// What `datasets.load_dataset` takes in a dataset's place, to read the `data_files` as that format.
const FORMATS: [&str; 5] = ["json", "csv", "parquet", "arrow", "text"];
pub(crate) const PACKING: &str = "hasten computes nothing on padding anyway, but its batch counts examples and not \
    packed rows. So an update has fewer tokens, unless you raise --batch-size";
pub(crate) const OWN_TEMPLATE: &str = "the prompt's format may differ. hasten uses the model's own chat template, or \
    plain text if it has none. For another, pass --chat-template FILE_OR_MODEL";

/// A path or a Hub id, with the keys that choose its rows and columns.
#[derive(Clone)]
pub(crate) struct Source {
    name: String,
    keys: Vec<(&'static str, String)>,
}

impl Source {
    pub(crate) fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), keys: Vec::new() }
    }

    pub(crate) fn with(mut self, key: &'static str, values: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.keys.extend(values.into_iter().map(|value| (key, value.into())));
        self
    }

    /// What `datasets.load_dataset(path, name, split=, revision=, data_files=)` reads, with those keys under `block`.
    ///
    /// `default_split` is for a dataset on the Hub, where the tool's is not the one that hasten would take.
    pub(crate) fn of_load_dataset(keys: &mut Keys, block: &str, path: &str, default_split: Option<&str>) -> Vec<Self> {
        let files = keys.list(&format!("{block}.data_files"));
        let config = keys.text(&format!("{block}.name"));
        let revision = keys.text(&format!("{block}.revision"));
        let split = keys.text(&format!("{block}.split"));
        keys.unused(&beneath(block, "data_files name revision split"), "part of a source of data");

        let is_format = FORMATS.contains(&path);
        if !is_format && Path::new(path).extension().is_none_or(|extension| !is_data_extension(extension)) {
            let source = Self::new(path).with("config", config).with("revision", revision).with("files", files);
            return vec![source.with("split", split.as_deref().or(default_split))];
        }
        // `datasets` calls all the rows of local files `train`.
        let split = split.filter(|split| split != "train");
        let names = if is_format { files } else { vec![path.to_owned()] };
        if names.is_empty() {
            keys.refuse(&format!("{block}.data_files"), format!("it must name the {path} files to read"));
        } else if names.len() > 1 && split.is_some() {
            keys.refuse(&format!("{block}.split"), "hasten slices each file by itself. Name their folder in data=");
        }
        names.into_iter().map(|name| Self::new(name).with("split", split.clone())).collect()
    }

    fn check(&self) -> Result<(), String> {
        match self.keys.iter().find(|(_, value)| value.contains(',')) {
            Some((key, value)) => Err(format!("`{key}` is {value:?}, and cannot hold a comma")),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)?;
        self.keys.iter().try_for_each(|(key, value)| write!(formatter, ",{key}={value}"))
    }
}

fn is_data_extension(extension: &std::ffi::OsStr) -> bool {
    ["json", "jsonl", "csv", "parquet", "arrow", "txt"].iter().any(|known| extension == *known)
}

/// The patterns for `names` under `block`.
pub(crate) fn beneath(block: &str, names: &str) -> String {
    names.split_whitespace().map(|name| format!("{block}.{name}")).collect::<Vec<_>>().join(" ")
}

/// Sets `data` or `eval_data` to the sources that the block `key` came to.
pub(crate) fn set_sources(keys: &mut Keys, key: &str, option: &'static str, sources: &[Source]) {
    if let Some(problem) = sources.iter().find_map(|source| source.check().err()) {
        keys.refuse(key, problem);
    } else if !sources.is_empty() {
        keys.set_list(key, option, sources.iter().map(ToString::to_string).collect());
    }
}

/// The remedy for a prompt format that hasten lacks.
pub(crate) fn instead(option: &str, sources: &[Source]) -> String {
    let overrides: Vec<_> = sources.iter().map(|source| format!("'{option}={source}'")).collect();
    let overrides = if overrides.is_empty() { format!("{option}=FILE") } else { overrides.join(" ") };
    format!("To take the records as hasten reads them, in the model's chat template, pass {overrides}")
}

/// An item of `data` in hasten's own YAML, such as `{path: owner/name, split: train}`, as it would be typed.
pub fn source_from_mapping(mapping: &Map<String, Value>) -> Result<String, String> {
    let Some(Value::String(path)) = mapping.get("path") else {
        return Err("a source needs a `path`, which is a file, a folder or a Hub id".to_owned());
    };
    let mut source = Source::new(path);
    for (name, value) in mapping.iter().filter(|(name, value)| *name != "path" && !value.is_null()) {
        let Some(key) = KEYS.into_iter().find(|key| key == name) else {
            return Err(format!("a source has no key `{name}`. It has path, {}", KEYS.join(", ")));
        };
        for item in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            // YAML has already turned `1.10` into 1.1.
            let text = if item.is_f64() { None } else { as_text(item) };
            source.keys.push((key, text.ok_or_else(|| format!("`{key}` takes text. Put its value in quotes"))?));
        }
    }
    source.check()?;
    Ok(source.to_string())
}
