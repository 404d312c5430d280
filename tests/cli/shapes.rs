//! The shapes of record that need no flags, seen through the example that a dry run marks.

use serde_json::json;

use super::*;

fn marked(scratch: &Scratch, row: &Value, arguments: &str) -> String {
    let report = scratch
        .write("rows.jsonl", row.to_string())
        .finetune(&format!("--data rows.jsonl {arguments} --dry-run --json"));
    report.json()["example"].as_str().unwrap().to_owned()
}

#[test]
fn only_the_assistant_s_turns_and_their_end_tokens_are_trained() {
    let turns = [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d"), ("user", "e")];
    let openai = json!({ "messages": turns.map(|(role, text)| json!({ "role": role, "content": text })) });
    let speaker = |role: &str| role.replace("user", "human").replace("assistant", "gpt");
    let sharegpt =
        json!({ "conversations": turns.map(|(role, text)| json!({ "from": speaker(role), "value": text })) });
    let scratch = Scratch::new();
    for row in [openai, sharegpt] {
        assert_eq!(
            marked(&scratch, &row, "--model smollm2"),
            "<turn>system: s</s><turn>user: a</s><turn>assistant: ⟦b</s>⟧<turn>user: c</s><turn>assistant: ⟦d</s>⟧"
        );
    }
}

#[test]
fn alpaca_squad_and_translation_objects_are_recognised() {
    let scratch = Scratch::new();
    let alpaca = json!({ "Instruction": "Add", "input": "1 2", "output": "3", "text": "Add 1 2: 3" });
    assert_eq!(marked(&scratch, &alpaca, "--model t5"), "Add\n\n1 2</s> → ⟦3</s>⟧");
    assert!(marked(&scratch, &alpaca, "--model smollm2").ends_with("assistant: ⟦3</s>⟧"));
    let question = |text: &str| json!({ "question": text, "answers": [{ "text": "Al", "answer_start": 0 }] });
    let squad =
        json!({ "data": [{ "paragraphs": [{ "context": "Al ran", "qas": [question("Who"), question("Eh")] }] }] });
    assert_eq!(marked(&scratch, &squad, "--model t5"), "question: Who context: Al ran</s> → ⟦Al</s>⟧");
    let pair = json!({ "translation": { "en": "yes", "fr": "oui" } });
    assert_eq!(marked(&scratch, &pair, "--model t5 --source fr --target en"), "oui</s> → ⟦yes</s>⟧");
    scratch.finetune("--model t5 --data rows.jsonl --dry-run").refused(&["translations in en, fr", "--source"]);
}

#[test]
fn a_call_of_a_tool_is_rendered_if_the_template_can_and_else_skipped_aloud() {
    let call =
        json!({ "role": "assistant", "content": null, "function_call": { "name": "add", "arguments": "{\"a\": 1}" } });
    let [calling, plain] = [call, json!({ "role": "assistant", "content": "b" })]
        .map(|answer| json!({ "messages": [{ "role": "user", "content": "a" }, answer] }));
    let scratch = Scratch::new();
    let template = "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}{% for c in m.tool_calls or [] %}\
        {{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}</s>{% endfor %}\
        {% if add_generation_prompt %}<turn>assistant: {% endif %}";
    scratch.edited("smollm2", "tokenizer_config.json", &json!({ "chat_template": template }));
    assert_eq!(marked(&scratch, &calling, "--model edited"), "<turn>user: a</s><turn>assistant: ⟦add{\"a\": 1}</s>⟧");

    let outcome = scratch
        .write("rows.jsonl", format!("{calling}\n{plain}"))
        .finetune("--model smollm2 --data rows.jsonl --dry-run --json");
    let report = outcome.ends(0, &["calls of tools are left out of 1 record", "1 record was skipped"]).json();
    assert_eq!([&report["records"], &report["skipped"], &report["trained_tokens"]], [2, 1, 2]);
}

#[test]
fn untidy_files_give_the_clean_one_s_result() {
    let scratch = Scratch::new();
    let utf16: Vec<u8> = "\u{feff}fr\ten\r\nété\t\"a\nb\"\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [(&str, &[u8]); 5] = [
        ("clean.json", r#"{"fr": "été", "en": "a\nb"}"#.as_bytes()),
        ("array.json", r#"[{"fr": "été", "en": "a\nb"}]"#.as_bytes()),
        ("wrapped.json", r#"{"version": 1, "rows": [{"fr": "été", "en": "a\nb"}]}"#.as_bytes()),
        ("excel.csv", "My phrases\r\n\r\nFR;EN\r\nété;\"a\nb\"\r\n;\r\n".as_bytes()),
        ("unicode.txt", &utf16),
    ];
    let reports = files.map(|(name, content)| {
        scratch
            .write(name, content)
            .finetune(&format!("--model t5 --data {name} --source fr --target en --dry-run --json"))
            .json()
    });
    assert!(reports.iter().all(|report| *report == reports[0] && report["tokens"] == 8), "{reports:#?}");
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_model_with_language_codes_is_refused_without_them_and_remembers_them() {
    let (scratch, job) = (Scratch::new(), "--model nllb --data fr-en.jsonl --source fr --target en");
    scratch.finetune(&format!("{job} --output out")).refused(&[
        "--source-lang",
        "fra_Latn",
        "--target-lang",
        "eng_Latn",
    ]);
    scratch
        .finetune(&format!("{job} --source-lang french --target-lang eng_Latn --output out"))
        .refused(&["french", "fra_Latn"]);
    let example = &scratch.finetune(&format!("{job} {LANGUAGES} --dry-run --json")).json()["example"];
    assert!(
        example.as_str().is_some_and(|text| text.starts_with("fra_Latn") && text.contains("⟦eng_Latn")),
        "{example}"
    );

    scratch.finetune(&format!("{job} {LANGUAGES} --max-steps 1 --output out")).ends(0, &[]);
    for reversed in ["--source en --target fr", "--source-lang eng_Latn --target-lang fra_Latn"] {
        scratch.finetune(&format!("--model out --data fr-en.jsonl {reversed} --dry-run")).refused(&["looks reversed"]);
    }
    scratch.finetune("--model out --data fr-en.jsonl --max-steps 1 --output again").ends(0, &[]);
    for command in ["generate --prompt oui", "evaluate --data fr-en.jsonl"] {
        scratch.run(&format!("{command} --model again --max-new-tokens 3")).ends(0, &["fra_Latn to eng_Latn"]);
    }
}

#[test]
fn all_the_faults_of_the_options_are_told_at_once() {
    let scratch = Scratch::new();
    scratch
        .finetune(&format!("{CHAT} --dry-run --lr fast --batch-size 0 --optimizer adam"))
        .refused(&["fast", "batch", "adam"]);
    let against_the_model = "--task classify --source-lang fr --lora-rank 2 --lora-targets nothing";
    scratch.finetune(&format!("{CHAT} --dry-run {against_the_model}")).refused(&[
        "--task",
        "language codes",
        "nothing",
    ]);
}
