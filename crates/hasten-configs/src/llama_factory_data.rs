//! LLaMA-Factory's `dataset`, whose names stand for entries of a `dataset_info.json`.

use std::path::Path;

use serde_json::Value;

use crate::keys::Keys;
use crate::source::{OWN_TEMPLATE, PACKING, Source, set_sources};
use crate::trainer;

/// What `data=` replaces.
const BLOCK: &str = "dataset eval_dataset dataset_dir template max_samples streaming buffer_size mix_strategy \
    interleave_probs tokenized_path tool_format default_system enable_thinking preserve_thinking";
const SPEED: &str = "overwrite_cache preprocessing_num_workers preprocessing_batch_size data_shared_file_system";
/// The columns and tags that an entry may name, with the values that hasten finds by itself.
const KNOWN_NAMES: [(&str, &[&str]); 17] = [
    ("prompt", &["instruction"]),
    ("query", &["input"]),
    ("response", &["output"]),
    ("messages", &["messages", "conversations", "conversation"]),
    ("history", &["history"]),
    ("system", &["system", "system_prompt"]),
    ("tools", &["tools"]),
    ("chosen", &["chosen"]),
    ("rejected", &["rejected"]),
    ("kto_tag", &["kto_tag", "label"]),
    ("role_tag", &["from", "role"]),
    ("content_tag", &["value", "content"]),
    ("user_tag", &["human", "user"]),
    ("assistant_tag", &["gpt", "assistant"]),
    ("system_tag", &["system"]),
    ("observation_tag", &["observation", "tool"]),
    ("function_tag", &["function_call"]),
];

pub(crate) fn translate(keys: &mut Keys) {
    keys.copy_or("cutoff_len", "max_length", 2048);
    keys.copy_switch("disable_shuffling", "no_shuffle");
    if keys.switch("packing").is_none() && is_pretraining(keys) {
        keys.differs("stage", format!("LLaMA-Factory joins the documents into rows of cutoff_len tokens. {PACKING}"));
    }
    keys.notice("packing neat_packing", PACKING);
    keys.only_speed(SPEED);
    keys.unused("ignore_pad_token_for_loss", "hasten pads nothing");
    keys.copy_names("add_tokens", "add_tokens");
    keys.lacks("add_special_tokens", "way to add special tokens. add_tokens adds ordinary ones");
    keys.unused("resize_vocab", "hasten grows the tables when new tokens need it");

    if keys.user_gave("data") {
        keys.replaced_by("data", BLOCK);
        return;
    }
    datasets(keys, "dataset", "data");
    if keys.user_gave("eval_data") {
        keys.replaced_by("eval_data", "eval_dataset");
    } else {
        datasets(keys, "eval_dataset", "eval_data");
    }
    keys.unused("dataset_dir max_samples", "part of a source of data");
    keys.copy("default_system", "system");
    mix(keys);
    keys.must_be("enable_thinking", &["true"]);
    if keys.user_gave("chat_template") {
        keys.replaced_by("chat_template", "template");
    }
    keys.notice("template", OWN_TEMPLATE);
    keys.only_speed("buffer_size");
    keys.lacks(BLOCK, "such way to read data. Name the sources with data=, and their shares with data_weights=");
}

/// Only `interleave_over` is hasten's mix: no record is dropped, and the sources that run out first are repeated.
fn mix(keys: &mut Keys) {
    const KEYS: &str = "mix_strategy interleave_probs";
    let strategy = keys.text("mix_strategy").unwrap_or_else(|| "concat".to_owned());
    let sources = keys.names("dataset").len();
    let has_several_held_out = keys.names("eval_dataset").len() > 1 && !keys.user_gave("eval_data");
    if keys.user_gave("data_weights") {
        keys.replaced_by("data_weights", KEYS);
    } else if strategy == "concat" || (sources == 1 && !has_several_held_out) {
        keys.unused(KEYS, "each record comes once in an epoch");
    } else if strategy != "interleave_over" {
        keys.refuse_with("mix_strategy", "hasten has only concat and interleave_over", KEYS);
    } else if has_several_held_out {
        keys.refuse_with("mix_strategy", "hasten does not interleave held-out data. Name that with eval_data=", KEYS);
    } else if keys.has("interleave_probs") {
        keys.copy_names("interleave_probs", "data_weights");
        keys.remark("mix_strategy", "each source gets exactly its share, where LLaMA-Factory draws each record's");
    } else {
        keys.set_list("mix_strategy", "data_weights", vec!["1".to_owned(); sources]);
    }
}

fn is_pretraining(keys: &Keys) -> bool {
    keys.value("stage").is_some_and(|stage| stage == "pt")
}

fn datasets(keys: &mut Keys, key: &str, option: &'static str) {
    let names = keys.names(key);
    if names.is_empty() {
        return;
    }
    match sources(keys, key, &names) {
        Ok(sources) => set_sources(keys, key, option, &sources),
        Err(problem) => keys.refuse(key, format!("{problem}. Name the data itself with {option}=")),
    }
}

fn sources(keys: &mut Keys, key: &str, names: &[String]) -> Result<Vec<Source>, String> {
    let folder = keys.text("dataset_dir").unwrap_or_else(|| "data".to_owned());
    let most = keys.count("max_samples");
    let path = Path::new(&folder).join("dataset_info.json");
    let catalogue = if folder == "ONLINE" {
        names.iter().map(|name| (name.clone(), serde_json::json!({ "hf_hub_url": name }))).collect()
    } else {
        (keys.context.read_json)(&path)?.ok_or_else(|| format!("there is no {} to look it up in", path.display()))?
    };
    let mut sources = Vec::new();
    let mut has_alpaca = false;
    for name in names {
        let entry = catalogue.get(name).ok_or_else(|| format!("{} has no `{name}`", path.display()))?;
        let source = rows(entry, Path::new(&folder), most).and_then(|source| columns(keys, entry, source));
        sources.push(source.map_err(|problem| format!("`{name}` has {problem}"))?);
        has_alpaca |= entry.get("formatting").is_none_or(|format| format == "alpaca") && !is_pretraining(keys);
    }
    if has_alpaca {
        keys.differs(key, "hasten puts a blank line between `instruction` and `input`, and LLaMA-Factory a line break");
    }
    Ok(sources)
}

/// Where an entry's records are, and how many of them to take.
fn rows(entry: &Value, folder: &Path, most: Option<usize>) -> Result<Source, String> {
    if let Some(key) = ["script_url", "cloud_file_name", "num_samples"].into_iter().find(|key| entry.get(key).is_some())
    {
        return Err(format!("`{key}`, which hasten lacks"));
    }
    let split = entry["split"].as_str().unwrap_or("train");
    let slice = match most {
        Some(_) if split.contains('[') => return Err("a slice as well as max_samples".to_owned()),
        Some(most) => Some(format!("{split}[:{most}]")),
        None => None,
    };
    if let Some(id) = entry["hf_hub_url"].as_str() {
        let files = entry["folder"].as_str().map(|folder| format!("{folder}/**"));
        let source = Source::new(id).with("config", entry["subset"].as_str()).with("files", files);
        return Ok(source.with("split", slice.or(Some(split.to_owned()))));
    }
    match entry["file_name"].as_str() {
        Some(name) if entry.get("ms_hub_url").or(entry.get("om_hub_url")).is_none() => {
            let split = if split == "train" { None } else { Some(split) };
            Ok(Source::new(folder.join(name).to_string_lossy()).with("split", slice.as_deref().or(split)))
        }
        _ => Err("neither a file nor a dataset on Hugging Face's Hub".to_owned()),
    }
}

/// Names the columns that hasten would not find by itself, where a source can.
fn columns(keys: &Keys, entry: &Value, source: Source) -> Result<Source, String> {
    let named = ["columns", "tags"].into_iter().filter_map(|part| entry[part].as_object()).flatten();
    let named: Vec<_> = named.filter_map(|(part, name)| Some((part.as_str(), name.as_str()?))).collect();
    let column = |wanted: &str| named.iter().find(|(part, _)| *part == wanted).map(|(_, name)| *name);
    if is_pretraining(keys) {
        return Ok(source.with("source", column("prompt").or(Some("instruction"))));
    }
    let is_supervised = trainer::is_supervised(keys);
    if is_supervised
        && named.len() == 2
        && let Some(prompt) = column("prompt")
        && let Some(response) = column("response")
    {
        return Ok(source.with("source", [prompt]).with("target", [response]));
    }
    let messages = if is_supervised { column("messages") } else { None };
    for (part, name) in &named {
        let is_known = KNOWN_NAMES.iter().any(|(known_part, names)| known_part == part && names.contains(name));
        if !is_known && (*part != "messages" || messages.is_none()) {
            return Err(format!("`{part}: {name}`, which hasten would not read so"));
        }
    }
    Ok(source.with("source", messages))
}
