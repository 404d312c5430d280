//! The model card's Python, which runs the model as it was trained.

use super::Summary;
use super::escape::quoted;

const CONTINUE: &str = r#"output = model.generate(**inputs, max_new_tokens=128)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"#;

const LOGITS: &str = r#"logits = model(**tokenizer(text, truncation=True, return_tensors="pt")).logits[0]"#;

/// PEFT's own loader would take the text model alone, whose layers have other names than the adapter's.
const ADAPTER_BESIDE_TOWERS: &str = r"config = PeftConfig.from_pretrained(name)
base = AutoModelForImageTextToText.from_pretrained(config.base_model_name_or_path, revision=config.revision)
if len(tokenizer) > base.get_input_embeddings().num_embeddings:
    base.resize_token_embeddings(len(tokenizer))
model = PeftModel.from_pretrained(base, name)";

pub(super) fn snippet(summary: &Summary) -> String {
    let causal = if summary.has_towers { "ImageTextToText" } else { "CausalLM" };
    let (head, run) = match summary.task.as_str() {
        "seq2seq" => ("Seq2SeqLM", seq2seq(summary.target_language.as_deref())),
        "classify" if summary.classes.is_empty() => {
            ("SequenceClassification", format!("{LOGITS}\nprint(logits.item())"))
        }
        "classify" if let Some(threshold) = summary.threshold => {
            let present = format!("for i, p in enumerate(logits.sigmoid()) if p >= {threshold}");
            ("SequenceClassification", format!("{LOGITS}\nprint([model.config.id2label[i] {present}])"))
        }
        "classify" => {
            ("SequenceClassification", format!("{LOGITS}\nprint(model.config.id2label[logits.argmax().item()])"))
        }
        _ if summary.is_plain_chat => (causal, format!("{}\n{CONTINUE}", plain_chat(summary))),
        _ => (causal, format!("{}\n{CONTINUE}", template_or_text(summary))),
    };
    let (imports, load) = if summary.is_adapter { load_adapter(summary, head) } else { load_model(head) };
    let language = summary.source_language.as_deref().map(|code| format!(", src_lang={}", quoted(bare(code))));
    let language = language.unwrap_or_default();
    let prefix = summary.prefix.as_deref().filter(|prefix| !prefix.is_empty()).map(|prefix| quoted(prefix) + " + ");
    let prefix = prefix.unwrap_or_default();
    let import_json = if summary.chat_template_args.is_some() { "import json\n\n" } else { "" };
    format!(
        r#"{import_json}{imports}

name = "."  # This folder, or its name on the Hub.
tokenizer = AutoTokenizer.from_pretrained(name{language})
{load}

text = {prefix}"Your text"
{run}"#
    )
}

fn template_or_text(summary: &Summary) -> String {
    let system =
        summary.system.as_deref().map(|text| format!(r#"{{"role": "system", "content": {}}}, "#, quoted(text)));
    let system = system.unwrap_or_default();
    let arguments = summary.chat_template_args.as_deref().map(|json| format!(", **json.loads({})", quoted(json)));
    let arguments = arguments.unwrap_or_default();
    format!(
        r#"if tokenizer.chat_template:
    chat = [{system}{{"role": "user", "content": text}}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"{arguments})
else:
    inputs = tokenizer(text, return_tensors="pt")"#
    )
}

fn plain_chat(summary: &Summary) -> String {
    let system = summary.system.as_deref().map(|text| quoted(&format!("System: {text}\n")) + " + ").unwrap_or_default();
    format!(r#"inputs = tokenizer({system}f"User: {{text}}\nAssistant:", return_tensors="pt")"#)
}

/// The imports, and the lines that make `model`.
fn load_model(head: &str) -> (String, String) {
    let class = format!("AutoModelFor{head}");
    (format!("from transformers import {class}, AutoTokenizer"), format!("model = {class}.from_pretrained(name)"))
}

/// PEFT builds the model from the base's configs, which know nothing of the new head or of the trained stop token.
fn load_adapter(summary: &Summary, head: &str) -> (String, String) {
    let class = format!("AutoPeftModelFor{head}");
    let imports = format!("from peft import {class}\nfrom transformers import AutoTokenizer");
    if summary.task == "classify" {
        let classes: Vec<_> = summary.classes.iter().map(|name| quoted(name)).collect();
        let labels = if classes.is_empty() { r#""value""#.to_owned() } else { classes.join(", ") };
        let problem_type =
            if summary.threshold.is_some() { r#", problem_type="multi_label_classification""# } else { "" };
        let load = format!(
            "labels = dict(enumerate([{labels}]))\n\
             model = {class}.from_pretrained(name, id2label=labels{problem_type}, ignore_mismatched_sizes=True)"
        );
        return (imports, load);
    }
    let (imports, load) = if summary.has_towers {
        let imports = "from peft import PeftConfig, PeftModel\nfrom transformers import AutoModelForImageTextToText, AutoTokenizer";
        (imports.to_owned(), ADAPTER_BESIDE_TOWERS.to_owned())
    } else {
        (imports, format!("model = {class}.from_pretrained(name)"))
    };
    if !summary.has_generation_config {
        return (imports, load);
    }
    (
        format!("{imports}, GenerationConfig"),
        format!("{load}\nmodel.get_base_model().generation_config = GenerationConfig.from_pretrained(name)"),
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
