//! transformers and PEFT open what `hasten finetune` saves, and compute our logits from it.
//!
//! `PEER_PYTHON` names a Python that has the packages in `.ci/requirements.txt`.

use std::collections::BTreeMap;
use std::process::Command;

use hasten::{Accelerator, DeviceKind, Settings, WeightFiles};
use hasten_models::{Example, Hub, LoadOptions, Pretrained};

const EXAMPLES: &str = "tests/fixtures/examples.json";

#[track_caller]
fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}:\n{}", String::from_utf8_lossy(&output.stderr));
}

fn our_logits(model: &Pretrained) -> Vec<f32> {
    let rows: Vec<BTreeMap<String, Vec<u32>>> = serde_json::from_slice(&std::fs::read(EXAMPLES).unwrap()).unwrap();
    let examples: Vec<_> = rows.iter().map(|row| Example::new(row["source"].clone(), row["target"].clone())).collect();
    let mut settings = Settings::default();
    settings.device = Some(DeviceKind::Cpu);
    let accelerator = Accelerator::new(settings).unwrap();
    let model = model.load(&accelerator, &LoadOptions::default()).unwrap();
    accelerator.evaluate(|pass| model.logits(pass, &examples)?.to_vec()).unwrap()
}

/// The largest difference, as a share of the largest logit.
fn distance(ours: &[f32], theirs: &[f32]) -> f32 {
    assert_eq!(ours.len(), theirs.len());
    let largest = |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).max_by(f32::total_cmp).unwrap();
    largest(&mut ours.iter().zip(theirs).map(|(ours, theirs)| ours - theirs)) / largest(&mut theirs.iter().copied())
}

fn round_trip(model: &str, options: &str, is_tied: bool) {
    let python = std::env::var_os("PEER_PYTHON").expect("set PEER_PYTHON to a Python that has transformers and PEFT");
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().to_str().unwrap();
    let job =
        format!("finetune --model {model} --data samples/chat.jsonl --batch-size 2 --max-steps 2 --lr 1e-3 {options}");
    run(Command::new(env!("CARGO_BIN_EXE_hasten"))
        .env("HASTEN_DEVICE", "cpu")
        .args(job.split_whitespace())
        .args(["--output", folder]));
    run(Command::new(python).args(["tests/python/open_saved.py", folder, EXAMPLES]));

    let findings = WeightFiles::open([scratch.path().join("peer.safetensors")]).unwrap();
    let found = |name| findings.get(name).unwrap().to_vec::<f32>().unwrap();
    let open = |name| Pretrained::open(&Hub::from_env().unwrap(), name).unwrap();
    let (saved, base, theirs) = (open(folder), open(model), found("logits"));
    let apart = distance(&our_logits(&saved), &theirs);
    assert!(apart < 1e-4, "the logits are {apart} apart");
    assert!(distance(&our_logits(&base), &theirs) > 1e-3, "the peer shows no sign of the training");
    assert_eq!(found("is_tied"), [f32::from(is_tied)]);
    assert_eq!(found("end_token"), [saved.end_token().unwrap() as f32]);
}

#[test]
fn a_merged_adapter_gives_pefts_logits_in_transformers() {
    let scratch = tempfile::tempdir().unwrap();
    let [adapter, merged] = ["adapter", "merged"].map(|name| scratch.path().join(name));
    let job = "finetune --model tests/fixtures/qwen3 --data samples/chat.jsonl --device cpu --lora-rank 2 --lr 0.1 --max-steps 3";
    run(Command::new(env!("CARGO_BIN_EXE_hasten")).args(job.split(' ')).arg("--output").arg(&adapter));
    run(Command::new(env!("CARGO_BIN_EXE_hasten")).arg("merge-weights").args([&adapter, &merged]));
    let [by_peft, by_transformers] = [adapter, merged].map(|folder| {
        run(Command::new(std::env::var_os("PEER_PYTHON").unwrap())
            .arg("tests/python/open_saved.py")
            .arg(&folder)
            .arg(EXAMPLES));
        WeightFiles::open([folder.join("peer.safetensors")]).unwrap().get("logits").unwrap().to_vec::<f32>().unwrap()
    });
    assert!(distance(&by_transformers, &by_peft) < 1e-4);
}

macro_rules! round_trips {
    ($($test:ident: $model:literal, $options:literal, tied $is_tied:literal;)*) => {
        $(#[test]
        fn $test() {
            round_trip($model, $options, $is_tied);
        })*
    };
}

round_trips! {
    tiny_t5: "tests/fixtures/t5", "", tied true;
    tiny_flan_t5: "tests/fixtures/flan-t5", "", tied false;
    tiny_flan_t5_adapter: "tests/fixtures/flan-t5", "--lora-rank 4", tied false;
    tiny_llama2: "tests/fixtures/llama2", "", tied false;
    tiny_llama3: "tests/fixtures/llama3", "", tied false;
    tiny_mistral: "tests/fixtures/mistral", "", tied false;
    tiny_qwen2: "tests/fixtures/qwen2", "", tied false;
    tiny_qwen2_adapter: "tests/fixtures/qwen2", "--lora-rank 4 --lora-alpha 7.5 --lora-targets v_proj,up_proj", tied false;
    tiny_qwen3: "tests/fixtures/qwen3", "", tied true;
    tiny_qwen3_from_a_simulated_device: "tests/fixtures/qwen3", "device=hpu simulate=true precision=bf16", tied true;
    tiny_qwen3_from_a_grid: "tests/fixtures/qwen3", "--num-processes 4 --tensor-parallel 2 --shard full", tied true;
    tiny_mistral_in_pure_bf16: "tests/fixtures/mistral", "--precision pure-bf16", tied false;
    real_t5: "google-t5/t5-small", "", tied true;
    real_flan_t5: "google/flan-t5-small", "", tied false;
    real_smollm2: "HuggingFaceTB/SmolLM2-135M-Instruct", "", tied true;
    real_smollm2_adapter: "HuggingFaceTB/SmolLM2-135M-Instruct", "--lora-rank 8", tied true;
}
