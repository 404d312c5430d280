//! Each objective beside TRL's trainer for it, and distillation beside plain PyTorch, on the same files for 20 steps.

use std::path::Path;

use hasten::WeightFiles;
use serde_json::{Value, json};

use super::{distance, hasten, python, run};

const STEPS: usize = 20;
const PREFERENCES: &str = "samples/preferences.jsonl";
const REWARDS: &str = "tests/python/trl_rewards.py";

/// Trains with hasten in `folder`, and gives the run as `trl_objectives.py` takes it. `settings` are also hasten's flags.
fn train(folder: &Path, settings: &Value, more_flags: &str) -> Value {
    let mut case = json!({ "model": "tests/fixtures/mistral", "batch_size": 4, "lr": 1e-3 });
    case.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let flags: Vec<String> = (case.as_object().unwrap().iter())
        .map(|(key, value)| format!("--{key}={}", value.as_str().map_or_else(|| value.to_string(), str::to_owned)))
        .collect();
    let command =
        format!("finetune {} {more_flags} --no-shuffle --lr-schedule constant --warmup-steps 0", flags.join(" "));

    if case.get("lora_rank").is_some() {
        let start = folder.join("start");
        run(hasten(&command).args(["max_steps=1", "lr=0", "--output"]).arg(&start));
        case["adapter"] = json!(start);
    }
    std::fs::create_dir_all(folder).unwrap();
    let rollouts = folder.join("rollouts.jsonl");
    let mut command = hasten(&format!("{command} --max-steps {STEPS} --micro-batch-size 3"));
    run(command.env("OMP_NUM_THREADS", "1").env("ROLLOUTS", &rollouts).arg("--output").arg(folder.join("ours")));
    let paths = json!({ "rollouts": rollouts, "rewards": REWARDS, "saved": folder.join("theirs"), "folder": folder });
    case.as_object_mut().unwrap().extend(paths.as_object().unwrap().clone());
    case["steps"] = STEPS.into();
    case
}

/// `names` pairs our metrics with the peer's.
fn assert_same_curves(cases: &[Value], names: &[(&str, &str)]) {
    let printed = run(python("trl_objectives.py").env("OMP_NUM_THREADS", "1").arg(json!(cases).to_string()));
    let curves: Vec<Vec<Value>> = serde_json::from_str(printed.lines().last().unwrap()).unwrap();
    for (case, theirs) in cases.iter().zip(curves) {
        let metrics = Path::new(case["folder"].as_str().unwrap()).join("ours/metrics.jsonl");
        let ours: Vec<Value> =
            std::fs::read_to_string(metrics).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!([ours.len(), theirs.len()], [STEPS; 2]);
        for (ours, theirs) in ours.iter().zip(&theirs) {
            for (our_name, their_name) in [("loss", "loss"), ("grad_norm", "grad_norm")].iter().chain(names) {
                let [found, expected] = [&ours[our_name], &theirs[their_name]].map(|value| value.as_f64().unwrap());
                // Trainer rounds what it logs, and GRPO's loss is near zero.
                let gap = (found - expected).abs() / expected.abs().max(0.1);
                assert!(gap <= 1e-3, "{our_name} of {case}:\n{ours}\n{theirs}");
            }
        }
    }
}

fn write_records(path: &Path, records: impl Iterator<Item = Value>) -> String {
    std::fs::write(path, records.map(|record| format!("{record}\n")).collect::<Vec<_>>().concat()).unwrap();
    path.to_str().unwrap().to_owned()
}

#[test]
fn dpo_orpo_and_kto_follow_trl() {
    let folder = tempfile::tempdir().unwrap();
    let pairs = std::fs::read_to_string(PREFERENCES).unwrap();
    let pairs: Vec<Value> = pairs.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let rated = pairs.iter().enumerate().map(|(at, pair)| {
        let is_good = at % 3 != 1;
        json!({ "prompt": pair["prompt"], "completion": pair[if is_good { "chosen" } else { "rejected" }], "label": is_good })
    });
    let rated = write_records(&folder.path().join("rated.jsonl"), rated);
    let whole =
        |pair: &Value, side: &str| format!("{} {}", pair["prompt"].as_str().unwrap(), pair[side].as_str().unwrap());
    let implicit =
        pairs.iter().map(|pair| json!({ "chosen": whole(pair, "chosen"), "rejected": whole(pair, "rejected") }));
    let implicit = write_records(&folder.path().join("implicit.jsonl"), implicit);

    let settings = [
        json!({ "objective": "dpo", "data": PREFERENCES, "beta": 0.1 }),
        json!({ "objective": "dpo", "data": implicit, "beta": 0.2, "lora_rank": 4, "model": "tests/fixtures/gemma2" }),
        json!({ "objective": "orpo", "data": PREFERENCES, "beta": 0.3 }),
        json!({ "objective": "kto", "data": rated, "beta": 0.1, "undesirable_weight": 1.5 }),
        json!({ "objective": "kto", "data": rated, "beta": 0.1, "lora_rank": 4 }),
    ];
    let mut cases: Vec<_> = settings
        .iter()
        .enumerate()
        .map(|(at, settings)| train(&folder.path().join(at.to_string()), settings, ""))
        .collect();
    cases[3]["trl"] = json!({ "undesirable_weight": 1.5 });
    assert_same_curves(&cases, &[("reward_margin", "rewards/margins")]);
}

#[test]
fn on_the_same_rollouts_grpo_has_trls_loss_and_gradient() {
    let folder = tempfile::tempdir().unwrap();
    let rewards =
        format!("--reward {REWARDS}:vowels --reward {REWARDS}:sometimes --reward-weights 1,0.5 --max-new-tokens 12");
    let variants = [
        json!({ "beta": 0, "temperature": 1 }),
        json!({ "beta": 0.5, "temperature": 0.7, "model": "tests/fixtures/gemma2" }),
        json!({ "beta": 0.5, "temperature": 1, "lora_rank": 4 }),
    ];
    let mut cases = Vec::new();
    for (at, mut settings) in variants.into_iter().enumerate() {
        let common = json!({ "objective": "grpo", "data": "samples/sums.jsonl", "group_size": 4, "optimizer": "sgd", "lr": 0.05 });
        settings.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
        cases.push(train(&folder.path().join(at.to_string()), &settings, &rewards));
    }
    assert_same_curves(&cases, &[("reward", "reward")]);

    // Under SGD, the weights have moved by the sum of the gradients.
    let open = |path: &Path| WeightFiles::open([path.join("model.safetensors")]).unwrap();
    let start = open(Path::new("tests/fixtures/mistral"));
    let [ours, theirs] = ["0/ours", "0/theirs"].map(|side| open(&folder.path().join(side)));
    for name in start.names() {
        let change = |files: &WeightFiles| files.get(name)?.sub(&start.get(name)?)?.to_vec::<f32>();
        assert!(distance(&change(&ours).unwrap(), &change(&theirs).unwrap()) < 1e-3, "{name}");
    }
}

#[test]
fn distillation_equals_plain_pytorch() {
    let folder = tempfile::tempdir().unwrap();
    let variants = [("mistral", "gemma2", 1.0, 1.0), ("gemma2", "llama3", 2.0, 0.7), ("mistral", "qwen2", 1.0, 0.5)];
    let mut cases = Vec::new();
    for (at, (student, teacher, temperature, kd_ratio)) in variants.into_iter().enumerate() {
        let settings = json!({
            "objective": "distill",
            "data": "samples/chat.jsonl",
            "model": format!("tests/fixtures/{student}"),
            "teacher": format!("tests/fixtures/{teacher}"),
            "temperature": temperature,
            "kd_ratio": kd_ratio,
        });
        cases.push(train(&folder.path().join(at.to_string()), &settings, ""));
    }
    assert_same_curves(&cases, &[]);
}
