//! Whole runs.

use super::*;

#[test]
fn a_run_explains_itself_learns_and_leaves_its_metrics() {
    let scratch = Scratch::new();
    let outcome = scratch
        .finetune(&format!("{TRANSLATE} --batch-size 20 --epochs 4 --lr 0.01 --output out"))
        .ends(0, &["Device: cpu", "Precision: fp32 (", "Data: 48 records", "step 12/12  loss ", "tokens/s", "left"]);
    assert!(!outcome.stderr.contains(['\r', '\x1b']), "a pipe got terminal codes");
    assert!(outcome.stdout.starts_with("Saved to out after 12 steps"), "{}", outcome.stdout);

    assert_eq!(scratch.metric("out", "step"), (1..=12).map(f64::from).collect::<Vec<_>>());
    assert_eq!(scratch.metric("out", "examples"), [20.0, 20.0, 8.0].repeat(4));
    let all_tokens = scratch.finetune(&format!("{TRANSLATE} --dry-run --json")).json()["tokens"].as_f64();
    assert_eq!(Some(scratch.metric("out", "tokens")[..3].iter().sum()), all_tokens);
    assert!(scratch.metric("out", "peak_memory").iter().all(|bytes| *bytes > 1e7));
    let losses = scratch.metric("out", "loss");
    assert!(losses[11] < losses[0] - 0.3, "{losses:?}");
    let files: Vec<_> = scratch.files("out").into_keys().collect();
    let expected = ".hasten-record.json README.md config.json generation_config.json hasten.json metrics.jsonl model.safetensors report.html \
         tokenizer.json tokenizer_config.json";
    assert_eq!(files.join(" "), expected);
}

#[test]
fn splitting_and_recomputing_change_no_loss_and_no_gradient_norm() {
    // Not T5 itself: rounding can carry a ReLU's input across zero, where the gradient jumps.
    for job in [&format!("{TRANSLATE} model=flan-t5"), CHAT, &format!("{CHAT} --lora-rank 2")] {
        let scratch = Scratch::new();
        let run = |extra: &str| {
            let common = "--batch-size 8 --max-steps 5 --optimizer sgd --lr 0.1 --dropout 0 --output out --overwrite";
            scratch.finetune(&format!("{job} {common} {extra}")).ends(0, &[]);
            [scratch.metric("out", "loss"), scratch.metric("out", "grad_norm")].concat()
        };
        let whole = run("--micro-batch-size 8");
        for split in ["--micro-batch-size 1", "--micro-batch-size 3", "--activation-checkpointing"] {
            assert_close(&run(split), &whole, 1e-5);
        }
    }
}

#[test]
fn a_seed_repeats_a_run_to_the_bit() {
    let scratch = Scratch::new();
    let weights = |seed: u32| {
        scratch.finetune(&format!("{TRANSLATE} --seed {seed} --output out --overwrite")).ends(0, &[]);
        scratch.files("out").remove("model.safetensors").unwrap()
    };
    let first = weights(1);
    assert!(first == weights(1) && first != weights(2));
}

#[test]
fn an_adapter_is_continued_from_where_it_ended() {
    let scratch = Scratch::new();
    let run = |arguments: &str| {
        let common = "--data chat.jsonl --no-shuffle --batch-size 16 --lr 0.01 --lr-schedule constant";
        scratch.finetune(&format!("{common} {arguments}")).ends(0, &["with LoRA"]);
    };
    run("--model smollm2 --lora-rank 2 --lora-targets q_proj,down_proj --max-steps 3 --output three");
    run("--model smollm2 --lora-rank 2 --lora-targets q_proj,down_proj --max-steps 2 --output two");
    run("--model two --max-steps 1 --output third");
    assert_close(&scratch.metric("third", "loss"), &scratch.metric("three", "loss")[2..], 1e-6);
    assert_eq!(scratch.files("third")["adapter_config.json"], scratch.files("two")["adapter_config.json"]);
}

#[test]
fn a_run_that_diverges_names_its_step_and_saves_no_model() {
    let scratch = Scratch::new();
    let diverging = format!("{CHAT} --optimizer sgd --max-grad-norm 0 --output out");
    scratch.finetune(&format!("{diverging} --lr 1e30 --max-steps 5")).ends(1, &["not finite", "at step 2"]);
    assert_eq!(scratch.metric("out", "step"), [1.0]);
    // No later loss would show the harm of a last update.
    scratch.finetune(&format!("{diverging} --lr 1e300 --max-steps 1")).ends(1, &["weights is not finite", "step 1"]);
    assert_eq!(scratch.files("out").into_keys().collect::<Vec<_>>(), ["metrics.jsonl", "metrics.previous.jsonl"]);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn every_recipe_runs_on_a_tiny_checkpoint_of_its_family() {
    let families = "flan-t5 t5 llama2 llama3 mistral qwen2 qwen3 smollm2 nllb gpt2 bert gemma gemma2 gemma3 gemma4 phi3 \
        granite granite4 smollm3 olmo3 ministral mistral3 mixtral qwen3-moe gpt-oss qwen3.5 qwen3.5-moe lfm2 modernbert";
    let families: Vec<&str> = families.split_whitespace().collect();
    let mut covered = std::collections::BTreeSet::new();
    for entry in std::fs::read_dir(project("recipes")).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let family =
            *families.iter().filter(|family| name.starts_with(**family)).max_by_key(|family| family.len()).unwrap();
        let data = match family {
            "t5" | "nllb" => "fr-en.jsonl",
            "bert" | "modernbert" => "intents.csv",
            _ if ["-dpo-", "-orpo-", "-kto-"].iter().any(|objective| name.contains(objective)) => "preferences.jsonl",
            _ if name.contains("-grpo-") => "sums.jsonl",
            _ if name.contains("-teacher-") => "chat.jsonl teacher=gpt2",
            _ => "chat.jsonl",
        };
        let scratch = Scratch::new();
        let mut command = scratch.command(&format!("model={family} data={data} max_steps=2 output=out"));
        if name.contains("-8-") {
            command.arg("num_processes=2").args(name.contains("gaudi").then_some("simulate=true"));
        }
        let smaller_mesh = match name.trim_end_matches(".yaml") {
            "llama3.3-70b-full-64-gpus" => "num_processes=8 num_machines=1 pipeline_parallel=2 tensor_parallel=2",
            "llama3.3-70b-full-64-gaudi" => "num_processes=4 num_machines=1 shard_group_size=2",
            "llama3.1-8b-full-128k-tokens" => "num_processes=2 context_parallel=2",
            _ => "",
        };
        if !smaller_mesh.is_empty() {
            command.arg("device=cpu").args(smaller_mesh.split(' '));
        }
        Outcome::of(command.arg("--config").arg(entry.path())).ends(0, &["step 2/2"]);
        assert_eq!(scratch.path("out/adapter_model.safetensors").exists(), name.contains("lora"), "{name}");
        covered.insert(family);
    }
    assert_eq!(covered.len(), families.len());
}
