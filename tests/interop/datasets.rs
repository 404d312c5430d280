//! A dataset's name gives the records that `datasets` gives, in the same order.

use serde_json::{Value, json};

use super::mock::Mock;
use super::*;

const CARD: &str = "---
configs:
- config_name: '2019'
  data_dir: old
- config_name: listed
  default: true
  data_files:
  - split: train
    path: [z/*.jsonl, a/**/*.jsonl]
  - split: train_sft
    path: other.jsonl
- config_name: bare
  data_files: '*.jsonl'
---
";

/// Each repository's files.
const LAYOUTS: [(&str, &[&str]); 6] = [
    (
        "shards",
        &[
            "data/train-00001-of-00002.jsonl",
            "data/train-00000-of-00002.jsonl",
            "data/test_sft-00000-of-00001-ab.jsonl",
            "train.jsonl",
        ],
    ),
    (
        "folders",
        &["v1/train/b.jsonl", "v1/train/deep/a.jsonl", "my-training_2/c.jsonl", "dev/train.jsonl", "trains/x.jsonl"],
    ),
    ("names", &["train.jsonl", "a_train_1.jsonl", "contest.jsonl", "sub/val2.jsonl", "x.eval.jsonl", "test.jsonl"]),
    ("plain", &["b.jsonl", "a/c.jsonl", "a.jsonl", ".hidden/d.jsonl", "__cache__/e.jsonl", "config.json", "notes.txt"]),
    ("tables", &["train.csv", "test.csv"]),
    (
        "card",
        &["README.md", "old/train.jsonl", "old/test.jsonl", "z/1.jsonl", "a/b/2.jsonl", "a/3.jsonl", "other.jsonl"],
    ),
];

/// A repository, a config and a split.
const REQUESTS: [(&str, Option<&str>, &str); 15] = [
    ("shards", None, "train"),
    ("shards", None, "test_sft[:30%]+train[-3:]"),
    ("shards", None, "train[25%:-25%]"),
    ("folders", None, "train"),
    ("folders", None, "validation"),
    ("names", None, "train"),
    ("names", None, "validation+test"),
    ("plain", None, "train"),
    ("plain", None, "train[10%:50%]"),
    ("tables", None, "test[1:-1]"),
    ("card", None, "train"),
    ("card", None, "train[4:12]"),
    ("card", Some("listed"), "train_sft"),
    ("card", Some("2019"), "test"),
    ("card", Some("bare"), "train"),
];

/// Five records that name their file.
fn contents(file: &str) -> String {
    let texts = (0..5).map(|row| format!("{file} {row}"));
    match file.rsplit('.').next() {
        Some("md") => CARD.to_owned(),
        Some("csv") => texts.fold("text\n".to_owned(), |table, text| table + &text + "\n"),
        _ => texts.map(|text| json!({ "text": text }).to_string() + "\n").collect(),
    }
}

#[test]
fn configs_splits_and_slices_have_the_records_that_datasets_finds() {
    let hub = Mock::start();
    for (name, files) in LAYOUTS {
        let files: Vec<_> = files.iter().map(|file| (*file, contents(file))).collect();
        hub.put_dataset(&format!("org/{name}"), "main", &files);
    }
    let requests =
        REQUESTS.map(|(name, config, split)| json!({ "path": format!("org/{name}"), "name": config, "split": split }));
    let printed = run(python("load_datasets.py").envs(hub.variables()).arg(json!(requests).to_string()));
    let expected: Vec<Vec<Value>> = serde_json::from_str(&printed).unwrap();

    // hasten has a cache of its own, so that it asks the server too.
    let home = tempfile::tempdir().unwrap();
    let output = home.path().join("records.jsonl");
    for ((name, config, split), expected) in REQUESTS.into_iter().zip(expected) {
        let mut command =
            hasten("generate --model tests/fixtures/smollm2 --max-new-tokens 1 --overwrite --source text");
        command.envs(hub.variables()).env("HF_HOME", home.path());
        command.args(["--input", &format!("org/{name}"), "--split", split]).arg("--output").arg(&output);
        run(command.args(config.map(|config| format!("--data-config={config}"))));
        let records = std::fs::read_to_string(&output).unwrap();
        let texts: Vec<_> =
            records.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["text"].take()).collect();
        assert_eq!(texts, expected, "{name} {config:?} {split}");
    }
}
