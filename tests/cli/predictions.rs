//! `generate --output`: each record beside its prediction.

use serde_json::json;

use super::*;

impl Scratch {
    fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    fn json_lines(&self, name: &str) -> Vec<Value> {
        self.text(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

const RECORDS: &str = r#"{"z":"007","text":"will it rain","=n":-3.5,"prediction":"=1+1"}
{"text":null,"z":"-2","tags":["a",{"b":1}]}
{"z":"no text"}
{"text":"é \"q\",\nnext","z":"@x"}
"#;

#[test]
fn each_record_keeps_its_columns_and_gets_a_prediction() {
    let scratch = Scratch::new();
    scratch.write("in.jsonl", RECORDS);
    let job = "generate --model bert --input in.jsonl --output";
    let report = scratch.run(&format!("{job} new/out.jsonl --json")).ends(0, &["`prediction_2`", "2 records"]).json();
    assert_eq!([&report["records"], &report["skipped"]], [4, 2]);
    for (written, given) in scratch.text("new/out.jsonl").lines().zip(RECORDS.lines()) {
        assert!(written.starts_with(&format!("{},\"prediction_2\":", &given[..given.len() - 1])), "{written}");
    }
    let rows = scratch.json_lines("new/out.jsonl");
    assert_eq!([&rows[1]["prediction_2"], &rows[2]["probability_2"]], [&Value::Null; 2]);
    assert!((0.33..1.0).contains(&rows[0]["probability_2"].as_f64().unwrap()));

    assert_eq!(scratch.run(&format!("{job} out.csv")).stdout, "Wrote 4 records to out.csv\n");
    let added = |row: &Value| format!("{},{}", row["prediction_2"].as_str().unwrap(), row["probability_2"]);
    let expected = [
        "\u{feff}z,text,'=n,prediction,tags,prediction_2,probability_2".to_owned(),
        format!("007,will it rain,-3.5,'=1+1,,{}", added(&rows[0])),
        r#"-2,,,,"[""a"",{""b"":1}]",,"#.to_owned(),
        "no text,,,,,,".to_owned(),
        format!("'@x,\"é \"\"q\"\",\nnext\",,,,{}\r\n", added(&rows[3])),
    ];
    assert_eq!(scratch.text("out.csv"), expected.join("\r\n"));
}

#[test]
fn a_file_has_the_answers_that_would_be_printed() {
    let scratch = Scratch::new();
    // With batches of one, they are more than a chunk.
    let lines: Vec<_> = (0..70).map(|line| "ab".repeat(line % 3)).collect();
    scratch.write("in.txt", lines.join("\n") + "\n");
    let job = "generate --model gpt2 --input in.txt --max-new-tokens 2 --batch-size 1 --num-return-sequences 2";
    let printed = scratch.run(&format!("{job} --json")).json();
    scratch.run(&format!("{job} --output out.jsonl")).ends(0, &[]);
    let answers = printed["text"].as_array().unwrap().chunks(2);
    let expected = lines.iter().zip(answers).map(|(text, answers)| {
        json!({ "text": text, "prediction": if text.is_empty() { Value::Null } else { json!(answers) } })
    });
    assert_eq!(scratch.json_lines("out.jsonl"), expected.collect::<Vec<_>>());

    scratch.run("generate --model roberta --input intents.csv --output number.jsonl").ends(0, &[]);
    let row = &scratch.json_lines("number.jsonl")[0];
    assert!(row["prediction"].is_f64() && row.get("probability").is_none(), "{row}");
}

#[test]
fn no_file_is_lost_to_the_output() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("data")).unwrap();
    scratch.write("data/a.csv", "text\na\n").write("data/b.csv", "text\nb\n").write("old.csv", "mine");
    scratch.write("bad.jsonl", "{\"text\":\"a\"}\n{\"text\":\n");
    std::os::unix::fs::symlink("data/b.csv", scratch.path("link.csv")).unwrap();
    for (flags, problem) in [
        ("--input data/a.csv --output old.csv", "pass --overwrite"),
        ("--input data/b.csv --output link.csv --overwrite", "which --input reads"),
        ("--input data --output data/b.csv --overwrite", "which --input reads"),
        ("--input bad.jsonl --output old.csv --overwrite", "bad.jsonl:2"),
        ("--input data/a.csv --output old.csv --overwrite --source txet", "has no `txet`"),
        ("--input data/a.csv --output out.xlsx", ".jsonl or .csv"),
        ("--input data/a.csv --output old.csv/out.csv", "cannot write"),
        ("--prompt a --output out.csv", "cannot be used with"),
    ] {
        scratch.run(&format!("generate --model bert {flags}")).refused(&[problem]);
    }
    assert_eq!([scratch.text("old.csv"), scratch.text("data/b.csv")], ["mine", "text\nb\n"]);
    scratch.run("generate --model bert --input data/a.csv --output data/b.csv --overwrite").ends(0, &[]);
    assert!(scratch.text("data/b.csv").contains("a,LABEL_"));
    assert_eq!(scratch.files("data").len(), 2);
}

#[test]
fn a_record_without_its_texts_keeps_its_row_and_one_text_is_no_pair() {
    let scratch = Scratch::new();
    scratch.write("pairs.csv", "sentence1,sentence2,label\na,b,yes\nc,d,no\n");
    scratch.finetune("--model bert --data pairs.csv --max-steps 1 --output out").ends(0, &[]);
    scratch.write(
        "in.jsonl",
        "{\"id\":1}\n{\"sentence1\":\"a\",\"sentence2\":null}\n{\"sentence1\":\"a\",\"sentence2\":\"b\"}\n",
    );
    scratch.run("generate --model out --input in.jsonl --output out.jsonl").ends(0, &["2 records"]);
    let rows = scratch.json_lines("out.jsonl");
    assert_eq!(rows.iter().map(|row| row["prediction"].is_null()).collect::<Vec<_>>(), [true, true, false]);

    scratch.write("single.csv", "text\nhello\n");
    scratch.run("generate --model out --input single.csv").refused(&["two texts"]);
}

#[test]
fn a_file_of_the_input_that_a_slice_does_not_reach_is_not_replaced() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("in")).unwrap();
    scratch.write("in/a.csv", "text\none\ntwo\n").write("in/b.csv", "text\nthree\n");
    scratch
        .run("generate --model bert --input in --split [:1] --output in/b.csv --overwrite")
        .refused(&["--input reads"]);
}
