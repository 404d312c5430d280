//! Examples with several labels.

use serde_json::json;

use super::*;

const TEXTS: [&str; 6] = ["aaa", "bbb", "aaa bbb", "ccc", "zzz", "bbb ccc"];

impl Scratch {
    /// A CSV file of [`TEXTS`]. `cells` has the rest of each row, with `/` between them.
    fn labelled(&self, header: &str, cells: &str) -> &Self {
        let rows = TEXTS.iter().zip(cells.split('/')).map(|(text, cell)| format!("{text},{cell}\n"));
        self.write("tags.csv", format!("text,{header}\n{}", rows.collect::<String>()))
    }
}

#[test]
fn every_way_to_write_several_labels_gives_the_same_examples() {
    let scratch = Scratch::new();
    let lists = json!([["a"], ["b"], ["b", "a"], "c", [], ["b", "c"]]);
    let rows = (0..6).map(|row| json!({ "text": TEXTS[row], "labels": lists[row] }).to_string());
    scratch.write("tags.jsonl", rows.collect::<Vec<_>>().join("\n"));
    let job = "--model bert --data tags.jsonl --eval-data tags.jsonl --max-steps 1 --output out --json";
    let report = scratch.finetune(job).ends(0, &["any number of 3 classes", r#""a" (2), "b" (3), "c" (2)"#]).json();

    for (header, cells, flags) in [
        ("labels", r#"['a']/['b']/"['a', 'b']"/['c']/[]/['b' 'c']"#, ""),
        ("labels", "[0]/[1]/[0 1]/[2]/[]/[1 2]", ""),
        ("labels", "[1 0 0]/[0 1 0]/[1. 1. 0.]/[0 0 1]/[0 0 0]/[False True True]", ""),
        ("labels", "a/b/a| b/c//b|c|", "--label-separator |"),
        ("c,a,b", "0,1,0/0,0,1/0,1.0,1/TRUE,0,0/0,0,0/1,0,1", "--label-columns a,b,c"),
    ] {
        let scores =
            scratch.labelled(header, cells).run(&format!("evaluate --model out --data tags.csv --json {flags}"));
        let scores = scores.json();
        assert_eq!(
            [&scores["loss"], &scores["per_class"]],
            [&report["after"]["loss"], &report["per_class"]],
            "{cells}"
        );
    }
}

#[test]
fn a_model_learns_several_labels_and_remembers_how_they_were_written() {
    let scratch = Scratch::new();
    scratch.labelled("label", "a/b/a|b/c//b|c");
    let job = "--data tags.csv --label-separator | --threshold 0.4 --batch-size 6 --lr 0.02 --dropout 0 --epochs 100";
    for model in ["bert", "distilbert --lora-rank 4"] {
        scratch.finetune(&format!("--model {model} {job} --output out --overwrite")).ends(0, &[]);
        let scores = scratch.run("evaluate --model out --data tags.csv --json").json();
        assert_eq!([&scores["exact_match"], &scores["micro_f1"], &scores["macro_f1"]], [&json!(1.0); 3], "{scores}");
    }
    assert!(std::fs::read_to_string(scratch.path("out/README.md")).unwrap().contains("if p >= 0.4"));
    scratch.run("merge-weights out merged").ends(0, &[]);
    let config: Value = serde_json::from_slice(&scratch.files("merged")["config.json"]).unwrap();
    assert_eq!(config["problem_type"], "multi_label_classification");
    let printed = scratch.run("generate --model merged --input tags.csv").stdout;
    assert_eq!(printed.lines().skip(2).take(3).collect::<Vec<_>>(), [r#"["a","b"]"#, r#"["c"]"#, "[]"]);
}

#[test]
fn a_published_multi_label_model_gives_the_labels_that_reach_the_threshold() {
    let scratch = Scratch::new();
    scratch.edited("bert", "config.json", &json!({ "problem_type": "multi_label_classification" }));
    let job = "generate --model edited --prompt aaa --threshold";
    assert_eq!(scratch.run(&format!("{job} 0.0001")).stdout, "[\"LABEL_0\",\"LABEL_1\",\"LABEL_2\"]\n");
    assert_eq!(scratch.run(&format!("{job} 0.9999")).stdout, "[]\n");

    let job = "--data tags.csv --dry-run";
    let kept =
        scratch.labelled("labels", "[1 0 0]/[0 1 1]").finetune(&format!("--model edited {job}")).ends(0, &["vectors"]);
    assert!(!kept.stderr.contains("new last layer"), "{}", kept.stderr);
    scratch.finetune(&format!("--model bert {job}")).ends(0, &["new last layer"]);
    scratch
        .finetune(&format!("--model bert {job} --simulate --device cuda dry_run=false output=out max_steps=1"))
        .ends(0, &[]);
}

#[test]
fn labels_that_might_be_several_are_never_guessed_at() {
    let scratch = Scratch::new();
    let job = "--model bert --data tags.csv --dry-run";
    scratch.labelled("label", "a/b/a|b").finetune(job).ends(0, &["3 classes", "pass --label-separator '|'"]);
    let plain = scratch.labelled("label", "[urgent]/\"Art, music\"/b").finetune(job).ends(0, &["3 classes"]);
    assert!(!plain.stderr.contains("separator") && !plain.stderr.contains("any number"), "{}", plain.stderr);

    for (header, cells, flags, problem) in [
        ("label", "[1 0 0]/[0 1 0]/[0 0 1 0]", "", "2 of 3, 1 of 4"),
        ("label", "['O' 'O' 'PER']/['O' 'O']", "", "tags for each token"),
        ("label", "[0.2 0.8]", "", "tags.csv:2: line 2 has 0.2 among its labels"),
        ("label", "['a']/\"['a', b]\"", "", "cannot be read as one"),
        ("label", "[]/[]", "", "every list of labels is empty"),
        ("label", "['a']/['b']", "--regression", "where one number is needed"),
        ("label", "a/b", "--threshold 0.3", "--threshold is for a multi-label classifier"),
        ("a,b", "0,1/2,0", "--label-columns a,b", "has \"2\" in `a`"),
        ("a,b", "0,1/1,0", "--label-columns a,c", "has no `c`"),
        ("a,b", "0,1/1,0", "--label-columns a,b --target a", "Leave it out"),
        ("label", "a/b", "--label-separator | model=smollm2", "is for a classifier"),
    ] {
        scratch.labelled(header, cells).finetune(&format!("{job} {flags}")).refused(&[problem]);
    }
    scratch
        .labelled("label", "[0 1]")
        .run("evaluate --model bert --data tags.csv")
        .refused(&["gives each text one label"]);
    scratch.run("generate --model bert --prompt a --threshold 0.3").refused(&["multi-label"]);
}
