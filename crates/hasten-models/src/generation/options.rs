//! How to generate, from a model's generation config.

use hasten::{Result, refuse};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::fields::Fields;
use crate::pretrained::read_json;
use crate::saved::GENERATION_FILE;
use crate::{Pretrained, hub_error};

const MOST_BEAMS: usize = 256;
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
    /// More than one is a beam search, which never samples.
    pub num_beams: usize,
    /// Above 1, it makes tokens that the text already has less likely.
    pub repetition_penalty: f64,
    /// With the prompt's position in the call, it decides what is sampled.
    pub seed: u64,
    /// The position of the call's first prompt, so that batches do not change what is sampled.
    pub first_prompt: usize,
    /// The first token of each output, such as a language's code.
    pub first_token: Option<u32>,
    /// The keys of the config that hasten does not apply.
    pub ignored: Vec<&'static str>,
    pub(super) end_tokens: Vec<u32>,
    pub(super) start_token: Option<u32>,
    pub(super) last_tokens: Vec<u32>,
    pub(super) min_length: usize,
    pub(super) min_p: f64,
    pub(super) length_penalty: f64,
    pub(super) early_stopping: EarlyStopping,
    pub(super) no_repeat_ngram_size: usize,
    pub(super) bad_words: Vec<Vec<u32>>,
    pub(super) suppressed_first: Vec<u32>,
    pub(super) renormalizes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EarlyStopping {
    /// When there are enough finished beams.
    AtOnce,
    /// When no running beam is better at its present length.
    Likely,
    /// When none could be better at any length.
    Never,
}

fn value<T: DeserializeOwned>(config: &Fields, key: &str) -> Result<Option<T>> {
    let parse = |value: &Value| {
        serde_json::from_value(value.clone()).map_err(|error| config.error(format_args!("{key}: {error}")))
    };
    config.get(key).map(parse).transpose()
}

fn tokens(config: &Fields, key: &str) -> Result<Vec<u32>> {
    if config.get(key).is_some_and(Value::is_array) {
        value(config, key).map(Option::unwrap_or_default)
    } else {
        Ok(Vec::from_iter(value(config, key)?))
    }
}

/// A model's generation config, as it is saved again.
#[derive(Default)]
pub(crate) struct GenerationConfig {
    pub(crate) keys: Map<String, Value>,
    /// If not, the keys are from the model's config.
    pub(crate) is_a_file: bool,
    pub(crate) end_tokens: Vec<u32>,
}

impl Pretrained {
    /// An adapter's wins over its base's.
    fn generation_file(&self) -> Result<Option<Fields>> {
        let own = self.adapter.as_ref().map(|(files, _)| read_json(files, GENERATION_FILE)).transpose()?.flatten();
        if own.is_some() { Ok(own) } else { read_json(&self.base, GENERATION_FILE) }
    }

    pub(crate) fn generation_config(&self) -> Result<GenerationConfig> {
        let file = self.generation_file()?;
        let config = file.as_ref().unwrap_or(&self.config);
        let mut keys = config.map.clone();
        if file.is_none() {
            keys.retain(|key, _| key.ends_with("_token_id"));
        }
        Ok(GenerationConfig { keys, is_a_file: file.is_some(), end_tokens: tokens(config, "eos_token_id")? })
    }

    /// The tokens at which transformers stops generating with it.
    pub fn stop_tokens(&self) -> Result<Vec<u32>> {
        Ok(self.generation_config()?.end_tokens)
    }

    /// From `generation_config.json`, or without one from the model's config. Its first token is the trained language's.
    pub fn generation(&self) -> Result<Generation> {
        let config = &self.generation_file()?.unwrap_or_else(|| self.config.clone());
        let mut end_tokens = tokens(config, "eos_token_id")?;
        end_tokens.extend(self.end_token().filter(|_| end_tokens.is_empty()));
        let mut bad_words: Vec<Vec<u32>> = value(config, "bad_words_ids")?.unwrap_or_default();
        bad_words.retain(|word| !matches!(word[..], [only] if end_tokens.contains(&only)));
        bad_words.extend(tokens(config, "suppress_tokens")?.into_iter().map(|token| vec![token]));
        let language =
            self.usage.target_lang.as_ref().map(|code| self.tokenizer.language_token(code).map_err(hub_error));
        let is_on = |(key, off): &(&str, f64)| config.get(key).is_some_and(|value| value.as_f64() != Some(*off));
        Ok(Generation {
            max_new_tokens: 128,
            min_new_tokens: value(config, "min_new_tokens")?,
            temperature: if config.flag("do_sample")? == Some(true) {
                value(config, "temperature")?.unwrap_or(1.0)
            } else {
                0.0
            },
            top_k: value(config, "top_k")?.unwrap_or(50),
            top_p: value(config, "top_p")?.unwrap_or(1.0),
            num_beams: value(config, "num_beams")?.unwrap_or(1),
            repetition_penalty: value(config, "repetition_penalty")?.unwrap_or(1.0),
            seed: 42,
            first_prompt: 0,
            first_token: language.transpose()?.or(value(config, "forced_bos_token_id")?),
            ignored: UNSUPPORTED.iter().filter(|entry| is_on(entry)).map(|(key, _)| *key).collect(),
            start_token: value(config, "decoder_start_token_id")?,
            last_tokens: tokens(config, "forced_eos_token_id")?,
            min_length: value(config, "min_length")?.unwrap_or(0),
            min_p: value(config, "min_p")?.unwrap_or(0.0),
            length_penalty: value(config, "length_penalty")?.unwrap_or(1.0),
            early_stopping: match config.get("early_stopping") {
                Some(Value::Bool(true)) => EarlyStopping::AtOnce,
                Some(Value::String(_)) => EarlyStopping::Never,
                _ => EarlyStopping::Likely,
            },
            no_repeat_ngram_size: value(config, "no_repeat_ngram_size")?.unwrap_or(0),
            suppressed_first: tokens(config, "begin_suppress_tokens")?,
            renormalizes: config.flag("renormalize_logits")? == Some(true),
            end_tokens,
            bad_words,
        })
    }
}

impl Generation {
    /// Refuses values that mean nothing.
    pub fn check(&self) -> Result<()> {
        if self.max_new_tokens == 0 || !(1..=MOST_BEAMS).contains(&self.num_beams) {
            refuse!("generation needs at least one new token, and from 1 to {MOST_BEAMS} beams");
        }
        if let Some(least) = self.min_new_tokens.filter(|least| *least > self.max_new_tokens) {
            refuse!("min_new_tokens is {least}, and max_new_tokens only {}. Raise that.", self.max_new_tokens);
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
