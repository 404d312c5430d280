//! Models that are stored quantised, from training to a plain model.

use super::*;

const JOB: &str = "--data chat.jsonl --optimizer sgd --lr 0.1 --max-steps 2 --batch-size 2";

fn scratch_with(checkpoint: &str) -> Scratch {
    let scratch = Scratch::new();
    std::os::unix::fs::symlink(project("tests/quantized").join(checkpoint), scratch.path("stored")).unwrap();
    scratch
}

#[test]
fn an_adapter_over_stored_nf4_merges_into_a_plain_model_with_its_loss() {
    let scratch = scratch_with("nf4-double");
    let job = format!("{JOB} --model stored --lora-rank 2 --quantize nf4 --output adapter");
    scratch.finetune(&job).ends(0, &["stored in bitsandbytes' NF4, and stay in 4 bits"]);
    scratch.run("merge-weights adapter merged").ends(0, &[]);
    assert!(!scratch.read("merged/config.json").contains("quantization_config"));

    let first_loss = |model: &str| {
        scratch.finetune(&format!("{JOB} --model {model} --output again --overwrite")).ends(0, &[]);
        scratch.metric("again", "loss")[0]
    };
    assert_close(&[first_loss("merged")], &[first_loss("adapter")], 1e-5);
}

#[test]
fn a_dry_run_says_what_becomes_of_the_weights() {
    let scratch = scratch_with("nf4-narrow");
    for (options, outcome) in [
        ("", "dequantised to be trained. The saved model is not quantised"),
        ("--lora-rank 2", "stay in 4 bits"),
        ("--lora-rank 2 --quantize none", "dequantised as they load"),
        ("--lora-rank 2 --quantize int8", "rounded again to int8"),
    ] {
        scratch.finetune(&format!("{JOB} --model stored --dry-run {options}")).ends(0, &[outcome]);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn stored_nf4_gives_one_curve_wherever_it_is_kept() {
    let scratch = scratch_with("nf4-double");
    let curve = |options: &str| {
        scratch
            .finetune(&format!("{JOB} --model stored --lora-rank 2 --output out --overwrite {options}"))
            .ends(0, &[]);
        scratch.curve("out")
    };
    let in_floats = curve("--quantize none");
    for options in [
        "",
        "--device-map =disk",
        "--num-processes 2 --shard full",
        "--num-processes 2 --tensor-parallel 2",
        "--device cuda --simulate --precision fp32",
    ] {
        assert_close(&curve(options), &in_floats, 1e-4);
    }
}
