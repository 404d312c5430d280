//! The output folder never loses what it held.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use super::*;

fn trained() -> Scratch {
    let scratch = Scratch::new();
    scratch.finetune(&format!("{CHAT} --output out")).ends(0, &[]);
    scratch.write("out/notes.txt", "mine");
    scratch
}

#[test]
fn a_model_is_not_overwritten_unasked() {
    let scratch = trained();
    let before = scratch.files("out");
    scratch.finetune(&format!("{TRANSLATE} --output out")).refused(&[
        "already holds a model",
        "config.json, generation_config.json, model.safetensors",
        "--overwrite",
    ]);
    assert!(scratch.files("out") == before);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn overwriting_removes_the_old_model_and_nothing_else() {
    let scratch = trained();
    let mine = ["model-1000.safetensors", "model-2026-12-01.safetensors", "model.bin", "model2.safetensors"];
    // As in a folder that another tool saved.
    std::fs::remove_file(scratch.path("out/.hasten-record.json")).unwrap();
    for file in
        mine.iter().chain(&["model-00001-of-00002.safetensors", "model.safetensors.index.json", "pytorch_model.bin"])
    {
        scratch.write(&format!("out/{file}"), "old");
    }
    scratch.finetune(&format!("{CHAT} --lora-rank 2 --output out --overwrite")).ends(0, &[]);
    let files: Vec<_> = scratch.files("out").into_keys().collect();
    let is_weights = |name: &&String| matches!(name.rsplit('.').next(), Some("safetensors" | "bin"));
    let weights: Vec<_> = files.iter().filter(is_weights).collect();
    assert_eq!(weights, [&["adapter_model.safetensors"][..], &mine].concat());
    let has = |name: &str| files.iter().any(|file| file == name);
    assert!(has("notes.txt") && has("config.json.bak") && !has("config.json"), "{files:?}");
    assert!(has("pytorch_model.bin.bak") && !has("model.safetensors.index.json"), "{files:?}");
}

#[test]
fn a_config_and_metrics_without_weights_are_not_an_old_model() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("out")).unwrap();
    scratch.write("out/config.json", "my config").write("out/metrics.jsonl", "my metrics");
    scratch.finetune(&format!("{CHAT} --lora-rank 2 --output out --overwrite")).ends(0, &[]);
    let files = scratch.files("out");
    assert_eq!([&files["config.json"][..], &files["metrics.previous.jsonl"]], [&b"my config"[..], b"my metrics"]);
}

#[test]
fn a_model_that_its_folder_cannot_take_is_saved_elsewhere() {
    let scratch = trained();
    std::fs::create_dir_all(scratch.path("blocked/model.safetensors/inner")).unwrap();
    let outcome =
        scratch.finetune(&format!("{CHAT} --output blocked --overwrite")).ends(1, &["cannot save to blocked"]);
    let rescued = outcome.stderr.split_whitespace().find(|word| word.contains("hasten-rescued-")).unwrap();
    assert!(scratch.files(rescued)["model.safetensors"] == scratch.files("out")["model.safetensors"]);
}

#[cfg(target_os = "linux")]
#[test]
fn metrics_that_cannot_be_written_do_not_end_the_run() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("out")).unwrap();
    std::os::unix::fs::symlink("/dev/full", scratch.path("out/metrics.jsonl")).unwrap();
    scratch.finetune(&format!("{CHAT} --max-steps 2 --output out")).ends(0, &["No space left", "without metrics"]);
    assert!(scratch.path("out/model.safetensors").is_file());
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_model_may_replace_itself_but_an_adapter_not_its_base() {
    let scratch = trained();
    let before = scratch.files("out");
    let in_place = "--model out --data chat.jsonl --output out --overwrite";
    scratch.finetune(&format!("{in_place} --lora-rank 2")).refused(&["the adapter needs"]);
    scratch.finetune(in_place).ends(0, &[]);
    let after = scratch.files("out");
    assert!(after.keys().eq(before.keys()) && after["model.safetensors"] != before["model.safetensors"]);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_running_job_has_the_folder_to_itself_and_killing_it_keeps_the_old_model() {
    let scratch = trained();
    let mut before = scratch.files("out");
    let arguments = format!("{TRANSLATE} --output out --overwrite");
    let mut job = scratch.command(&format!("{arguments} --max-steps 1000000")).stderr(Stdio::piped()).spawn().unwrap();
    let started = BufReader::new(job.stderr.take().unwrap()).lines().any(|line| line.unwrap().starts_with("step 1/"));
    let second = scratch.finetune(&arguments);
    job.kill().unwrap();
    job.wait().unwrap();
    assert!(started);
    second.refused(&["another run is writing"]);

    let mut after = scratch.files("out");
    assert_eq!(after.remove("metrics.previous.jsonl"), before.remove("metrics.jsonl"));
    after.remove("metrics.jsonl");
    after.remove(".hasten-record.json");
    before.remove(".hasten-record.json");
    assert!(after == before);
}

#[test]
fn a_place_that_cannot_be_written_is_found_before_training() {
    let scratch = Scratch::new();
    scratch.finetune(&format!("{CHAT} --output chat.jsonl/out")).refused(&["cannot write", "is a file"]);
    // Even root cannot make files in these.
    let places = if cfg!(target_os = "linux") { ["/proc", "/proc/out"] } else { ["/System", "/System/out"] };
    for place in places {
        scratch.finetune(&format!("{CHAT} --output {place}")).refused(&["cannot write", place]);
    }
}
