//! What transformers 5 does not take from a tokenizer.json.
//!
//! Its classes keep the file's vocabulary and build the steps around it themselves. Where those differ from the
//! file's, the same text gets other ids, and a model must be trained on the ids that it will be served.

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokenizers::{DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::definitions::{byte_level_steps, llama_steps, qwen_steps, t5_steps};
use super::family::Family;
use crate::files::JsonObject;

/// For these `model_type`s, transformers passes over the class that the config names, and takes the file's steps.
const TYPES_WITHOUT_A_CLASS: [&str; 10] = [
    "granite",
    "granitemoehybrid",
    "ministral",
    "ministral3",
    "mistral",
    "mistral3",
    "mixtral",
    "modernbert",
    "olmo3",
    "phi3",
];

/// The words of Qwen's classes, as the characters that make one. From Qwen3.5 on, a word keeps its combining marks.
fn qwen_letters(model_type: Option<&str>, config: &JsonObject) -> Option<&'static str> {
    let class = config.get("tokenizer_class").and_then(Value::as_str).map(|class| class.trim_end_matches("Fast"));
    match (model_type, class) {
        (Some("qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text"), _) => Some(r"\p{L}\p{M}"),
        (Some("qwen2"), _) | (_, Some("Qwen2Tokenizer")) => Some(r"\p{L}"),
        (_, Some("Qwen3_5Tokenizer")) => Some(r"\p{L}\p{M}"),
        _ => None,
    }
}

pub(super) fn rebuild(
    tokenizer: &mut tokenizers::Tokenizer,
    family: Option<Family>,
    config: &JsonObject,
    model_type: Option<&str>,
) -> tokenizers::Result<()> {
    if model_type.is_some_and(|name| TYPES_WITHOUT_A_CLASS.contains(&name)) {
        return Ok(());
    }
    let steps = match (qwen_letters(model_type, config), family) {
        (Some(letters), _) if is_byte_level(tokenizer)? => qwen_steps(config, letters),
        (None, Some(Family::T5)) => t5_steps(&character_map(&serde_json::to_value(tokenizer.get_normalizer())?)),
        (None, Some(Family::Gpt2)) => byte_level_steps(config),
        (None, Some(Family::Llama)) if config.contains_key("tokenizer_class") && !is_byte_level(tokenizer)? => {
            llama_steps(config)
        }
        _ => return Ok(()),
    };
    set_steps(tokenizer, &steps)
}

pub(super) fn set_steps(tokenizer: &mut tokenizers::Tokenizer, steps: &Value) -> tokenizers::Result<()> {
    tokenizer.with_normalizer(step::<NormalizerWrapper>(steps, "normalizer")?)?;
    tokenizer.with_pre_tokenizer(step::<PreTokenizerWrapper>(steps, "pre_tokenizer")?);
    tokenizer.with_decoder(step::<DecoderWrapper>(steps, "decoder")?);
    Ok(())
}

/// Through text, because the library borrows some fields from its input.
fn step<T: DeserializeOwned>(steps: &Value, name: &str) -> serde_json::Result<Option<T>> {
    serde_json::from_str(&steps[name].to_string())
}

fn character_map(normalizer: &Value) -> Value {
    let all = [normalizer].into_iter().chain(normalizer["normalizers"].as_array().into_iter().flatten());
    all.into_iter().find(|step| step["type"] == "Precompiled").cloned().unwrap_or_default()
}

/// Some models with Llama 3's tokenizer name Llama 2's class.
fn is_byte_level(tokenizer: &tokenizers::Tokenizer) -> serde_json::Result<bool> {
    let steps = serde_json::to_string(&(tokenizer.get_pre_tokenizer(), tokenizer.get_decoder()))?;
    Ok(steps.contains("\"ByteLevel\""))
}
