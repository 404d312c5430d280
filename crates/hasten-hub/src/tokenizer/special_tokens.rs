//! The tokens that a tokenizer's config files name, read as transformers reads them.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;
use tokenizers::AddedToken;

use crate::files::JsonObject;

/// The text of each special token by its role, such as `eos_token`.
pub(crate) type SpecialTokens = BTreeMap<String, String>;

pub(super) const NUMBERED_KEY: &str = "added_tokens_decoder";
pub(super) const EXTRA_KEYS: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];
const ROLES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// Old configs, such as GPT-2's, leave their special tokens to defaults in transformers' classes.
const USUAL_TOKENS: [(&str, &[&str]); 4] = [
    ("bos_token", &["<s>", "<|endoftext|>"]),
    ("eos_token", &["</s>", "<|endoftext|>"]),
    ("unk_token", &["<unk>", "[UNK]", "<|endoftext|>"]),
    ("pad_token", &["<pad>", "[PAD]"]),
];

/// Finds the special tokens, and adds to `tokenizer` those that only the config files know.
pub(crate) fn register(
    tokenizer: &mut tokenizers::Tokenizer,
    config: &JsonObject,
    legacy_map: &JsonObject,
) -> Result<SpecialTokens, String> {
    let numbered = config.get(NUMBERED_KEY);
    // The legacy file wins over a config of its own age, and is ignored beside a newer one.
    let entry = |key: &str| match legacy_map.get(key) {
        Some(value) if numbered.is_none() => Some(value),
        _ => config.get(key),
    };

    let mut tokens = Vec::new();
    if let Some(numbered) = numbered.and_then(Value::as_object) {
        let mut numbered: Vec<_> = numbered.iter().collect();
        numbered.sort_by_key(|(id, _)| id.parse::<u32>().ok());
        for (_, value) in numbered {
            tokens.push(parse_token(NUMBERED_KEY, value)?);
        }
    }
    let mut special = SpecialTokens::new();
    for role in ROLES {
        match entry(role) {
            Some(Value::Null) => {}
            Some(value) => {
                let token = parse_token(role, value)?;
                special.insert(role.to_owned(), token.content.clone());
                tokens.push(token);
            }
            None => special.extend(usual_token(tokenizer, role).map(|text| (role.to_owned(), text.to_owned()))),
        }
    }
    for (role, value) in config {
        if role.ends_with("_token") && !ROLES.contains(&role.as_str()) && text_of(value).is_some() {
            let token = parse_token(role, value)?;
            special.insert(role.clone(), token.content.clone());
            tokens.push(token);
        }
    }
    for key in EXTRA_KEYS {
        for value in entry(key).and_then(Value::as_array).into_iter().flatten() {
            tokens.push(parse_token(key, value)?);
        }
        for (role, value) in entry(key).and_then(Value::as_object).into_iter().flatten() {
            let token = parse_token(role, value)?;
            special.insert(role.clone(), token.content.clone());
            tokens.push(token);
        }
    }

    let mut known: HashSet<_> = tokenizer.get_added_vocabulary().get_vocab().keys().cloned().collect();
    tokens.retain(|token| known.insert(token.content.clone()));
    if !tokens.is_empty() {
        tokenizer.add_tokens(tokens).map_err(|problem| problem.to_string())?;
    }
    Ok(special)
}

/// The text of the token with this role.
pub(super) fn named<'a>(config: &'a JsonObject, role: &str) -> Option<&'a str> {
    text_of(config.get(role)?)
}

/// The special tokens without a role.
pub(super) fn extra(config: &JsonObject) -> impl Iterator<Item = &str> {
    EXTRA_KEYS.iter().filter_map(|&key| config.get(key)?.as_array()).flatten().filter_map(text_of)
}

pub(super) fn all_named(config: &JsonObject) -> impl Iterator<Item = &str> {
    ROLES.iter().filter_map(|role| named(config, role)).chain(extra(config))
}

/// The tokens whose ids the config gives.
pub(super) fn numbered(config: &JsonObject) -> impl Iterator<Item = (u32, &str)> {
    let entries = config.get(NUMBERED_KEY).and_then(Value::as_object).into_iter().flatten();
    entries.filter_map(|(id, token)| Some((id.parse().ok()?, text_of(token)?)))
}

fn text_of(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

fn usual_token(tokenizer: &tokenizers::Tokenizer, role: &str) -> Option<&'static str> {
    let (_, candidates) = USUAL_TOKENS.iter().find(|(name, _)| *name == role)?;
    candidates.iter().copied().find(|text| tokenizer.get_added_vocabulary().is_special_token(text))
}

fn parse_token(key: &str, value: &Value) -> Result<AddedToken, String> {
    let text =
        text_of(value).ok_or_else(|| format!("{key} must be a string or an object with \"content\", not {value}"))?;
    let flag = |name: &str, default| value[name].as_bool().unwrap_or(default);
    let special = flag("special", true);
    Ok(AddedToken::from(text, special)
        .single_word(flag("single_word", false))
        .lstrip(flag("lstrip", false))
        .rstrip(flag("rstrip", false))
        .normalized(flag("normalized", !special)))
}
