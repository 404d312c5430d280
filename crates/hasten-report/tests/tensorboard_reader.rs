//! TensorBoard's own reader gets what was logged.
//!
//! `PEER_PYTHON` names a Python that has the packages in `.ci/requirements.txt`.

use std::path::Path;
use std::process::Command;

use hasten_report::{TensorBoard, Tracker};
use serde_json::{Value, json};

fn run(folder: &Path, after_step: usize, entries: &[(usize, Value)]) {
    let mut tracker = TensorBoard::open(folder, after_step).unwrap();
    for (step, values) in entries {
        tracker.log(*step, values.as_object().unwrap()).unwrap();
    }
    tracker.flush().unwrap();
}

fn read(folder: &Path) -> Value {
    let python = std::env::var_os("PEER_PYTHON").expect("set PEER_PYTHON to a Python that has TensorBoard");
    let output = Command::new(python).arg("../../tests/python/read_events.py").arg(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn numbers_become_scalars() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("runs/first");
    let step = json!({"loss": 2.5, "lr": 0.0, "tokens": 96, "grad_norm": null, "skipped": false, "simulated": {}});
    run(&folder, 0, &[(0, json!({"eval_loss": 3.0})), (1, step), (1, json!({"eval_loss": 2.25}))]);
    let expected = json!({
        "eval/loss": [[0, 3.0], [1, 2.25]], "train/loss": [[1, 2.5]], "train/lr": [[1, 0.0]], "train/tokens": [[1, 96.0]],
    });
    assert_eq!(read(&folder), expected);
}

#[test]
fn a_resumed_run_reads_as_unbroken_and_a_new_one_replaces_it() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    let loss = |step, loss: f64| (step, json!({"loss": loss}));
    run(folder, 0, &[loss(1, 4.0), loss(2, 3.0), loss(3, 9.0), loss(4, 9.0)]);
    run(folder, 2, &[loss(3, 2.0)]);
    assert_eq!(read(folder), json!({"train/loss": [[1, 4.0], [2, 3.0], [3, 2.0]]}));
    run(folder, 0, &[loss(1, 5.0)]);
    assert_eq!(read(folder), json!({"train/loss": [[1, 5.0]]}));
}
