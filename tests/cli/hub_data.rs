//! Datasets by their names, from a Hub on loopback.

use serde_json::json;

use super::mock::Mock;
use super::sources::{lines, pairs, said};
use super::*;

const CARD: &str = "---
configs:
- config_name: small
  data_files:
  - split: train
    path: small/train-*
  - split: test
    path: small/test.jsonl
- config_name: tabled
  data_files: table.csv
  sep: '|'
---
# Sums
";

fn hub_with_sums() -> Mock {
    let hub = Mock::start();
    let files = [
        ("README.md", CARD.to_owned()),
        ("small/train-0.jsonl", pairs(0..6)),
        ("small/train-1.jsonl", String::new()),
        ("small/train-2.jsonl", pairs(6..10)),
        ("small/test.jsonl", pairs(10..13)),
        ("table.csv", "q,r|a\n1,2|3\n".to_owned()),
    ];
    hub.put_dataset("org/sums", "main", &files);
    hub.put_dataset("org/sums", "v1", &[("train.jsonl", pairs(0..2))]);
    hub
}

fn run_with(hub: &Mock, scratch: &Scratch, arguments: &str) -> Outcome {
    Outcome::of(scratch.hasten(arguments).envs(hub.variables()))
}

fn downloads(hub: &Mock, file: &str) -> usize {
    hub.state().requests.iter().filter(|request| request.is_get() && request.path.contains(file)).count()
}

#[test]
fn a_dataset_by_name_trains_as_its_files_do_and_again_offline() {
    let scratch = Scratch::new();
    let hub = hub_with_sums();
    scratch.write("train.jsonl", pairs(0..10)).write("test.jsonl", pairs(10..13));
    let job = "finetune --model smollm2 --epochs 1 --overwrite --json";
    let local = scratch.run(&format!("{job} --data train.jsonl --eval-data test.jsonl --output local")).json();

    let by_name = format!("{job} --data org/sums --data-config small --eval-split test --output out");
    let report =
        run_with(&hub, &scratch, &by_name).ends(0, &["Dataset: org/sums at", "config small, split train"]).json();
    assert_eq!(report["after"], local["after"]);
    assert_eq!(scratch.curve("out"), scratch.curve("local"));
    assert_eq!(downloads(&hub, "table.csv"), 0);

    let requests = hub.state().requests.len();
    let offline = Outcome::of(scratch.hasten(&by_name).envs(hub.variables()).env("HF_HUB_OFFLINE", "1"));
    assert_eq!(offline.json()["after"], local["after"]);
    assert_eq!(hub.state().requests.len(), requests);

    let scores = run_with(&hub, &scratch, "evaluate --model out --data org/sums,config=small --json");
    assert_eq!(scores.ends(0, &["split test"]).json()["examples"], 3);
}

#[test]
fn configs_slices_revisions_and_files_choose_the_records() {
    let scratch = Scratch::new();
    let hub = hub_with_sums();
    let plan =
        |data: &str| run_with(&hub, &scratch, &format!("finetune --model smollm2 --dry-run --json --data {data}"));

    assert_eq!(plan("org/sums,config=small,split=train[:6]").json()["records"], 6);
    assert_eq!(downloads(&hub, "train-2"), 0);
    for (data, records) in [
        ("org/sums --data-config small --split train[50%:]+test", 8),
        ("org/sums@v1", 2),
        ("org/sums --data-revision v1", 2),
        ("org/sums --revision v1", 2),
        ("hf://datasets/org/sums,revision=v1 --data org/sums,files=small/t*.jsonl", 15),
        ("org/sums,config=tabled,source=q,r,target=a", 1),
    ] {
        assert_eq!(plan(data).json()["records"], records, "{data}");
    }

    plan("org/sums").refused(&["has the configs small, tabled", "--data-config"]);
    plan("org/sums --data-config large").refused(&["no config `large`, only small, tabled"]);
    plan("org/sums,config=small,split=dev").refused(&["no split `dev`, only test, train"]);
    plan("org/sums@v2").refused(&["v2"]);
    plan("org/sums,files=*.parquet").refused(&["no JSON, CSV"]);
    plan("org/nothing").refused(&["there is no file or folder org/nothing, and as a dataset"]);
    hub.put_dataset("org/exam", "main", &[("test.jsonl", pairs(0..2))]);
    plan("org/exam").refused(&["no split `train`, only test"]);
}

#[test]
fn a_slip_in_a_local_path_is_not_sent_to_the_hub() {
    let scratch = Scratch::new();
    let hub = Mock::start();
    std::fs::create_dir(scratch.path("private")).unwrap();
    for path in ["private/salaries", "elsewhere/salaries.csv", "salaries", "./a/b", "a/b/c"] {
        run_with(&hub, &scratch, &format!("finetune --model smollm2 --dry-run --data {path}"))
            .refused(&["does not exist"]);
    }
    assert!(hub.state().requests.is_empty());
}

#[test]
fn a_dataset_s_script_is_neither_run_nor_fetched() {
    let scratch = Scratch::new();
    let hub = Mock::start();
    hub.put_dataset(
        "org/made",
        "main",
        &[("made.py", "open('ran', 'w')".to_owned()), ("raw/train.jsonl", pairs(0..2))],
    );
    let plan =
        |data: &str| run_with(&hub, &scratch, &format!("finetune --model smollm2 --dry-run --json --data {data}"));
    plan("org/made").refused(&["a script, which hasten never runs", "files="]);
    assert_eq!(plan("org/made,files=raw/*").json()["records"], 2);
    assert_eq!(downloads(&hub, "made.py"), 0);
    assert!(!scratch.path("ran").exists());
}

fn put_classes(hub: &Mock, id: &str, names: [&str; 2], labels: &[i64]) {
    let [first, second] = names;
    let card = format!(
        "---\ndataset_info:\n  features:\n  - name: text\n    dtype: string\n  - name: label\n    dtype:\n      \
         class_label:\n        names:\n          '0': {first}\n          '1': {second}\n---\n"
    );
    let rows = lines(labels.iter().map(|label| json!({ "text": "hello", "label": label })));
    hub.put_dataset(id, "main", &[("README.md", card), ("train.jsonl", rows)]);
}

#[test]
fn class_numbers_get_the_names_and_the_order_of_their_dataset() {
    let scratch = Scratch::new();
    let hub = Mock::start();
    put_classes(&hub, "org/news", ["world", "sport"], &[0, 0, 0, 1, -1]);
    put_classes(&hub, "org/other", ["sport", "world"], &[0]);
    put_classes(&hub, "org/upper", ["SPORT", "WORLD"], &[0]);
    let job = "finetune --model bert --max-steps 1 --output out --overwrite --data org/news";

    run_with(&hub, &scratch, &format!("{job} --eval-data org/news")).refused(&["also trained on"]);
    scratch.write("own.csv", "text,label\nhello,1\n");
    run_with(&hub, &scratch, &format!("{job} --data own.csv")).refused(&[r#"1 is "sport""#]);
    let outcome = run_with(&hub, &scratch, &format!("{job} --data org/other --eval-data org/upper"));
    assert_eq!(said(&outcome, "Classes: "), [r#""world" (3), "sport" (2)"#, r#""world" (0), "sport" (1)"#]);
    outcome.ends(0, &["1 record skipped for a missing label"]);
    let config: Value = serde_json::from_slice(&scratch.files("out")["config.json"]).unwrap();
    assert_eq!(config["id2label"], json!({ "0": "world", "1": "sport" }));

    let card = "---\ndataset_info:\n  features:\n  - name: labels\n    sequence:\n      class_label:\n        names: [joy, anger]\n---\n";
    let rows = [json!([0, 1]), json!([1]), json!([])].map(|labels| json!({ "text": "hello", "labels": labels }));
    hub.put_dataset("org/moods", "main", &[("README.md", card.to_owned()), ("train.jsonl", lines(rows))]);
    let moods = run_with(&hub, &scratch, "finetune --model bert --dry-run --data org/moods");
    assert_eq!(said(&moods, "Classes: "), [r#""joy" (1), "anger" (2)"#]);

    run_with(&hub, &scratch, &format!("{job} --split train[:3]")).refused(&[r#"every row has the label "world""#]);
}
