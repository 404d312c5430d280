//! One run on any topology.

use super::*;

/// The data is ragged, and an epoch's last batch is one example.
const JOB: &str = "--data chat.jsonl --batch-size 5 --max-steps 20 --optimizer sgd --lr 0.1 --dropout 0 --overwrite";

/// Each topology must give one process's losses and gradient norms, and its weights to a thousandth of their change.
fn assert_same_result(model: &str, topologies: &[&str]) {
    let scratch = Scratch::new();
    let run = |output: &str, options: &str| {
        scratch.finetune(&format!("{JOB} {model} --output {output} {options}")).ends(0, &[])
    };
    run("start", "lr=0 max_steps=1");
    run("one", "");
    let update = distance(&scratch.weights("one"), &scratch.weights("start"));
    for topology in topologies {
        let outcome = run("many", topology);
        assert_eq!(
            (outcome.stdout.lines().count(), outcome.stderr.matches("step 20/20").count()),
            (1, 1),
            "{outcome:?}"
        );
        assert_close(&scratch.curve("many"), &scratch.curve("one"), 1e-4);
        for key in ["examples", "tokens", "trained_tokens", "lr"] {
            assert_eq!(scratch.metric("many", key), scratch.metric("one", key), "{key} with {topology}");
        }
        let apart = distance(&scratch.weights("many"), &scratch.weights("one"));
        assert!(apart <= 1e-3 * update && update > 0.01, "{apart} of {update} with {topology}");
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn each_level_of_sharding_gives_one_process_s_result() {
    let levels = ["none", "optimizer", "gradients", "full"];
    let topologies = levels.map(|level| {
        [
            format!("--num-processes 2 --shard {level}"),
            format!("--num-processes 3 --shard {level} --micro-batch-size 1"),
        ]
    });
    assert_same_result("--model smollm2", &topologies.iter().flatten().map(String::as_str).collect::<Vec<_>>());
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn an_encoder_decoder_is_sharded_too() {
    let topologies = ["--num-processes 2", "--num-processes 3 --shard full --activation-checkpointing --debug"];
    assert_same_result("--model flan-t5", &topologies);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn bart_gpt2_and_bert_are_sharded_too() {
    for model in ["--model bart", "--model gpt2", "--model bert data=intents.csv"] {
        assert_same_result(model, &["--num-processes 3 --shard full"]);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn with_dropout_on_the_split_does_not_change_the_losses() {
    let scratch = Scratch::new();
    for model in [
        "--model t5 --data chat.jsonl",
        "--model bert --data intents.csv",
        "--model gpt2 --data chat.jsonl",
        "--model smollm2 --data chat.jsonl --lora-rank 4 --lora-dropout 0.3",
    ] {
        let losses = |options: &str| {
            let job = "--batch-size 8 --max-steps 6 --lr 0.003 --output out --overwrite";
            scratch.finetune(&format!("{model} {job} {options}")).ends(0, &[]);
            scratch.metric("out", "loss")
        };
        let unsplit = losses("--micro-batch-size 8");
        for split in ["--micro-batch-size 1", "--micro-batch-size 3", "--num-processes 2 --shard full"] {
            assert_close(&losses(split), &unsplit, 1e-5);
        }
        let without = losses("--dropout 0");
        assert!(without.iter().zip(&unsplit).any(|(without, with)| (without - with).abs() > 1e-3), "{model}");
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn split_layers_give_one_process_s_result_alone_and_in_a_grid() {
    let (split, grid) = ("--tensor-parallel 2 --num-processes 2", "--tensor-parallel 2 --num-processes 4");
    // Qwen3 has norms inside the split layers, and this Llama 2 has every bias.
    assert_same_result("--model qwen3", &[split, &format!("{grid} --shard full --micro-batch-size 2")]);
    assert_same_result("--model llama2", &[grid, &format!("{grid} --shard optimizer --activation-checkpointing")]);
    assert_same_result("--model qwen2 --lora-rank 3 lr=1", &[split, &format!("{grid} --shard full")]);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn two_simulated_cards_train_to_the_cpu_s_result() {
    let cards = |rest: &str| format!("--simulate --precision fp32 --num-processes 2 {rest}");
    let topologies =
        ["--device xpu", "--device xpu --offload all", "--device hpu --shard full", "--device hpu --tensor-parallel 2"];
    assert_same_result("--model qwen3", &topologies.map(cards).each_ref().map(String::as_str));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn sharding_keeps_each_precision_s_curve() {
    let scratch = Scratch::new();
    for (options, tolerance) in
        [("bf16", 0.01), ("bf16 --lora-rank 2", 0.01), ("fp16", 0.002), ("pure-bf16", 0.02), ("fp8", 0.05)]
    {
        let job = format!("{CHAT} --batch-size 5 --max-steps 8 --lr 0.01 --overwrite --precision {options}");
        scratch.finetune(&format!("{job} --output one")).ends(0, &[]);
        scratch.finetune(&format!("{job} --output many --num-processes 2 --shard full")).ends(0, &[]);
        assert_close(&scratch.metric("many", "loss"), &scratch.metric("one", "loss"), tolerance);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn offload_and_sharding_lower_the_peak_on_a_card() {
    let scratch = Scratch::new();
    // Deep enough to outweigh the kernels' trials.
    scratch.deep(60).write("short.jsonl", "{\"text\": \"a\"}\n".repeat(2));
    let peak = |options: &str| {
        let job = "--model deep --data short.jsonl --device cuda --simulate --precision fp32 --output out --overwrite";
        scratch.finetune(&format!("{job} {options}")).ends(0, &[]);
        scratch.metric("out", "simulated/peak_memory")[0]
    };
    let peaks = ["", "--offload all"].map(peak);
    assert!(peaks[1] < 0.8 * peaks[0], "{peaks:?}");
    // All of so small a model's gradients would leave in one message, which outweighs its shards.
    let frozen = ["", "--num-processes 2 --shard full"]
        .map(|more| peak(&format!("--lora-rank 1 --lora-targets q_proj --activation-checkpointing {more}")));
    assert!(frozen[1] < 0.85 * frozen[0], "{frozen:?}");
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn micro_batches_that_would_not_fit_are_halved_before_the_first_step() {
    let scratch = Scratch::new();
    let job = "--model qwen3 --data fr-en.jsonl --source fr --target en --batch-size 48 --max-steps 2";
    scratch.finetune(&format!("{job} --output one")).ends(0, &[]);
    let small = "--device xpu --simulate-memory 2MB --precision fp32 --num-processes 2 --output many --overwrite";
    for topology in ["--shard full", "--tensor-parallel 2", "--context-parallel 2", "--pipeline-parallel 2"] {
        let outcome = scratch.finetune(&format!("{job} {small} --micro-batch-size 48 {topology}"));
        outcome.ends(0, &["Out of memory in the rehearsal"]);
        assert_close(&scratch.curve("many"), &scratch.curve("one"), 1e-4);
    }
}

#[test]
fn what_cannot_be_spread_is_refused_with_the_numbers() {
    let scratch = Scratch::new();
    for (options, words) in [
        (
            "--num-processes 3 --tensor-parallel 3",
            &["of 3", "4 attention heads, 2 key-value heads", "It can be 1 or 2"][..],
        ),
        ("--num-processes 3 --tensor-parallel 2", &["multiple of 2", "has 3"]),
        ("--num-processes 2 --tensor-parallel 2 model=t5", &["dense decoders"]),
        ("--offload all --shard optimizer", &["--shard full"]),
        ("--num-processes 2 --local-sgd 4 --shard full", &["Local SGD"]),
        ("--num-processes 2 --optimizer-in-backward --max-grad-norm 0", &["--shard gradients"]),
        ("--num-processes 4 --per-device-train-batch-size 2 --gradient-accumulation-steps 3", &["--batch-size 24"]),
    ] {
        scratch.finetune(&format!("{CHAT} --dry-run {options}")).refused(words);
    }
    scratch
        .finetune(&format!("{CHAT} --output out --num-processes 2 --source nothing"))
        .refused(&["nothing", "rank 0 (process"]);
    scratch.finetune(&format!("{CHAT} --output out --num-processes 2 --device hpu")).refused(&["--device cpu"]);
    let idle = scratch.finetune(&format!("{CHAT} --dry-run --offload all --local-sgd 2 shard=none offload=optimizer"));
    idle.ends(0, &["offload has no effect on the CPU", "Local SGD has no effect"]);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn tasks_that_slurm_starts_find_each_other_unless_their_data_differs() {
    let scratch = Scratch::new();
    let rows = std::fs::read_to_string(scratch.path("chat.jsonl")).unwrap();
    scratch.write("other.jsonl", rows.replacen("completion\": \"", "completion\": \"So ", 1));
    let srun = |second_file: &str| {
        let job = ports::free_port();
        [("0", "chat.jsonl"), ("1", second_file)].map(|(task, data)| {
            let mut command = scratch.command(&format!("{CHAT} data={data} --output out --overwrite --json"));
            command.envs([("SLURM_PROCID", task), ("SLURM_LOCALID", task), ("SLURM_STEP_NUM_TASKS", "2")]);
            spawn(command.envs([("SLURM_JOB_ID", job.as_str()), ("SLURM_STEP_ID", "0"), ("SLURM_STEP_NUM_NODES", "1")]))
        })
    };
    let [main, other] = srun("chat.jsonl").map(ended);
    assert_eq!((&main.json()["processes"], other.ends(0, &[]).stdout.as_str()), (&2.into(), ""));
    for outcome in srun("other.jsonl").map(ended) {
        outcome.refused(&["rank 1 has not the same data"]);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_frozen_rank_is_named() {
    for frozen in [0, 1] {
        let scratch = Scratch::new();
        let mut ranks = scratch.start_ranks(&format!("{CHAT} --output out --max-steps 1000000 --timeout 8"), 2);
        scratch.wait_for_steps("out", 1, &mut ranks[0]);
        let mut victim = ranks.remove(frozen);
        signal(&victim, Signal::STOP);
        let outcome = ended(ranks.remove(0));
        victim.kill().and_then(|()| victim.wait()).unwrap();
        outcome.ends(1, &[&format!("error: rank {frozen} did not complete the "), "frozen"]);
    }
}
