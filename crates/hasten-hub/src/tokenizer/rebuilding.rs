//! What transformers 5 does not take from a tokenizer.json.
//!
//! Its classes keep the file's vocabulary and build the steps around it themselves. Where those differ from the
//! file's, the same text gets other ids, and a model must be trained on the ids that it will be served.

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokenizers::{DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::definitions::{byte_level_steps, llama_steps, t5_steps};
use super::family::Family;
use crate::files::JsonObject;

/// For these `model_type`s, transformers passes over the class that the config names.
const OVERRULING_TYPES: [&str; 2] = ["mistral", "qwen2"];

pub(super) fn rebuild(
    tokenizer: &mut tokenizers::Tokenizer,
    family: Option<Family>,
    config: &JsonObject,
    model_type: Option<&str>,
) -> tokenizers::Result<()> {
    if model_type.is_some_and(|name| OVERRULING_TYPES.contains(&name)) {
        return Ok(());
    }
    let steps = match family {
        Some(Family::T5) => t5_steps(&character_map(&serde_json::to_value(tokenizer.get_normalizer())?)),
        Some(Family::Gpt2) => byte_level_steps(config),
        Some(Family::Llama) if config.contains_key("tokenizer_class") && !is_byte_level(tokenizer)? => {
            llama_steps(config)
        }
        _ => return Ok(()),
    };
    tokenizer.with_normalizer(step::<NormalizerWrapper>(&steps, "normalizer")?)?;
    tokenizer.with_pre_tokenizer(step::<PreTokenizerWrapper>(&steps, "pre_tokenizer")?);
    tokenizer.with_decoder(step::<DecoderWrapper>(&steps, "decoder")?);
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
