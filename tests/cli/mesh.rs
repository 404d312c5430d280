//! `finetune` on a mesh: hybrid sharding, context and pipeline parallelism, their checkpoints and their plans.

use serde_json::json;

use super::*;

/// The data is ragged, and an epoch's last batch is one example.
const JOB: &str = "--batch-size 5 --optimizer sgd --lr 0.1 --dropout 0 --overwrite";

/// Each axis alone, and then pairs of them on four processes.
const MESHES: [&str; 10] = [
    "--num-processes 4 --shard-group-size 2",
    "--num-processes 2 --context-parallel 2",
    "--num-processes 4 --pipeline-parallel 4",
    "--num-processes 2 --tensor-parallel 2",
    "--num-processes 4 --pipeline-parallel 2 --shard full",
    "--num-processes 4 --pipeline-parallel 2 --context-parallel 2",
    "--num-processes 4 --pipeline-parallel 2 --tensor-parallel 2",
    "--num-processes 4 --context-parallel 2 --tensor-parallel 2",
    "--num-processes 4 --context-parallel 2 --shard-group-size 2",
    "--num-processes 4 --tensor-parallel 2 --shard full",
];

fn with_deep_model() -> Scratch {
    let scratch = Scratch::new();
    scratch.deep(4);
    scratch
}

/// Each mesh must give one process's losses, gradient norms and held-out losses, and its weights.
fn assert_same_result(scratch: &Scratch, job: &str, meshes: &[&str]) {
    let run =
        |output: &str, mesh: &str| scratch.finetune(&format!("{JOB} {job} --output {output} {mesh}")).ends(0, &[]);
    run("start", "lr=0 max_steps=1");
    run("one", "");
    let update = distance(&scratch.weights("one"), &scratch.weights("start"));
    for mesh in meshes {
        run("many", mesh);
        assert_close(&scratch.curve("many"), &scratch.curve("one"), 1e-4);
        assert_close(&scratch.metric("many", "eval_loss"), &scratch.metric("one", "eval_loss"), 1e-4);
        let apart = distance(&scratch.weights("many"), &scratch.weights("one"));
        assert!(apart <= 1e-3 * update && update > 1e-3, "{apart} of {update} with {mesh}");
    }
}

#[test]
fn stages_that_share_their_tokens_train_and_score_as_one_process() {
    let job = "--model smollm2 --data chat.jsonl --eval-data chat.jsonl --max-steps 4";
    assert_same_result(&Scratch::new(), job, &MESHES[5..6]);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn each_axis_and_each_pair_trains_in_full_with_lora_and_by_dpo_as_one_process() {
    let scratch = with_deep_model();
    let chat = "--model deep --data chat.jsonl --eval-data chat.jsonl --max-steps 20";
    assert_same_result(&scratch, chat, &MESHES);
    assert_same_result(&scratch, &format!("{chat} --lora-rank 2 lr=1"), &MESHES);
    let pairs = "--model deep --data preferences.jsonl --eval-data preferences.jsonl --max-steps 20 lr=0.02";
    assert_same_result(&scratch, pairs, &MESHES);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn the_other_objectives_and_ways_to_train_run_on_a_mesh() {
    let scratch = with_deep_model();
    let chat = "--model smollm2 --data chat.jsonl --eval-data chat.jsonl --max-steps 4";
    let pairs = "--model smollm2 --data preferences.jsonl --eval-data preferences.jsonl --max-steps 4";
    for job in [
        format!("{chat} --teacher llama3"),
        format!("{chat} --lora-rank 2 --lora-dora --add-tokens <new> lr=1"),
        format!("{chat} --train-layers 1"),
        format!("{pairs} --objective orpo"),
        format!("{pairs} --objective kto --lora-rank 2 lr=1"),
    ] {
        assert_same_result(&scratch, &job, &[MESHES[4], MESHES[5], MESHES[9]]);
    }

    let grpo = "--model smollm2 --data sums.jsonl --reward length --group-size 3 --max-new-tokens 5 --max-steps 3";
    scratch.write("reward.py", "def count(completions, **_):\n    return [len(set(text)) for text in completions]\n");
    let grpo = format!("{JOB} {}", grpo.replace("length", "reward.py:count"));
    scratch.finetune(&format!("{grpo} --output one")).ends(0, &[]);
    for mesh in [MESHES[4], MESHES[5]] {
        scratch.finetune(&format!("{grpo} --output many {mesh}")).ends(0, &[]);
        assert_eq!(scratch.metric("many", "reward"), scratch.metric("one", "reward"));
        assert_close(&scratch.metric("many", "grad_norm"), &scratch.metric("one", "grad_norm"), 1e-4);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn each_precision_and_simulated_card_keeps_its_curve_on_a_mesh() {
    let scratch = Scratch::new();
    let cards = ["--device xpu --simulate --precision fp32", "--device hpu --simulate --precision fp32"];
    for mesh in ["--pipeline-parallel 2", "--context-parallel 2", "--tensor-parallel 2", "--shard full"] {
        let meshes = cards.map(|card| format!("--num-processes 2 {mesh} {card}"));
        let job = "--model qwen3 --data chat.jsonl --eval-data chat.jsonl --max-steps 4";
        assert_same_result(&scratch, job, &meshes.each_ref().map(String::as_str));
    }
    for (options, tolerance) in [
        ("--precision bf16", 0.01),
        ("--precision fp16", 0.002),
        ("--precision pure-bf16", 0.02),
        ("--precision bf16 --device cuda --simulate", 0.01),
        ("--optimizer adamw-8bit", 0.001),
        ("--lora-rank 2 --quantize nf4", 1e-4),
    ] {
        let job =
            format!("--model gemma4 --data chat.jsonl --batch-size 5 --max-steps 6 --lr 0.003 --overwrite {options}");
        scratch.finetune(&format!("{job} --output one")).ends(0, &[]);
        for mesh in ["--pipeline-parallel 2", "--context-parallel 2 --shard full"] {
            scratch.finetune(&format!("{job} --output many --num-processes 2 {mesh}")).ends(0, &[]);
            assert_close(&scratch.metric("many", "loss"), &scratch.metric("one", "loss"), tolerance);
        }
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_stage_that_is_killed_or_stopped_is_named_and_the_run_resumes() {
    let scratch = with_deep_model();
    for (victim, fault) in [0, 1, 2].into_iter().flat_map(|rank| [(rank, Signal::KILL), (rank, Signal::STOP)]) {
        let output = format!("out-{victim}-{}", fault.as_raw());
        let job = format!("--model deep --data chat.jsonl --batch-size 6 --output {output} --lr-schedule constant");
        let mesh = "--pipeline-parallel 3 --save-every 2 --max-steps 1000000 --timeout 8";
        let mut ranks = scratch.start_ranks(&format!("{job} {mesh}"), 3);
        scratch.wait_for_steps(&output, 5, &mut ranks[0]);
        let mut faulty = ranks.remove(victim);
        signal(&faulty, fault);
        let began = std::time::Instant::now();
        let outcomes: Vec<_> = ranks.into_iter().map(ended).collect();
        let waited = began.elapsed();
        faulty.kill().and_then(|()| faulty.wait()).unwrap();
        for outcome in outcomes {
            outcome.ends(1, &[&format!("error: rank {victim} did not complete ")]);
        }
        // Beyond the timeout comes the roll call, and a busy machine's delays.
        assert!(waited < Duration::from_secs(30), "{waited:?}");

        let steps = scratch.metric(&output, "step").len() + 1;
        let resumed =
            scratch.finetune(&format!("{job} --resume --max-steps {steps}")).ends(0, &["Resuming after step"]);
        assert!(!resumed.stderr.contains("damaged"), "{}", resumed.stderr);
    }
}

/// Runs a job whose ranks have a working folder each, by these names, and so share no `out`.
fn on_machines(scratch: &Scratch, folders: &[&str], options: &str) -> Vec<Outcome> {
    let port = ports::free_port();
    let start = |(rank, folder): (usize, &&str)| {
        std::fs::create_dir_all(scratch.path(folder)).unwrap();
        let mut command = scratch.command(&format!("--model ../qwen3 --data ../chat.jsonl --output out {options}"));
        let place = [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", folders.len())];
        command.envs(place.map(|(name, number)| (name, number.to_string())));
        spawn(command.env("MASTER_PORT", &port).current_dir(scratch.path(folder)))
    };
    let ranks: Vec<_> = folders.iter().enumerate().map(start).collect();
    ranks.into_iter().map(ended).collect()
}

#[test]
fn machines_that_share_no_folder_save_and_resume_on_another_mesh() {
    let scratch = Scratch::new();
    let job = "--lr-schedule constant --warmup-steps 0 --save-every 2";
    let first_start = format!("{job} --batch-size 5 --lr 0.01");
    scratch.finetune(&format!("--model qwen3 --data chat.jsonl {first_start} --max-steps 6 --output one")).ends(0, &[]);
    let succeed = |outcomes: Vec<Outcome>| outcomes.into_iter().for_each(|outcome| drop(outcome.ends(0, &[])));

    succeed(on_machines(&scratch, &["a", "b"], &format!("{first_start} --max-steps 2 --pipeline-parallel 2")));
    assert!(scratch.files("a/out/checkpoints/step-2").len() == 3 && !scratch.path("b/out").exists());
    for outcome in on_machines(&scratch, &["b", "a"], &format!("{first_start} --max-steps 4 --resume")) {
        outcome.refused(&["rank 1 sees checkpoints", "rank 0 sees none"]);
    }
    // The batch size and the rate come from a checkpoint that only one machine has.
    succeed(on_machines(&scratch, &["a", "a", "b"], &format!("{job} --max-steps 4 --shard full --resume")));
    scratch
        .finetune(&format!("--model qwen3 --data chat.jsonl {job} --max-steps 6 --output a/out --resume"))
        .ends(0, &[]);
    assert_close(&scratch.curve("a/out"), &scratch.curve("one"), 1e-4);
}

#[test]
fn a_mesh_that_does_not_suit_the_job_or_the_model_is_refused_with_the_numbers() {
    let scratch = Scratch::new();
    for (options, words) in [
        (
            "--num-processes 6 --pipeline-parallel 2 --context-parallel 2",
            &["2 × context parallelism of 2", "of 4", "has 6"][..],
        ),
        ("--num-processes 6 --shard-group-size 4", &["of 4", "6 processes", "1 or 2 or 3 or 6"]),
        ("--num-processes 4 --shard-group-size 2 --shard none", &["--shard full"]),
        ("--num-processes 3 --pipeline-parallel 3", &["of 3", "the model has 2"]),
        (
            "--num-processes 8 --context-parallel 4 --tensor-parallel 2 model=qwen3",
            &["4 ÷ tensor parallelism of 2 = 2"],
        ),
        ("--num-processes 2 --context-parallel 2 model=qwen3.5", &["layers.0.linear_attn", "gated delta rule"]),
        ("--num-processes 2 --context-parallel 2 model=lfm2", &["layers.0.conv", "convolution"]),
        ("--num-processes 2 --pipeline-parallel 2 model=t5", &["pipeline parallelism is for decoders", "--shard full"]),
        ("--num-processes 4 --pipeline-parallel 2 --local-sgd 2", &["Local SGD"]),
        ("--num-processes 2 --shard full --gradient-compression powersgd", &["between replicas", "--shard-group-size"]),
        ("--powersgd-rank 2", &["--gradient-compression powersgd"]),
        ("--num-processes 4 --num-machines 3", &["3 machines", "4 processes"]),
    ] {
        scratch.finetune(&format!("{CHAT} --dry-run {options}")).refused(words);
    }
    scratch.finetune(&format!("{CHAT} --num-processes 4 --num-machines 2 --output out")).refused(&["hasten launch"]);
}

#[test]
fn a_plan_gives_each_rank_s_layers_memory_and_traffic() {
    let scratch = with_deep_model();
    let plan = |mesh: &str| scratch.finetune(&format!("--model deep --data chat.jsonl --dry-run --json {mesh}")).json();
    let of_ranks =
        |plan: &Value, key: &str| plan["ranks"].as_array().unwrap().iter().map(|rank| rank[key].clone()).collect();
    let staged = plan("--num-processes 4 --pipeline-parallel 2");
    assert_eq!(
        staged["mesh"],
        json!({"pipeline": 2, "replicate": 1, "shard": 2, "data": 2, "context": 1, "tensor": 1})
    );
    assert_eq!(Value::Array(of_ranks(&staged, "layers")), json!([[0, 1], [0, 1], [2, 3], [2, 3]]));
    assert_eq!(staged["traffic_between_machines"], 0);
    let memory: Vec<Value> = of_ranks(&staged, "memory");
    assert_eq!(memory.iter().filter_map(Value::as_u64).max(), staged["memory"].as_u64());

    // Each of four ranks sends half of the gradients, in 32 bits, to its peer on the other machine.
    let hybrid = plan("--num-processes 4 --num-machines 2 --shard-group-size 2");
    let expected = 4.0 * 0.5 * 4.0 * scratch.weights("deep").len() as f64;
    assert_close(&[hybrid["traffic_between_machines"].as_f64().unwrap()], &[expected], 0.05);
}

#[test]
fn a_mesh_that_does_not_fit_gets_its_plan_and_one_that_does() {
    let scratch = Scratch::new();
    let llama_70b = json!({
        "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128_256, "head_dim": 128,
        "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    });
    scratch.edited("llama3", "config.json", &llama_70b);
    let job = "--model edited --data chat.jsonl --batch-size 64 --device cuda --simulate --dry-run";
    for (size, verdict) in
        [("64 --num-machines 8", "This mesh would fit:"), ("8", "No mesh of 8 processes would fit. This one would:")]
    {
        let asked = format!("{job} --num-processes {size} --tensor-parallel 2");
        let refusal =
            scratch.finetune(&asked).ends(2, &["Plan: data", "of memory, sending", "out of memory", verdict]).stderr;
        let (_, flags) = refusal.split_once(verdict).unwrap();
        scratch.finetune(&format!("{asked} {flags}")).ends(0, &["Plan: "]);
    }
    // The suggestion must undo a shard group too, also one that is the whole job.
    let grouped = format!("{job} --num-processes 8 --shard-group-size 8");
    let refusal = scratch.finetune(&grouped).ends(2, &[]).stderr;
    let (_, flags) = refusal.split_once("This one would:").unwrap();
    scratch.finetune(&format!("{grouped} {flags}")).ends(0, &["Plan: "]);

    for recipe in ["llama3.3-70b-full-64-gpus", "llama3.3-70b-full-64-gaudi"] {
        let outcome =
            scratch.finetune(&format!("--config {recipe} --model edited --data chat.jsonl --simulate --dry-run"));
        outcome.ends(0, &["on 8 machines"]);
    }
}
