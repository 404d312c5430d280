//! Nothing in a record is dropped in silence, or trained as what it is not.

use serde_json::json;

use super::conversations::chat;
use super::*;

#[test]
fn the_system_prompt_and_the_history_of_a_pair_are_turns() {
    let scratch = Scratch::new();
    let mut row = json!({ "instruction": "c", "input": "", "output": "d", "system": "s", "history": [["a", "b"]] });
    let turns = "‹turn›system: s‹/s›‹turn›user: a‹/s›‹turn›assistant: ⟦b‹/s›⟧‹turn›user: c‹/s›‹turn›assistant: ⟦d‹/s›⟧";
    assert_eq!(scratch.spelled(scratch.dry_run(&[row.clone()], "--model smollm2")), [turns]);
    // As a table has it.
    row["history"] = r#"[["a", "b"]]"#.into();
    let lines = "‹s›System: s\nUser: a\nAssistant:⟦ b‹/s›⟧\nUser: c\nAssistant:⟦ d‹/s›⟧\n";
    assert_eq!(scratch.spelled(scratch.dry_run(&[row.clone()], "--model llama3")), [lines]);
    let last = "System: s\nUser: a\nAssistant: b\nUser: c\nAssistant:‹/s›⟦d‹/s›⟧";
    assert_eq!(scratch.spelled(scratch.dry_run(&[row], "--model t5")), [last]);
}

#[test]
fn parts_weights_and_numbers_are_read() {
    let scratch = Scratch::new();
    let message = |role, text, weight| json!({ "role": role, "content": [{ "type": "text", "value": text }], "loss_weight": weight });
    let messages = [
        message("user", "a", 0.0),
        message("assistant", "b", 0.0),
        message("user", "c", 0.0),
        message("assistant", "d", 1.0),
    ];
    assert_eq!(
        scratch.spelled(scratch.dry_run(&[json!({ "messages": messages })], "--model smollm2")),
        ["‹turn›user: a‹/s›‹turn›assistant: b‹/s›‹turn›user: c‹/s›‹turn›assistant: ⟦d‹/s›⟧"]
    );
    let sum = scratch.dry_run(&[json!({ "prompt": "3+4", "completion": 7 })], "--model t5");
    assert_eq!(scratch.spelled(sum), ["3+4‹/s›⟦7‹/s›⟧"]);
}

#[test]
fn what_is_not_used_is_counted_and_named() {
    let mut row = chat(&[("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", " "), ("user", "e")]);
    row["messages"][0]["content"] = json!([{ "type": "image_url", "image_url": "x" }, { "type": "text", "text": "a" }]);
    (row["images"], row["origin"], row["id"]) = (json!(["cat.png"]), json!("web"), json!(7));
    let outcome = Scratch::new().dry_run(&[row.clone(), row], "--model smollm2").ends(
        0,
        &[
            "Warning: `images` is not used, so what it says is lost in 2 records",
            "Warning: parts of the type `image_url` are left out of 2 records",
            "Warning: the last messages are left out of 2 records",
            "Warning: a blank answer is not trained in 2 records",
            "Notice: these columns are not used: `origin` (2 records)\n",
        ],
    );
    assert_eq!(outcome.json()["trained_tokens"], 4);
}

#[test]
fn preference_and_rated_data_are_supervised_only_if_columns_are_named() {
    let scratch = Scratch::new();
    let turn = |from, value| json!({ "from": from, "value": value });
    let earlier = [turn("human", "a"), turn("gpt", "b"), turn("human", "c")];
    let preference =
        [json!({ "conversations": earlier, "chosen": turn("gpt", "good"), "rejected": turn("gpt", "bad") })];
    let flags = "--source conversations --target chosen";
    scratch.dry_run(&preference, "--model smollm2 --objective sft").refused(&["preference data", flags]);
    assert_eq!(
        scratch.spelled(
            scratch.dry_run(&preference, &format!("--model smollm2 {flags}")).ends(0, &["`rejected` is not used"])
        ),
        ["‹turn›user: a‹/s›‹turn›assistant: b‹/s›‹turn›user: c‹/s›‹turn›assistant: ⟦good‹/s›⟧"]
    );
    let whole = |answer| chat(&[("user", "a"), ("assistant", answer)])["messages"].clone();
    let repeating = [json!({ "prompt": "a", "chosen": whole("good"), "rejected": whole("bad") })];
    let named = scratch.dry_run(&repeating, "--model smollm2 --source prompt --target chosen");
    assert_eq!(scratch.spelled(named), ["‹turn›user: a‹/s›‹turn›assistant: ⟦good‹/s›⟧"]);

    let rated =
        [json!({ "prompt": "a", "completion": "b" }), json!({ "prompt": "a", "completion": "c", "label": false })];
    let flags = "--source prompt --target completion";
    scratch.dry_run(&rated, "--model smollm2").refused(&["line 2 rates its answer in `label`", flags]);
    scratch.write("rated.csv", "Prompt,Completion,Label\na,b,TRUE\n");
    scratch.finetune("--model t5 --data rated.csv --objective sft --dry-run").refused(&["rates its answer"]);
    scratch.dry_run(&rated, &format!("--model smollm2 {flags}")).ends(0, &["`label` is not used"]);
}

#[test]
fn a_long_document_is_split_and_each_of_its_tokens_trained_once() {
    let scratch = Scratch::new();
    let outcome =
        scratch.dry_run(&[json!({ "text": "abcdefghij" })], "--model smollm2 --max-length 5").ends(0, &["are split"]);
    assert!(!outcome.stderr.contains("truncated"));
    assert_eq!(scratch.spelled(outcome), ["‹s›⟦abcd⟧", "‹s›d⟦efg⟧", "‹s›g⟦hij⟧", "‹s›j⟦‹/s›⟧"]);
}

#[test]
fn the_warnings_name_what_a_tokenizer_loses() {
    let scratch = Scratch::new();
    scratch.edited("t5", "tokenizer.json", &json!({ "pre_tokenizer": { "type": "WhitespaceSplit" } }));
    let rows = [json!({ "prompt": "loop", "completion": "for x:\n    y = ß" })];
    scratch
        .dry_run(&rows, "--model edited")
        .ends(0, &["loses line breaks, in 1 record", "loses runs of spaces", "lost: 'ß'"]);
}

fn classes(scratch: &Scratch, labels: &[impl AsRef<str>], arguments: &str) -> Outcome {
    let rows: Vec<_> = labels.iter().map(|label| format!("word,{}\n", label.as_ref())).collect();
    scratch.write("labels.csv", format!("text,label\n{}", rows.concat()));
    scratch.finetune(&format!("--model bert --data labels.csv {arguments} --dry-run --json"))
}

#[test]
fn missing_labels_are_no_classes_and_equal_ones_are_one() {
    let scratch = Scratch::new();
    for (labels, listed, skipped) in [
        (&["0", "1", "NaN", "0", "1.0"][..], r#""0" (2), "1" (2)"#, 1),
        (&["N/A", "good", "bad", "", "None"], r#""None" (1), "bad" (1), "good" (1)"#, 2),
        (&["-1", "0", "1", "2", "3", "NA"], r#""0" (1), "1" (1), "2" (1), "3" (1)"#, 2),
        (&["-1", "0", "1"], r#""-1" (1), "0" (1), "1" (1)"#, 0),
        (&["caf\u{e9}", "cafe\u{301}", "tea"], r#""café" (2), "tea" (1)"#, 0),
    ] {
        let outcome = classes(&scratch, labels, "").ends(0, &[&format!("Classes: {listed}\n")]);
        assert_eq!(outcome.stderr.contains("skipped for a missing label"), skipped > 0, "{}", outcome.stderr);
        let report = outcome.json();
        assert_eq!([&report["skipped"], &report["examples"]], [skipped, labels.len() - skipped], "{labels:?}");
    }
    assert_eq!(classes(&scratch, &["0.5", "NaN", "1.5"], "").ends(0, &["a number for each"]).json()["examples"], 2);
}

#[test]
fn a_class_for_nearly_every_row_is_refused() {
    let scratch = Scratch::new();
    for currency in ["", "$"] {
        let prices: Vec<_> = (0..200).map(|row| format!("{currency}{}", 100 + row * 7)).collect();
        classes(&scratch, &prices, "").refused(&["200 rows have 200 different labels", "--regression"]);
        classes(&scratch, &prices, "--regression=false").ends(0, &["200 classes", "and 100 more"]);
    }
    classes(&scratch, &["1", "2", "3", "4", "5"], "").ends(0, &["taken for classes", "--regression"]);
}

#[test]
fn escape_sequences_never_reach_the_terminal() {
    let scratch = Scratch::new();
    let rows = ["\u{1b}[2Ja", "\u{9b}31mb\u{7}"].map(|label| json!({ "text": "a", "label": label, "\u{1b}]0;x": "y" }));
    let outcomes = [
        scratch.dry_run(&rows, "--model bert"),
        scratch.finetune("--model bert --data rows.jsonl --max-steps 1 --output out"),
        scratch.run("generate --model out --prompt a"),
        scratch.run("generate --model out --input rows.jsonl --json"),
        scratch.finetune("--model t5 --data rows.jsonl --source \u{1b}[1m --dry-run"),
    ];
    for Outcome { stdout, stderr, .. } in outcomes {
        let all = stdout + &stderr;
        assert!(all.contains("\\u00") && !all.chars().any(|it| it.is_control() && it != '\n'), "{all:?}");
    }
    let mut stray = scratch.hasten("evaluate --model out --data rows.jsonl \u{1b}]0;x\u{7}");
    let stderr = Outcome::of(stray.env("CLICOLOR_FORCE", "1")).ends(2, &["unexpected argument"]).stderr;
    assert!(!stderr.contains('\u{1b}'), "{stderr:?}");
}

#[test]
fn a_file_is_trained_in_one_format_whichever_row_has_a_system_prompt() {
    let scratch = Scratch::new();
    let row = |system| json!({ "prompt": "a", "completion": "b", "system": system });
    let found = scratch.spelled(scratch.dry_run(&[row(""), row("s")], "--model llama3"));
    assert_eq!(found, ["‹s›User: a\nAssistant:⟦ b‹/s›⟧\n"]);
    let mut rows = vec![row(""); 2000];
    assert_eq!(scratch.spelled(scratch.dry_run(&rows, "--model llama3")), ["‹s›a⟦b‹/s›⟧"]);
    rows.push(row("s"));
    scratch.dry_run(&rows, "--model llama3").refused(&["line 2001 has a `system`", "to the top"]);
}

#[test]
fn a_named_column_is_no_context_and_one_of_another_form_is_counted() {
    let scratch = Scratch::new();
    let rows = [json!({ "history": "a", "system": "b", "tools": "saw", "d": { "q": "a", "a": "b", "images": ["x"] } })];
    let pair = ["‹turn›user: a‹/s›‹turn›assistant: ⟦b‹/s›⟧"];
    let named = scratch.dry_run(&rows, "--model smollm2 --source history --target system");
    assert_eq!(scratch.spelled(named.ends(0, &["`tools` is not used"])), pair);
    scratch.dry_run(&rows, "--model smollm2 --source d.q --target d.a").ends(0, &["`d.images` is not used"]);
}

#[test]
fn a_target_that_is_the_whole_conversation_does_not_repeat_its_prompt() {
    let scratch = Scratch::new();
    let turns = [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")];
    let rows = [json!({ "prompt": "c", "chosen": chat(&turns)["messages"] })];
    assert_eq!(
        scratch.spelled(scratch.dry_run(&rows, "--model smollm2 --source prompt --target chosen")),
        ["‹turn›system: s‹/s›‹turn›user: a‹/s›‹turn›assistant: b‹/s›‹turn›user: c‹/s›‹turn›assistant: ⟦d‹/s›⟧"]
    );
}

#[test]
fn the_fields_of_a_message_are_used_or_counted() {
    let scratch = Scratch::new();
    let with = |key: &str, value: Value| {
        let mut row = chat(&[("user", "a"), ("assistant", "search 4"), ("user", "c"), ("assistant", "d")]);
        row["messages"][1][key] = value;
        scratch.dry_run(&[row], "--model smollm2")
    };
    for (key, value) in [("label", json!(false)), ("weight", json!("0")), ("training", json!("False"))] {
        let outcome = with(key, value);
        assert!(!outcome.stderr.contains("Warning"), "{}", outcome.stderr);
        assert_eq!(outcome.json()["trained_tokens"], 2, "{key}");
    }
    with("weight", json!(0.1)).ends(0, &["fields of messages are not used: `weight` (1 record)"]);
    with("attachments", json!(["x"])).ends(0, &["`attachments` (1 record)"]);
    // The answer has the same words as what is left out.
    with("reasoning", json!("2+2=4")).ends(0, &["the reasoning is left out of 1 record"]);
    with("tool_calls", json!([{ "name": "search", "arguments": {} }])).ends(0, &["calls of tools are left out"]);
}

#[test]
fn the_markup_of_a_markdown_file_stays_text() {
    let scratch = Scratch::new();
    let outcome = scratch.write("a.md", "Not <s>old</s>.").finetune("--model llama3 --data a.md --dry-run --json");
    assert_eq!(scratch.spelled(outcome), ["‹s›⟦Not <s>old</s>.‹/s›⟧"]);
}
