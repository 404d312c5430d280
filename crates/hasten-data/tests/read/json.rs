use super::*;

#[test]
fn every_shape_gives_the_same_records() {
    let (first, second) = (&pairs()[0], &pairs()[1]);
    let wrapped = json!({"tags": ["a"], "errors": [], "data": pairs(), "prompt": "c"});
    for content in [
        format!("{first}\n{second}"),
        format!("{first}\r{second}\r"),
        format!("\u{feff}{first}\r\n\r\n  \n\u{feff}{second}"),
        format!("{first:#}\n{second:#}"),
        format!("{first},\n{second},\n"),
        format!("{}", pairs()),
        format!("{:#}", pairs()),
        format!("{wrapped}"),
        format!("{wrapped:#}"),
        format!("{{\"pairs\": [\n{first},\n{second}\n]}}"),
        json!({"result": {"rows": pairs()}}).to_string(),
    ] {
        read("rows.json", &content, "").gives(&pairs());
        read("rows.gz", gzip(&content), "fr en").gives(&pairs());
    }
    read("rows.json", wrapped.to_string(), "").says("under `data`");
}

#[test]
fn a_lone_record_is_not_taken_for_a_wrapper() {
    let chat = json!({"messages": [{"role": "user", "content": "hi"}], "tools": [{"type": "function"}]});
    read("rows.json", chat.to_string(), "").gives(&json!([chat]));
    let record = json!({"translation": {"fr": "oui"}, "answers": [{"text": "yes"}]});
    read("rows.json", record.to_string(), "translation.fr answers.0.text").gives(&json!([record]));
    read("rows.jsonl", record.to_string(), "").gives(&json!([record])).says("one record");
    read("rows.json", record.to_string(), "").says("If the whole object is one record");
}

#[test]
fn arrays_and_lines_are_read_under_either_extension() {
    let wrapped = json!({"data": pairs()});
    let lines = format!("{}\n{}\n", pairs()[0], pairs()[1]);
    for content in [lines, pairs().to_string(), format!("{:#}", pairs()), wrapped.to_string(), format!("{wrapped:#}")] {
        for name in ["rows.json", "rows.jsonl"] {
            read(name, &content, "").gives(&pairs());
        }
    }
    read("rows.json", format!("[{},]\n[\n{}]", pairs()[0], pairs()[1]), "").gives(&pairs());
}

#[test]
fn one_of_several_lists_must_be_chosen() {
    let file = json!({"authors": [{"name": "b"}], "result": {"data": pairs()}}).to_string();
    read("rows.json", &file, "").refused("`authors`, `result.data`");
    for name in ["rows.json", "rows.jsonl"] {
        read(name, &file, "split=Data").gives(&pairs());
    }
}

#[test]
fn splits_are_never_merged() {
    let file = json!({"train": [["oui", 1]], "test": [["non", 0]]}).to_string();
    read("rows.json", &file, "").refused("`train`, `test`");
    read("rows.json", &file, "split=dev").refused("no split `dev`");
    read("rows.json", &file, "split=test").gives(&json!([{"1": "non", "2": 0}]));
    read("rows.json", r#"{"data": ["a"]}"#, "split=train").refused("has no splits");
}

#[test]
fn strings_are_texts_and_columns_are_refused() {
    read("rows.json", r#"["a", "b\"]"]"#, "").gives(&json!([{"text": "a"}, {"text": "b\"]"}]));
    read("rows.json", r#"{"fr": {"0": "oui"}, "en": {"0": "yes"}}"#, "").refused("orient");
    read("rows.json", r#"{"fr": ["a", "b"], "en": ["c", "d"]}"#, "").refused("orient");
}

#[test]
fn squad_gives_a_record_for_each_question() {
    let question = |id| json!({"answers": [{"text": "c"}], "id": id, "question": "q"});
    let file = json!({"data": [{"paragraphs": [{"qas": [question(1), question(2)], "context": "c"}], "title": "t"}]});
    let record = |id| json!({"id": id, "title": "t", "context": "c", "question": "q", "answers": [{"text": "c"}]});
    read("rows.json", file.to_string(), "").gives(&json!([record(1), record(2)]));
}

#[test]
fn a_bad_line_leaves_the_others_readable() {
    for (line, cause) in [
        (r#"{"fr": "ou"#, "is not valid JSON"),
        (r#"["oui"]"#, "not an object"),
        (r#"{"a": NaN}"#, "NaN"),
        (r#"{"a": -Infinity}"#, "Infinity"),
        ("# note", "is not valid JSON"),
    ] {
        let good = &pairs()[0];
        let outcome = read("rows.jsonl", format!("{line}\n{good}\n\n{line}\n{good}"), "");
        assert_eq!(&outcome.has_problem(0, cause).has_problem(2, "line 4 ").rows[3], good);
    }
}

#[test]
fn the_first_lines_may_all_be_bad() {
    let outcome = read("rows.jsonl", format!("{{\"fr\n{{\"fr\n{}\n{}\n", pairs()[0], pairs()[1]), "");
    assert_eq!(outcome.has_problem(1, "line 2 is not valid JSON").rows[3], pairs()[1]);
}

#[test]
fn a_broken_array_is_named_by_place() {
    read("rows.json", "[\n{},\n{\"a\": NaN}\n]", "")
        .refused("rows.json:3: line 3 is not valid JSON: expected value at column 7. Python");
    read("rows.json", "[{\"a\": -Infinity}]", "").refused("Python writes NaN and Infinity");
    read("rows.json", "{\"data\": [\n{},\n{\"a\": NaN}]}", "")
        .refused("line 3 is not valid JSON: expected value at column 7. Python");
    read("rows.json", "[\n{\"a\": \"b},\n{}]", "").refused("line 2 is not valid JSON");
    read("rows.json", "[{}, 3]", "").refused("record 2 is a number");
    read("rows.json", "[{},\n{}", "").refused("cut short");
    read("rows.json", "[{}\n{}]", "").refused("line 2 is not valid JSON: expected `,`");
}

#[test]
fn the_limits_are_stated() {
    let deep = format!("{{\"a\": {}", "[".repeat(10_000));
    read("rows.jsonl", format!("{{}}\n{deep}"), "").has_problem(1, "127 levels");
    read("rows.json", deep, "").refused("127 levels");
    let long = "a".repeat(17 << 20);
    read("rows.json", format!("[\"{long}\"]"), "").refused("longer than 16 MiB");
    read("rows.jsonl", format!("{{}}\n{long}\n{{}}"), "").refused("line 2 is longer than 16 MiB");
    read("rows.csv", format!("a,b\n{long}"), "").refused("line 2 is longer than 16 MiB");
}

#[test]
fn a_long_first_line_is_a_record_like_any_other() {
    let rows = json!([{"text": "a".repeat(1 << 20)}, {"text": "b"}]);
    for name in ["rows.json", "rows.jsonl"] {
        read(name, format!("{}\n{}\n", rows[0], rows[1]), "").gives(&rows);
    }
}
