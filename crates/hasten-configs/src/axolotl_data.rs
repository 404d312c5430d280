//! Axolotl's `datasets`, and the keys that say how their records become tokens.

use crate::keys::Keys;
use crate::source::{OWN_TEMPLATE, PACKING, Source, beneath, instead, set_sources};

/// What `data=` replaces.
const BLOCK: &str = "datasets test_datasets pretraining_dataset chat_template chat_template_jinja chat_template_kwargs \
    default_system_message eot_tokens dataset_exact_deduplication dataset_shard_num dataset_shard_idx min_sample_len \
    streaming pretraining_sample_concatenation pretrain_multipack_attn processor_type processor_kwargs";
const SPEED: &str = "dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory \
    skip_prepare_dataset num_dataset_shards_to_save preprocess_iterable pad_to_sequence_len pad_to_multiple_of \
    eval_sample_packing sample_packing_* multipack_real_batches batch_flattening streaming_multipack_buffer_size \
    pretrain_multipack_buffer_size";
const MARKERS: &str = "special_tokens.bos_token special_tokens.eos_token special_tokens.unk_token";
const PART: &str = "part of a source of data";

pub(crate) fn translate(keys: &mut Keys) {
    keys.copy_or("sequence_len", "max_length", 512);
    match keys.text("excess_length_strategy").as_deref() {
        Some("truncate") => keys.unused("excess_length_strategy", "what hasten does anyway"),
        None => keys.remark("sequence_len", "a longer record is cut and counted, where Axolotl drops it"),
        Some(_) => keys.must_be("excess_length_strategy", &["truncate"]),
    }
    keys.copy_switch("curriculum_sampling", "no_shuffle");
    keys.unused("shuffle_merged_datasets shuffle_before_merging_datasets", "each epoch is shuffled in any case");
    keys.notice("sample_packing", PACKING);
    keys.only_speed(SPEED);
    special_tokens(keys);

    if keys.user_gave("data") {
        keys.replaced_by("data", BLOCK);
        return;
    }
    block(keys, "datasets", "data");
    if keys.user_gave("eval_data") {
        keys.replaced_by("eval_data", "test_datasets");
    } else {
        block(keys, "test_datasets", "eval_data");
    }
    if keys.has("pretraining_dataset") {
        let reason = "hasten does not stream data. Pass data= with a part of it, such as 'data=NAME,split=train[:1%]'";
        keys.refuse_with("pretraining_dataset", reason, "pretraining_dataset");
    }
    keys.lacks("processor_type processor_kwargs", "training on images or sound. Pass text with data=");
    if keys.value("chat_template").is_some_and(|name| name == "chatml") {
        keys.copy("default_system_message", "system");
    }
    keys.notice("default_system_message", "left out, as Axolotl reads it only for chatml. --system gives one");
    chat_template(keys, "chat_template");
    keys.unused("eot_tokens", "hasten finds the token that ends a turn in the chat template");
    keys.lacks("chat_template_kwargs", "such key. Pass --chat-template-arg KEY=VALUE");
    keys.lacks(BLOCK, "such way to choose or join records");
}

fn special_tokens(keys: &mut Keys) {
    keys.unused("special_tokens.pad_token", "hasten pads nothing");
    let tokens = keys.list("tokens");
    if tokens.iter().any(|token| token.contains(',')) {
        keys.refuse("tokens", "in hasten a new token cannot hold a comma");
    } else if !tokens.is_empty() {
        keys.set_list("tokens", "add_tokens", tokens);
    }
    // They name tokens of the config's own tokenizer, for its own prompt format.
    if let Some(option) = ["model", "data"].into_iter().find(|option| keys.user_gave(option)) {
        keys.replaced_by(option, MARKERS);
    } else if keys.items("datasets").iter().all(|item| is_chat(keys, item)) {
        keys.notice(
            MARKERS,
            "hasten keeps the tokenizer's own, and learns to stop where the chat template ends a turn",
        );
    }
    keys.lacks("special_tokens", "way to change a tokenizer's special tokens");
}

fn is_chat(keys: &Keys, block: &str) -> bool {
    let kind = keys.value(&format!("{block}.type")).and_then(|kind| kind.as_str());
    kind.is_some_and(|kind| kind.starts_with("chat_template"))
}

/// Axolotl ships templates under names such as `llama3`. hasten has only the model's own, or a file.
fn chat_template(keys: &mut Keys, key: &str) {
    let inline_key = format!("{key}_jinja");
    if keys.user_gave("chat_template") {
        keys.replaced_by("chat_template", &format!("{key} {inline_key}"));
        return;
    }
    keys.lacks(&inline_key, "inline templates. Save it as FILE.jinja, and pass --chat-template FILE.jinja");
    if keys.text(key).is_some_and(|name| name.starts_with("tokenizer_default")) {
        keys.unused(key, "what hasten does anyway");
    }
    keys.notice(key, OWN_TEMPLATE);
}

fn block(keys: &mut Keys, key: &str, option: &'static str) {
    let items = keys.items(key);
    let sources: Vec<_> = items.iter().flat_map(|item| dataset(keys, item, option)).collect();
    if let Some(first) = items.first() {
        set_sources(keys, &format!("{first}.path"), option, &sources);
    }
}

fn dataset(keys: &mut Keys, block: &str, option: &str) -> Vec<Source> {
    let key = |name: &str| format!("{block}.{name}");
    let Some(mut path) = keys.text(&key("path")) else {
        keys.refuse_with(&key("path"), "it must name the data", block);
        return Vec::new();
    };
    // With `ds_type`, the path is only a name, and `data_files` are local.
    if keys.has(&key("data_files"))
        && let Some(format) = keys.text(&key("ds_type"))
    {
        path = format;
    }
    let default_split = (option == "eval_data").then_some("test");
    let sources = Source::of_load_dataset(keys, block, &path, default_split);
    let is_supervised = crate::trainer::is_supervised(keys);
    let kind = keys.value(&key("type")).and_then(|kind| kind.as_str()).unwrap_or_default().to_owned();
    let column = match kind.as_str() {
        "completion" if is_supervised => Some(keys.text(&key("field")).unwrap_or_else(|| "text".to_owned())),
        "chat_template" | "" if is_supervised && keys.has(&key("field_messages")) => keys.text(&key("field_messages")),
        "chat_template" if is_supervised => Some("messages".to_owned()),
        "chat_template.default" if !is_supervised => {
            keys.must_be(&key("field_messages"), &["messages", "conversations", "conversation"]);
            keys.must_be(&key("field_chosen"), &["chosen"]);
            keys.must_be(&key("field_rejected"), &["rejected"]);
            None
        }
        _ => {
            let reason = format!("hasten has no such prompt format. {}", instead(option, &sources));
            keys.refuse_with(&key("type"), reason, block);
            return Vec::new();
        }
    };
    messages(keys, block);
    keys.remark(&key("path"), "a source of data");
    keys.unused(&beneath(block, "type ds_type field field_messages"), PART);
    keys.unused(&key("trust_remote_code"), "hasten never runs a dataset's script");
    keys.lacks(block, "such setting of a dataset");
    sources.into_iter().map(|source| source.with("source", column.clone())).collect()
}

/// The keys that describe a message, where they say what hasten finds by itself.
fn messages(keys: &mut Keys, block: &str) {
    let key = |name: &str| format!("{block}.{name}");
    chat_template(keys, &key("chat_template"));
    for name in ["message_property_mappings.role", "message_field_role"] {
        keys.must_be(&key(name), &["role", "from"]);
    }
    for name in ["message_property_mappings.content", "message_field_content"] {
        keys.must_be(&key(name), &["content", "value"]);
    }
    let roles: [(&str, &[&str]); 5] = [
        ("roles.user", &["user", "human"]),
        ("roles.assistant", &["assistant", "gpt"]),
        ("roles.system", &["system"]),
        ("roles.tool", &["tool"]),
        ("roles_to_train", &["assistant", "gpt"]),
    ];
    for (name, known) in roles {
        if keys.list(&key(name)).iter().all(|role| known.contains(&role.as_str())) {
            keys.unused(&key(name), "what hasten does anyway");
        }
    }
    keys.must_be(&key("train_on_eos"), &["turn"]);
    keys.must_be(&key("train_on_eot"), &["turn"]);
    keys.must_be(&key("field_tools"), &["tools"]);
    keys.must_be(&key("field_thinking"), &["thinking", "reasoning_content"]);
    keys.must_be(&key("template_thinking_key"), &["thinking", "reasoning_content"]);
}
