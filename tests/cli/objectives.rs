//! What holds for every objective: one curve on any split, exact resumes, and each device and precision.

use super::*;

const COMMON: &str = "--batch-size 5 --lr 0.003 --max-steps 6";
const PREFERENCES: &str = "--model smollm2 --data preferences.jsonl";
const SUMS: &str = "--model smollm2 --data sums.jsonl --group-size 3 --max-new-tokens 8 --reward pattern:[ae]";

fn job(objective: &str) -> String {
    let flags = match objective {
        "grpo" => SUMS,
        "grpo with KL" => &format!("{SUMS} --beta 0.2"),
        "distill" => &format!("{CHAT} --teacher gemma2 --kd-ratio 0.8"),
        _ => &format!("{PREFERENCES} --objective {objective}"),
    };
    format!("{flags} {COMMON}")
}

/// GRPO's loss is a sum that nearly cancels.
#[track_caller]
fn assert_same_curve(ours: &[f64], expected: &[f64], tolerance: f64, what: &str) {
    let is_close = |(ours, expected): (&f64, &f64)| (ours - expected).abs() <= tolerance * expected.abs().max(0.1);
    assert!(
        ours.len() == expected.len() && ours.iter().zip(expected).all(is_close),
        "{what}: {ours:?} is not {expected:?}"
    );
}

/// The last batch of an epoch is one example, so two of three ranks have none.
fn is_the_same_on_any_split_and_resumes_to_the_bit(objective: &str, method: &str) {
    let scratch = Scratch::new();
    let job = format!("{} {method}", job(objective));
    scratch.finetune(&format!("{job} --output alone")).ends(0, &[]);
    let expected = scratch.curve("alone");
    assert!(expected[6..].iter().all(|grad_norm| *grad_norm > 0.0), "{expected:?}");

    let sharded = format!("{job} --num-processes 3 --shard full --micro-batch-size 1 --output sharded --save-every 2");
    scratch.finetune(&sharded).ends(0, &[]);
    let unbroken = (scratch.curve("sharded"), scratch.weights("sharded"));
    assert_same_curve(&unbroken.0, &expected, 1e-4, objective);

    std::fs::remove_dir_all(scratch.path("sharded/checkpoints/step-6")).unwrap();
    let resumed = scratch.finetune(&format!("{sharded} --resume")).ends(0, &["Resuming after step 4"]);
    assert!(!resumed.stderr.contains("computing its log-probabilities"), "{}", resumed.stderr);
    assert!((scratch.curve("sharded"), scratch.weights("sharded")) == unbroken, "the resumed run differs");
}

macro_rules! splits {
    ($($(#[$attribute:meta])* $test:ident: $objective:literal, $method:literal;)*) => {
        $(#[test]
        $(#[$attribute])*
        fn $test() {
            is_the_same_on_any_split_and_resumes_to_the_bit($objective, $method);
        })*
    };
}

splits! {
    dpo_in_full: "dpo", "";
    orpo_with_dropout: "orpo", "--lora-rank 2 --lora-dropout 0.2 --dropout 0.1";
    kto_with_lora: "kto", "--lora-rank 2";
    grpo_in_full: "grpo", "";
    distillation_in_full: "distill", "";
    #[ignore = "slow: .ci/long-checks runs it"]
    dpo_with_qlora: "dpo", "--lora-rank 2 --quantize nf4 --activation-checkpointing";
    #[ignore = "slow: .ci/long-checks runs it"]
    dpo_on_an_encoder_decoder: "dpo", "model=t5";
    #[ignore = "slow: .ci/long-checks runs it"]
    orpo_in_full: "orpo", "";
    #[ignore = "slow: .ci/long-checks runs it"]
    kto_in_full: "kto", "";
    #[ignore = "slow: .ci/long-checks runs it"]
    grpo_with_a_frozen_copy: "grpo with KL", "";
    #[ignore = "slow: .ci/long-checks runs it"]
    grpo_with_the_adapter_off: "grpo with KL", "--lora-rank 2 --lora-dropout 0.1";
    #[ignore = "slow: .ci/long-checks runs it"]
    grpo_on_an_encoder_decoder: "grpo", "model=t5";
    #[ignore = "slow: .ci/long-checks runs it"]
    distillation_with_lora: "distill", "--lora-rank 2";
}

const OBJECTIVES: [&str; 5] = ["dpo", "orpo", "kto", "grpo with KL", "distill"];

fn gives_the_cpus_curve(objective: &str, variants: &[&str]) {
    let scratch = Scratch::new();
    let curve = |flags: &str| {
        scratch.finetune(&format!("{} max_steps=3 {flags} --output out --overwrite", job(objective))).ends(0, &[]);
        scratch.curve("out")
    };
    let expected = curve("");
    for flags in variants {
        assert_same_curve(
            &curve(&format!("--precision fp32 {flags}")),
            &expected,
            1e-4,
            &format!("{objective} {flags}"),
        );
    }
}

#[test]
fn a_simulated_device_gives_the_cpus_curve() {
    for (objective, device) in [("dpo", "cuda"), ("grpo with KL", "hpu"), ("distill", "xpu")] {
        gives_the_cpus_curve(objective, &[&format!("--device {device} --simulate")]);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn so_does_each_device_and_each_other_kind_of_split() {
    let devices = ["cuda", "mps", "xpu", "hpu"].map(|device| format!("--device {device} --simulate"));
    let splits = [
        "--num-processes 2 --tensor-parallel 2",
        "--num-processes 2",
        "--num-processes 2 --device cuda --simulate --shard full --offload all",
    ];
    for objective in OBJECTIVES {
        gives_the_cpus_curve(objective, &[&devices.each_ref().map(String::as_str)[..], &splits].concat());
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn each_precision_gives_about_the_first_step_of_fp32() {
    let scratch = Scratch::new();
    for objective in OBJECTIVES {
        let gradient_norms = |flags: &str| {
            scratch.finetune(&format!("{} {flags} --output out --overwrite", job(objective))).ends(0, &[]);
            scratch.metric_or_nan("out", "grad_norm")
        };
        let expected = gradient_norms("")[0];
        for place in ["--device cpu", "--device cuda --simulate"] {
            for precision in ["bf16", "pure-bf16", "fp16", "fp8"] {
                let norms = gradient_norms(&format!("{place} --precision {precision}"));
                // fp16 may skip steps until its loss scale has fallen, and rounding may change GRPO's samples.
                let is_comparable = norms[0].is_finite() && !objective.starts_with("grpo");
                let what = format!("{objective} in {precision} {place}: {norms:?}, and {expected} in fp32");
                assert!(!is_comparable || (norms[0] / expected - 1.0).abs() < 0.25, "{what}");
                assert!(norms[5].is_finite(), "{what}");
            }
        }
    }
}

impl Scratch {
    /// A step that fp16 has skipped has null.
    fn metric_or_nan(&self, folder: &str, key: &str) -> Vec<f64> {
        let lines = std::fs::read_to_string(self.path(folder).join("metrics.jsonl")).unwrap();
        lines
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()[key].as_f64().unwrap_or(f64::NAN))
            .collect()
    }
}

#[test]
fn an_objectives_flags_are_refused_elsewhere_and_a_resume_keeps_its_objective() {
    let scratch = Scratch::new();
    let dry_run = |flags: &str| scratch.finetune(&format!("{flags} --dry-run --json"));
    assert_eq!(dry_run(CHAT).json()["objective"], "sft");
    assert_eq!(dry_run("--model bert --data intents.csv --objective sft").json()["objective"], "sft");
    dry_run(&format!("{CHAT} --beta 0.1")).refused(&["--beta is for --objective", "this run's is sft"]);
    dry_run(&format!("{PREFERENCES} --group-size 4")).refused(&["--group-size is for --objective grpo"]);
    dry_run(&format!("{PREFERENCES} --beta 0")).refused(&["--beta 0"]);
    dry_run(&format!("{PREFERENCES} --objective kto --batch-size 1")).refused(&["--batch-size of 2"]);
    dry_run("--model bert --data preferences.jsonl --objective dpo").refused(&["only --objective is sft"]);
    dry_run(&format!("{CHAT} --objective distill")).refused(&["--teacher"]);
    dry_run("--model smollm2 --data sums.jsonl").refused(&["needs a --reward"]);

    let run = format!("{PREFERENCES} --output out --save-every 1 --resume");
    scratch.finetune(&format!("{run} --max-steps 1")).ends(0, &[]);
    scratch.finetune(&format!("{run} --max-steps 2 --objective orpo")).refused(&["the objective has changed"]);
}

#[test]
fn a_teacher_with_another_vocabulary_is_refused() {
    let scratch = Scratch::new();
    let mut tokenizer: Value = serde_json::from_slice(&scratch.files("mistral")["tokenizer.json"]).unwrap();
    let vocabulary = &mut tokenizer["model"]["vocab"];
    (vocabulary["a"], vocabulary["b"]) = (vocabulary["b"].clone(), vocabulary["a"].clone());
    scratch.edited("mistral", "tokenizer.json", &tokenizer);
    let with_teacher = |name: &str| scratch.finetune(&format!("{CHAT} --teacher {name} --output out"));
    with_teacher("edited").refused(&["different vocabularies", "\"b\" to the teacher", "\"a\" to the student"]);
    with_teacher("t5").refused(&["the teacher's task is seq2seq"]);
    assert!(!scratch.path("out").exists());
}

#[test]
fn a_student_comes_nearer_to_its_teacher_and_has_nothing_to_learn_from_itself() {
    let scratch = Scratch::new();
    let job = format!("{CHAT} --eval-data chat.jsonl --lr 0.01 --max-steps 8 --json");
    let report = scratch.finetune(&format!("{job} --teacher llama3 --output out")).json();
    assert!(report["after"]["kl"].as_f64().unwrap() < 0.8 * report["before"]["kl"].as_f64().unwrap(), "{report}");
    let report = scratch.finetune(&format!("{job} --teacher smollm2 max_steps=1 --output same")).json();
    assert!(report["before"]["kl"].as_f64().unwrap().abs() < 1e-6, "{report}");
}
