//! The Python files of a model that has code of its own. They are fetched only once the user trusts them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use hasten::Result;
use hasten_hub::ModelFiles;
use serde_json::Value;

use crate::hub_error;
use crate::json_config::JsonConfig;
use crate::pretrained::read_json;

/// The Python files that belong to a saved model. Its config keeps an `auto_map` only if they were saved with it.
pub fn code_files(files: &ModelFiles) -> Result<Vec<PathBuf>> {
    match read_json(files, "config.json")? {
        Some(config) if config.get("auto_map").is_some() => fetch(files, &config),
        _ => Ok(Vec::new()),
    }
}

/// The modules that the `auto_map`s of the model and its tokenizer name, and those that they import. They lie
/// beside the config afterwards.
pub(super) fn fetch(files: &ModelFiles, config: &JsonConfig) -> Result<Vec<PathBuf>> {
    let tokenizer_config = read_json(files, "tokenizer_config.json")?.unwrap_or_default();
    let classes = [config, &tokenizer_config].map(|config| config.get("auto_map").map(class_names).unwrap_or_default());
    // transformers itself fetches a class of another repository, which is named as `owner/repo--module.Class`.
    let own_classes = classes.into_iter().flatten().filter(|class| !class.contains("--"));
    let mut wanted: Vec<String> = own_classes.filter_map(|class| Some(class.rsplit_once('.')?.0.to_owned())).collect();
    let mut paths = BTreeMap::new();
    while let Some(module) = wanted.pop() {
        if paths.contains_key(&module) {
            continue;
        }
        let path = files.require(&format!("{module}.py")).map_err(hub_error)?;
        wanted.extend(relative_imports(&fs_err::read_to_string(&path)?));
        paths.insert(module, path);
    }
    Ok(paths.into_values().collect())
}

/// A tokenizer's entry lists a slow and a fast class, of which either may be null.
fn class_names(auto_map: &Value) -> Vec<&str> {
    match auto_map {
        Value::String(name) => vec![name],
        Value::Array(names) => names.iter().flat_map(class_names).collect(),
        Value::Object(entries) => entries.values().flat_map(class_names).collect(),
        _ => Vec::new(),
    }
}

/// The `name` of each `from .name import`.
fn relative_imports(source: &str) -> Vec<String> {
    let imports = source.lines().filter_map(|line| line.trim_start().strip_prefix("from .")?.split_once(" import"));
    imports.map(|(module, _)| module.to_owned()).filter(|module| !module.is_empty() && !module.contains('.')).collect()
}
