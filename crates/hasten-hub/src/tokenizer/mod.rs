//! A model's tokenizer, from the files that transformers reads and writes.

mod adding;
mod conversion;
mod decoding;
mod definitions;
mod encoding;
mod family;
mod language_names;
mod languages;
mod quoting;
mod rebuilding;
mod sentencepiece;
mod sources;
mod special_tokens;
mod spm_tokenizer;
mod templates;
mod tokens;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokenizers::ModelWrapper;
use tokenizers::normalizers::Precompiled;

pub use self::encoding::{Paired, Side};
use self::family::Family;
use self::languages::Languages;
pub(crate) use self::quoting::QUOTE;
pub use self::quoting::{Quoter, unquoted, without_quotes};
use self::sources::{ADDED_TOKENS, CONFIG, DEFINITION, LEGACY_MAP, PROCESSOR_TEMPLATE, Source, Sources, TEMPLATE};
pub(crate) use self::special_tokens::SpecialTokens;
use self::spm_tokenizer::SpmTokenizer;
pub use self::tokens::Token;
use crate::files::JsonObject;
use crate::{ChatTemplate, Error, ModelFiles, Result, atomic};

/// transformers writes 1e30 for "no limit", and treats anything above this as such.
const LONGEST_REAL_LIMIT: f64 = 1e20;

/// Turns text into token ids and back. It never pads, and truncates only when asked to.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    spm: Option<SpmTokenizer>,
    end_token: Option<u32>,
    unknown_token: Option<u32>,
    max_length: Option<usize>,
    languages: Languages,
    cleans_up_spaces: bool,
    special: SpecialTokens,
    chat_template: Option<ChatTemplate>,
    sources: Sources,
    /// transformers' name for this kind of tokenizer.
    class: Option<&'static str>,
}

/// A token such as `</s>` or `<think>`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddedToken {
    /// Its row in the model.
    pub id: u32,
    /// Its spelling.
    pub text: String,
    /// Whether decoding may leave it out.
    pub is_special: bool,
}

struct Parts {
    inner: tokenizers::Tokenizer,
    special: SpecialTokens,
    spm: Option<SpmTokenizer>,
}

impl Tokenizer {
    /// Every file name that [`Self::save`] may write.
    pub const FILES: &[&str] = &[
        DEFINITION,
        CONFIG,
        LEGACY_MAP,
        TEMPLATE,
        PROCESSOR_TEMPLATE,
        ADDED_TOKENS,
        "merges.txt",
        "sentencepiece.bpe.model",
        "source.spm",
        "spiece.model",
        "target.spm",
        "tekken.json",
        "tokenizer.model",
        "vocab.json",
        "vocab.txt",
    ];

    /// A digest of the files that it was made from, and of any tokens that were added since.
    pub fn fingerprint(&self) -> String {
        let mut digest = Sha256::new();
        self.sources.hash_into(&mut digest);
        digest.update(format!("{:?}", (self.class, self.added_tokens())));
        format!("{:x}", digest.finalize())
    }

    /// Loads the tokenizer of a model, downloading all that [`Self::save`] needs.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let model = files.json("config.json")?.unwrap_or_default();
        Self::load_for(files, model.get("model_type").and_then(Value::as_str))
    }

    /// As [`Self::load`], where the model's config is elsewhere, as an adapter's is.
    pub fn load_for(files: &ModelFiles, model_type: Option<&str>) -> Result<Self> {
        let mut sources = Sources::read(files)?;
        let config = sources.object(CONFIG)?;
        let bad_config =
            |problem| Error::Malformed(format!("the tokenizer config of {} is malformed: {problem}", files.name()));
        let (class, family) = Family::of(files, &config, model_type)?.unzip();
        let definition = sources.get(DEFINITION);
        let vocabularies = family
            .filter(|family| definition.is_none() || family.has_no_definition())
            .and_then(|family| Some((family, sources.vocabularies(family)?)));

        let Parts { inner, special, spm } = if let Some((family, vocabularies)) = vocabularies {
            conversion::convert(family, &vocabularies, &sources, &config)?
        } else {
            // `add_bos_token` and `add_eos_token` are not read: beside a tokenizer.json, transformers 5 ignores them.
            let Source { path, bytes } = definition.ok_or_else(|| sources.insufficient(files, family))?;
            let mut inner = guard(|| parse(bytes)).map_err(|problem| Error::malformed(path, problem))?;
            guard(|| rebuilding::rebuild(&mut inner, family, &config, model_type)).map_err(bad_config)?;
            let legacy_map = sources.object(LEGACY_MAP)?;
            let special =
                guard(|| Ok(special_tokens::register(&mut inner, &config, &legacy_map)?)).map_err(bad_config)?;
            Parts { inner, special, spm: None }
        };
        let id = |role: &str| inner.token_to_id(special.get(role)?);
        Ok(Self {
            end_token: id("eos_token"),
            unknown_token: id("unk_token"),
            max_length: max_length(&config).map_err(bad_config)?,
            languages: Languages::find(family, &inner, &config),
            // transformers 5 never cleans up after BPE, which has put the spaces where they belong.
            cleans_up_spaces: config.get("clean_up_tokenization_spaces").is_some_and(|flag| flag == true)
                && !matches!(inner.get_model(), ModelWrapper::BPE(_)),
            chat_template: templates::read(files, &mut sources, &config, &special)?,
            special,
            inner,
            spm,
            sources,
            class,
        })
    }

    /// Replaces the steps around the vocabulary with the `normalizer`, `pre_tokenizer` and `decoder` of a tokenizer.json.
    pub fn set_steps(&mut self, steps: &Value) -> Result<()> {
        guard(|| rebuilding::set_steps(&mut self.inner, steps))
            .map_err(|problem| Error::Malformed(format!("a step of the tokenizer cannot be read: {problem}")))
    }

    /// What a tokenizer.json would hold of this tokenizer as it runs, with the steps that transformers' class gives it.
    pub fn definition(&self) -> Result<Value> {
        guard(|| Ok(serde_json::to_value(&self.inner)?))
            .map_err(|problem| Error::Malformed(format!("the tokenizer cannot be written out: {problem}")))
    }

    /// The text of the special token with this role, such as `bos_token`.
    pub fn special_token(&self, role: &str) -> Option<&str> {
        self.special.get(role).map(String::as_str)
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

    /// The tokens that are matched whole before a text is cut, by id.
    pub fn added_tokens(&self) -> Vec<AddedToken> {
        let added = self.inner.get_added_tokens_decoder().into_iter();
        let mut added: Vec<_> =
            added.map(|(id, token)| AddedToken { id, text: token.content, is_special: token.special }).collect();
        added.sort_by_key(|token| token.id);
        added
    }

    /// Writes the model's tokenizer files into `folder`, which is created if need be.
    ///
    /// They are unchanged, except that a model without a tokenizer.json gains one where it can, and its class's name,
    /// and that the config loses the local paths that older releases of transformers wrote in it.
    pub fn save(&self, folder: &Path) -> Result<()> {
        self.sources.write(folder)?;
        let original = self.sources.object(CONFIG)?;
        let mut config = original.clone();
        config.retain(|key, value| {
            let names_a_file = key.ends_with("_file") || key.ends_with("name_or_path");
            !(names_a_file && value.as_str().is_some_and(|path| Path::new(path).is_absolute()))
        });
        if self.sources.get(DEFINITION).is_none() {
            if self.spm.is_none() {
                let path = folder.join(DEFINITION);
                let definition =
                    guard(|| self.inner.to_string(false)).map_err(|problem| Error::malformed(&path, problem))?;
                atomic::write(&path, definition.as_bytes())?;
            }
            // An adapter's folder has no config.json to tell the class by.
            if config.get("tokenizer_class").is_none_or(Value::is_null) {
                config.insert("tokenizer_class".into(), self.class.into());
            }
        }
        if config != original {
            atomic::write(&folder.join(CONFIG), format!("{:#}\n", Value::Object(config)).as_bytes())?;
        }
        Ok(())
    }
}

fn parse(bytes: &[u8]) -> tokenizers::Result<tokenizers::Tokenizer> {
    #[derive(Deserialize)]
    struct NormalizerSection {
        #[serde(default)]
        normalizer: Value,
    }
    // The library panics on a syntax error in some sections and on a damaged character map, so look for those first.
    check_character_maps(&serde_json::from_slice::<NormalizerSection>(bytes)?.normalizer)?;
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
