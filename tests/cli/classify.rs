//! Classification and regression.

use super::*;

const JOB: &str = "--data intents.csv --batch-size 8 --lr 0.02 --dropout 0 --output out --overwrite --json";

#[test]
fn a_classifier_learns_new_labels_and_gives_them_by_name() {
    let scratch = Scratch::new();
    for model in ["bert", "distilbert --lora-rank 4"] {
        let report =
            scratch.finetune(&format!("--model {model} {JOB} --eval-data intents.csv --epochs 40 --eval-every 120"));
        let report = report.ends(0, &["3 classes", "new last layer"]).json();
        assert!(
            report["after"]["accuracy"].as_f64() > Some(0.9) && report["before"]["accuracy"].as_f64() < Some(0.6),
            "{report}"
        );

        let scores = scratch.run("evaluate --model out --data intents.csv --json").json();
        assert_eq!([&scores["accuracy"], &scores["f1"]], [&report["after"]["accuracy"], &report["after"]["f1"]]);
        for key in ["per_class", "confusion_matrix", "mistakes"] {
            assert!(scores[key].is_array() && scores[key] == report[key], "{key} of {scores}");
        }
        assert_eq!(scores["per_class"][0]["support"], 8);
        assert!(std::fs::read_to_string(scratch.path("out/report.html")).unwrap().contains("Confusion matrix"));
        let (labels, rows) = (
            scratch.run("generate --model out --input intents.csv").stdout,
            std::fs::read_to_string(scratch.path("intents.csv")).unwrap(),
        );
        let right = labels.lines().zip(rows.lines().skip(1)).filter(|(label, row)| row.ends_with(&format!(",{label}")));
        assert_eq!(scores["accuracy"], right.count() as f64 / 24.0);
    }
}

#[test]
fn fractions_on_pairs_of_texts_are_a_regression() {
    let scratch = Scratch::new();
    let rows = (1..=16).map(|size| format!("x,{},{}\n", "y".repeat(size), size as f64 / 8.0));
    scratch.write("pairs.csv", format!("a,b,score\n{}", rows.collect::<String>()));
    let job =
        format!("--model roberta {JOB} data=pairs.csv --source a --source b --target score --eval-data pairs.csv");
    let report = scratch.finetune(&format!("{job} --epochs 40 --eval-every 80")).ends(0, &["a number for each"]).json();
    assert!(report["after"]["pearson"].as_f64() > Some(0.9), "{report}");
    let guess: f64 = scratch.run("generate --model out --prompt x --prompt yyyyyyyy").stdout.trim().parse().unwrap();
    assert!((guess - 1.0).abs() < 0.4, "{guess}");
}

#[test]
fn labels_that_cannot_be_learned_or_scored_are_refused() {
    let scratch = Scratch::new();
    scratch.write("one.csv", "text,label\na,x\nb,x\n");
    scratch.finetune("--model bert --data one.csv --output out").refused(&["every row has the label \"x\""]);
    scratch.finetune("--model bert --data one.csv --dry-run").ends(0, &["Warning: every row has the label"]);
    scratch
        .finetune("--model bert --data intents.csv --eval-data one.csv --output out")
        .refused(&["one.csv:2", "not among"]);
    scratch
        .write("two.csv", "text,label\na,x\nb,X\n")
        .finetune("--model bert --data two.csv --dry-run")
        .ends(0, &["are two classes"]);
    scratch.finetune("--model bert --data intents.csv --regression --output out").refused(&["a number is needed"]);
}

#[test]
fn numbers_for_labels_are_never_silently_taken_for_something_else() {
    let scratch = Scratch::new();
    scratch.write("two.tsv", "good\t1\nbad\t0\n").write("mixed.csv", "text;label\na;0,5\nb;1.5\nc;N/A\n");
    scratch
        .finetune("--model bert --data two.tsv --source 1 --target 2 --output out")
        .ends(0, &["2 classes", "new last layer"]);
    assert_eq!(scratch.run("evaluate --model out --data two.tsv --json").json()["examples"], 2);
    scratch.run("evaluate --model bert --data two.tsv --source 1 --target 2").ends(0, &["0 is \"LABEL_0\""]);
    scratch.finetune("--model bert --data mixed.csv --dry-run").refused(&["\"0,5\" is no number"]);
}

const SKEWED: &str = "text,label\na,x\nbb,x\nc,\"y, too\"\ndd,x\ne,x\nff,z\ng,x\nhh,z\n";

#[test]
fn class_weights_give_one_result_however_a_batch_is_divided() {
    let scratch = Scratch::new();
    scratch.write("skewed.csv", SKEWED);
    let job =
        "--model bert --data skewed.csv --batch-size 5 --max-steps 3 --lr 0.01 --dropout 0 --eval-data skewed.csv";
    scratch.finetune(&format!("{job} --output plain")).ends(0, &[]);
    let job = format!("{job} --class-weights balanced");
    scratch.finetune(&format!("{job} --output whole")).ends(0, &[r#""x" (0.533), "y, too" (2.667), "z" (1.333)"#]);
    scratch.finetune(&format!("{job} --output parts --micro-batch-size 2 --num-processes 2")).ends(0, &[]);
    assert_close(&scratch.curve("parts"), &scratch.curve("whole"), 1e-4);
    assert!(distance(&scratch.curve("plain"), &scratch.curve("whole")) > 1e-2);
    assert_close(&scratch.metric("plain", "eval_loss")[..1], &scratch.metric("whole", "eval_loss")[..1], 0.0);
}

#[test]
fn a_resume_keeps_the_class_weights_and_the_scores_of_each_class() {
    let scratch = Scratch::new();
    scratch.write("skewed.csv", SKEWED);
    let job =
        "--model bert --data skewed.csv --eval-data skewed.csv --max-steps 2 --save-every 1 --output out --resume";
    let first = scratch.finetune(&format!("{job} --class-weights x=2,z=3")).ends(0, &[]).stdout;
    let again = scratch.finetune(&format!("{job} --class-weights z=3.0,x=2")).ends(0, &["trained to its end"]).stdout;
    assert!(first.contains("Confusion matrix") && first == again, "{first}\n{again}");
    for weights in ["", "--class-weights balanced"] {
        scratch.finetune(&format!("{job} {weights}")).ends(2, &["weighting of the classes has changed"]);
    }
}

#[test]
fn class_weights_that_cannot_apply_are_refused() {
    let scratch = Scratch::new();
    scratch.write("skewed.csv", SKEWED).write("numbers.csv", "text,label\na,0.5\nb,1.5\n");
    let job = "--model bert --data skewed.csv --dry-run --class-weights";
    Outcome::of(scratch.command(job).arg("y, too=4,z=2")).ends(0, &[r#""x" (1.000), "y, too" (4.000), "z" (2.000)"#]);
    for (weights, problem) in [
        ("w=2", "there is no class \"w\""),
        ("x=0", "must be a number from"),
        ("x=nan", "must be a number from"),
        ("1,2,3", "is neither"),
        ("x=1,x=2", "twice"),
        ("balanced data=numbers.csv", "numbers to predict"),
        ("balanced data=chat.jsonl model=smollm2", "is for a classifier"),
    ] {
        scratch.finetune(&format!("{job} {weights}")).refused(&[problem]);
    }
}
