//! Models that are larger than their device: device maps, quantised weights and `estimate-memory`.

use std::collections::BTreeSet;

use super::*;

const GENERATE: &str =
    "generate --model deep --prompt hello --max-new-tokens 6 --min-new-tokens 6 --precision fp32 --json";

fn places(report: &Value) -> BTreeSet<String> {
    report["device_map"].as_object().unwrap().values().map(ToString::to_string).collect()
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn two_cards_the_host_and_disk_give_the_same_results_within_their_caps() {
    let scratch = Scratch::new();
    scratch.deep(60).write("rows.jsonl", "{\"text\": \"a few words\"}\n{\"text\": \"more\"}\n");
    let cards = "--device xpu --simulate-memory 400kB";
    scratch.run(&format!("{GENERATE} {cards}")).refused(&["--device-map auto"]);
    let jobs = [
        (GENERATE, "token_ids", "0=400kB,1=150kB"),
        ("evaluate --model deep --data rows.jsonl --precision fp32 --json", "loss", "0=150kB,1=150kB"),
    ];
    for (job, key, budgets) in jobs {
        let outcome = scratch.run(&format!("{job} {cards} --max-memory {budgets},cpu=60kB"));
        let spread = outcome.ends(0, &["Device map:", "device 1 (150.0 kB): ", "disk: "]).json();
        assert_eq!(places(&spread).len(), 4, "{spread}");
        let whole = scratch.run(job).json();
        assert!(
            spread[key] == whole[key]
                || spread[key]
                    .as_f64()
                    .zip(whole[key].as_f64())
                    .is_some_and(|(ours, whole)| (ours - whole).abs() < 1e-5)
        );
        // Older releases of PyTorch keep no figures, and there only the simulator's cap holds.
        for (card, budget) in budgets.split(',').filter_map(|entry| entry.split_once('=')) {
            assert!(spread["peak_memory"][card].as_u64() <= hasten::internal::parse_bytes(budget).ok(), "{spread}");
        }
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_map_may_be_given_and_one_that_cannot_work_is_refused() {
    let scratch = Scratch::new();
    scratch.deep(4).write("map.json", r#"{"": "disk", "model.layers.1": "cpu"}"#);
    let tokens = scratch.run(GENERATE).json()["token_ids"].clone();
    for map in
        ["map.json", "=disk,lm_head=cpu", "balanced_low_0 --device cuda --simulate", "auto --device hpu --simulate"]
    {
        assert_eq!(scratch.run(&format!("{GENERATE} --device-map {map}")).json()["token_ids"], tokens, "{map}");
    }
    let refused = |options: &str, words: &[&str]| scratch.run(&format!("{GENERATE} {options}")).refused(words);
    refused("--max-memory cpu=30kB", &["does not fit: cpu needs", "more than its 30.0 kB"]);
    refused("--max-memory cpu=70kB,disk=0", &["disk needs"]);
    refused("--max-memory 0=1GB", &["on the CPU"]);
    refused("--device hpu --simulate --device-map =0,lm_head=1", &["only device 0"]);
    refused("--device hpu --simulate --max-memory 0=1GB,1=1GB", &["only device 0"]);
    refused("--device-map =cpu,model.layers.0.mlp=disk", &["must stay together"]);
    let tied = "generate --model smollm2 --prompt a --device-map model=cpu,lm_head=disk";
    scratch.run(tied).refused(&["must stay together"]);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn an_adapter_trains_alike_over_a_base_that_is_offloaded() {
    let scratch = Scratch::new();
    let job = format!("{CHAT} --lora-rank 2 --lr 0.01 --batch-size 4 --max-steps 4 --precision fp32 --overwrite");
    scratch.finetune(&format!("{job} --output whole")).ends(0, &[]);
    for map in ["=disk", "=disk --activation-checkpointing", "=cpu,model.layers.0=disk --device xpu --simulate"] {
        scratch.finetune(&format!("{job} --output spread --device-map {map}")).ends(0, &["Device map:"]);
        assert_close(&scratch.curve("spread"), &scratch.curve("whole"), 1e-5);
    }
    scratch
        .deep(200)
        .finetune(&format!(
            "{job} model=deep max_length=80 max_steps=1 --activation-checkpointing --output spread --lora-targets q_proj max_memory=cpu=2MB"
        ))
        .ends(0, &["disk: "]);
    scratch.finetune(&format!("{CHAT} --max-memory cpu=1GB --output out")).refused(&["--lora-rank"]);
    scratch.finetune(&format!("{job} --device xpu --simulate --device-map =1 --output out")).refused(&["--shard full"]);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn quantised_weights_are_near_the_model_s_own_and_the_same_everywhere() {
    let scratch = Scratch::new();
    for job in [CHAT, "--model gpt2 --data chat.jsonl"] {
        let loss = |options: &str| {
            scratch.run(&format!("evaluate {job} --precision fp32 --json {options}")).json()["loss"].as_f64().unwrap()
        };
        let [own, int8, nf4] = ["", "--quantize int8", "--quantize nf4"].map(loss);
        assert!(
            0.0 < (int8 - own).abs() && (int8 - own).abs() < 0.002 * own && (nf4 - own).abs() < 0.03 * own,
            "{own} {int8} {nf4}"
        );
        let elsewhere = [
            "--quantize nf4 --device-map =disk",
            "--quantize nf4 --device hpu --simulate",
            "--quantize int8 --device xpu --simulate",
        ];
        assert_close(&elsewhere.map(loss), &[nf4, nf4, int8], 1e-5);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn an_adapter_trains_over_quantised_weights_on_any_topology() {
    let scratch = Scratch::new();
    let job = format!("{CHAT} --lora-rank 2 --lr 0.02 --batch-size 16 --max-steps 6 --save-every 6");
    scratch.finetune(&format!("{job} --quantize nf4 --output one")).ends(0, &[]);
    let losses = scratch.metric("one", "loss");
    let before = scratch.run(&format!("evaluate {CHAT} --quantize nf4 --json")).json()["loss"].as_f64().unwrap();
    assert!((losses[0] - before).abs() < 1e-5 && losses[5] < losses[0] - 0.1, "{before}, {losses:?}");
    scratch.finetune(&format!("{job} --quantize nf4 --num-processes 2 --shard full --output two")).ends(0, &[]);
    assert_close(&scratch.metric("two", "loss"), &losses, 1e-4);
    scratch
        .finetune(&format!("{job} --quantize nf4 --device xpu --simulate --precision bf16 --output card"))
        .ends(0, &[]);
    assert_close(&scratch.metric("card", "loss"), &losses, 0.02);

    scratch.finetune(&format!("{job} max_steps=8 --output one --resume")).refused(&["quantization has changed"]);
    scratch.finetune(&format!("{CHAT} --quantize int8 --output out")).refused(&["--lora-rank"]);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn an_estimate_needs_only_a_config_and_counts_every_parameter() {
    let scratch = Scratch::new();
    for model in ["t5", "flan-t5", "llama2", "qwen3", "bart", "gpt2", "bert"] {
        std::fs::create_dir_all(scratch.path("bare")).unwrap();
        scratch.write("bare/config.json", &scratch.files(model)["config.json"]);
        let report = scratch.run("estimate-memory bare --json").json();
        // BART's file also has a buffer.
        assert_eq!(
            report["parameters"],
            scratch.weights(model).len() - if model == "bart" { 128 } else { 0 },
            "{model}"
        );
    }
    let llama_3_8b = r#"{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16"}"#;
    let report = scratch
        .write("bare/config.json", llama_3_8b)
        .run("estimate-memory bare --activation-checkpointing --json")
        .json();
    let gigabytes = |path: &str| report.pointer(&format!("/dtypes/{path}")).unwrap().as_f64().unwrap() / 1e9;
    assert_eq!(report["parameters"], 8_030_261_248_u64);
    assert_close(
        &["0/weights", "1/weights", "4/weights", "1/largest_layer", "0/full"].map(gigabytes),
        &[32.12, 16.06, 6.03, 1.05, 129.4],
        0.01,
    );
    assert!(
        (0..3).all(|level| gigabytes(&format!("1/per_rank/{level}/full"))
            > gigabytes(&format!("1/per_rank/{}/full", level + 1)))
    );
    assert!(scratch.run("estimate-memory bare").ends(0, &[]).stdout.contains("Largest layer"));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_plan_for_training_has_room_for_scoring_and_a_dry_run_shows_it() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", "{\"fr\": \"a\", \"en\": \"b\"}\n".repeat(16));
    let job = "--model t5 --data rows.jsonl --source fr --target en --lora-rank 2 --eval-data rows.jsonl --min-new-tokens 64 \
        --max-new-tokens 64 --device xpu --simulate-memory 900kB --precision fp32 --max-memory 0=900kB";
    scratch
        .finetune(&format!("{job} --batch-size 16 --epochs 1 --output out"))
        .ends(0, &["Device map:", "Held out, after step 1"]);
    scratch.finetune(&format!("{job} --dry-run")).ends(0, &["device 0 (900.0 kB): "]);
    scratch.finetune(&format!("{job} --dry-run --device-map nonsense=cpu")).refused(&["`nonsense`"]);
}
