//! The files of a saved model, but for its weights.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use hasten::Result;
use hasten_hub::Tokenizer;
use serde_json::{Map, Value, json};

use crate::generation::GenerationConfig;
use crate::lora::peft;
use crate::usage::USAGE_FILE;
use crate::{Usage, hub_error};

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const GENERATION_FILE: &str = "generation_config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// What a model with a vision or audio tower needs to read images and sounds.
pub(crate) const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];
const WEIGHT_NAMES: [(&str, &str); 4] = [
    ("model", ".safetensors"),
    ("pytorch_model", ".bin"),
    ("adapter_model", ".safetensors"),
    ("adapter_model", ".bin"),
];

/// All that is saved beside the weights: the configs, the tokenizer and `hasten.json`.
#[derive(Default)]
pub(crate) struct MetadataFiles {
    pub(crate) is_adapter: bool,
    /// The content of `config.json`, or of `adapter_config.json`.
    pub(crate) config: Value,
    /// Each tensor of an adapter's file, with the name of the parameter that it is.
    pub(crate) adapter_tensors: Vec<(String, String)>,
    pub(crate) generation: GenerationConfig,
    pub(crate) tokenizer: Option<Rc<Tokenizer>>,
    /// The [`PROCESSOR_FILES`] that the base model has, with their content.
    pub(crate) processor: Vec<(&'static str, Value)>,
    pub(crate) usage: Usage,
    /// The Python files of a model that has its own, which are copied.
    pub(crate) code_files: Vec<PathBuf>,
}

impl MetadataFiles {
    /// Makes the folder, and writes all but the weights.
    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        fs_err::create_dir_all(folder)?;
        if let Some(tokenizer) = &self.tokenizer {
            tokenizer.save(folder).map_err(hub_error)?;
        }
        for path in &self.code_files {
            // Read first, because the folder may be the original's.
            let bytes = fs_err::read(path)?;
            fs_err::write(folder.join(path.file_name().unwrap_or_default()), bytes)?;
        }
        if self.usage != Usage::default() {
            write_json(folder, USAGE_FILE, &json!(self.usage))?;
        }
        for (file, content) in &self.processor {
            write_json(folder, file, content)?;
        }
        let mut generation = self.generation.keys.clone();
        // So that transformers translates in the trained direction without being told.
        if let Some(tokenizer) = &self.tokenizer
            && let Some(source_lang) = &self.usage.source_lang
            && let Some(target_lang) = &self.usage.target_lang
        {
            set_tokenizer_languages(folder, source_lang, target_lang)?;
            if !self.is_adapter {
                let language_token = tokenizer.language_token(target_lang).map_err(hub_error)?;
                generation.insert("forced_bos_token_id".to_owned(), language_token.into());
            }
        }
        if !self.usage.end_tokens.is_empty() {
            let known = &self.generation.eos_token_ids;
            let learnt = self.usage.end_tokens.iter().filter(|token| !known.contains(token));
            generation.insert("eos_token_id".to_owned(), known.iter().chain(learnt).copied().collect());
        }

        // An adapter needs a generation config only where that differs from its base's.
        let is_changed = generation != self.generation.keys;
        let is_needed = if self.is_adapter { !self.usage.end_tokens.is_empty() } else { self.generation.is_from_file };
        if is_changed {
            generation.insert("_from_model_config".to_owned(), false.into());
        }
        if is_changed || is_needed {
            write_json(folder, GENERATION_FILE, &generation.into())?;
        }
        write_json(folder, if self.is_adapter { peft::CONFIG_FILE } else { CONFIG_FILE }, &self.config)
    }
}

fn write_json(folder: &Path, file: &str, value: &Value) -> Result<()> {
    Ok(fs_err::write(folder.join(file), format!("{value:#}\n"))?)
}

fn set_tokenizer_languages(folder: &Path, source_lang: &str, target_lang: &str) -> Result<()> {
    let bytes = fs_err::read(folder.join(TOKENIZER_CONFIG)).unwrap_or_default();
    let mut config: Map<String, Value> = serde_json::from_slice(&bytes).unwrap_or_default();
    config.insert("src_lang".to_owned(), json!(source_lang));
    config.insert("tgt_lang".to_owned(), json!(target_lang));
    write_json(folder, TOKENIZER_CONFIG, &config.into())
}

/// Whether a file of this name is part of a saved model or adapter, whichever tool wrote it.
pub fn is_model_file(name: &str) -> bool {
    WEIGHT_NAMES.into_iter().any(|(stem, extension)| is_weights_file(name, stem, extension))
        || [CONFIG_FILE, GENERATION_FILE, USAGE_FILE, peft::CONFIG_FILE].contains(&name)
        || PROCESSOR_FILES.contains(&name)
        || Tokenizer::FILES.contains(&name)
}

/// Whether `name` is the single file of this stem and extension, one of its shards, or their index.
fn is_weights_file(name: &str, stem: &str, extension: &str) -> bool {
    let Some(rest) = name.strip_prefix(stem) else { return false };
    rest.strip_suffix(".index.json") == Some(extension)
        || rest.strip_suffix(extension).is_some_and(|middle| middle.is_empty() || is_shard_number(middle))
}

/// As in `-00001-of-00004`. A user's `model-1000.safetensors` is no shard.
fn is_shard_number(text: &str) -> bool {
    let numbers = text.strip_prefix('-').and_then(|numbers| numbers.split_once("-of-"));
    numbers.is_some_and(|(index, count)| index.parse::<u32>().is_ok() && count.parse::<u32>().is_ok())
}
