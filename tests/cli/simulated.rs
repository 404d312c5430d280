//! Whole runs on simulated devices, and in each precision.

use super::*;

const EXACTLY: &str = "--precision fp32 --dropout 0 --batch-size 6 --lr 0.003";

fn job(model: &str) -> String {
    let data = match model {
        "t5" | "flan-t5" | "bart" | "marian" => "fr-en.jsonl --source fr --target en",
        "nllb" => &format!("fr-en.jsonl --source fr --target en {LANGUAGES}"),
        "bert" | "roberta" | "distilbert" => "intents.csv --regression=false",
        _ => "chat.jsonl",
    };
    format!("--model {model} --data {data}")
}

fn place(device: &str) -> String {
    if device == "cpu" { "--device cpu".to_owned() } else { format!("--device {device} --simulate") }
}

fn trains_saves_and_reloads_as_on_the_cpu(model: &str) {
    for lora in ["", "--lora-rank 2"] {
        let losses = |device| {
            let (scratch, common) = (Scratch::new(), format!("{} {EXACTLY} {}", job(model), place(device)));
            let report = scratch.finetune(&format!("{common} {lora} --max-steps 5 --output trained --json")).json();
            assert_eq!((report["device"].as_str(), report["simulated"] == true), (Some(device), device != "cpu"));
            scratch.finetune(&format!("{common} model=trained --max-steps 1 --output again")).ends(0, &[]);
            let losses = [scratch.metric("trained", "loss"), scratch.metric("again", "loss")].concat();
            assert!(losses[5] < losses[0] - 1e-3, "the same batch is no easier after training: {losses:?}");
            losses
        };
        let expected = losses("cpu");
        for device in ["cuda", "xpu", "hpu"] {
            assert_close(&losses(device), &expected, 1e-5);
        }
    }
}

macro_rules! architectures {
    ($($(#[$attribute:meta])* $test:ident: $fixture:literal,)*) => {
        $(#[test]
        $(#[$attribute])*
        fn $test() {
            trains_saves_and_reloads_as_on_the_cpu($fixture);
        })*
    };
}

architectures! {
    #[ignore = "slow: .ci/long-checks runs it"]
    t5: "t5",
    #[ignore = "slow: .ci/long-checks runs it"]
    flan_t5: "flan-t5",
    #[ignore = "slow: .ci/long-checks runs it"]
    llama2: "llama2",
    #[ignore = "slow: .ci/long-checks runs it"]
    llama3: "llama3",
    #[ignore = "slow: .ci/long-checks runs it"]
    mistral: "mistral",
    #[ignore = "slow: .ci/long-checks runs it"]
    qwen2: "qwen2",
    #[ignore = "slow: .ci/long-checks runs it"]
    qwen3: "qwen3",
    smollm2: "smollm2",
    #[ignore = "slow: .ci/long-checks runs it"]
    bart: "bart",
    #[ignore = "slow: .ci/long-checks runs it"]
    nllb: "nllb",
    #[ignore = "slow: .ci/long-checks runs it"]
    gpt2: "gpt2",
    #[ignore = "slow: .ci/long-checks runs it"]
    bert: "bert",
    #[ignore = "slow: .ci/long-checks runs it"]
    roberta: "roberta",
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn each_precision_tracks_fp32_over_50_steps_on_each_device() {
    for job in [job("flan-t5"), format!("{} --lora-rank 4", job("qwen3"))] {
        let scratch = Scratch::new();
        let losses = |device: &str, precision: &str| {
            let options = format!("--max-steps 50 --max-length 80 precision={precision} --output out --overwrite");
            scratch
                .finetune(&format!("{job} {EXACTLY} {} {options}", place(device)))
                .ends(0, &[&format!("Precision: {precision}")]);
            scratch.metric("out", "loss")
        };
        let expected = losses("cpu", "fp32");
        assert!(expected[49] < 0.95 * expected[0], "a run that learns nothing is easy to track: {expected:?}");
        for (precision, tolerance) in [("bf16", 0.01), ("fp16", 0.005), ("pure-bf16", 0.015), ("fp8", 0.05)] {
            for device in ["cpu", "xpu", "hpu"] {
                let found = losses(device, precision);
                assert_ne!(found, expected);
                assert_close(&found, &expected, tolerance);
            }
        }
    }
}

#[test]
fn auto_takes_the_precision_that_the_card_has_and_a_run_says_that_it_is_simulated() {
    for (device, precision) in [("xpu", "bf16"), ("hpu", "bf16"), ("mps", "bf16"), ("cuda --simulate-card t4", "fp16")]
    {
        let outcome = Scratch::new().finetune(&format!("{CHAT} --max-steps 1 --output out --json {}", place(device)));
        assert_eq!(outcome.ends(0, &["is simulated", "natively"]).json()["precision"], precision);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn pure_bf16_saves_bf16_and_the_optimizer_in_backward_changes_no_weight_of_it() {
    let scratch = Scratch::new();
    let common = format!(
        "{} {EXACTLY} precision=pure-bf16 --max-grad-norm 0 --activation-checkpointing {}",
        job("llama2"),
        place("xpu")
    );
    scratch.finetune(&format!("{common} --output plain")).ends(0, &[]);
    scratch.finetune(&format!("{common} --output early --optimizer-in-backward")).ends(0, &[]);
    let (plain, early) = (scratch.files("plain"), scratch.files("early"));
    assert!(plain["model.safetensors"] == early["model.safetensors"]);
    assert!(String::from_utf8_lossy(&early["config.json"]).contains("bfloat16"));
    assert!(String::from_utf8_lossy(&early["model.safetensors"]).contains("BF16"));
}

#[test]
fn a_run_that_diverges_in_fp16_logs_the_skips_and_saves_no_model() {
    let scratch = Scratch::new();
    // The one update carries the weights beyond fp16.
    let job = format!("{CHAT} --optimizer sgd --max-grad-norm 0 --lr 1e9 --lr-schedule constant --warmup-steps 0");
    scratch
        .finetune(&format!("{job} --precision fp16 --max-steps 30 --output out"))
        .ends(1, &["Step 2 overflowed", "use bf16"]);
    assert_eq!(scratch.metric("out", "loss_scale")[..4], [128.0, 128.0, 64.0, 32.0]);
    assert_eq!(scratch.files("out").into_keys().collect::<Vec<_>>(), ["metrics.jsonl"]);
    scratch.finetune(&format!("{job} --precision fp16 --max-steps 3 --output short")).ends(1, &["in 2 steps in a row"]);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_run_that_must_retry_has_the_losses_of_one_that_need_not() {
    for device in ["xpu", "hpu"] {
        let scratch = Scratch::new();
        let run = |options: &str| {
            let common = format!("{} {EXACTLY} batch_size=16 --epochs 2 --output out --overwrite", job("flan-t5"));
            scratch.finetune(&format!("{common} {} {options}", place(device)))
        };
        let outcome = || [scratch.metric("out", "loss"), scratch.metric("out", "grad_norm")].concat();
        assert!(!run("").ends(0, &[]).stderr.contains("retrying"));
        let (expected, peak) = (outcome(), scratch.metric("out", "simulated/peak_memory")[5]);

        let tight = format!("--simulate-memory {}", peak / 3.0);
        run(&format!("{tight} --micro-batch-size 16")).ends(0, &["Out of memory in step", "retrying"]);
        assert_close(&outcome(), &expected, 1e-5);
        assert!(!run(&tight).ends(0, &[]).stderr.contains("retrying"), "micro-batches were not sized to fit");
        assert_close(&outcome(), &expected, 1e-5);
        assert!(scratch.metric("out", "micro_batches").iter().all(|parts| *parts > 1.0));

        run("--simulate-memory 400kB").refused(&[
            "One example alone does not fit",
            "--max-length",
            "--activation-checkpointing",
        ]);
        run("--simulate-memory 100kB").refused(&["optimizer state need", "--lora-rank", "pure-bf16"]);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn where_uploads_are_queued_a_step_waits_for_nothing_but_its_metrics() {
    let rows = (0..12).map(|row| serde_json::json!({ "prompt": "mot ".repeat(1 + 3 * row), "completion": "a b" }));
    let scratch = Scratch::new();
    scratch.write("ragged.jsonl", rows.map(|row| row.to_string()).collect::<Vec<_>>().join("\n"));
    for (device, job) in
        [("cuda", "t5 --precision fp16"), ("cuda", "mistral --lora-rank 2"), ("xpu", "bart"), ("mps", "t5")]
    {
        let options = "--data ragged.jsonl --batch-size 4 --micro-batch-size 2 --output out --overwrite";
        scratch.finetune(&format!("--model {job} {options} {}", place(device))).ends(0, &[]);
        let last_step = |name| scratch.metric("out", name).windows(2).last().map(|pair| (pair[1] - pair[0]) as u32);
        assert_eq!(last_step("simulated/waits"), Some(1), "{job}");
        assert_eq!(last_step("simulated/blocking_uploads") == Some(0), device != "mps", "{job}");
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_device_that_compiles_sees_few_shapes_in_an_epoch_and_a_step_waits_for_the_device_once() {
    let text = |row: usize, factor: usize| "mot ".repeat(1 + row * factor % 31);
    let rows: Vec<_> = (0..480)
        .map(|row| serde_json::json!({ "prompt": text(row, 7), "completion": text(row, 11) }).to_string())
        .collect();
    for (model, devices) in [("t5", &["hpu"][..]), ("smollm2", &["hpu", "xpu", "mps"])] {
        let shapes = |device| {
            let scratch = Scratch::new();
            let job =
                format!("--model {model} --data ragged.jsonl --batch-size 8 --epochs 1 --output out {}", place(device));
            scratch.write("ragged.jsonl", rows.join("\n")).finetune(&job).ends(0, &[]);
            assert!(scratch.metric("out", "simulated/waits").windows(2).all(|pair| (pair[1] - pair[0]) as u32 == 1));
            scratch.metric("out", "simulated/shapes")
        };
        // This card pads nothing. Its own kernels are no operators, so it counts fewer than the others would unpadded.
        let exact = shapes("cuda");
        for device in devices {
            let rounded = shapes(device);
            let [few, many] = [&rounded, &exact].map(|shapes| shapes[59] - shapes[0]);
            assert!(few < 800.0 && few * 3.0 < many, "{model} on {device}: {few} against {many}");
            assert!(rounded[59] < 1.15 * rounded[29], "the second half of the epoch still compiles: {rounded:?}");
        }
    }
}
