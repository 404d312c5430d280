//! The model card's Python, which runs the model as it was trained.

use super::Summary;
use super::escape::quoted;

const CAUSAL: &str = r#"if tokenizer.chat_template:
    chat = [{"role": "user", "content": text}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
else:
    inputs = tokenizer(text, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=128)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"#;

const CLASSIFY: &str = r#"logits = model(**tokenizer(text, truncation=True, return_tensors="pt")).logits[0]
print(model.config.id2label[logits.argmax().item()] if len(logits) > 1 else logits.item())"#;

pub(super) fn snippet(summary: &Summary) -> String {
    let (head, run) = match summary.task.as_str() {
        "seq2seq" => ("Seq2SeqLM", seq2seq(summary.target_language.as_deref())),
        "classify" => ("SequenceClassification", CLASSIFY.into()),
        _ => ("CausalLM", CAUSAL.into()),
    };
    let class = format!("Auto{}ModelFor{head}", if summary.is_adapter { "Peft" } else { "" });
    let imports = if summary.is_adapter {
        format!("from peft import {class}\nfrom transformers import AutoTokenizer")
    } else {
        format!("from transformers import {class}, AutoTokenizer")
    };
    let language = summary.source_language.as_deref().map(|code| format!(", src_lang={}", quoted(bare(code))));
    let prefix = summary.prefix.as_deref().filter(|prefix| !prefix.is_empty()).map(|prefix| quoted(prefix) + " + ");
    let (language, prefix) = (language.unwrap_or_default(), prefix.unwrap_or_default());
    format!(
        r#"{imports}

name = "."  # This folder, or its name on the Hub.
tokenizer = AutoTokenizer.from_pretrained(name{language})
model = {class}.from_pretrained(name)

text = {prefix}"Your text"
{run}"#
    )
}

fn seq2seq(target_language: Option<&str>) -> String {
    // NLLB's codes, such as `fra_Latn`, are tokens. M2M100's, such as `fr`, are looked up.
    let first_token = target_language.map(bare).map(|code| {
        let find = if code.contains('_') { "convert_tokens_to_ids" } else { "get_lang_id" };
        format!(", forced_bos_token_id=tokenizer.{find}({})", quoted(code))
    });
    format!(
        r#"inputs = tokenizer(text, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=128{})
print(tokenizer.decode(output[0], skip_special_tokens=True))"#,
        first_token.unwrap_or_default()
    )
}

/// M2M100's tokenizer wants `fr` for its token `__fr__`.
fn bare(code: &str) -> &str {
    code.trim_matches('_')
}
