//! How to generate, from a model's generation config.

use hasten::{Result, refuse};
use serde_json::{Map, Value};

use crate::json_config::JsonConfig;
use crate::pretrained::read_json;
use crate::saved::GENERATION_FILE;
use crate::{Pretrained, hub_error};

const MAX_BEAMS: usize = 256;
const MAX_SAMPLES: usize = 4096;
const TOKEN_ID_KEYS: [&str; 6] = [
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
];
/// Keys that change transformers' output, each with the value at which it does not.
const UNSUPPORTED: [(&str, f64); 11] = [
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("top_h", 1.0),
    ("encoder_repetition_penalty", 1.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("num_beam_groups", 1.0),
    ("guidance_scale", 1.0),
    ("penalty_alpha", 0.0),
    ("sequence_bias", 0.0),
    ("exponential_decay_length_penalty", 0.0),
];

/// How to generate. [`Pretrained::generation`] gives a model's own, and each field means what it does in transformers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// The most tokens to add, the end token included. It starts as 128, whatever the config says.
    pub max_new_tokens: usize,
    /// The end token is ruled out until there are this many. It replaces the config's `min_length`.
    pub min_new_tokens: Option<usize>,
    /// 0 takes the likeliest token.
    pub temperature: f64,
    /// Samples among this many tokens; 0 is all.
    pub top_k: usize,
    /// Samples among the fewest tokens that have this much probability.
    pub top_p: f64,
    /// Samples among the tokens that have at least this share of the likeliest one's probability.
    pub min_p: f64,
    /// More than one is a beam search, which never samples.
    pub num_beams: usize,
    /// How many samples to draw for each prompt, which is read once for all of them.
    pub num_return_sequences: usize,
    /// The most prompts that run together, each with its samples or beams. When some end, the next take their place.
    /// `None` is all of them, and so is any number for sharded weights with an encoder, or through transformers.
    pub batch_size: Option<usize>,
    /// Above 1, it makes tokens that the text already has less likely.
    pub repetition_penalty: f64,
    /// With the prompt's position in the call, it decides what is sampled.
    pub seed: u64,
    /// The position of the call's first prompt, so that batches do not change what is sampled.
    pub first_prompt: usize,
    /// The first token of each output, such as a language's code: transformers' `forced_bos_token_id`.
    pub first_token: Option<u32>,
    /// The keys of the config that hasten does not apply.
    pub ignored: Vec<&'static str>,
    pub(crate) eos_token_ids: Vec<u32>,
    pub(super) decoder_start_token_id: Option<u32>,
    pub(super) forced_eos_token_ids: Vec<u32>,
    pub(super) min_length: usize,
    pub(super) length_penalty: f64,
    pub(super) early_stopping: EarlyStopping,
    pub(super) no_repeat_ngram_size: usize,
    pub(super) bad_words_ids: Vec<Vec<u32>>,
    pub(super) begin_suppress_tokens: Vec<u32>,
    pub(super) renormalize_logits: bool,
}

impl Generation {
    /// The keys that are in force, and that choose tokens otherwise than by sampling and the repetition penalty.
    pub(crate) fn rules_beside_sampling(&self) -> Vec<&'static str> {
        let rules = [
            ("num_beams", self.num_beams > 1),
            ("no_repeat_ngram_size", self.no_repeat_ngram_size > 0),
            ("bad_words_ids or suppress_tokens", !self.bad_words_ids.is_empty()),
            ("begin_suppress_tokens", !self.begin_suppress_tokens.is_empty()),
            ("min_length or min_new_tokens", self.min_new_tokens.unwrap_or(self.min_length) > 0),
            ("forced_bos_token_id", self.first_token.is_some()),
            ("forced_eos_token_id", !self.forced_eos_token_ids.is_empty()),
        ];
        rules.into_iter().filter(|(_, is_in_force)| *is_in_force).map(|(name, _)| name).collect()
    }
}

/// When a beam search ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EarlyStopping {
    /// `true`: when there are enough finished beams.
    AtOnce,
    /// `false`: when no running beam is better at its present length.
    Heuristic,
    /// `"never"`: when no running beam could be better at any length.
    Never,
}

/// A key that holds one token id, or a list of them.
fn read_token_ids(config: &JsonConfig, key: &str) -> Result<Vec<u32>> {
    match config.get(key) {
        Some(Value::Array(_)) => Ok(config.parse(key)?.unwrap_or_default()),
        _ => Ok(Vec::from_iter(config.parse(key)?)),
    }
}

/// `bad_words_ids`, and `suppress_tokens` as words of one token. As in transformers, an end token is no bad word.
fn read_bad_words(config: &JsonConfig, eos_token_ids: &[u32]) -> Result<Vec<Vec<u32>>> {
    let mut bad_words_ids: Vec<Vec<u32>> = config.parse("bad_words_ids")?.unwrap_or_default();
    bad_words_ids.retain(|word| !matches!(word[..], [only] if eos_token_ids.contains(&only)));
    bad_words_ids.extend(read_token_ids(config, "suppress_tokens")?.into_iter().map(|token| vec![token]));
    Ok(bad_words_ids)
}

/// The unsupported keys that the config switches on.
fn ignored_keys(config: &JsonConfig) -> Vec<&'static str> {
    let mut ignored = Vec::new();
    for (key, neutral) in UNSUPPORTED {
        if config.get(key).is_some_and(|value| value.as_f64() != Some(neutral)) {
            ignored.push(key);
        }
    }
    ignored
}

/// A model's generation config, as it is saved again.
#[derive(Default)]
pub(crate) struct GenerationConfig {
    pub(crate) keys: Map<String, Value>,
    /// Whether the keys are from `generation_config.json`, and not from the model's config.
    pub(crate) is_from_file: bool,
    pub(crate) eos_token_ids: Vec<u32>,
}

impl Pretrained {
    /// An adapter's `generation_config.json` wins over its base's.
    fn generation_file(&self) -> Result<Option<JsonConfig>> {
        if let Some(adapter) = &self.adapter
            && let Some(config) = read_json(&adapter.files, GENERATION_FILE)?
        {
            return Ok(Some(config));
        }
        read_json(&self.base, GENERATION_FILE)
    }

    /// The model's config, with the token ids that a model with a tower keeps in its `text_config`.
    pub(crate) fn config_with_token_ids(&self) -> JsonConfig {
        let mut config = self.config.clone();
        let Some(text_config) = self.config.get("text_config") else { return config };
        for key in TOKEN_ID_KEYS {
            if config.get(key).is_none() && !text_config[key].is_null() {
                config.map.insert(key.to_owned(), text_config[key].clone());
            }
        }
        config
    }

    pub(crate) fn generation_config(&self) -> Result<GenerationConfig> {
        let file = self.generation_file()?;
        let config = &file.clone().unwrap_or_else(|| self.config_with_token_ids());
        let mut keys = config.map.clone();
        if file.is_none() {
            keys.retain(|key, _| TOKEN_ID_KEYS.contains(&key.as_str()));
        }
        Ok(GenerationConfig {
            keys,
            is_from_file: file.is_some(),
            eos_token_ids: read_token_ids(config, "eos_token_id")?,
        })
    }

    /// The tokens at which transformers stops generating with this model.
    pub fn stop_tokens(&self) -> Result<Vec<u32>> {
        Ok(self.generation_config()?.eos_token_ids)
    }

    /// From `generation_config.json`, or else from the model's config. The first token is the trained language's.
    pub fn generation(&self) -> Result<Generation> {
        let config = &self.generation_file()?.unwrap_or_else(|| self.config_with_token_ids());
        let mut eos_token_ids = read_token_ids(config, "eos_token_id")?;
        if eos_token_ids.is_empty() {
            eos_token_ids.extend(self.end_token());
        }
        let bad_words_ids = read_bad_words(config, &eos_token_ids)?;
        let language_token = match &self.usage.target_lang {
            Some(code) => Some(self.tokenizer.language_token(code).map_err(hub_error)?),
            None => None,
        };
        Ok(Generation {
            max_new_tokens: 128,
            min_new_tokens: config.parse("min_new_tokens")?,
            temperature: if config.flag("do_sample")? == Some(true) {
                config.parse("temperature")?.unwrap_or(1.0)
            } else {
                0.0
            },
            top_k: config.parse("top_k")?.unwrap_or(50),
            top_p: config.parse("top_p")?.unwrap_or(1.0),
            num_beams: config.parse("num_beams")?.unwrap_or(1),
            repetition_penalty: config.parse("repetition_penalty")?.unwrap_or(1.0),
            num_return_sequences: 1,
            batch_size: None,
            seed: 42,
            first_prompt: 0,
            first_token: language_token.or(config.parse("forced_bos_token_id")?),
            ignored: ignored_keys(config),
            decoder_start_token_id: config.parse("decoder_start_token_id")?,
            forced_eos_token_ids: read_token_ids(config, "forced_eos_token_id")?,
            min_length: config.parse("min_length")?.unwrap_or(0),
            min_p: config.parse("min_p")?.unwrap_or(0.0),
            length_penalty: config.parse("length_penalty")?.unwrap_or(1.0),
            early_stopping: match config.get("early_stopping") {
                Some(Value::Bool(true)) => EarlyStopping::AtOnce,
                Some(Value::String(_)) => EarlyStopping::Never,
                _ => EarlyStopping::Heuristic,
            },
            no_repeat_ngram_size: config.parse("no_repeat_ngram_size")?.unwrap_or(0),
            begin_suppress_tokens: read_token_ids(config, "begin_suppress_tokens")?,
            renormalize_logits: config.flag("renormalize_logits")? == Some(true),
            eos_token_ids,
            bad_words_ids,
        })
    }
}

impl Generation {
    pub(super) fn is_beam_search(&self) -> bool {
        self.num_beams > 1
    }

    /// Draws from the model's own distribution at this temperature, which is what a policy gradient assumes. Of the
    /// config, only the tokens that start and end a text remain. 0 takes the likeliest token.
    #[must_use]
    pub fn unfiltered(self, temperature: f64) -> Self {
        Self {
            temperature,
            min_new_tokens: None,
            top_k: 0,
            top_p: 1.0,
            num_beams: 1,
            repetition_penalty: 1.0,
            ignored: Vec::new(),
            forced_eos_token_ids: Vec::new(),
            min_length: 0,
            min_p: 0.0,
            no_repeat_ngram_size: 0,
            bad_words_ids: Vec::new(),
            begin_suppress_tokens: Vec::new(),
            ..self
        }
    }

    /// Also ends a text at this token.
    pub fn stop_at(&mut self, token: u32) {
        if !self.stops_at(token) {
            self.eos_token_ids.push(token);
        }
    }

    /// Whether a text ends at this token.
    pub fn stops_at(&self, token: u32) -> bool {
        self.eos_token_ids.contains(&token)
    }

    /// The sequences that run for each prompt.
    pub fn rows_per_prompt(&self) -> usize {
        self.num_beams.max(self.num_return_sequences)
    }

    /// Refuses values that mean nothing.
    pub fn check(&self) -> Result<()> {
        if self.max_new_tokens == 0 || !(1..=MAX_BEAMS).contains(&self.num_beams) {
            refuse!("generation needs at least one new token, and from 1 to {MAX_BEAMS} beams");
        }
        if !(1..=MAX_SAMPLES).contains(&self.num_return_sequences) || self.batch_size == Some(0) {
            refuse!(
                "generation needs from 1 to {MAX_SAMPLES} sequences for each prompt, and a batch of at least one prompt"
            );
        }
        if self.num_return_sequences > 1 && (self.is_beam_search() || self.temperature == 0.0) {
            refuse!("without sampling, all the sequences of a prompt would be the same. Give a temperature above 0.");
        }
        if let Some(min_new_tokens) = self.min_new_tokens
            && min_new_tokens > self.max_new_tokens
        {
            refuse!("min_new_tokens is {min_new_tokens}, and max_new_tokens only {}. Raise that.", self.max_new_tokens);
        }
        let is_positive = |value: f64| value > 0.0 && value.is_finite();
        if !(self.temperature == 0.0 || is_positive(self.temperature))
            || !is_positive(self.repetition_penalty)
            || !is_positive(self.top_p)
            || self.top_p > 1.0
        {
            refuse!(
                "the temperature must be 0 or more, the repetition penalty above 0, and top_p above 0 and at most 1"
            );
        }
        Ok(())
    }
}
