//! The files of a saved model, but for its weights.

use std::path::Path;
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
const WEIGHT_NAMES: [(&str, &str); 4] = [
    ("model", ".safetensors"),
    ("pytorch_model", ".bin"),
    ("adapter_model", ".safetensors"),
    ("adapter_model", ".bin"),
];

#[derive(Default)]
pub(crate) struct SavedForm {
    pub(crate) is_adapter: bool,
    /// The model's, or the adapter's.
    pub(crate) config: Value,
    pub(crate) generation: GenerationConfig,
    pub(crate) tokenizer: Option<Rc<Tokenizer>>,
    pub(crate) usage: Usage,
}

impl SavedForm {
    /// Makes the folder, and writes all but the weights.
    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        fs_err::create_dir_all(folder)?;
        self.tokenizer.iter().try_for_each(|tokenizer| tokenizer.save(folder)).map_err(hub_error)?;
        let write_json = |file, value: &Value| fs_err::write(folder.join(file), format!("{value:#}\n"));
        if self.usage != Usage::default() {
            write_json(USAGE_FILE, &json!(self.usage))?;
        }
        let mut generation = self.generation.keys.clone();
        // So that transformers translates in the trained direction without being told.
        if let (Some(tokenizer), Some(source), Some(target)) =
            (&self.tokenizer, &self.usage.source_lang, &self.usage.target_lang)
        {
            let bytes = fs_err::read(folder.join(TOKENIZER_CONFIG)).unwrap_or_default();
            let mut config: Map<String, Value> = serde_json::from_slice(&bytes).unwrap_or_default();
            config.insert("src_lang".to_owned(), json!(source));
            config.insert("tgt_lang".to_owned(), json!(target));
            write_json(TOKENIZER_CONFIG, &config.into())?;
            if !self.is_adapter {
                let first_token = tokenizer.language_token(target).map_err(hub_error)?;
                generation.insert("forced_bos_token_id".to_owned(), first_token.into());
            }
        }
        if !self.usage.end_tokens.is_empty() {
            let mut all = self.generation.end_tokens.clone();
            all.extend(self.usage.end_tokens.iter().filter(|token| !self.generation.end_tokens.contains(token)));
            generation.insert("eos_token_id".to_owned(), all.into());
        }

        // An adapter needs one only where it differs from its base.
        let is_changed = generation != self.generation.keys;
        let is_needed = if self.is_adapter { !self.usage.end_tokens.is_empty() } else { self.generation.is_a_file };
        if is_changed {
            generation.insert("_from_model_config".to_owned(), false.into());
        }
        if is_changed || is_needed {
            write_json(GENERATION_FILE, &generation.into())?;
        }
        Ok(write_json(if self.is_adapter { peft::CONFIG_FILE } else { CONFIG_FILE }, &self.config)?)
    }
}

/// Whether a file of this name is part of a saved model or adapter, whichever tool wrote it.
pub fn is_model_file(name: &str) -> bool {
    let is_weights = |(stem, extension): (&str, &str)| {
        let Some(rest) = name.strip_prefix(stem) else { return false };
        rest.strip_suffix(".index.json") == Some(extension)
            || rest.strip_suffix(extension).is_some_and(|middle| middle.is_empty() || is_shard_number(middle))
    };
    WEIGHT_NAMES.into_iter().any(is_weights)
        || [CONFIG_FILE, GENERATION_FILE, USAGE_FILE, peft::CONFIG_FILE].contains(&name)
        || Tokenizer::FILES.contains(&name)
}

/// As in `-00001-of-00004`. A user's `model-1000.safetensors` is no shard.
fn is_shard_number(text: &str) -> bool {
    let numbers = text.strip_prefix('-').and_then(|numbers| numbers.split_once("-of-"));
    numbers.is_some_and(|(index, count)| index.parse::<u32>().is_ok() && count.parse::<u32>().is_ok())
}
