//! Several sources, their weights, slices, and a held-out share.

use serde_json::json;

use super::*;

pub(super) fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| record.to_string() + "\n").collect()
}

pub(super) fn pairs(numbers: impl IntoIterator<Item = usize>) -> String {
    lines(
        numbers
            .into_iter()
            .map(|number| json!({ "prompt": format!("say {number}"), "completion": number.to_string() })),
    )
}

/// The rest of each line of stderr that starts so.
pub(super) fn said<'a>(outcome: &'a Outcome, start: &str) -> Vec<&'a str> {
    outcome.stderr.lines().filter_map(|line| line.strip_prefix(start)).collect()
}

impl Scratch {
    fn plan(&self, arguments: &str) -> Outcome {
        self.finetune(&format!("--model smollm2 --dry-run --json {arguments}"))
    }
}

#[test]
fn sources_of_unlike_shapes_train_as_one_file_of_the_same_conversations() {
    let scratch = Scratch::new();
    let turns = |question: &str, answer: &str| json!({ "messages": [{ "role": "user", "content": question }, { "role": "assistant", "content": answer }] });
    scratch.write("qa.csv", "q,a\nred,rouge\nblue,bleu\n");
    scratch.write("alpaca.json", r#"[{"instruction": "green", "output": "vert"}]"#);
    scratch.write("turns.jsonl", lines([turns("black", "noir")]));
    let all = [("red", "rouge"), ("blue", "bleu"), ("green", "vert"), ("black", "noir")];
    scratch.write("all.jsonl", lines(all.map(|(question, answer)| turns(question, answer))));

    // GPT-2 has no chat template, and must still get one format for all.
    for model in ["smollm2", "gpt2"] {
        let job = format!("--model {model} --batch-size 1 --epochs 1 --overwrite");
        scratch.finetune(&format!("{job} --data all.jsonl --output one")).ends(0, &[]);
        for first in ["qa.csv --source q --target a", "qa.csv,source=q,target=a"] {
            scratch
                .finetune(&format!("{job} --data {first} --data alpaca.json --data turns.jsonl --output mix"))
                .ends(0, &["Source: qa.csv, 2 records: `a` given `q`", "Data: 4 records", "from 3 sources"]);
            assert_eq!(scratch.curve("mix"), scratch.curve("one"));
        }
    }
    scratch
        .plan("--data qa.csv --data turns.jsonl --source question --target answer")
        .refused(&["qa.csv:2", "`question`"]);
    scratch.plan("--data turns.jsonl --data preferences.jsonl").refused(&["preferences.jsonl:1"]);
    scratch.write("blank.jsonl", lines([turns("black", "")]));
    scratch.plan("--data turns.jsonl --data blank.jsonl").refused(&["no row of blank.jsonl"]);
}

#[test]
fn weights_give_each_source_its_share_and_drop_no_record() {
    let scratch = Scratch::new();
    scratch.write("large.jsonl", pairs(100..112)).write("small.jsonl", pairs([1, 2, 3, 4]));
    let both = "--data large.jsonl --data small.jsonl";
    let outcome = scratch.plan(&format!("{both} --data-weights 2,1"));
    assert_eq!(
        said(&outcome, "Mixture: "),
        [
            "large.jsonl is 66.7% of an epoch, with each of 12 records 1.00 times",
            "small.jsonl is 33.3% of an epoch, with each of 4 records 1.50 times"
        ]
    );
    let report = outcome.json();
    assert_eq!([&report["records"], &report["examples"]], [16, 18]);

    // The same epoch, written out.
    scratch.write("epoch.jsonl", pairs([100, 1, 101, 102, 2, 103, 104, 3, 105, 106, 4, 107, 108, 1, 109, 110, 3, 111]));
    let job = "--model smollm2 --batch-size 2 --epochs 1 --no-shuffle";
    scratch.finetune(&format!("{job} {both} --data-weights 0.5,0.25 --output mix")).ends(0, &[]);
    scratch.finetune(&format!("{job} --data epoch.jsonl --output epoch")).ends(0, &[]);
    assert_eq!(scratch.curve("mix"), scratch.curve("epoch"));

    scratch.plan(&format!("{both} --data-weights 1")).refused(&["one weight for each source"]);
    scratch.plan(&format!("{both} --data-weights 1,0")).refused(&["above 0"]);
    scratch.plan(&format!("{both} --data-weights 1e-9,1")).refused(&["would have", "take a slice"]);
}

#[test]
fn a_slice_of_a_file_has_the_records_that_python_would_take() {
    let scratch = Scratch::new();
    scratch.write("all.jsonl", pairs(0..25));
    let slices: [(&str, Vec<usize>); 5] = [
        ("train[:10%]", vec![0, 1]),
        ("train[30%:50%]", (8..12).collect()),
        ("[-3:]", vec![22, 23, 24]),
        ("train[9:11]+train[:1]", vec![9, 10, 0]),
        ("train[20:1_000]", (20..25).collect()),
    ];
    for (slice, numbers) in slices {
        scratch.write("part.jsonl", pairs(numbers));
        let expected = scratch.plan("--data part.jsonl").json();
        assert_eq!(scratch.plan(&format!("--data all.jsonl --split {slice}")).json(), expected, "{slice}");
    }
    scratch
        .plan("--data all.jsonl --split train[:80%] --eval-split train[80%:]")
        .ends(0, &["Data: 20 rec", "Held out: 5 rec"]);
    scratch.plan("--data all.jsonl --split train[:1%]").refused(&["`train[:1%]` of all.jsonl holds no records"]);
    scratch.plan("--data all.jsonl --split train[5:10%]").refused(&["in percent, or neither"]);
    scratch.plan("--data all.jsonl --split train[:0.5]").refused(&["whole numbers"]);
    scratch.plan("--data all.jsonl --split test[:5]").refused(&["has no splits"]);
    scratch.plan("--data all.jsonl,slice=[:5]").refused(&["no key `slice`", "split"]);
    scratch.plan("--data all.jsonl,config=main").refused(&["is for a dataset on the Hub"]);
    scratch.plan("--data all.jsonl --data-config main").refused(&["this data is local"]);
}

/// The number of records and of tokens that are held out.
fn held_out(outcome: &Outcome) -> Vec<usize> {
    let counts = said(outcome, "Held out: ")[0].split(' ');
    counts.filter_map(|word| word.parse().ok()).take(2).collect()
}

#[test]
fn a_held_out_share_follows_the_seed_and_is_never_trained_on() {
    let scratch = Scratch::new();
    // Each subset has its own number of tokens.
    let record = |power: usize| json!({ "prompt": "x".repeat(1 << power), "completion": "y" });
    scratch.write("rows.jsonl", lines((0..6).map(record))).write("reversed.jsonl", lines((0..6).rev().map(record)));
    let tokens = scratch.plan("--data rows.jsonl").json()["tokens"].as_u64().unwrap() as usize;

    let mut choices = std::collections::BTreeSet::new();
    for seed in 0..3 {
        let outcome = scratch.plan(&format!("--data rows.jsonl --eval-fraction 0.5 --seed {seed}"));
        let held = held_out(&outcome);
        assert_eq!(held[0], 3);
        assert_eq!(outcome.json()["tokens"], tokens - held[1]);
        assert_eq!(held_out(&scratch.plan(&format!("--data reversed.jsonl --eval-fraction 3 --seed {seed}"))), held);
        choices.insert(held);
    }
    assert!(choices.len() > 1);

    scratch.plan("--data rows.jsonl --eval-fraction 1").refused(&["between 0 and 1"]);
    scratch.plan("--data rows.jsonl --eval-fraction 6").refused(&["leaves none to train on"]);
    scratch.plan("--data rows.jsonl --eval-fraction 0.5 --eval-data rows.jsonl").refused(&["cannot go with"]);
}

#[test]
fn duplicates_stay_on_one_side_even_in_other_sources_and_spellings() {
    let scratch = Scratch::new();
    let shouted = |number| json!({ "instruction": format!(" SAY  {number}"), "output": "another answer" });
    scratch.write("twice.jsonl", pairs((0..20).chain(0..20))).write("shouted.jsonl", lines((0..20).map(shouted)));
    for share in [7, 11, 20] {
        let outcome = scratch.plan(&format!("--data twice.jsonl --data shouted.jsonl --eval-fraction {share}"));
        assert_eq!(held_out(&outcome)[0], (share + 1) / 3 * 3);
    }

    let poem = |number: usize| json!({ "prompt": "Write a poem.", "completion": format!("poem {}", number / 2) });
    scratch.write("poems.jsonl", lines((0..20).map(poem)));
    let outcome = scratch.plan("--data poems.jsonl --eval-fraction 0.2").ends(0, &["too few prompts differ"]);
    assert_eq!(held_out(&outcome)[0], 4);
    scratch.write("same.jsonl", pairs([1; 10]));
    scratch.plan("--data same.jsonl --eval-fraction 0.2").refused(&["cannot divide the 10 records"]);
}

#[test]
fn each_class_keeps_its_share_and_a_rare_one_stays_in_training() {
    let scratch = Scratch::new();
    let labels = [("a", 50), ("b", 10), ("c", 5), ("rare", 1), ("", 4)];
    let labels = labels.into_iter().flat_map(|(label, rows)| std::iter::repeat_n(label, rows));
    scratch.write(
        "rows.jsonl",
        lines(labels.enumerate().map(|(row, label)| json!({ "text": format!("row {row}"), "label": label }))),
    );
    let outcome = scratch.finetune("--model bert --data rows.jsonl --eval-fraction 0.2 --dry-run");
    assert_eq!(
        said(&outcome, "Classes: "),
        [r#""a" (40), "b" (8), "c" (4), "rare" (1)"#, r#""a" (10), "b" (2), "c" (1), "rare" (0)"#]
    );
    outcome.ends(0, &["4 records skipped for a missing label"]);
}

#[test]
fn every_kind_of_record_can_give_a_held_out_share() {
    let scratch = Scratch::new();
    for job in [
        "--model t5 --data fr-en.jsonl --source fr --target en --max-new-tokens 2",
        "--model smollm2 --data preferences.jsonl",
        "--model smollm2 --data preferences.jsonl --objective kto",
        "--model smollm2 --data sums.jsonl --reward last_number --max-new-tokens 2 --group-size 2",
    ] {
        let flags = "--eval-fraction 4 --max-steps 2 --batch-size 2 --keep-best --output out --overwrite --json";
        let report = scratch.finetune(&format!("{job} {flags}")).ends(0, &["Held out: 4 records"]).json();
        assert!(report["best_step"].is_u64() && report["after"].is_object(), "{report}");
    }
}

#[test]
fn a_config_lists_its_sources_and_a_later_layer_replaces_them_all() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl", pairs(0..4)).write("qa.csv", "q,a\nred,rouge\nblue,bleu\n");
    scratch.write("job.yaml", "data:\n- a.jsonl\n- path: qa.csv\n  split: 'train[:1]'\n  source: q\n  target: a\n");
    for (overrides, records) in [("", 5), ("--data a.jsonl", 4), ("data=a.jsonl data=a.jsonl", 8)] {
        assert_eq!(scratch.plan(&format!("--config job.yaml {overrides}")).json()["records"], records);
    }
}

#[test]
fn a_sources_key_replaces_only_its_own_flag() {
    let scratch = Scratch::new();
    scratch.write("qa.csv", "q,a\nred,rouge\nblue,bleu\n");
    let expected = scratch.plan("--data qa.csv --source q --target a").json();
    for arguments in ["qa.csv,source=q --target a", "qa.csv,target=a --source q"] {
        assert_eq!(scratch.plan(&format!("--data {arguments}")).json()["first_record"], expected["first_record"]);
    }
}

#[test]
fn a_held_out_slice_must_not_be_trained_on() {
    let scratch = Scratch::new();
    scratch.write("all.jsonl", pairs(0..20));
    for slices in ["--eval-split train[-5:]", "--split [:10] --eval-split train[45%:]"] {
        scratch.plan(&format!("--data all.jsonl {slices}")).refused(&["also trained on"]);
    }
    scratch.plan("--data all.jsonl --split [:10] --eval-split train[50%:]").ends(0, &[]);
    scratch.plan("--data all.jsonl --eval-data ./all.jsonl").ends(0, &["are not held out"]);
}

#[test]
fn preferences_with_one_implicit_prompt_stay_on_one_side() {
    let scratch = Scratch::new();
    let text = |prompt: usize, answer: String| format!("Human: say {prompt}\n\nAssistant: {answer}");
    let pair = |number: usize| json!({ "chosen": text(number / 4, format!("I know {number}")), "rejected": text(number / 4, "I pass".to_owned()) });
    scratch.write("pairs.jsonl", lines((0..40).map(pair)));
    scratch.plan("--data pairs.jsonl --eval-fraction 3").ends(0, &["Held-out share: 4 of 40"]);
}

#[test]
fn a_held_out_share_of_lists_of_ids_is_not_taken_for_vectors() {
    let scratch = Scratch::new();
    let row = |number: usize| json!({ "text": format!("text {number}"), "labels": if number == 0 { vec![1] } else { vec![0, 1] } });
    scratch.write("lists.jsonl", lines((0..40).map(row)));
    let outcome = scratch.finetune("--model bert --data lists.jsonl --eval-fraction 2 --dry-run").ends(0, &[]);
    assert_eq!(said(&outcome, "Classes: ")[1], r#""0" (2), "1" (2)"#);
}

#[test]
fn a_separator_splits_no_missing_label_and_another_is_pointed_out() {
    let scratch = Scratch::new();
    scratch.write("tags.csv", "text,label\none,a;b\ntwo,-1\nthree,a|b\n");
    let job = "--model bert --data tags.csv --label-separator ; --dry-run";
    scratch.finetune(job).ends(0, &["1 record skipped", "--label-separator '|'"]);
}
