//! torchtune's `dataset` and `dataset_val`, and what its tokenizer does to their text.

use crate::keys::Keys;
use crate::source::{PACKING, Source, beneath, instead, set_sources};
use crate::torchtune::component;
use crate::trainer::has_held_out;

/// What `data=` replaces.
const BLOCK: &str = "dataset datasets dataset_val dataloader collate_fn tokenizer.prompt_template apply_chat_template";

pub(crate) fn translate(keys: &mut Keys) {
    if keys.has("tokenizer.max_seq_len") {
        keys.copy("tokenizer.max_seq_len", "max_length");
    } else if !keys.user_gave("max_length") {
        keys.set("tokenizer.max_seq_len", "full_length", true);
    }
    keys.must_be("tokenizer.truncation_type", &["right"]);
    match keys.switch("shuffle") {
        Some(false) => keys.set("shuffle", "no_shuffle", true),
        _ => keys.unused("shuffle", "what hasten does anyway"),
    }

    if keys.user_gave("data") {
        keys.notice("dataset.packed", PACKING);
        keys.replaced_by("data", BLOCK);
    } else {
        block(keys, "dataset", "data");
        keys.lacks("tokenizer.prompt_template", "prompt templates but the model's own, and --chat-template");
        keys.must_be("collate_fn", &["torchtune.data.padded_collate_sft"]);
        if keys.user_gave("eval_data") {
            keys.replaced_by("eval_data", "dataset_val");
        } else if keys.has("run_val_every_n_steps") {
            block(keys, "dataset_val", "eval_data");
        }
        keys.unused("dataset_val", "torchtune scores nothing without run_val_every_n_steps");
    }
    if has_held_out(keys) {
        keys.copy("run_val_every_n_steps", "eval_every");
    }
    keys.unused("run_val_every_n_steps", "there is no held-out data");
}

/// One dataset, or a list of them that torchtune joins.
fn block(keys: &mut Keys, key: &str, option: &'static str) {
    let items = keys.items(key);
    let sources: Vec<_> = items.iter().flat_map(|item| dataset(keys, item, option)).collect();
    if let Some(first) = items.first() {
        set_sources(keys, &format!("{first}._component_"), option, &sources);
    }
}

fn dataset(keys: &mut Keys, block: &str, option: &str) -> Vec<Source> {
    let key = |name: &str| format!("{block}.{name}");
    let builder = component(keys, block).unwrap_or_default();
    let default_path = match builder.as_str() {
        "alpaca_dataset" => Some("tatsu-lab/alpaca".to_owned()),
        "alpaca_cleaned_dataset" => Some("yahma/alpaca-cleaned".to_owned()),
        _ => None,
    };
    let path = keys.text(&key("source")).or(default_path);
    let default_split = (option == "eval_data").then_some("train");
    let sources = path.map(|path| Source::of_load_dataset(keys, block, &path, default_split)).unwrap_or_default();
    let mut column = |name: &str, default: &str| Some(keys.text(&key(name)).unwrap_or_else(|| default.to_owned()));
    let (source, target) = match builder.as_str() {
        "instruct_dataset" => (column("column_map.input", "input"), column("column_map.output", "output")),
        "chat_dataset" => (column("conversation_column", "conversations"), None),
        "text_completion_dataset" => (column("column", "text"), None),
        "preference_dataset" => {
            keys.must_be(&key("column_map.chosen"), &["chosen"]);
            keys.must_be(&key("column_map.rejected"), &["rejected"]);
            (None, None)
        }
        _ => {
            let reason = if builder.starts_with("alpaca") {
                "torchtune puts Alpaca's preamble around each instruction and trains on it too, and hasten does not"
            } else {
                "hasten cannot run this dataset's Python builder"
            };
            keys.refuse_with(&key("_component_"), format!("{reason}. {}", instead(option, &sources)), block);
            return Vec::new();
        }
    };
    if sources.is_empty() {
        keys.refuse(&key("source"), "it must name the data");
    }
    if builder != "text_completion_dataset" {
        keys.differs(
            &key("_component_"),
            "hasten uses the model's chat template, where torchtune's tokenizer has its own",
        );
    }
    keys.lacks(&key("train_on_input"), "training on prompts");
    keys.lacks(
        &key("new_system_prompt"),
        "way to replace system prompts. --system gives one to records that have none",
    );
    keys.must_be(&key("add_eos"), &["true"]);
    keys.notice(&beneath(block, "packed split_across_pack"), PACKING);
    let parts = "source column conversation_column conversation_style column_map.input column_map.output";
    keys.unused(&beneath(block, parts), "part of a source of data");
    // The first builder's line shows all the sources.
    keys.remark(&key("_component_"), "a source of data");
    sources.into_iter().map(|each| each.with("source", source.clone()).with("target", target.clone())).collect()
}
