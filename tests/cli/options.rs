//! Flags, config files and overrides.

use super::*;

const CONFIG: &str = "model: t5\ndata: fr-en.jsonl\nsource: fr\ntarget: en\ndry_run: true\njson: true\nmax_steps: 5\n";

#[test]
fn overrides_win_over_flags_and_flags_over_the_config() {
    let scratch = Scratch::new();
    scratch.write("job.yaml", CONFIG);
    let steps = |arguments: &str| scratch.finetune(arguments).json()["steps"].clone();
    assert_eq!(steps("--config job.yaml"), 5);
    assert_eq!(steps("--max_steps 6 --config job.yaml"), 6);
    assert_eq!(steps("--config job.yaml --max-steps 1 --max-steps 6"), 6);
    assert_eq!(steps("--config job.yaml max_steps=7 --max-steps 6"), 7);
    assert_eq!(steps("--config job.yaml max_steps=null epochs=4 batch_size=16"), 12);
    assert_eq!(steps("--config job.yaml max_steps=3 tracker=[jsonl,tensorboard]"), 3);
    let as_text = scratch.finetune("--config job.yaml --json=false").ends(0, &[]).stdout;
    assert!(as_text.starts_with("Would train 5 steps"), "{as_text}");
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn the_rate_follows_its_defaults_and_its_schedule() {
    let rates = |arguments: &str| {
        let scratch = Scratch::new();
        scratch.finetune(&format!("{arguments} --batch-size 1 --output out")).ends(0, &[]);
        scratch.metric("out", "lr")
    };
    assert_close(&rates(&format!("{TRANSLATE} --max-steps 3")), &[3e-4, 2e-4, 1e-4], 1e-9);
    assert_close(&rates(&format!("{CHAT} --max-steps 2 --lr-schedule constant")), &[5e-5, 5e-5], 1e-9);
    assert_close(&rates(&format!("{CHAT} --max-steps 100 --lora-rank 1"))[..4], &[0.0, 2e-4, 4e-4, 6e-4], 1e-9);
    let cosine = "--max-steps 4 --warmup-steps 1 --lr-schedule cosine --lr 4e-3";
    assert_close(&rates(&format!("{CHAT} {cosine}")), &[0.0, 4e-3, 3e-3, 1e-3], 1e-9);
}

#[test]
fn a_wrong_option_is_refused_with_its_remedy() {
    for (arguments, words) in [
        ("--batch-size 0", &["--batch-size", "1 or more"][..]),
        ("--lr nan", &["--lr", "finite"]),
        ("--lr -1", &["--lr", "0 or more"]),
        ("dropout=1", &["dropout", "below 1"]),
        ("batchsize=4", &["`batchsize`", "`batch_size`"]),
        ("stray", &["`stray`", "key=value"]),
        ("device=tpu", &["tpu"]),
        ("--precision fp4", &["`fp4`", "pure-bf16"]),
        ("--simulate-memory lots", &["--simulate-memory", "200MB"]),
        ("--optimizer-in-backward", &["clipping", "--max-grad-norm 0"]),
        ("--optimizer-in-backward --max-grad-norm 0 --micro-batch-size 2", &["accumulation"]),
        ("--optimizer-in-backward --max-grad-norm 0 --precision fp16", &["loss scaling"]),
        ("--task causal", &["seq2seq"]),
        ("--lora-alpha 8", &["--lora-rank"]),
        ("--lora-rank 2 --lora-targets q_proj", &["`q_proj`", "k, o, q, v, wi, wo"]),
        ("--per-device-train-batch-size 4 --gradient-accumulation-steps 8", &["--batch-size 32"]),
        ("model=./absent", &["absent"]),
        ("output=null", &["needs --output"]),
    ] {
        Scratch::new().finetune(&format!("{TRANSLATE} --output out {arguments}")).refused(words);
    }
}

#[test]
fn a_wrong_config_is_refused_with_its_name() {
    for (extra, cause) in [
        ("lerning_rate: 1", "`lerning_rate`"),
        ("output: 1.10", "in quotes"),
        ("epochs: many", "whole number"),
        ("epochs: [1, 2]", "one value"),
        ("lora:\n  rank: 8", "nested"),
        ("max_steps: 6", "max_steps"),
        ("prefix: \"open", "line 8"),
        ("optimizer:\n  _component_: torch.optim.AdamW", "nested"),
    ] {
        Scratch::new()
            .write("job.yaml", format!("{CONFIG}{extra}\n"))
            .finetune("--config job.yaml")
            .refused(&["job.yaml", cause]);
    }
    Scratch::new().finetune("--config absent.yaml").refused(&["absent.yaml"]);
}

#[test]
fn several_copies_under_a_launcher_are_refused() {
    let scratch = Scratch::new();
    Outcome::of(scratch.command(&format!("{CHAT} --output out")).env("WORLD_SIZE", "2")).refused(&["WORLD_SIZE"]);
}

#[test]
fn a_dry_run_needs_no_weights_and_no_pytorch_and_writes_nothing() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("light")).unwrap();
    for (name, content) in scratch.files("smollm2").into_iter().filter(|(name, _)| name != "model.safetensors") {
        scratch.write(&format!("light/{name}"), content);
    }
    let mut command = scratch.command("--model light --data chat.jsonl --output out --dry-run --json");
    assert_eq!(Outcome::of(command.env("HASTEN_TORCH", "absent")).json()["task"], "causal");
    assert!(!scratch.path("out").exists());
}

#[test]
fn a_length_that_the_model_cannot_be_run_at_is_refused_at_the_start() {
    let scratch = Scratch::new();
    scratch.edited("llama2", "config.json", &serde_json::json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } }));
    scratch.finetune("--model edited --data chat.jsonl --max-length 257 --output out").refused(&["at most 256"]);
}

#[test]
fn a_tilde_is_the_home_folder_without_a_shell() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("home")).unwrap();
    scratch.write("home/rows.jsonl", r#"{"text": "a"}"#);
    let run = |arguments: &str| {
        Outcome::of(scratch.command(&format!("--model qwen2 --dry-run {arguments}")).env("HOME", scratch.path("home")))
    };
    run("data=~/rows.jsonl").ends(0, &["1 record,"]);
    run("data=chat.jsonl output=~/rows.jsonl").refused(&["home/rows.jsonl is a file"]);
}
