//! What a run chooses by itself, and what a resumed one keeps.

use serde_json::json;

use super::*;

#[test]
fn the_batch_the_epochs_and_the_rate_follow_the_amount_of_data_and_not_the_hardware() {
    let scratch = Scratch::new();
    for (rows, arguments, batch_size, steps, lr) in [
        (6, "", 4, 20, 5e-5),
        (100, "--lora-rank 2", 4, 100, 6e-4),
        (100, "--lora-rank 2 --num-processes 8", 4, 100, 6e-4),
        (100, "--batch-size 10", 10, 100, 5e-5),
        (3200, "--lora-rank 2", 16, 200, 3e-4),
    ] {
        let rows = vec![json!({ "prompt": "a", "completion": "b" }); rows];
        let outcome = scratch.dry_run(&rows, &format!("--model smollm2 {arguments}"));
        let report = outcome.ends(0, &["Epochs: ", "updates", "Learning rate: "]).json();
        assert_eq!(json!([report["batch_size"], report["steps"], report["lr"]]), json!([batch_size, steps, lr]));
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn weight_decay_spares_norms_and_biases() {
    let scratch = Scratch::new();
    let read = |folder: &str| hasten::WeightFiles::open([scratch.path(folder).join("model.safetensors")]).unwrap();
    for (model, data) in [("t5", "fr-en.jsonl --source fr --target en"), ("gpt2", "chat.jsonl")] {
        let train = |name: &str, flags: &str| {
            let job = format!("--model {model} --data {data} --max-steps 1 --lr 0.01 --output {model}-{name} {flags}");
            scratch.finetune(&job).ends(0, &[]);
            read(&format!("{model}-{name}"))
        };
        let plain = train("plain", "");
        let decayed = train("decayed", "--weight-decay 10");
        let all = train("all", "--weight-decay 10 --decay-all");
        for name in plain.names() {
            let values = |files: &hasten::WeightFiles| files.get(name).unwrap().to_vec::<f64>().unwrap();
            let is_spared = ["bias", "norm", "ln_"].iter().any(|part| name.contains(part));
            assert_eq!(values(&decayed) == values(&plain), is_spared, "{name}");
            assert_ne!(values(&all), values(&plain), "{name}");
        }
    }
}

#[test]
fn a_run_of_the_first_release_resumes_with_its_stored_settings() {
    let scratch = Scratch::new();
    scratch.copy(project("tests/stored/checkpoint-v1"), "v1");
    let unbroken = scratch.curve("v1/out");
    let outcome = scratch.finetune("--model v1/model --data v1/data.jsonl --output v1/out --resume");
    let words =
        ["Batch size: 3 (as in the checkpoint", "Steps: 7 (as in", "rate: 1e-2 (as in", "Resuming after step 4"];
    assert!(!outcome.ends(0, &words).stderr.contains("is now"));
    assert_close(&scratch.curve("v1/out"), &unbroken, 1e-4);
}

#[test]
fn one_whose_tokens_have_changed_is_told_the_commands_that_go_on_from_it() {
    let scratch = Scratch::new();
    scratch.copy(project("tests/stored/checkpoint-v1"), "v 1");
    scratch.write("v 1/data.jsonl", json!({ "prompt": "a</s>", "completion": "b" }).to_string());
    let mut command = scratch.command("--batch-size 2 --max-steps 7 --resume");
    command.args(["--model", "v 1/model", "--data", "v 1/data.jsonl", "--output", "v 1/out"]);
    let outcome = Outcome::of(&mut command).ends(2, &["gives other tokens", "the hasten that began the run"]);

    let commands: Vec<_> = outcome.stderr.lines().filter_map(|line| line.strip_prefix("  hasten ")).collect();
    assert_eq!(commands.len(), 2);
    for arguments in commands {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("\"$0\" {arguments}"), env!("CARGO_BIN_EXE_hasten")]);
        Outcome::of(shell.current_dir(&scratch.0).env("HASTEN_DEVICE", "cpu")).ends(0, &[]);
    }
    assert_eq!(scratch.metric("v 1/out-continued", "loss").len(), 7);
}

#[test]
fn scoring_leaves_room_for_outputs_as_long_as_the_answers() {
    let scratch = Scratch::new();
    scratch.write("long.jsonl", json!({ "prompt": "a", "completion": "b".repeat(150) }).to_string());
    // The fewest tokens that are asked for are refused if they are more than the most.
    scratch.run("evaluate --model t5 --data long.jsonl --min-new-tokens 301").ends(2, &["max_new_tokens only 300"]);
}
