//! Several labels and class weights beside PyTorch's losses, and probabilities beside transformers' pipeline.

use serde_json::{Value, json};

use super::{distance, hasten, python, run};

fn json_lines(path: &std::path::Path) -> Vec<Value> {
    std::fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn numbers<'a>(values: impl IntoIterator<Item = &'a Value>) -> Vec<f32> {
    values.into_iter().map(|value| value.as_f64().unwrap() as f32).collect()
}

#[test]
fn classifiers_train_as_in_pytorch_and_predict_as_the_pipeline_does() {
    let single = json!(["a", "a", "b", "a", "c", "a", "b", "a", "a", "a"]);
    let several = json!([["a"], [], ["a", "b"], ["c"], ["a"], ["a", "b", "c"], [], ["a"], ["b"], ["a"]]);
    let cases = [
        (&single, "--class-weights balanced", json!([10.0 / 21.0, 10.0 / 6.0, 10.0 / 3.0])),
        (&several, "", Value::Null),
        (&several, "--class-weights balanced", json!([4.0 / 6.0, 7.0 / 3.0, 4.0])),
        (&several, "--class-weights b=3 --model-impl transformers", json!([1.0, 3.0, 1.0])),
    ];
    let scratch = tempfile::tempdir().unwrap();
    let mut jobs = Vec::new();
    for (index, (labels, flags, weights)) in cases.into_iter().enumerate() {
        let folder = scratch.path().join(index.to_string());
        std::fs::create_dir(&folder).unwrap();
        let rows = (0..10).map(|row| json!({ "text": format!("{} {row}", "ab".repeat(row)), "label": labels[row] }));
        let data = folder.join("data.jsonl");
        std::fs::write(&data, rows.map(|row| row.to_string()).collect::<Vec<_>>().join("\n")).unwrap();

        let job = format!(
            "finetune --model tests/fixtures/bert --data {} {flags} --batch-size 5 --micro-batch-size 2 --no-shuffle \
             --dropout 0 --lr-schedule constant --warmup-steps 0 --max-grad-norm 0 --weight-decay 0",
            data.display()
        );
        // The new last layer is drawn at random, so the peer starts from ours.
        run(hasten(&format!("{job} --max-steps 1 --lr 0 --output")).arg(folder.join("start")));
        run(hasten(&format!("{job} --max-steps 6 --lr 1e-3 --output")).arg(folder.join("ours")));
        let mut generate = hasten(&format!("generate --input {} --model", data.display()));
        run(generate.arg(folder.join("ours")).arg("--output").arg(folder.join("predictions.jsonl")));
        jobs.push(json!({ "folder": folder, "weights": weights }));
    }

    let printed = run(python("classifiers.py").arg(json!(jobs).to_string()));
    let findings: Vec<Value> = serde_json::from_str(printed.lines().last().unwrap()).unwrap();
    assert_eq!(findings.len(), jobs.len());
    for (index, theirs) in findings.iter().enumerate() {
        let folder = scratch.path().join(index.to_string());
        let steps = json_lines(&folder.join("ours/metrics.jsonl"));
        for name in ["loss", "grad_norm"] {
            let ours = numbers(steps.iter().map(|step| &step[name]));
            let gap = distance(&ours, &numbers(theirs[name].as_array().unwrap()));
            assert!(gap < 1e-4, "{name} of case {index}: {ours:?}\n{theirs}");
        }
        for (row, ours) in json_lines(&folder.join("predictions.jsonl")).iter().enumerate() {
            let theirs = &theirs["probabilities"][row];
            let (ours, theirs) = match ours["prediction"].as_str() {
                Some(class) => (vec![&ours["probability"]], vec![&theirs[class]]),
                None => ["a", "b", "c"].iter().map(|class| (&ours["probability"][class], &theirs[class])).unzip(),
            };
            assert!(distance(&numbers(ours), &numbers(theirs)) < 1e-5, "row {row} of case {index}");
        }
    }
}
