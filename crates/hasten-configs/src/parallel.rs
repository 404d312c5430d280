//! The batch of a whole job, and how the model is split among its processes.

use std::path::Path;

use crate::keys::Keys;

/// The DeepSpeed files that Axolotl and LLaMA-Factory ship, with the `shard` and `offload` that they ask for.
const STOCK_DEEPSPEED: [(&str, &str, &str); 14] = [
    ("deepspeed_configs/zero1.json", "optimizer", "none"),
    ("deepspeed_configs/zero1_torch_compile.json", "optimizer", "none"),
    ("deepspeed_configs/zero2.json", "gradients", "optimizer"),
    ("deepspeed_configs/zero2_torch_compile.json", "gradients", "optimizer"),
    ("deepspeed_configs/zero3.json", "full", "none"),
    ("deepspeed_configs/zero3_bf16.json", "full", "none"),
    ("deepspeed_configs/zero3_bf16_cpuoffload_all.json", "full", "all"),
    ("deepspeed_configs/zero3_bf16_cpuoffload_params.json", "full", "all"),
    ("examples/deepspeed/ds_z0_config.json", "none", "none"),
    ("examples/deepspeed/ds_z2_config.json", "gradients", "none"),
    ("examples/deepspeed/ds_z2_offload_config.json", "gradients", "optimizer"),
    ("examples/deepspeed/ds_z3_config.json", "full", "none"),
    ("examples/deepspeed/ds_z3_fp8_config.json", "full", "optimizer"),
    ("examples/deepspeed/ds_z3_offload_config.json", "full", "all"),
];

/// Sets `option`, a degree of parallelism, from `key`. Gives the number of processes that it puts on the same examples.
pub(crate) fn degree(keys: &mut Keys, key: &str, option: &'static str) -> usize {
    match keys.count(key) {
        Some(1) => keys.unused(key, "empty or off"),
        Some(_) if keys.context.processes == 1 => keys.notice(key, "left out on one process. Pass num_processes=N"),
        Some(size) => keys.set(key, option, size),
        None => {}
    }
    keys.option(option).and_then(|size| size.parse().ok()).unwrap_or(1)
}

/// Hybrid sharding, from the number of replicas that `key` asks for. Call it once the degrees and the sharding are set.
pub(crate) fn replicas(keys: &mut Keys, key: &str) {
    let tensor_parallel = keys.option("tensor_parallel").and_then(|size| size.parse().ok()).unwrap_or(1_usize);
    let copies = keys.context.processes / tensor_parallel.max(1);
    let is_sharded = keys.option("shard").is_some_and(|level| level != "none");
    match keys.count(key) {
        Some(1) => keys.unused(key, "empty or off"),
        Some(replicas) if is_sharded && copies >= replicas && copies.is_multiple_of(replicas) => {
            keys.set(key, "shard_group_size", copies / replicas);
        }
        Some(_) => keys.notice(key, "left out, since it needs sharding on a multiple of so many processes"),
        None => {}
    }
}

/// `per_replica` is the keys whose product is one replica's examples in an update, each with its value.
pub(crate) fn batch_size(keys: &mut Keys, per_replica: &[(&str, usize)], processes_per_replica: usize) {
    let Some(((first_key, _), others)) = per_replica.split_first() else { return };
    let replicas = (keys.context.processes / processes_per_replica.max(1)).max(1);
    let total = per_replica.iter().fold(replicas, |product, (_, factor)| product.saturating_mul(*factor));
    keys.set(first_key, "batch_size", total);
    if keys.user_gave("batch_size") {
        for (key, _) in others {
            keys.replaced_by("batch_size", key);
        }
        return;
    }
    let factors: Vec<_> = per_replica.iter().map(|(_, factor)| factor.to_string()).collect();
    let noun = if replicas == 1 { "replica (num_processes=N starts more)" } else { "replicas" };
    keys.remark(first_key, format!("that is {} × {replicas} {noun}", factors.join(" × ")));
    for (key, factor) in others {
        keys.remark(key, format!("a factor of {factor} in batch_size"));
    }
}

/// FSDP as `key` turns it on.
pub(crate) fn fsdp(keys: &mut Keys, key: &str, level: &str, offload_key: Option<&str>) {
    if let Some(offload_key) = offload_key {
        keys.set(offload_key, "offload", if level == "full" { "all" } else { "optimizer" });
    }
    keys.set(key, "shard", level);
}

/// The `fsdp` and `fsdp_config` of transformers' Trainer, with or without `fsdp_` before the inner keys.
pub(crate) fn trainer_fsdp(keys: &mut Keys) {
    if keys.value("fsdp").is_some_and(|value| *value == false) {
        keys.is_on("fsdp");
    }
    let words = keys.list("fsdp").join(" ").to_lowercase();
    if (words.is_empty() || words == "false") && !keys.has("fsdp_config") {
        return;
    }
    let [strategy, reshard, offload, checkpointing] =
        ["sharding_strategy", "reshard_after_forward", "offload_params", "activation_checkpointing"].map(|name| {
            let old_name = format!("fsdp_config.fsdp_{name}");
            if keys.has(&old_name) { old_name } else { format!("fsdp_config.{name}") }
        });
    let strategy_name = keys.text(&strategy).unwrap_or_default().to_lowercase();
    let reshards = keys.text(&reshard).unwrap_or_default().to_lowercase();
    let asked = format!("{words} {strategy_name} {reshards}");
    let level = if asked.contains("no_shard") {
        "none"
    } else if asked.contains("shard_grad_op") || asked.contains("zero2") || reshards == "false" {
        "gradients"
    } else {
        "full"
    };
    let offload_key =
        if keys.is_on(&offload) { Some(offload.as_str()) } else { words.contains("offload").then_some("fsdp") };
    let key = if words.is_empty() { "fsdp_config" } else { "fsdp" };
    fsdp(keys, key, level, offload_key);
    keys.copy_switch(&checkpointing, "activation_checkpointing");
    if asked.contains("hybrid_shard") && !keys.user_gave("shard_group_size") {
        keys.remark(
            key,
            "over all the processes. For hybrid sharding, pass shard_group_size=N with those of a machine",
        );
    }
    keys.unused(&format!("{strategy} {reshard}"), "part of `shard`");
    keys.only_speed("fsdp_config");
}

/// What a DeepSpeed JSON decides in the Trainer's place.
#[derive(Default)]
pub(crate) struct DeepSpeed {
    pub(crate) has_optimizer: bool,
    pub(crate) has_scheduler: bool,
}

pub(crate) fn deepspeed(keys: &mut Keys, key: &str) -> DeepSpeed {
    if keys.user_gave("deepspeed") {
        keys.replaced_by("deepspeed", key);
    } else if keys.value(key).is_none() && keys.has(key) {
        keys.refuse_with(key, "hasten reads DeepSpeed's settings from a JSON file. Pass deepspeed=FILE", key);
    }
    let path = if keys.user_gave("deepspeed") { keys.option("deepspeed").map(str::to_owned) } else { keys.text(key) };
    let Some(path) = path else { return DeepSpeed::default() };
    let stock = STOCK_DEEPSPEED.iter().find(|(name, ..)| Path::new(&path).ends_with(name));
    let json = (keys.context.read_json)(Path::new(&path));
    if let Ok(None) = json
        && let Some((_, shard, offload)) = stock
        && !keys.user_gave("deepspeed")
    {
        keys.set(key, "shard", shard);
        keys.set(key, "offload", offload);
        keys.remark(key, format!("there is no such file here, so this is what {}'s own asks for", keys.tool));
        return DeepSpeed::default();
    }
    // hasten reads the file itself, and says what is wrong with it.
    keys.set(key, "deepspeed", path);
    let json = json.ok().flatten().unwrap_or_default();
    DeepSpeed { has_optimizer: json.get("optimizer").is_some(), has_scheduler: json.get("scheduler").is_some() }
}
