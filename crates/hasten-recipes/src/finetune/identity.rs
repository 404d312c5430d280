//! What a checkpoint says about the model and the data that it belongs to. Old checkpoints are compared with these
//! names and digests, so they must never change.

use std::path::Path;

use hasten::{Group, Result, Run, refuse};
use hasten_models::{Lora, Usage};

use crate::data::Examples;

pub(crate) const MODEL: &str = "model";
pub(crate) const MODEL_NAME: &str = "model name";
pub(crate) const USAGE: &str = "usage";
pub(crate) const LORA_SCALE: &str = "LoRA scale";

pub(super) struct Identity<'a> {
    pub(super) model_name: &'a str,
    pub(super) model: String,
    pub(super) data: String,
    pub(super) lora: Option<&'a Lora>,
    pub(super) usage: &'a Usage,
}

impl Identity<'_> {
    /// Each machine has read its own copy of the files.
    pub(super) fn check_is_shared(&self, group: &Group) -> Result<()> {
        let all = group.exchange("comparing the model and the data", &[self.model.clone(), self.data.clone()])?;
        for (at, name) in [MODEL, "data"].into_iter().enumerate() {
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
        run.identify("data", &self.data);
        self.lora.iter().for_each(|lora| run.identify(LORA_SCALE, lora.scale()));
        run.annotate(USAGE, serde_json::json!(self.usage));
        // `merge-weights` may be run from another working folder.
        let folder = Path::new(self.model_name).canonicalize().ok().filter(|path| path.is_dir());
        run.annotate(MODEL_NAME, folder.as_deref().and_then(Path::to_str).unwrap_or(self.model_name));
    }
}
