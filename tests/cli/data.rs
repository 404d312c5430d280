//! From a user's file to tokens. The tiny tokenizers give one token for each character.

use serde_json::json;

use super::*;

const GOOD: &str = "{\"fr\": \"oui\", \"en\": \"yes\"}\n";
const PAIRS: &str = "--model t5 --data rows.jsonl --source fr --target en";

fn counts(rows: impl AsRef<[u8]>, arguments: &str) -> [u64; 4] {
    let report = Scratch::new().write("rows.jsonl", rows).finetune(&format!("{arguments} --dry-run --json")).json();
    ["records", "tokens", "trained_tokens", "truncated"].map(|key| report[key].as_u64().unwrap())
}

#[test]
fn each_task_trains_on_its_target_and_an_end_token() {
    assert_eq!(counts(GOOD, &format!("{PAIRS} --prefix go:")), [1, 3 + 4 + 4, 4, 0]);
    let turn = r#"{"prompt": "hi", "completion": "hello"}"#;
    let template = "|user: hi||assistant: ".len() as u64;
    assert_eq!(counts(turn, "--model smollm2 --data rows.jsonl"), [1, template + 6, 6, 0]);
    assert_eq!(counts(turn, "--model mistral --data rows.jsonl"), [1, 3 + 6, 6, 0]);
    assert_eq!(counts(r#"{"text": "hello"}"#, "--model smollm2 --data rows.jsonl"), [1, 7, 6, 0]);
}

#[test]
fn a_column_may_be_a_dotted_path() {
    let row = r#"{"translation": {"fr": "oui"}, "answers": [{"text": "yes"}]}"#;
    assert_eq!(
        counts(row, "--model t5 --data rows.jsonl --source translation.fr --target answers.0.text"),
        [1, 8, 4, 0]
    );
}

#[test]
fn marks_line_ends_and_blank_lines_change_nothing() {
    let untidy = format!("\u{feff}{0}\r\n\r\n  \n\u{feff}{0}", GOOD.trim());
    assert_eq!(counts(untidy, PAIRS), counts(GOOD.repeat(2), PAIRS));
}

#[test]
fn what_is_cut_skipped_or_unknown_is_counted_aloud() {
    let rows = [
        GOOD,
        "{\"fr\": \"bonjour\", \"en\": \"hi\"}\n",
        "{\"fr\": \"a\", \"en\": \" \"}\n",
        r#"{"fr":"日本","en":"a"}"#,
    ];
    let outcome =
        Scratch::new().write("rows.jsonl", rows.concat()).finetune(&format!("{PAIRS} --max-length 5 --dry-run --json"));
    let report = outcome.ends(0, &["truncated to 5 tokens", "skipped, the first on line 3", "unknown"]).json();
    let expected = json!({
        "records": 4, "tokens": 8 + 8 + 5, "trained_tokens": 4 + 3 + 2, "truncated": 1, "skipped": 1,
        "unknown_tokens": 2, "task": "seq2seq", "device": "cpu", "precision": "fp32", "examples": 3,
        "objective": "sft", "model_impl": "native", "steps": 10, "batch_size": 4, "lr": 3e-4,
        "first_record": report["first_record"], "memory": report["memory"].as_u64().unwrap(),
        "example": "oui</s> → ⟦yes</s>⟧",
    });
    assert_eq!(report, expected);
}

#[test]
fn a_bad_row_is_named_by_file_and_line_before_anything_is_written() {
    let rows: [(&[u8], &str); 5] = [
        (br#"{"fr": "oui", "en": "ye"#, "not valid JSON"),
        (br#"{"fr": "oui"}"#, "has no `en`"),
        (br#"{"fr": "oui", "en": null}"#, "null in `en`"),
        (br#"{"fr": {"trois": 3}, "en": "three"}"#, "an object in `fr`"),
        (br#"["oui", "yes"]"#, "not an object"),
    ];
    for (row, cause) in rows {
        let scratch = Scratch::new();
        scratch.write("rows.jsonl", [GOOD.repeat(2000).as_bytes(), b"\n", row, b"\n", GOOD.as_bytes()].concat());
        scratch.finetune(&format!("{PAIRS} --max-steps 1 --output out")).refused(&["rows.jsonl:2002", cause]);
        assert!(!scratch.path("out").exists());
    }
}

#[test]
fn a_file_that_is_no_use_says_why() {
    let files: [(&[u8], &str); 4] = [
        (b"", "no records"),
        (b"[\n{\"fr\": \"oui\"}\n]\n", "has no `en`"),
        (br#"{"french": "oui", "english": "yes"}"#, "the columns `french`, `english`"),
        (br#"{"fr": "", "en": ""}"#, "anything to train on"),
    ];
    for (content, cause) in files {
        Scratch::new()
            .write("rows.jsonl", content)
            .finetune(&format!("{PAIRS} --output out"))
            .refused(&["rows.jsonl", cause]);
    }
    Scratch::new().finetune(&format!("{PAIRS} --output out")).refused(&["rows.jsonl", "--data"]);
    Scratch::new().finetune("--model t5 --data fr-en.jsonl --output out").refused(&["`fr`, `en`", "--source"]);
}

#[test]
fn a_completion_continues_its_prompt_without_the_space_that_starts_a_text() {
    let scratch = Scratch::new();
    scratch.edited("mistral", "tokenizer.json", &json!({ "normalizer": { "type": "Prepend", "prepend": " " } }));
    scratch.write("rows.jsonl", r#"{"prompt": "It is", "completion": " so"}"#);
    let report = scratch.finetune("--model edited --data rows.jsonl --dry-run --json").json();
    assert_eq!([&report["tokens"], &report["trained_tokens"]], ["< It is so>".len(), " so>".len()]);
}

#[test]
fn one_named_column_takes_the_usual_other_or_says_that_it_does_not() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", r#"{"prompt": "a", "question": "b", "completion": "c", "answer": "d"}"#);
    let says = |arguments: &str, words: &[&str]| {
        scratch.finetune(&format!("--data rows.jsonl --dry-run {arguments}")).ends(0, words)
    };
    says("--model mistral --target answer", &["`answer` given `prompt`"]);
    says("--model t5 --source question", &["`completion` given `question`"]);
    says("--model mistral --source question", &["all of `question`", "`completion` is not used"]);
}

#[test]
fn a_file_in_another_encoding_is_refused_until_the_flag_names_it() {
    let scratch = Scratch::new();
    scratch.write("clean.csv", "fr,en\nété,summer\n").write("excel.csv", b"fr,en\n\xe9t\xe9,summer\n");
    let job = "--model t5 --source fr --target en --dry-run --json";
    let clean = scratch.finetune(&format!("{job} --data clean.csv")).json();
    scratch.finetune(&format!("{job} --data excel.csv")).refused(&["excel.csv", "line 2", "--encoding windows-1252"]);
    let both = "--data excel.csv --encoding cp1252";
    assert_eq!(scratch.finetune(&format!("{job} {both}")).json(), clean);
    scratch.finetune(&format!("{job} {both} --eval-data excel.csv")).ends(0, &[]);
    scratch.write("job.yaml", "data: excel.csv\nencoding: windows-1252\n");
    assert_eq!(scratch.finetune(&format!("{job} --config job.yaml")).json(), clean);
    scratch
        .finetune(&format!("{job} --data excel.csv --encoding ansi"))
        .refused(&["ansi", "no encoding has this name"]);
    for command in ["evaluate --data", "generate --input"] {
        scratch.run(&format!("{command} excel.csv --model t5 --source fr")).refused(&["--encoding"]);
    }
}

#[test]
fn what_is_ambiguous_names_the_flag_that_settles_it() {
    let scratch = Scratch::new();
    scratch.write("rows.csv", "a,b;c\nd,e;f\n").write("bare.csv", "oui,yes\nnon,no\n");
    scratch.write("splits.xlsx", std::fs::read(project("tests/spreadsheets/splits.xlsx")).unwrap());
    let run = |arguments: &str| scratch.finetune(&format!("--model t5 --dry-run {arguments}"));
    run("--data rows.csv --source 1 --target 2").refused(&["`,` or `;`", "--delimiter"]);
    run("--data rows.csv --source 1 --target 2 --delimiter ;").ends(0, &["`a,b`, `c`", "--header=true", "2 records"]);
    run("--data bare.csv").refused(&["line 1 as its header", "--source 1 --target 2"]);
    let sheets = "--data splits.xlsx --source fr --target en";
    run(sheets).refused(&["`Train`, `Test`", "with --split NAME"]);
    run(&format!("{sheets} --split train --eval-split dev")).refused(&["no split `dev`", "with --eval-split NAME"]);
}
