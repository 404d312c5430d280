//! A model's tokenizer, from the files that transformers reads and writes.

mod decoding;
mod encoding;
mod family;
mod language_names;
mod languages;
mod special_tokens;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::thread;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::ModelWrapper;
use tokenizers::normalizers::Precompiled;

pub use self::encoding::{Paired, Side};
use self::family::Family;
use self::languages::Languages;
pub(crate) use self::special_tokens::SpecialTokens;
use crate::files::{JsonObject, parse_object};
use crate::{ChatTemplate, Error, ModelFiles, Result, atomic};

const DEFINITION: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const LEGACY_MAP: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
/// transformers writes 1e30 for "no limit", and treats anything above this as such.
const LONGEST_REAL_LIMIT: f64 = 1e20;

/// Turns text into token ids and back. It never pads, and truncates only when asked to.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    end_token: Option<u32>,
    unknown_token: Option<u32>,
    max_length: Option<usize>,
    languages: Languages,
    cleans_up_spaces: bool,
    chat_template: Option<ChatTemplate>,
    /// Held in memory so that saving, hours later, does not depend on the originals.
    sources: Sources,
}

type Sources = BTreeMap<&'static str, Source>;

struct Source {
    path: PathBuf,
    bytes: Vec<u8>,
}

impl Tokenizer {
    /// Every file name that [`Self::save`] may write.
    pub const FILES: &[&str] = &[
        DEFINITION,
        CONFIG,
        LEGACY_MAP,
        TEMPLATE,
        "added_tokens.json",
        "merges.txt",
        "sentencepiece.bpe.model",
        "spiece.model",
        "tokenizer.model",
        "vocab.json",
        "vocab.txt",
    ];

    /// Loads the tokenizer of a model, downloading all that [`Self::save`] needs.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let sources = read_sources(files)?;
        let Some(definition) = sources.get(DEFINITION) else { return Err(no_definition(files, &sources)) };
        let object =
            |name| sources.get(name).map_or_else(|| Ok(JsonObject::new()), |s| parse_object(&s.path, &s.bytes));
        let (config, legacy_map) = (object(CONFIG)?, object(LEGACY_MAP)?);
        let bad_config =
            |problem| Error::Malformed(format!("the tokenizer config of {} is malformed: {problem}", files.name()));

        let family = Family::of(files, &config)?.map(|(_, family)| family);

        // `add_bos_token` and `add_eos_token` are not read: beside a tokenizer.json, transformers 5 ignores them too.
        let mut inner =
            guard(|| parse(&definition.bytes)).map_err(|problem| Error::malformed(&definition.path, problem))?;
        let special = guard(|| Ok(special_tokens::register(&mut inner, &config, &legacy_map)?)).map_err(bad_config)?;
        let id = |role: &str| inner.token_to_id(special.get(role)?);
        Ok(Self {
            end_token: id("eos_token"),
            unknown_token: id("unk_token"),
            max_length: max_length(&config).map_err(bad_config)?,
            languages: Languages::find(family, &inner, &config),
            // transformers 5 never cleans up after BPE, which has put the spaces where they belong.
            cleans_up_spaces: config.get("clean_up_tokenization_spaces").is_some_and(|flag| flag == true)
                && !matches!(inner.get_model(), ModelWrapper::BPE(_)),
            chat_template: chat_template(&sources, &config, special),
            inner,
            sources,
        })
    }

    /// The id of `eos_token`.
    pub fn end_token(&self) -> Option<u32> {
        self.end_token
    }

    /// The id of `unk_token`.
    pub fn unknown_token(&self) -> Option<u32> {
        self.unknown_token
    }

    /// `model_max_length`, unless it is absent or stands for no limit.
    pub fn max_length(&self) -> Option<usize> {
        self.max_length
    }

    /// The model's default chat template, if it has any template.
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        self.chat_template.as_ref()
    }

    /// Writes the model's tokenizer files, unchanged, into `folder`, which is created if need be.
    pub fn save(&self, folder: &Path) -> Result<()> {
        self.sources.iter().try_for_each(|(name, source)| atomic::write(&folder.join(name), &source.bytes))
    }
}

/// Reads the files side by side: most are absent, and each can cost a round trip to find that out.
fn read_sources(files: &ModelFiles) -> Result<Sources> {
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
            .collect()
    })
}

fn no_definition(files: &ModelFiles, sources: &Sources) -> Error {
    let model = files.name();
    let vocabulary = sources.keys().find(|name| name.starts_with("vocab.") || name.rsplit('.').next() == Some("model"));
    files.not_cached(DEFINITION).unwrap_or_else(|| {
        Error::NotFound(match vocabulary {
            Some(vocabulary) => format!(
                "{model} has {vocabulary} but no {DEFINITION}, which is the only form that can be read. To convert it, \
                 put the model in a folder and run in Python: \
                 transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            ),
            None => format!("{model} has no {DEFINITION}. Save the model's tokenizer beside its weights"),
        })
    })
}

fn parse(bytes: &[u8]) -> tokenizers::Result<tokenizers::Tokenizer> {
    #[derive(Deserialize)]
    struct Outline {
        #[serde(default)]
        normalizer: Value,
    }
    // The library panics on a syntax error in some sections and on a damaged character map, so look for those first.
    check_character_maps(&serde_json::from_slice::<Outline>(bytes)?.normalizer)?;
    let mut tokenizer = tokenizers::Tokenizer::from_bytes(bytes)?;
    tokenizer.with_padding(None).with_truncation(None)?;
    Ok(tokenizer)
}

fn check_character_maps(normalizer: &Value) -> tokenizers::Result<()> {
    if normalizer["type"] == "Precompiled" && serde_json::from_str::<Precompiled>(&normalizer.to_string()).is_err() {
        return Err("its precompiled_charsmap cannot be read".into());
    }
    normalizer["normalizers"].as_array().into_iter().flatten().try_for_each(check_character_maps)
}

/// Turns the library's remaining panics on inconsistent definitions into errors.
fn guard<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> std::result::Result<T, String> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.map_err(|problem| problem.to_string()),
        Err(_) => Err("its parts contradict each other".into()),
    }
}

fn max_length(config: &JsonObject) -> std::result::Result<Option<usize>, String> {
    let Some(value) = config.get("model_max_length").filter(|value| !value.is_null()) else { return Ok(None) };
    let limit = value.as_f64().ok_or_else(|| format!("model_max_length must be a number, not {value}"))?;
    Ok((1.0..=LONGEST_REAL_LIMIT).contains(&limit).then_some(limit as usize))
}

fn chat_template(sources: &Sources, config: &JsonObject, special: SpecialTokens) -> Option<ChatTemplate> {
    if let Some(Source { path, bytes }) = sources.get(TEMPLATE) {
        return Some(ChatTemplate::new(path, str::from_utf8(bytes).map_err(|_| "it is not UTF-8"), special));
    }
    let text = match config.get("chat_template")? {
        Value::Null => return None,
        Value::String(text) => Ok(text.as_str()),
        Value::Array(named) => named
            .iter()
            .find(|entry| entry["name"] == "default")
            .and_then(|entry| entry["template"].as_str())
            .ok_or("none of the templates is named \"default\""),
        _ => Err("it is neither a string nor a list of named templates"),
    };
    Some(ChatTemplate::new(&sources.get(CONFIG)?.path, text, special))
}
