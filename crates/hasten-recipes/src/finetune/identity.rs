//! What a checkpoint says about the model and the data that it belongs to. Old checkpoints are compared with these
//! names and digests, so they must never change.

use std::path::Path;
use std::time::SystemTime;

use hasten::{Group, Result, Run, refuse};
use hasten_models::{LoadOptions, TemplateSources, Usage};
use serde_json::json;

use crate::data::Examples;

pub(crate) const MODEL: &str = "model";
pub(crate) const MODEL_NAME: &str = "model name";
pub(crate) const USAGE: &str = "usage";
pub(crate) const LORA_SCALE: &str = "LoRA scale";
pub(crate) const TRAINED_TOKENS: &str = "trained tokens";
pub(crate) const QUANTIZATION: &str = "quantization";
pub(crate) const CHAT_TEMPLATE: &str = "chat template";
pub(super) const DATA: &str = "data";
/// In seconds since 1970.
pub(super) const STARTED: &str = "start time";
/// The first release stated none, and made other tokens of some records.
pub(super) const ENCODING: &str = "encoding";
/// The first release stated none, and decayed all.
pub(super) const DECAYED: &str = "set of decayed parameters";
pub(super) const DECAYED_MATRICES: &str = "all but norms and biases";

pub(super) struct Identity<'a> {
    pub(super) model_name: &'a str,
    pub(super) model: String,
    pub(super) data: String,
    pub(super) options: &'a LoadOptions,
    /// The chat template, if it is not the model's own.
    pub(super) templates: Option<&'a TemplateSources>,
    pub(super) started: SystemTime,
    pub(super) usage: &'a Usage,
}

impl Identity<'_> {
    /// Each machine has read its own copy of the files.
    pub(super) fn check_is_shared(&self, group: &Group) -> Result<()> {
        let all =
            group.all_gather_object("comparing the model and the data", &[self.model.clone(), self.data.clone()])?;
        for (at, name) in [MODEL, DATA].into_iter().enumerate() {
            if let Some(rank) = all.iter().position(|other| other[at] != all[0][at]) {
                refuse!(
                    "rank {rank} has not the same {name} as rank 0. Give every machine the same files and options."
                );
            }
        }
        Ok(())
    }

    pub(super) fn mark(&self, run: &mut Run<Examples>) {
        run.identify(MODEL, &self.model);
        run.identify(DATA, &self.data);
        if let Some(lora) = &self.options.lora {
            run.identify(LORA_SCALE, lora.scale());
            run.annotate(TRAINED_TOKENS, json!(lora.trained_tokens));
        }
        if let Some(kind) = self.options.quantization {
            run.identify(QUANTIZATION, kind);
        }
        if let Some(templates) = self.templates {
            run.annotate(CHAT_TEMPLATE, json!(templates));
        }
        run.annotate(ENCODING, 2);
        run.annotate(STARTED, self.started.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs());
        run.annotate(USAGE, json!(self.usage));
        // `merge-weights` may be run from another working folder.
        let folder = Path::new(self.model_name).canonicalize().ok().filter(|path| path.is_dir());
        run.annotate(MODEL_NAME, folder.as_deref().and_then(Path::to_str).unwrap_or(self.model_name));
    }
}
