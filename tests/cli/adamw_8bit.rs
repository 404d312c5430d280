//! `--optimizer adamw-8bit`: its state, and one run on any topology and device.

use super::*;

const JOB: &str = "--model smollm2 --data chat.jsonl --batch-size 5 --max-steps 8 --lr 0.003 --weight-decay 0.1 \
                   --optimizer adamw-8bit --save-every 4 --keep-checkpoints 2";
const NORM: &str = "model.norm.weight";

fn train(scratch: &Scratch, output: &str, options: &str) -> Outcome {
    scratch.finetune(&format!("{JOB} --output {output} {options}")).ends(0, &[])
}

/// Goes on in `output` from the middle of the run in `from`.
fn resume(scratch: &Scratch, from: &str, output: &str, options: &str) {
    std::fs::create_dir_all(scratch.path(output).join("checkpoints")).unwrap();
    scratch.copy(format!("{from}/checkpoints/step-4"), &format!("{output}/checkpoints/step-4"));
    scratch.copy(format!("{from}/metrics.jsonl"), &format!("{output}/metrics.jsonl"));
    train(scratch, output, &format!("--resume {options}")).ends(0, &["Resuming after step 4"]);
}

fn rank_file(scratch: &Scratch, folder: &str, step: usize, rank: usize) -> hasten::WeightFiles {
    let path = scratch.path(format!("{folder}/checkpoints/step-{step}/rank-{rank:05}.safetensors"));
    hasten::WeightFiles::open([path]).unwrap()
}

/// The last bits of gradients differ, and decide a few roundings. Other noise would change nearly every weight.
#[track_caller]
fn assert_same_result(scratch: &Scratch, folder: &str, expected: &str) {
    assert_close(&scratch.curve(folder), &scratch.curve(expected), 1e-3);
    let weights = scratch.weights(folder);
    let pairs = weights.iter().zip(scratch.weights(expected));
    let differing = pairs.filter(|(found, expected)| (*found - expected).abs() > 1e-5).count();
    assert!(differing * 100 < weights.len(), "{differing} of {} weights differ in {folder}", weights.len());
}

#[test]
fn it_follows_adamw_with_a_quarter_of_the_state() {
    let scratch = Scratch::new();
    let state_bytes = |folder| {
        let file = rank_file(&scratch, folder, 4, 0);
        let state = file.names().filter(|name| name.starts_with("mean") || name.starts_with("square"));
        state.map(|name| file.get(name).unwrap().to_bytes().unwrap().len()).sum::<usize>()
    };
    let settings = "--adam-beta1 0.8 --adam-beta2 0.95 --adam-epsilon 1e-6";
    train(&scratch, "adamw", &format!("{settings} optimizer=adamw"));
    train(&scratch, "8bit", &format!("{settings} optimizer=adamw_bnb_8bit"));
    assert_close(&scratch.metric("8bit", "loss"), &scratch.metric("adamw", "loss"), 2e-3);
    assert_eq!(state_bytes("8bit"), 2 * scratch.weights("8bit").len());
    assert_eq!(state_bytes("adamw"), 4 * state_bytes("8bit"));

    scratch
        .finetune(&format!("{JOB} --output adamw --resume max_steps=9"))
        .refused(&["it was adamw, and is adamw-8bit"]);
    scratch.finetune(&format!("{JOB} --momentum 0.9")).refused(&["--momentum is SGD's"]);
    scratch.finetune(&format!("{JOB} optimizer=paged_adamw_8bit")).refused(&["adamw, adamw-8bit, sgd"]);
}

#[test]
fn the_estimate_counts_two_bytes_of_state_and_advises_it() {
    let scratch = Scratch::new();
    let table = |optimizer| scratch.run(&format!("estimate-memory smollm2 --json --optimizer {optimizer}")).json();
    let adamw = table("adamw");
    let in_8_bits = table("adamw-8bit");
    // The rows of fp32, bf16 and pure-bf16.
    for (row, saved_bytes) in [6.0, 6.0, 2.0].into_iter().enumerate() {
        let full = |table: &Value| table["dtypes"][row]["full"].as_f64().unwrap();
        // The estimate leaves out the norms' weights.
        assert_close(&[full(&adamw) - full(&in_8_bits)], &[saved_bytes * adamw["parameters"].as_f64().unwrap()], 0.02);
    }
    let too_small = format!("{JOB} optimizer=adamw --device xpu --simulate-memory 90kB --dry-run");
    scratch.finetune(&too_small).refused(&["--optimizer adamw-8bit"]);
}

#[test]
fn a_resumed_run_ends_as_an_unbroken_one_to_the_bit() {
    for precision in ["fp32", "pure-bf16"] {
        let scratch = Scratch::new();
        let options = format!("--precision {precision}");
        train(&scratch, "unbroken", &options);
        resume(&scratch, "unbroken", "resumed", &options);
        assert_eq!(scratch.curve("resumed"), scratch.curve("unbroken"));
        assert!(scratch.weights("resumed") == scratch.weights("unbroken"), "the weights differ in {precision}");
    }
}

#[test]
fn three_shards_round_as_one_process_does_and_resume_on_two() {
    let scratch = Scratch::new();
    train(&scratch, "one", "");
    train(&scratch, "three", "--num-processes 3 --shard full");
    assert_same_result(&scratch, "three", "one");
    resume(&scratch, "three", "two", "--num-processes 2 --tensor-parallel 2");
    assert_same_result(&scratch, "two", "one");
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn every_topology_and_device_rounds_alike() {
    let scratch = Scratch::new();
    let common = "--precision fp32 --max-grad-norm 0";
    train(&scratch, "one", common);
    for (name, options) in [
        ("in-backward", "--optimizer-in-backward"),
        ("zero1", "--num-processes 3 --shard optimizer"),
        ("zero2", "--num-processes 2 --shard gradients"),
        ("mesh", "--num-processes 4 --tensor-parallel 2 --shard full"),
        ("cuda", "--device cuda --simulate"),
        ("cuda-slices", "--device cuda --simulate --num-processes 2 --tensor-parallel 2"),
        ("cuda-shards", "--device cuda --simulate --num-processes 2 --shard full"),
        ("cuda-offload", "--device cuda --simulate --offload optimizer"),
        ("mps", "--device mps --simulate"),
        ("xpu-offload", "--device xpu --simulate --offload all"),
        ("xpu", "--device xpu --simulate"),
        ("hpu-slices", "--device hpu --simulate --num-processes 2 --tensor-parallel 2"),
        ("hpu-shards", "--device hpu --simulate --num-processes 2 --shard gradients"),
    ] {
        let outcome = train(&scratch, name, &format!("{common} {options}"));
        assert!(!outcome.stderr.contains("failed its trial"), "{}", outcome.stderr);
        assert_same_result(&scratch, name, "one");
    }
}

#[test]
fn a_device_with_no_kernel_for_it_rounds_as_the_cpu_does() {
    let scratch = Scratch::new();
    train(&scratch, "cpu", "");
    train(&scratch, "mps", "--device mps --simulate --precision fp32");
    assert_same_result(&scratch, "mps", "cpu");
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn it_follows_adamw_in_every_precision() {
    let scratch = Scratch::new();
    for options in [
        "--precision bf16",
        "--precision fp16",
        "--precision pure-bf16 --num-processes 2 --shard full",
        "--precision pure-bf16 --lora-rank 4",
        "--precision fp8 --device cuda --simulate",
        "--precision pure-bf16 --device cuda --simulate --optimizer-in-backward --max-grad-norm 0",
        "--precision pure-bf16 --device xpu --simulate --offload optimizer",
        "--precision pure-bf16 --device hpu --simulate",
        "--precision pure-bf16 --device mps --simulate",
    ] {
        train(&scratch, "adamw", &format!("{options} --overwrite optimizer=adamw"));
        train(&scratch, "8bit", &format!("{options} --overwrite"));
        assert_close(&scratch.metric("8bit", "loss"), &scratch.metric("adamw", "loss"), 1e-2);
    }
}

/// `exp_avg` and `exp_avg_sq`, by the formulas of the checkpoint format.
fn moments(file: &hasten::WeightFiles) -> Vec<(f64, f64)> {
    let codes = |kind: &str| file.get(&format!("{kind}/{NORM}")).unwrap().to_vec::<i32>().unwrap();
    let decode = |(mean_code, square_code): (i32, i32)| {
        let steps = 8 * square_code - 7 * (square_code - 16).clamp(0, 224);
        let exp_avg_sq = 2_f64.powi(steps / 4 - 88) * (1.0 + f64::from(steps % 4) / 4.0);
        let magnitude = mean_code.abs();
        let ratio = (2_f64.powi(magnitude / 16) * (1.0 + f64::from(magnitude % 16) / 16.0) - 1.0) / 16.0;
        (f64::from(mean_code.signum()) * ratio * exp_avg_sq.sqrt(), exp_avg_sq)
    };
    codes("mean_code").into_iter().zip(codes("square_code")).map(decode).collect()
}

#[test]
fn after_local_sgd_one_process_takes_the_mean_of_the_replicas_moments() {
    let scratch = Scratch::new();
    train(&scratch, "two", "--num-processes 2 --local-sgd 3");
    // Clipping leaves the fifth step no gradient, so with these betas it keeps four fifths of what was loaded.
    resume(&scratch, "two", "one", "max_steps=5 save_every=1 max_grad_norm=1e-20 adam_beta1=0.9999 adam_beta2=0.9999");
    let [first, second] = [0, 1].map(|rank| moments(&rank_file(&scratch, "two", 4, rank)));
    for (index, (exp_avg, exp_avg_sq)) in moments(&rank_file(&scratch, "one", 5, 0)).into_iter().enumerate() {
        let expected_avg = 0.8 * f64::midpoint(first[index].0, second[index].0);
        let expected_sq = 0.8 * f64::midpoint(first[index].1, second[index].1);
        assert!((exp_avg - expected_avg).abs() < 0.1 * expected_sq.sqrt(), "{exp_avg} is not {expected_avg}");
        assert!((exp_avg_sq / expected_sq - 1.0).abs() < 0.35, "{exp_avg_sq} is not {expected_sq}");
    }
}
