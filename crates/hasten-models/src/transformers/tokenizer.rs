//! The tokenizer of a model that transformers runs, which must give the ids that transformers' own does.

use std::path::Path;

use hasten::torch::python::Argument;
use hasten::{Error, Result, refuse};
use hasten_hub::{Hub, ModelFiles, Tokenizer};
use serde_json::{Value, json};

use super::{TransformersArchitecture, python_module};
use crate::hub_error;

impl TransformersArchitecture {
    pub(crate) fn tokenizer(&self, hub: &Hub, files: &ModelFiles, model_type: Option<&str>) -> Result<Tokenizer> {
        let mut tokenizer = match Tokenizer::load_for(files, model_type) {
            Err(hasten_hub::Error::NotFound(error)) => {
                return converted_tokenizer(hub, files, model_type, self.runs_own_code, &error);
            }
            outcome => outcome.map_err(hub_error)?,
        };
        // Which steps go around the vocabulary depends on the model's type, by a table that only transformers has.
        let definition = files.get("tokenizer.json").map_err(hub_error)?;
        if let Some(folder) = definition.as_deref().and_then(Path::parent) {
            let arguments = [Argument::Json(json!(folder.to_string_lossy())), Argument::Object(&self.python)];
            let steps: Option<Value> = python_module("tokenizer")?.call_method("steps", &arguments)?.parse()?;
            if let Some(steps) = steps {
                tokenizer.set_steps(&steps).map_err(hub_error)?;
            }
        }
        Ok(tokenizer)
    }
}

/// For files that only transformers can convert, such as DeBERTa's `spm.model` and Mistral's `tekken.json`.
pub(crate) fn converted_tokenizer(
    hub: &Hub,
    files: &ModelFiles,
    model_type: Option<&str>,
    runs_own_code: bool,
    own_error: &str,
) -> Result<Tokenizer> {
    let arguments = [json!(files.name()), json!(files.pinned_commit()), json!(runs_own_code)].map(Argument::Json);
    let converting = python_module("tokenizer").and_then(|module| module.call_method("convert", &arguments));
    let temporary_folder = match converting {
        Err(error @ (Error::Refused(_) | Error::Torch { .. })) => {
            refuse!("{own_error}\nNor can transformers convert the tokenizer: {error}")
        }
        folder => folder?,
    };
    let converted = hub.open(&temporary_folder.attribute("name")?.text()?);
    let tokenizer = converted.and_then(|files| Tokenizer::load_for(&files, model_type));
    temporary_folder.call_method("cleanup", &[])?;
    tokenizer.map_err(hub_error)
}
