//! The Modelfile, from which `ollama create` makes a model.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hasten::{Result, refuse};
use hasten_models::{GgufModel, GgufVocabulary, PromptKind};

use super::go_template::GoTemplate;
use super::template::Template;
use crate::finetune::announce::say;

const NAME: &str = "Modelfile";

fn from_line(gguf_name: &str) -> String {
    if gguf_name.contains(' ') { format!("FROM \"./{gguf_name}\"") } else { format!("FROM ./{gguf_name}") }
}

/// `Modelfile` beside the GGUF file. Where that is another model's, it is named after the GGUF file.
pub(super) fn path_for(gguf: &Path, gguf_name: &str) -> PathBuf {
    let usual = gguf.with_file_name(NAME);
    let is_ours = |text: String| text.lines().any(|line| line.trim() == from_line(gguf_name));
    let is_free = usual.symlink_metadata().is_err() && gguf_name != NAME;
    if is_free || (gguf_name != NAME && std::fs::read_to_string(&usual).is_ok_and(is_ours)) {
        return usual;
    }
    gguf.with_file_name(format!("{}.{NAME}", gguf_name.strip_suffix(".gguf").unwrap_or(gguf_name)))
}

pub(super) fn text(
    gguf_name: &str,
    model: &GgufModel,
    template: &Template,
    vocabulary: &GgufVocabulary,
) -> Result<String> {
    let mut lines = vec![from_line(gguf_name), format!("TEMPLATE \"\"\"{}\"\"\"", go_source(template, vocabulary)?)];
    for text in &vocabulary.stop_texts {
        // A parameter has no escapes. Ollama also stops at the ids in the GGUF file.
        if text.chars().all(|character| character.is_ascii_graphic() && character != '"') {
            lines.push(format!("PARAMETER stop \"{text}\""));
        }
    }
    // Ollama's own defaults sample, and penalise repetition.
    let generation = model.pretrained().generation()?;
    lines.push(format!("PARAMETER temperature {}", generation.temperature));
    lines.push(format!("PARAMETER top_k {}", generation.top_k));
    lines.push(format!("PARAMETER top_p {}", generation.top_p));
    lines.push(format!("PARAMETER min_p {}", generation.min_p));
    lines.push(format!("PARAMETER repeat_penalty {}", generation.repetition_penalty));
    lines.push("PARAMETER repeat_last_n -1".to_owned());
    if let Some(context) = model.exact_context() {
        lines.push(format!("PARAMETER num_ctx {context}"));
    }
    Ok(lines.join("\n") + "\n")
}

fn go_source(template: &Template, vocabulary: &GgufVocabulary) -> Result<String> {
    let compiled = template.compile();
    let added_start = match &vocabulary.bos_token {
        Some(text) if vocabulary.adds_bos => text,
        _ => "",
    };
    let Some(go) = GoTemplate::learn(&compiled, added_start) else {
        refuse!(
            "the chat template does not show a user's text exactly once, so Ollama's template cannot be made from it. \
             Export a model that was trained with another --chat-template."
        );
    };
    if template.kind != PromptKind::Text {
        if !go.has_history {
            say(
                "Warning: Ollama cannot write earlier turns as the chat template does, so it gives only the last question",
            );
        }
        if !go.has_system {
            say("Notice: the chat template takes no system prompt, so Ollama leaves out any that it is given");
        }
    }
    if compiled.clock_readings(SystemTime::now()).is_none_or(|readings| !readings.is_empty()) {
        say("Notice: where the chat template writes the date, the Modelfile has today's");
    }
    Ok(go.source)
}
