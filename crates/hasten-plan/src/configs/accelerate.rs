//! accelerate's `fsdp_config`, `deepspeed_config`, `parallelism_config` and `megatron_lm_config`, from the variables that a launcher sets.

use std::str::FromStr;

use super::{Imported, ShardGroup};
use crate::{Offload, Sharding};

/// The variables that choose how PyTorch wraps, prefetches and stores, each with the launcher's default or none.
const FSDP_TUNING: [(&str, &str); 7] = [
    ("FSDP_AUTO_WRAP_POLICY", ""),
    ("FSDP_TRANSFORMER_CLS_TO_WRAP", ""),
    ("FSDP_IGNORED_MODULES", ""),
    ("FSDP_BACKWARD_PREFETCH", ""),
    ("FSDP_FORWARD_PREFETCH", "false"),
    ("FSDP_STATE_DICT_TYPE", ""),
    ("FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD", "false"),
];
/// The keys of `megatron_lm_config` that hasten has nothing for.
const MEGATRON_UNUSED: &str = "num_micro_batches sequence_parallelism recompute_method recompute_num_layers no_load_optim \
    no_save_optim eod_mask_loss overlap_cpu_optimizer_d2h_h2d use_precision_aware_optimizer \
    decoder_last_pipeline_num_layers attention_backend attention_dropout hidden_dropout attention_softmax_in_fp32 \
    expert_model_parallel_size expert_tensor_parallel_size calculate_per_token_loss use_rotary_position_embeddings";

struct Variables<'a, F>(&'a F);

impl<'a, F: Fn(&str) -> Option<&'a str>> Variables<'_, F> {
    fn text(&self, name: &str) -> Option<&'a str> {
        self.0(name).filter(|value| !value.is_empty() && *value != "auto")
    }

    fn is_on(&self, name: &str) -> bool {
        self.text(name).is_some_and(|value| ["true", "1", "yes", "on"].contains(&value.to_lowercase().as_str()))
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, String> {
        let Some(text) = self.text(name) else { return Ok(None) };
        let number = text.parse().map_err(|_| format!("{name} is `{text}`, and must be a number"))?;
        Ok(Some(number))
    }

    /// The number of processes along an axis, which is 1 unless it is given.
    fn degree(&self, name: &str) -> Result<usize, String> {
        match self.number(name)? {
            Some(0) => Err(format!("{} is 0, and must be 1 or more", name.to_lowercase())),
            degree => Ok(degree.unwrap_or(1)),
        }
    }
}

/// What the launch config asks for, and the DeepSpeed JSON that it names.
pub fn from_launcher<'a>(variable: impl Fn(&str) -> Option<&'a str>) -> Result<(Imported, Option<&'a str>), String> {
    let variables = Variables(&variable);
    let mut imported = Imported::default();
    if variables.is_on("ACCELERATE_USE_MEGATRON_LM") {
        read_megatron(&variables, &mut imported)?;
    }
    if variables.is_on("ACCELERATE_USE_FSDP") {
        read_fsdp(&variables, &mut imported)?;
    }
    if variables.is_on("ACCELERATE_USE_PARALLELISM_CONFIG") {
        read_parallelism(&variables, &mut imported)?;
    }
    if variables.text("ACCELERATE_DYNAMO_BACKEND").is_some_and(|backend| !backend.eq_ignore_ascii_case("no")) {
        imported.notices.push("dynamo_backend has no effect: hasten does not use torch.compile".to_owned());
    }
    if !variables.is_on("ACCELERATE_USE_DEEPSPEED") {
        return Ok((imported, None));
    }
    read_deepspeed(&variables, &mut imported)?;
    Ok((imported, variables.text("ACCELERATE_DEEPSPEED_CONFIG_FILE").filter(|file| *file != "none")))
}

fn read_fsdp<'a>(
    variables: &Variables<impl Fn(&str) -> Option<&'a str>>,
    imported: &mut Imported,
) -> Result<(), String> {
    // Files for version 1 may name the strategy under version 2's key.
    let resharding = variables.text("FSDP_RESHARD_AFTER_FORWARD").unwrap_or("true").to_uppercase();
    let strategy = match resharding.as_str() {
        "FALSE" if variables.text("FSDP_VERSION") == Some("2") => "SHARD_GRAD_OP".to_owned(),
        "TRUE" if variables.text("FSDP_VERSION") == Some("2") => "FULL_SHARD".to_owned(),
        "TRUE" | "FALSE" | "FULL_SHARD" => variables.text("FSDP_SHARDING_STRATEGY").unwrap_or("1").to_uppercase(),
        _ => resharding,
    };
    let (sharding, is_hybrid) = match strategy.as_str() {
        "FULL_SHARD" | "1" => (Sharding::Full, false),
        "SHARD_GRAD_OP" | "2" => (Sharding::Gradients, false),
        "NO_SHARD" | "3" => (Sharding::None, false),
        "HYBRID_SHARD" | "4" => (Sharding::Full, true),
        "HYBRID_SHARD_ZERO2" | "5" => (Sharding::Gradients, true),
        _ => {
            return Err(format!(
                "FSDP has no sharding strategy {strategy}. Use FULL_SHARD, HYBRID_SHARD, SHARD_GRAD_OP or NO_SHARD."
            ));
        }
    };
    imported.sharding = Some(sharding);
    imported.shard_group = is_hybrid.then_some(ShardGroup::Machine);
    if variables.is_on("FSDP_OFFLOAD_PARAMS") {
        imported.offload = Some(if sharding == Sharding::Full { Offload::All } else { Offload::Optimizer });
    }
    imported.activation_checkpointing = variables.is_on("FSDP_ACTIVATION_CHECKPOINTING").then_some(true);
    let is_set =
        |(name, default): &(&str, &str)| variables.text(name).is_some_and(|value| !value.eq_ignore_ascii_case(default));
    let tuning: Vec<_> = FSDP_TUNING.into_iter().filter(is_set).map(|(name, _)| name.to_lowercase()).collect();
    if !tuning.is_empty() {
        imported.notices.push(format!(
            "no effect, because hasten shards and prefetches each block and has one kind of checkpoint: {}",
            tuning.join(", ")
        ));
    }
    Ok(())
}

fn read_parallelism<'a>(
    variables: &Variables<impl Fn(&str) -> Option<&'a str>>,
    imported: &mut Imported,
) -> Result<(), String> {
    let size = |name: &str| variables.degree(&format!("PARALLELISM_CONFIG_{name}_SIZE"));
    imported.tensor_parallel = Some(size("TP")?);
    // Ring attention and DeepSpeed's Ulysses both divide an example's tokens.
    let context = size("CP")?.saturating_mul(size("SP")?);
    imported.context_parallel = Some(context);
    if context > 1 {
        let notice = "parallelism_config's other cp_ and sp_ keys have no effect: hasten exchanges heads by all-to-all";
        imported.notices.push(notice.to_owned());
    }
    let replicates = size("DP_REPLICATE")? > 1;
    // accelerate shards over the ranks of ring attention too.
    let shards = size("DP_SHARD")?.saturating_mul(size("CP")?);
    if shards > 1 {
        imported.sharding.get_or_insert(Sharding::Full);
        imported.shard_group = replicates.then_some(ShardGroup::Size(shards));
    } else if replicates {
        imported.sharding = Some(Sharding::None);
        imported.offload = imported.offload.min(Some(Offload::Optimizer));
    }
    Ok(())
}

fn read_megatron<'a>(
    variables: &Variables<impl Fn(&str) -> Option<&'a str>>,
    imported: &mut Imported,
) -> Result<(), String> {
    let variable = |key: &str| format!("MEGATRON_LM_{}", key.to_uppercase());
    imported.is_for_megatron = true;
    imported.tensor_parallel = Some(variables.degree(&variable("tp_degree"))?);
    imported.pipeline_parallel = Some(variables.degree(&variable("pp_degree"))?);
    imported.context_parallel = Some(variables.degree(&variable("context_parallel_size"))?);
    if variables.is_on(&variable("use_custom_fsdp")) {
        imported.sharding = Some(Sharding::Full);
    } else if variables.is_on(&variable("use_distributed_optimizer")) {
        imported.sharding = Some(Sharding::Optimizer);
    }
    imported.offload = variables.is_on(&variable("optimizer_cpu_offload")).then_some(Offload::Optimizer);
    let recomputes = variables.is_on(&variable("recompute_activations"))
        || variables.text(&variable("recompute_granularity")).is_some_and(|value| value != "None");
    imported.activation_checkpointing = recomputes.then_some(true);
    imported.training.max_grad_norm = read_clipping(variables, &variable("gradient_clipping"))?;

    let is_given =
        |key: &&str| variables.text(&variable(key)).is_some_and(|value| !value.eq_ignore_ascii_case("false"));
    let unused: Vec<_> = MEGATRON_UNUSED.split(' ').filter(is_given).map(|key| format!("megatron_lm_{key}")).collect();
    if !unused.is_empty() {
        imported.notices.push(format!(
            "no effect, because hasten runs the model as its config says, and cuts stages and micro-batches itself: {}",
            unused.join(", ")
        ));
    }
    Ok(())
}

fn read_clipping<'a>(
    variables: &Variables<impl Fn(&str) -> Option<&'a str>>,
    name: &str,
) -> Result<Option<f64>, String> {
    let max_norm = variables.number(name)?;
    if max_norm.is_some_and(|norm| !(0.0..f64::INFINITY).contains(&norm)) {
        return Err("gradient_clipping must be a finite number, 0 or more".to_owned());
    }
    Ok(max_norm)
}

fn read_deepspeed<'a>(
    variables: &Variables<impl Fn(&str) -> Option<&'a str>>,
    imported: &mut Imported,
) -> Result<(), String> {
    if variables.text("ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES").is_some() {
        imported.notices.push("deepspeed_moe_layer_cls_names has no effect: hasten shards each block whole".to_owned());
    }
    imported.set_stage(variables.number("ACCELERATE_DEEPSPEED_ZERO_STAGE")?.unwrap_or(2))?;
    for (key, level) in [("offload_optimizer_device", Offload::Optimizer), ("offload_param_device", Offload::All)] {
        let device = variables.text(&format!("ACCELERATE_DEEPSPEED_{}", key.to_uppercase()));
        imported.set_offload(key, &device.unwrap_or("none").to_lowercase(), level)?;
    }
    imported.training.max_grad_norm = read_clipping(variables, "ACCELERATE_GRADIENT_CLIPPING")?;
    imported.training.accumulation_steps = variables.number("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")?;
    if imported.training.accumulation_steps == Some(0) {
        return Err("gradient_accumulation_steps is 0, and must be 1 or more".to_owned());
    }
    Ok(())
}
