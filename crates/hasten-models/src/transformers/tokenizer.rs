//! The tokenizer of a model whose files only transformers can convert, such as DeBERTa's `spm.model`.

use hasten::torch::python::Argument;
use hasten::{Error, Result, refuse};
use hasten_hub::{Hub, ModelFiles, Tokenizer};
use serde_json::json;

use super::{TransformersArchitecture, python_module};
use crate::hub_error;

impl TransformersArchitecture {
    /// hasten's own reading of the files if it has one, and else that of transformers.
    pub(crate) fn tokenizer(&self, hub: &Hub, files: &ModelFiles, model_type: Option<&str>) -> Result<Tokenizer> {
        let own_error = match Tokenizer::load_for(files, model_type) {
            Err(hasten_hub::Error::NotFound(error)) => error,
            outcome => return outcome.map_err(hub_error),
        };
        let arguments = [json!(files.name()), json!(self.runs_own_code)].map(Argument::Json);
        let temporary_folder = match python_module("tokenizer")?.call_method("convert", &arguments) {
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
}
