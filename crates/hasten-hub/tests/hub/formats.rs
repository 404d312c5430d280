//! The tokenizers in tests/formats, against what transformers makes of them.

use std::path::{Path, PathBuf};

use hasten_hub::{Paired, Result, Side, Tokenizer};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, from_value, json};
use tempfile::TempDir;

use crate::{assert_refused, text, try_hub, write};

const NAMES: [&str; 11] =
    ["bert", "bert-cased", "gpt2", "llama", "m2m100", "marian", "nllb", "nllb-legacy", "nllb-pieces", "roberta", "t5"];

pub(crate) fn format(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/formats").join(name)
}

pub(crate) fn open(folder: &Path) -> Result<Tokenizer> {
    Tokenizer::load(&try_hub(&[])?.open(text(folder))?)
}

/// A copy of a tokenizer in which each JSON file of `changes` is replaced, or removed if it is null.
fn changed(name: &str, changes: &[(&str, Value)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs_err::read_dir(format(name)).unwrap().map(|entry| entry.unwrap()) {
        fs_err::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    for (file, contents) in changes {
        match contents {
            Value::Null => fs_err::remove_file(folder.path().join(file)).unwrap(),
            _ => write(&folder.path().join(file), contents.to_string()),
        }
    }
    folder
}

fn assert_as_recorded(tokenizer: &Tokenizer, name: &str) {
    let recorded: Value = serde_json::from_slice(&fs_err::read(format(name).join("tokens.json")).unwrap()).unwrap();
    let languages = &recorded["languages"];
    for case in recorded["cases"].as_array().unwrap() {
        let text = case["text"].as_str().unwrap();
        let source = tokenizer.encode_side(text, Side::Source, languages[0].as_str(), usize::MAX).unwrap();
        let target = tokenizer.encode_side(text, Side::Target, languages[1].as_str(), usize::MAX).unwrap();
        let with_strays = [&target[..], &[100_000, u32::MAX]].concat();
        let decoded = [false, true].map(|skip| tokenizer.decode(&with_strays, skip).unwrap());
        assert_eq!(json!({"text": text, "source": source, "target": target, "decoded": decoded}), *case, "{name}");
    }
    for case in recorded["pairs"].as_array().unwrap() {
        let first = case["texts"][0].as_str().unwrap();
        let second = case["texts"][1].as_str();
        let expected = Paired {
            ids: from_value(case["ids"].clone()).unwrap(),
            second_start: from_value(case["second_start"].clone()).unwrap(),
            was_truncated: case["was_truncated"] == true,
        };
        let max_length = from_value(case["max_length"].clone()).unwrap();
        assert_eq!(tokenizer.encode_pair(first, second, max_length).unwrap(), expected, "{name}: {case}");
    }
}

#[test]
fn every_format_agrees_with_transformers_before_and_after_saving() {
    for name in NAMES {
        let tokenizer = open(&format(name)).unwrap();
        let saved = TempDir::new().unwrap();
        assert_as_recorded(&tokenizer, name);
        tokenizer.save(saved.path()).unwrap();
        assert_as_recorded(&open(saved.path()).unwrap(), name);
    }
}

#[test]
fn the_model_type_stands_in_for_the_class_and_saving_keeps_it() {
    for (name, model_type) in [("marian", "marian"), ("m2m100", "m2m_100"), ("roberta", "bart"), ("gpt2", "gpt2")] {
        let changes = [("tokenizer_config.json", Value::Null), ("config.json", json!({"model_type": model_type}))];
        let saved = TempDir::new().unwrap();
        open(changed(name, &changes).path()).unwrap().save(saved.path()).unwrap();
        assert_as_recorded(&open(saved.path()).unwrap(), name);
    }
}

#[test]
fn older_files_name_the_added_tokens() {
    let class = ("tokenizer_config.json", json!({"tokenizer_class": "NllbTokenizer"}));
    let codes = json!({"additional_special_tokens": ["deu_Latn", "eng_Latn", "fin_Latn", "fra_Latn"]});
    let folder = changed("nllb-pieces", &[class.clone(), ("special_tokens_map.json", codes)]);
    assert_as_recorded(&open(folder.path()).unwrap(), "nllb-pieces");
    assert_refused(open(changed("nllb-pieces", &[class]).path()), &["language codes", "special_tokens_map.json"]);

    let added = |id| open(changed("gpt2", &[("added_tokens.json", json!({"<new>": id}))]).path());
    assert_eq!(added(320).unwrap().encode("<new>", true).unwrap(), [320]);
    assert_refused(added(400), &["<new>", "400"]);
}

#[test]
fn what_cannot_be_read_is_refused_with_a_remedy() {
    let config = "tokenizer_config.json";
    for (name, change, parts) in [
        ("marian", ("target.spm", Value::Null), ["no target.spm", "Save"]),
        ("marian", ("source.spm", json!("text")), ["source.spm is not a SentencePiece model", "Download"]),
        (
            "marian",
            (config, json!({"tokenizer_class": "MarianTokenizer", "separate_vocabs": true})),
            ["separate", "Choose"],
        ),
        ("t5", (config, json!({"tokenizer_class": "AlbertTokenizer"})), ["spiece.model", "save_pretrained"]),
    ] {
        assert_refused(open(changed(name, &[change]).path()), &parts);
    }
    assert_refused(open(&format("bert")).unwrap().encode_pair("a", Some("b"), 2), &["3 special tokens"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_sentencepiece_model_works_or_is_refused(
        (name, file) in prop::sample::select(&[("t5", "spiece.model"), ("marian", "source.spm"), ("m2m100", "sentencepiece.bpe.model")][..]),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        text: String,
    ) {
        let folder = changed(name, &[]);
        let mut bytes = fs_err::read(folder.path().join(file)).unwrap();
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        write(&folder.path().join(file), bytes);
        let decoded = open(folder.path()).and_then(|tokenizer| tokenizer.decode(&tokenizer.encode(&text, true)?, true));
        prop_assert!(decoded.err().is_none_or(|error| error.is_refusal()));
    }
}

#[test]
fn a_long_text_gets_the_ids_that_the_library_gives_it_in_one_piece() {
    let words = ["the ", "cat", "  ", "\n\n", "été ", "</s>", "12345", "猫", "--", &"a".repeat(300), " sat."];
    let mut seed = 7_usize;
    let mut next = || {
        seed = (seed * 48_271) % 2_147_483_647;
        words[seed % words.len()]
    };
    let text: String = (0..3500).map(|_| next()).collect();
    for name in ["t5", "llama", "gpt2", "bert"] {
        let folder = tempfile::tempdir().unwrap();
        let tokenizer = open(&format(name)).unwrap();
        tokenizer.save(folder.path()).unwrap();
        let whole = ::tokenizers::Tokenizer::from_file(folder.path().join("tokenizer.json")).unwrap();
        assert!(tokenizer.ids(&text).unwrap() == whole.encode_fast(&*text, false).unwrap().get_ids(), "{name}");
    }
}

#[test]
fn no_tokenizer_finds_a_special_token_in_a_quoted_text() {
    for name in ["t5", "llama", "gpt2", "bert", "roberta", "nllb", "marian", "m2m100"] {
        let tokenizer = open(&format(name)).unwrap();
        let mut special = tokenizer.added_tokens();
        special.retain(|token| token.is_special);
        let spellings = special.iter().map(|token| token.text.as_str());
        let text: String = special.iter().flat_map(|token| [&token.text, " a", &token.text]).collect();
        let quoted = hasten_hub::Quoter::new(spellings).unwrap().quote(&text);
        assert_eq!(hasten_hub::without_quotes(&quoted), text);
        // GPT-2's one special token also stands for unknown text, though it never has any.
        let unknown = if name == "gpt2" { None } else { tokenizer.unknown_token() };
        let is_text = |id: &u32| Some(*id) == unknown || special.iter().all(|token| token.id != *id);
        assert!(tokenizer.ids(&quoted).unwrap().iter().all(is_text), "{name}");
    }
}
