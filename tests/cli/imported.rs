//! accelerate's and DeepSpeed's configs, driving `finetune`.

use serde_json::json;

use super::*;

fn launched(scratch: &Scratch, config: &str, options: &str) -> Outcome {
    let mut launch = hasten();
    scratch.write("launch.yaml", format!("num_processes: 2\n{config}"));
    launch.current_dir(scratch.path("")).args("launch --cpu --config_file launch.yaml hasten finetune".split(' '));
    Outcome::of(launch.args(CHAT.split(' ')).args(options.split_whitespace()))
}

fn with_json(scratch: &Scratch, config: &Value, options: &str) -> Outcome {
    scratch.write("ds.json", config.to_string()).finetune(&format!("{CHAT} --deepspeed ds.json {options}"))
}

#[test]
fn a_launch_config_chooses_the_topology_and_flags_win_over_it() {
    let scratch = Scratch::new();
    scratch
        .write("ds.json", r#"{"zero_optimization": {"stage": 1}, "bf16": {"enabled": "auto"}, "train_batch_size": 4}"#);
    let fsdp = |keys: &str| format!("distributed_type: FSDP\nfsdp_config: {{{keys}}}");
    let deepspeed =
        |keys: &str| format!("distributed_type: DEEPSPEED\nmixed_precision: bf16\ndeepspeed_config: {{{keys}}}");
    let parallel = |keys: &str| format!("distributed_type: FSDP\nparallelism_config: {{{keys}}}");
    let megatron = |keys: &str| format!("distributed_type: MEGATRON_LM\nmegatron_lm_config: {{{keys}}}");
    for (config, options, words) in [
        (fsdp("fsdp_sharding_strategy: HYBRID_SHARD"), "", &["sharding `full`"][..]),
        (fsdp("fsdp_version: 2, fsdp_reshard_after_forward: false"), "", &["sharding `gradients`"]),
        (
            fsdp("fsdp_offload_params: true, fsdp_backward_prefetch: BACKWARD_PRE"),
            "--shard none",
            &["sharding `none`", "fsdp_backward_prefetch"],
        ),
        (
            deepspeed("zero_stage: 3, gradient_accumulation_steps: 4"),
            "",
            &["sharding `full`", "Precision: bf16", "accumulation_steps (4)"],
        ),
        (deepspeed("deepspeed_config_file: ds.json"), "", &["sharding `optimizer`", "Precision: bf16"]),
        (parallel("parallelism_config_tp_size: 2"), "", &["split among 2"]),
        (parallel("parallelism_config_cp_size: 2"), "", &["tokens are split among 2", "sharding `full`"]),
        (parallel("parallelism_config_sp_size: 2"), "", &["tokens are split among 2"]),
        (megatron("megatron_lm_tp_degree: 2"), "", &["each layer is split among 2"]),
        (
            megatron("megatron_lm_pp_degree: 2, megatron_lm_num_micro_batches: 4"),
            "",
            &["stages among 2", "no effect", "megatron_lm_num_micro_batches"],
        ),
        (parallel("parallelism_config_dp_replicate_size: 2"), "", &["sharding `none`"]),
    ] {
        let outcome = launched(&scratch, &config, &format!("--dry-run {options}")).ends(0, words);
        assert!(
            outcome.stdout.lines().count() == 1 && !outcome.stderr.contains("accelerate shards only"),
            "{outcome:?}"
        );
    }
    launched(&scratch, &deepspeed("deepspeed_config_file: ds.json"), "--epochs 1 --output out")
        .ends(0, &["4 steps of 4 examples"]);
}

#[test]
fn configs_for_hybrid_sharding_size_the_shard_group() {
    let scratch = Scratch::new();
    let hybrid = "ACCELERATE_USE_FSDP=true FSDP_SHARDING_STRATEGY=HYBRID_SHARD";
    let sizes = "ACCELERATE_USE_PARALLELISM_CONFIG=true PARALLELISM_CONFIG_DP_REPLICATE_SIZE=2 PARALLELISM_CONFIG_DP_SHARD_SIZE=4";
    for (variables, zero, options, shards) in [
        (hybrid, "", "--num-machines 2", 8),
        (hybrid, "", "--num-machines 2 --tensor-parallel 2", 4),
        (hybrid, "", "--num-machines 2 --shard-group-size 2", 2),
        (hybrid, "", "--num-machines 2 --shard none", 16),
        (hybrid, "", "", 16),
        (&format!("{sizes} PARALLELISM_CONFIG_CP_SIZE=2"), "", "", 8),
        ("", r#""zero_hpz_partition_size": 4, "mics_shard_size": -1"#, "--deepspeed ds.json", 4),
        ("", r#""zero_hpz_partition_size": 1, "mics_shard_size": 2"#, "--deepspeed ds.json", 2),
        ("", r#""zero_hpz_partition_size": 64"#, "--deepspeed ds.json", 16),
    ] {
        scratch.write("ds.json", format!(r#"{{"zero_optimization": {{"stage": 3, {zero}}}}}"#));
        let mut command = scratch.command(&format!("{CHAT} --dry-run --json --num-processes 16 {options}"));
        let plan = Outcome::of(command.envs(variables.split(' ').filter_map(|word| word.split_once('=')))).json();
        assert_eq!(plan["mesh"]["shard"], shards, "{variables} {zero} {options}");
    }
}

#[test]
fn each_schedule_gives_the_rates_of_deepspeed_s_engine() {
    let (scratch, recorded) = (Scratch::new(), include_str!("../stored/deepspeed-rates.jsonl"));
    assert_eq!(recorded.lines().count(), 3);
    for line in recorded.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        with_json(&scratch, &line["config"], "--max-steps 12 --output out --overwrite").ends(0, &[]);
        assert_close(
            &scratch.metric("out", "lr"),
            &serde_json::from_value::<Vec<f64>>(line["rates"].clone()).unwrap(),
            1e-12,
        );
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_json_s_values_are_the_flags_and_auto_leaves_them_to_the_user() {
    let scratch = Scratch::new();
    let config = json!({
        "train_batch_size": "auto", "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3,
        "gradient_clipping": 0.5, "fp16": {"enabled": "auto"},
        "optimizer": {"type": "Adam", "params": {"lr": "auto", "betas": [0.5, 0.8], "eps": 1e-3, "weight_decay": 0.2}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8, "stage3_prefetch_bucket_size": "auto"},
    });
    let common = "--lr 0.02 --max-steps 4 --num-processes 2";
    with_json(&scratch, &config, &format!("{common} --output json"))
        .ends(0, &["Notice", "zero_optimization.reduce_bucket_size"]);
    let flags = "--batch-size 12 --micro-batch-size 2 --max-grad-norm 0.5 --adam-beta1 0.5 --adam-beta2 0.8 \
                 --adam-epsilon 1e-3 --weight-decay 0.2 --shard gradients";
    scratch.finetune(&format!("{CHAT} {common} {flags} --output flags")).ends(0, &[]);
    assert!(scratch.weights("json") == scratch.weights("flags"));
    scratch.finetune(&format!("{CHAT} {common} {flags} adam_beta2=null --output default")).ends(0, &[]);
    assert!(scratch.weights("default") != scratch.weights("flags"));
    assert_eq!(with_json(&scratch, &config, "--batch-size 8 --optimizer sgd --dry-run --json").json()["batch_size"], 8);
}

#[test]
fn a_key_that_could_change_the_result_is_refused_by_name() {
    let scratch = Scratch::new();
    let adam = |parameters: Value| json!({"optimizer": {"type": "Adam", "params": parameters}});
    for (config, words) in [
        (json!({"optimizer": {"type": "Lamb"}}), "optimizer.type is lamb"),
        (json!({"scheduler": {"type": "OneCycle"}}), "scheduler.type is onecycle"),
        (adam(json!({"amsgrad": true})), "optimizer.params.amsgrad"),
        (adam(json!({"adam_w_mode": false, "weight_decay": 0.1})), "adam_w_mode"),
        (adam(json!({"betas": [0.9, 1.5]})), "optimizer.params.betas is [0.9,1.5]"),
        (json!({"zero_optimization": {"stage": 3, "zero_quantized_weights": true}}), "zero_quantized_weights"),
        (json!({"zero_optimization": {"stage": 4}}), "must be 0, 1, 2 or 3"),
        (json!({"progressive_layer_drop": {"enabled": true}}), "progressive_layer_drop"),
        (json!({"zero_optimization": {"offload_optimizer": {"devcie": "cpu"}}}), "offload_optimizer.devcie"),
        (json!({"gradient_cliping": 1.0}), "gradient_cliping"),
        (json!({"train_batch_size": "many"}), "train_batch_size is \"many\""),
        (json!({"fp16": {"enabled": true}, "bf16": {"enabled": true}}), "both true"),
        (json!([]), "JSON object"),
    ] {
        with_json(&scratch, &config, "--dry-run").refused(&[words]);
    }
    with_json(&scratch, &json!({"progressive_layer_drop": {"enabled": false}, "_comment": "x"}), "--dry-run")
        .ends(0, &[]);
    scratch.finetune(&format!("{CHAT} --dry-run --deepspeed absent.json")).refused(&["absent.json", "cannot read"]);
}
