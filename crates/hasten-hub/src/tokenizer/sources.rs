//! A tokenizer's files, held in memory so that saving, hours later, does not depend on the originals.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::thread;

use sha2::{Digest, Sha256};

use super::Tokenizer;
use super::family::Family;
use crate::files::{JsonObject, parse_object};
use crate::{Error, ModelFiles, Result, atomic};

pub(super) const DEFINITION: &str = "tokenizer.json";
pub(super) const CONFIG: &str = "tokenizer_config.json";
pub(super) const LEGACY_MAP: &str = "special_tokens_map.json";
pub(super) const ADDED_TOKENS: &str = "added_tokens.json";
pub(super) const TEMPLATE: &str = "chat_template.jinja";
/// Where the processor of a model with a tower kept its template before that.
pub(super) const PROCESSOR_TEMPLATE: &str = "chat_template.json";

pub(super) struct Source {
    pub(super) path: PathBuf,
    pub(super) bytes: Vec<u8>,
}

impl Source {
    pub(super) fn text(&self) -> Result<&str> {
        str::from_utf8(&self.bytes).map_err(|problem| Error::malformed(&self.path, problem))
    }
}

pub(super) struct Sources(BTreeMap<&'static str, Source>);

impl Sources {
    /// Reads the files side by side: most are absent, and each can cost a round trip to find that out.
    pub(super) fn read(files: &ModelFiles) -> Result<Self> {
        let read = |name| -> Result<_> {
            let Some(path) = files.get(name)? else { return Ok(None) };
            let bytes = fs_err::read(&path).map_err(Error::Disk)?;
            Ok(Some((name, Source { path, bytes })))
        };
        thread::scope(|scope| {
            let readers: Vec<_> = Tokenizer::FILES.iter().map(|&name| scope.spawn(move || read(name))).collect();
            readers
                .into_iter()
                .filter_map(|reader| reader.join().unwrap_or_else(|panic| resume_unwind(panic)).transpose())
                .collect::<Result<_>>()
                .map(Self)
        })
    }

    pub(super) fn get(&self, name: &str) -> Option<&Source> {
        self.0.get(name)
    }

    pub(super) fn hash_into(&self, digest: &mut Sha256) {
        for (name, Source { bytes, .. }) in &self.0 {
            digest.update(format!("{name} {}\n", bytes.len()));
            digest.update(bytes);
        }
    }

    pub(super) fn insert(&mut self, name: &'static str, source: Source) {
        self.0.insert(name, source);
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    /// The JSON object in a file, or an empty one if there is no such file.
    pub(super) fn object(&self, name: &str) -> Result<JsonObject> {
        self.get(name).map_or_else(|| Ok(JsonObject::new()), |source| parse_object(&source.path, &source.bytes))
    }

    /// The files of [`Family::files`], if all are there.
    pub(super) fn vocabularies(&self, family: Family) -> Option<Vec<&Source>> {
        family.files().iter().map(|name| self.get(name)).collect()
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        self.0.iter().try_for_each(|(name, source)| atomic::write(&folder.join(name), &source.bytes))
    }

    /// Why no tokenizer can be made of these files.
    pub(super) fn insufficient(&self, files: &ModelFiles, family: Option<Family>) -> Error {
        let model = files.name();
        let is_vocabulary = |name: &&&str| {
            name.starts_with("vocab.")
                || **name == "tekken.json"
                || matches!(name.rsplit('.').next(), Some("model" | "spm"))
        };
        let missing = family.and_then(|family| family.files().iter().find(|name| self.get(name).is_none()));
        let not_cached = files.not_cached(DEFINITION).or_else(|| files.not_cached(missing?));
        not_cached.unwrap_or_else(|| {
            Error::NotFound(match (missing, self.0.keys().find(is_vocabulary)) {
                (Some(missing), _) => format!(
                    "{model} has no {DEFINITION} and no {missing}. Save the model's tokenizer beside its weights"
                ),
                (None, Some(vocabulary)) => format!(
                    "{model} has {vocabulary} but no {DEFINITION}, and names no tokenizer_class that hasten can read \
                     without one. To convert it, put the model in a folder and run in Python: \
                     transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
                ),
                (None, None) => format!("{model} has no {DEFINITION}. Save the model's tokenizer beside its weights"),
            })
        })
    }
}
