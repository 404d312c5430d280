//! Loading, using and saving tokenizers.

use std::os::unix::fs::PermissionsExt;

use hasten_hub::{Result, Tokenizer};
use serde_json::{Value, json};

use crate::mock::{COMMIT, Mock};
use crate::{assert_refused, folder_with, write};

/// Five words, with `</s>` after a sequence and with padding and truncation built in.
pub(crate) fn definition() -> Value {
    let special = |id: u32, text: &str| {
        json!({"id": id, "content": text, "special": true,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    json!({
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 8}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"},
        "added_tokens": [special(0, "<unk>"), special(1, "<s>"), special(2, "</s>")],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}],
            "pair": [],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [2], "tokens": ["</s>"]}}
        },
        "model": {"type": "WordLevel", "unk_token": "<unk>", "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4}},
        "decoder": {"type": "Fuse"}
    })
}

/// Loads [`definition`] with `config` and `others`, which may replace either.
pub(crate) fn load(config: &Value, others: &[(&str, &str)]) -> Result<Tokenizer> {
    let definition = definition().to_string();
    let config = config.to_string();
    let usual = [("tokenizer.json", &*definition), ("tokenizer_config.json", &*config)];
    Tokenizer::load(&folder_with(&[&usual, others].concat()).1)
}

#[test]
fn only_the_post_processor_adds_tokens_and_nothing_is_cut() {
    let tokenizer = load(&json!({"add_bos_token": true, "add_eos_token": false}), &[]).unwrap();
    let from_another_thread = std::thread::scope(|scope| scope.spawn(|| tokenizer.encode("a b c", true)).join());
    assert_eq!(from_another_thread.unwrap().unwrap(), [3, 4, 0, 2]);
    assert_eq!(tokenizer.encode("a b c", false).unwrap(), [3, 4, 0]);
    assert!(tokenizer.chat_template().is_none());
}

#[test]
fn special_tokens_follow_the_precedence_of_transformers() {
    let legacy = [("special_tokens_map.json", r#"{"eos_token": {"content": "b"}}"#)];
    for (config, others, end) in [
        (json!({"eos_token": "a"}), &[][..], Some(3)),
        (json!({"eos_token": {"__type": "AddedToken", "content": "a"}}), &[], Some(3)),
        (json!({"eos_token": "a"}), &legacy, Some(4)),
        (json!({"eos_token": "a", "added_tokens_decoder": {}}), &legacy, Some(3)),
        (json!({"eos_token": null}), &[], None),
        (json!({}), &[], Some(2)),
    ] {
        let tokenizer = load(&config, others).unwrap();
        assert_eq!((tokenizer.end_token(), tokenizer.unknown_token()), (end, Some(0)), "{config}");
    }
    assert_refused(load(&json!({"eos_token": 2}), &[]), &["eos_token must be"]);
}

#[test]
fn tokens_that_only_the_config_knows_are_added_in_order() {
    let config = json!({
        "added_tokens_decoder": {"6": {"content": "<y>"}, "5": {"content": "<x>"}, "2": {"content": "</s>"}},
        "extra_special_tokens": ["<z>"]
    });
    assert_eq!(load(&config, &[]).unwrap().encode("<x>a<y><z></s>", false).unwrap(), [5, 3, 6, 7, 2]);
}

#[test]
fn the_placeholder_is_no_max_length() {
    for (value, expected) in [("512", Some(512)), ("1000000000000000019884624838656", None), ("null", None)] {
        let config = format!(r#"{{"model_max_length": {value}}}"#);
        assert_eq!(load(&json!({}), &[("tokenizer_config.json", &config)]).unwrap().max_length(), expected);
    }
    assert_refused(load(&json!({"model_max_length": "long"}), &[]), &["model_max_length"]);
}

#[test]
fn a_missing_definition_comes_with_a_remedy() {
    assert_refused(Tokenizer::load(&folder_with(&[("spiece.model", "")]).1), &["spiece.model", "save_pretrained"]);
    assert_refused(Tokenizer::load(&folder_with(&[]).1), &["has no tokenizer.json"]);
}

#[test]
fn a_malformed_definition_is_an_error() {
    let replacing = |key: &str, value| {
        let mut broken = definition();
        broken[key] = value;
        broken.to_string()
    };
    let whole = definition().to_string();
    let precompiled =
        json!({"type": "Sequence", "normalizers": [{"type": "Precompiled", "precompiled_charsmap": null}]});
    for (broken, problem) in [
        (whole[..whole.len() - 4].to_owned(), "line 1"),
        ("{}".to_owned(), "missing"),
        (replacing("model", json!({"type": "BPE", "vocab": {}, "merges": ["a b"]})), "vocabulary"),
        (replacing("normalizer", precompiled), "precompiled_charsmap"),
    ] {
        assert_refused(load(&json!({}), &[("tokenizer.json", &broken)]), &["tokenizer.json is malformed", problem]);
    }
    let contradictory = whole.replace(r#""special_tokens":{"</s>""#, r#""special_tokens":{"other""#);
    let tokenizer = load(&json!({}), &[("tokenizer.json", &contradictory)]);
    assert_refused(tokenizer.and_then(|tokenizer| tokenizer.encode("a", true)), &["tokenizer.json"]);
}

#[test]
fn saving_writes_plain_copies_and_needs_neither_hub_nor_cache() {
    let mock = Mock::start();
    mock.put(COMMIT, "tokenizer.json", definition().to_string());
    mock.put(COMMIT, "spiece.model", "pieces");
    mock.put(COMMIT, "chat_template.jinja", "{{ eos_token }}");
    let tokenizer = Tokenizer::load(&mock.open()).unwrap();
    fs_err::remove_dir_all(mock.cached("")).unwrap();
    mock.state().requests.clear();

    let (folder, saved) = folder_with(&[]);
    let ordinary = mock.home.path().join("ordinary");
    write(&ordinary, "untouched");
    fs_err::os::unix::fs::symlink(&ordinary, folder.path().join("spiece.model")).unwrap();
    tokenizer.save(folder.path()).unwrap();
    assert!(mock.state().requests.is_empty());
    assert_eq!(fs_err::read(&ordinary).unwrap(), b"untouched");
    let entries: Vec<_> = fs_err::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap()).collect();
    assert_eq!(entries.len(), 3);
    for entry in entries {
        assert!(Tokenizer::FILES.contains(&entry.file_name().to_str().unwrap()));
        assert_eq!(entry.metadata().unwrap().permissions().mode(), ordinary.metadata().unwrap().permissions().mode());
    }

    // Saving over the files that a tokenizer came from must not empty them.
    Tokenizer::load(&saved).unwrap().save(folder.path()).unwrap();
    assert_eq!(Tokenizer::load(&saved).unwrap().chat_template().unwrap().render(&[], false).unwrap(), "</s>");
}
