//! Which kernels a run takes, what it says of them, and what happens when one fails.

use super::*;

const FLASH: &str = "Attention: variable-length flash attention, one call for each layer";
const FUSED: &str = "PyTorch's fused attention on buckets of similar lengths";
const MATH: &str = "ordinary operators on buckets of similar lengths, which keep the scores";

#[test]
fn a_run_says_which_attention_it_uses_and_why() {
    let scratch = Scratch::new();
    let llama = "--model llama3 --data chat.jsonl";
    let t5_on_h100 = [
        &format!(
            "in the encoder and the decoder, {MATH} (flash attention takes no position bias; PyTorch has no fused"
        )[..],
        "Attention: in cross-attention, variable-length flash attention",
        "It draws its own dropout masks, which change with the split",
    ];
    for (job, device, words) in [
        (llama, "cpu", &["Attention: hasten's CPU kernel"][..]),
        (llama, "cuda --simulate", &[FLASH]),
        (llama, "cuda --simulate --precision fp32", &[FUSED, "(flash attention takes 16-bit types only)"]),
        (llama, "cuda --simulate-card t4", &[FUSED]),
        (llama, "xpu --simulate-card b580", &[FUSED, "(this device has no variable-length flash attention)"]),
        (llama, "xpu --simulate", &[MATH, "PyTorch has no fused kernel here that can train this attention"]),
        (llama, "mps --simulate", &[MATH]),
        (llama, "hpu --simulate", &[MATH]),
        // A window is a mask there, which flash does not take.
        ("--model mistral --data chat.jsonl", "xpu --simulate-card b580", &[MATH]),
        // The memory-efficient kernel takes no heads of 6 numbers.
        (TRANSLATE, "cuda --simulate", &t5_on_h100),
    ] {
        scratch.finetune(&format!("{job} --device {device} --dry-run")).ends(0, words);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_kernel_that_fails_its_trial_gives_way_with_a_notice_and_one_switch_turns_all_off() {
    let scratch = Scratch::new();
    let run = |variable: (&str, &str)| {
        let job = "finetune --model llama3 --data chat.jsonl --device cuda --simulate --batch-size 6 --lr 0.003";
        let mut command = hasten();
        command.current_dir(scratch.path("")).args(job.split(' ')).args(["--output", "out", "--overwrite"]);
        Outcome::of(command.env(variable.0, variable.1))
    };
    let last_calls =
        || scratch.metric("out", "simulated/calls").windows(2).last().map(|pair| pair[1] - pair[0]).unwrap();
    assert!(!run(("HASTEN_FAST_KERNELS", "1")).ends(0, &[FLASH]).stderr.contains("failed its trial"));
    let (expected, fast_calls) = (scratch.metric("out", "loss"), last_calls());

    run(("HASTEN_FAST_KERNELS", "0"))
        .ends(0, &[FUSED, "(HASTEN_FAST_KERNELS is 0)", "Optimizer: in ordinary operators"]);
    assert_close(&scratch.metric("out", "loss"), &expected, 2e-3);
    assert!(last_calls() > 1.5 * fast_calls, "{} calls against {fast_calls}", last_calls());

    for (operator, form) in [
        ("aten::_flash_attention_forward", "variable-length attention in bfloat16"),
        ("aten::_foreach_norm.Scalar", "foreach norm in float32"),
        ("cross_entropy", "cross-entropy in bfloat16"),
    ] {
        let notice = format!("Notice: the kernel for {form} failed its trial on cuda:0, so a slower form runs");
        let stderr = run(("HASTEN_SIMULATE_BROKEN", operator)).ends(0, &[&notice]).stderr;
        assert_eq!(stderr.matches("Notice: the kernel").count(), 1, "{stderr}");
        assert_close(&scratch.metric("out", "loss"), &expected, 2e-3);
    }
    run(("HASTEN_FAST_KERNELS", "some")).refused(&["HASTEN_FAST_KERNELS=some", "1 or 0"]);
}

#[test]
fn the_estimate_counts_the_scores_only_where_attention_keeps_them() {
    let scratch = Scratch::new();
    let row = serde_json::json!({ "prompt": "mot ".repeat(40), "completion": "a b ".repeat(20) });
    scratch.write("long.jsonl", format!("{row}\n").repeat(4));
    let estimate_and_peak = |device: &str| {
        let job = format!("--model llama3 --data long.jsonl --batch-size 4 --device {device} --json");
        let estimate = scratch.finetune(&format!("{job} --dry-run")).json()["memory"].as_f64().unwrap();
        scratch.finetune(&format!("{job} --max-steps 2 --output out --overwrite")).ends(0, &[]);
        [estimate, scratch.metric("out", "simulated/peak_memory")[1]]
    };
    let [flash, math] = ["cuda --simulate", "xpu --simulate"].map(estimate_and_peak);
    assert!(math[0] > 2.0 * flash[0] && math[1] > 2.0 * flash[1], "{flash:?} {math:?}");
    for [estimate, peak] in [flash, math] {
        assert!((0.5..2.0).contains(&(estimate / peak)), "{estimate} for a peak of {peak}");
    }
}

#[test]
fn the_estimate_counts_what_dropout_and_dora_keep() {
    let scratch = Scratch::new();
    let estimate_and_peak = |flags: &str| {
        let job = format!("--model llama3 --data chat.jsonl --batch-size 16 --lora-rank 2 {flags} --json");
        let job = format!("{job} --device cuda --simulate");
        let estimate = scratch.finetune(&format!("{job} --dry-run")).json()["memory"].as_f64().unwrap();
        scratch.finetune(&format!("{job} --max-steps 1 --output out --overwrite")).ends(0, &[]);
        [estimate, scratch.metric("out", "simulated/peak_memory")[0]]
    };
    let [plain_estimate, plain_peak] = estimate_and_peak("");
    for flags in ["--lora-dropout 0.1", "--lora-dora", "--lora-dropout 0.1 --lora-dora"] {
        let [estimate, peak] = estimate_and_peak(flags);
        let share = (estimate - plain_estimate) / (peak - plain_peak);
        assert!((0.8..2.5).contains(&share), "{flags}: the estimate grew by {share} times as much as the peak");
    }
}

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn our_matmul_multiplies_in_bf16() -> bool {
    let flags = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    flags.contains("avx512_bf16") && !flags.contains("amx_bf16")
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn frozen_weights_are_packed_once_where_that_pays_and_no_loss_changes() {
    let scratch = Scratch::new();
    let job = format!("{CHAT} --device cpu --precision bf16 --lora-rank 4 --max-steps 3 --batch-size 2");
    let asking = |flags: &str| scratch.command(&format!("{job} --prepack-weights true {flags} --dry-run"));
    Outcome::of(&mut asking("--quantize nf4")).refused(&["--prepack-weights cannot be true", "are quantised"]);
    Outcome::of(asking("").env("ONEDNN_MAX_CPU_ISA", "AVX512_CORE")).refused(&["cannot be true", "this processor"]);
    scratch.finetune(&format!("{job} --prepack-weights often --dry-run")).refused(&["auto, true or false"]);
    if !our_matmul_multiplies_in_bf16() {
        Outcome::of(&mut asking("")).refused(&["cannot be true", "this processor"]);
        return;
    }
    let packed_once = ["Frozen weights: packed once", "Attention: hasten's CPU kernel"];
    scratch.finetune(&format!("{job} --output once")).ends(0, &packed_once);
    scratch.finetune(&format!("{job} --prepack-weights false --output each")).ends(0, &["for each matmul (as asked)"]);
    assert_eq!(scratch.metric("once", "loss"), scratch.metric("each", "loss"));
    assert_eq!(scratch.metric("once", "grad_norm"), scratch.metric("each", "grad_norm"));

    let estimate = |flags: &str, words| {
        let outcome = scratch.finetune(&format!("{job} --batch-size 64 {flags} --dry-run --json"));
        outcome.ends(0, &[words]).json()["memory"].as_u64().unwrap()
    };
    assert!(estimate("--prepack-weights true", "packed once") > estimate("", "for each matmul (that costs little"));
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn the_plan_recommends_bf16_only_where_our_matmul_multiplies_in_it() {
    let is_faster = our_matmul_multiplies_in_bf16();
    let scratch = Scratch::new();
    for (ceiling, is_recommended) in [("ALL", is_faster), ("AVX512_CORE", false)] {
        let mut command = scratch.command(&format!("{CHAT} --device cpu --max-steps 1 --output {ceiling}"));
        let outcome = Outcome::of(command.env("ONEDNN_MAX_CPU_ISA", ceiling)).ends(0, &["Precision: fp32 ("]);
        assert_eq!(outcome.stderr.contains("bf16 is faster"), is_recommended, "{}", outcome.stderr);
    }
}
