//! Checkpoints that wrap a text model with a vision or audio tower. The text model trains, and the rest is saved as it was.

use hasten::Result;
use serde_json::json;

use super::decoder_reader;
use crate::json_config::JsonConfig;
use crate::nn::{DecoderConfig, TextModelPath};

/// The names that these files had before transformers moved the head out of the text model.
const OLDER_NAMES: [(&str, &str); 2] =
    [("language_model.lm_head.", "lm_head."), ("language_model.model.", "model.language_model.")];

pub(super) fn read_gemma3(config: &JsonConfig) -> Result<DecoderConfig> {
    // transformers' wrapper does not apply the text model's cap.
    Ok(DecoderConfig { final_logit_softcapping: None, ..read(config, "gemma3_text", true)? })
}

pub(super) fn read_gemma4(config: &JsonConfig) -> Result<DecoderConfig> {
    read(config, "gemma4_text", true)
}

pub(super) fn read_mistral3(config: &JsonConfig) -> Result<DecoderConfig> {
    read(config, "mistral", true)
}

pub(super) fn read_qwen3_5(config: &JsonConfig) -> Result<DecoderConfig> {
    read(config, "qwen3_5_text", false)
}

pub(super) fn read_qwen3_5_moe(config: &JsonConfig) -> Result<DecoderConfig> {
    read(config, "qwen3_5_moe_text", false)
}

fn read(config: &JsonConfig, default_text_type: &str, is_tied_by_default: bool) -> Result<DecoderConfig> {
    let text =
        config.required("text_config", JsonConfig::object)?.with_defaults(&json!({ "model_type": default_text_type }));
    let model_type = text.required("model_type", JsonConfig::string)?;
    let is_another_wrapper = text.get("text_config").is_some();
    let read_text_model = match decoder_reader(&model_type) {
        Some(read) if !is_another_wrapper => read,
        _ => return Err(text.unsupported("model_type", "text models of the native families")),
    };
    let mut decoder = read_text_model(&text)?;
    decoder.path = TextModelPath::Wrapped;
    decoder.tie_word_embeddings =
        config.flag("tie_word_embeddings")?.unwrap_or(is_tied_by_default || decoder.tie_word_embeddings);
    decoder.layout.has_towers = true;
    decoder.layout.renames.retain(|(stored, _)| !stored.contains("language_model"));
    decoder.layout.renames.extend(OLDER_NAMES);
    Ok(decoder)
}
