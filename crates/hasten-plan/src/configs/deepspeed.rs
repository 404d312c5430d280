//! DeepSpeed's JSON. `"auto"` leaves a value to the flags and their defaults.

use serde_json::Value;

use super::section::Section;
use super::{Imported, MixedPrecision, OptimizerKind, Scheduler, ShardGroup, Training};
use crate::{Compression, Curve, Decay, Offload};

/// Keys that tune speed, memory or logging, and leave what is learnt as it is.
const TUNING: &str = "activation_checkpointing aio autotuning checkpoint comet comms_logger compile csv_monitor \
    data_types disable_allgather dump_state flops_profiler gradient_predivide_factor graph_harvesting memory_breakdown \
    prescale_gradients seq_parallel_communication_data_type sparse_gradients steps_per_print tensorboard timers \
    use_data_before_expert_parallel_ wall_clock_breakdown wandb world_size zero_allow_untested_optimizer \
    zero_force_ds_cpu_optimizer";
const ZERO_TUNING: &str = "allgather_bucket_size allgather_partitions contiguous_gradients cpu_offload_use_pin_memory \
    elastic_checkpoint gather_16bit_weights_on_model_save ignore_unused_parameters leaf_module legacy_stage1 \
    load_from_fp32_weights log_trace_cache_warnings max_live_parameters max_reuse_distance memory_efficient_linear \
    mics_hierarchical_params_gather overlap_comm override_module_apply param_persistence_threshold \
    prefetch_bucket_size reduce_bucket_size reduce_scatter round_robin_gradients \
    stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save stage3_max_live_parameters \
    stage3_max_reuse_distance stage3_model_persistence_threshold stage3_module_granularity_threshold \
    stage3_param_persistence_threshold stage3_prefetch_bucket_size stage3_use_all_reduce_for_fetch_params \
    sub_group_size use_multi_rank_bucket_allreduce";

const OFFLOAD_TUNING: &str =
    "buffer_count buffer_size fast_init max_in_cpu nvme_path pin_memory pipeline_read pipeline_write ratio";
/// hasten has its own loss scale, and always keeps the weights in 32 bits.
const PRECISION_TUNING: &str = "auto_cast check_grad_overflow consecutive_hysteresis hysteresis immediate_grad_update \
    initial_scale_power loss_scale loss_scale_window min_loss_scale opt_level";

/// DeepSpeed's defaults, for a key that is absent and not `"auto"`.
const DEFAULT_WARMUP_MAX_LR: f64 = 1e-3;
const DEFAULT_WARMUP_STEPS: usize = 1000;

fn words(list: &str) -> Vec<&str> {
    list.split(' ').collect()
}

/// The names of the keys that were not used.
#[derive(Default)]
struct UnusedKeys {
    tuning: Vec<String>,
    unsupported: Vec<String>,
}

impl UnusedKeys {
    /// Takes the keys that are left in a section: those that `tuning` lists, and all the others as unsupported.
    fn collect_from(&mut self, mut section: Section, tuning: &str) {
        self.tuning.extend(section.take_all(&words(tuning)));
        self.unsupported.extend(section.rest());
    }
}

/// Lays the JSON over what `imported` already has.
pub fn from_deepspeed(json: &str, imported: &mut Imported) -> Result<(), String> {
    let keys = match serde_json::from_str(json.trim_start_matches('\u{feff}')) {
        Ok(Value::Object(keys)) => keys,
        Ok(_) => return Err("a DeepSpeed config is a JSON object".to_owned()),
        Err(error) => return Err(format!("it is not JSON: {error}")),
    };
    let mut top = Section::top(keys);
    let mut unused = UnusedKeys::default();
    if top.has("distributed_type") {
        return Err("this is accelerate's config. Pass it to `hasten launch --config_file`.".to_owned());
    }
    read_zero(top.section("zero_optimization")?, imported, &mut unused)?;
    read_precision(&mut top, imported, &mut unused)?;
    let mut tensor_parallel = top.section("tensor_parallel")?;
    if let Some(size) = tensor_parallel.count("autotp_size", 0)? {
        imported.tensor_parallel = Some(size.max(1));
    }
    unused.collect_from(tensor_parallel, "keep_module_on_host tp_grain_size tp_overlap_comm");

    let training = &mut imported.training;
    training.batch_size = top.count("train_batch_size", 1)?;
    training.micro_batch_size = top.count("train_micro_batch_size_per_gpu", 1)?;
    let implies_one_step = training.micro_batch_size.is_some() && !top.has("gradient_accumulation_steps");
    training.accumulation_steps = top.count("gradient_accumulation_steps", 1)?.or(training.accumulation_steps);
    if implies_one_step {
        training.accumulation_steps.get_or_insert(1);
    }
    training.max_grad_norm = top.number("gradient_clipping")?.or(training.max_grad_norm);
    read_optimizer(top.section("optimizer")?, training, &mut unused)?;
    read_scheduler(top.section("scheduler")?, training, &mut unused)?;

    unused.collect_from(top, TUNING);
    if !unused.unsupported.is_empty() {
        unused.unsupported.truncate(10);
        return Err(format!(
            "hasten does not support {}, which may change what is learnt. Remove it, or check its spelling.",
            unused.unsupported.join(" or ")
        ));
    }
    if !unused.tuning.is_empty() {
        imported.notices.push(format!(
            "no effect, because they only tune DeepSpeed's speed, memory or logs: {}",
            unused.tuning.join(", ")
        ));
    }
    Ok(())
}

fn read_zero(mut zero: Section, imported: &mut Imported, unused: &mut UnusedKeys) -> Result<(), String> {
    if let Some(stage) = zero.count("stage", 0)? {
        imported.set_stage(stage)?;
    }
    if imported.sharding < Some(crate::Sharding::Full) {
        imported.offload = imported.offload.min(Some(Offload::Optimizer));
    }
    read_partition_size(&mut zero, imported)?;
    let offloads = [
        ("offload_optimizer", "cpu_offload", Offload::Optimizer),
        ("offload_param", "cpu_offload_param", Offload::All),
    ];
    for (key, old_key, level) in offloads {
        let mut offload = zero.section(key)?;
        let old_key_is_on = zero.flag(old_key)? == Some(true);
        if let Some(device) = offload.text("device")? {
            imported.set_offload(&offload.name("device"), &device, level)?;
        } else if old_key_is_on {
            imported.set_offload(&offload.name("device"), "cpu", level)?;
        }
        unused.collect_from(offload, OFFLOAD_TUNING);
    }
    unused.collect_from(zero, ZERO_TUNING);
    Ok(())
}

/// MiCS shards within groups. ZeRO++ gathers the weights within them, and hasten keeps the optimizer's state there too.
fn read_partition_size(zero: &mut Section, imported: &mut Imported) -> Result<(), String> {
    // Each key has a value that turns it off.
    for (key, off) in [("zero_hpz_partition_size", 1), ("mics_shard_size", 0)] {
        let size = zero.take(key, "a whole number", Value::as_i64)?;
        if let Some(size) = size.filter(|size| *size > off) {
            imported.shard_group = Some(ShardGroup::Size(size as usize));
            imported.notices.push(format!(
                "{key} asks for shard groups of {size}. In a larger job, each group holds the whole optimizer's state"
            ));
        }
    }
    Ok(())
}

fn read_precision(top: &mut Section, imported: &mut Imported, unused: &mut UnusedKeys) -> Result<(), String> {
    let mut chosen = Vec::new();
    let mut is_auto = false;
    let is_stated = ["fp16", "bf16", "bfloat16"].iter().any(|key| top.has(key));
    for (key, precision) in
        [("fp16", MixedPrecision::Fp16), ("bf16", MixedPrecision::Bf16), ("bfloat16", MixedPrecision::Bf16)]
    {
        let mut section = top.section(key)?;
        let has_switch = section.has("enabled");
        match section.flag("enabled")? {
            Some(true) => {
                chosen.push(precision);
                unused.collect_from(section, PRECISION_TUNING);
            }
            Some(false) => {}
            None => is_auto |= has_switch,
        }
    }
    match chosen[..] {
        [] if is_stated && !is_auto => imported.precision = Some(MixedPrecision::No),
        [] => {}
        [precision] => imported.precision = Some(precision),
        _ => return Err("fp16.enabled and bf16.enabled are both true. Turn one off.".to_owned()),
    }
    let compression = |value: &Value| match value.as_str()? {
        "fp32" => Some(Compression::None),
        "fp16" => Some(Compression::Fp16),
        "bf16" | "bfp16" => Some(Compression::Bf16),
        _ => None,
    };
    imported.compression = top.take("communication_data_type", "fp32, fp16 or bf16", compression)?;
    Ok(())
}

fn fraction(value: &Value) -> Option<f64> {
    value.as_f64().filter(|number| (0.0..1.0).contains(number))
}

fn two_fractions(value: &Value) -> Option<[f64; 2]> {
    let [first, second] = value.as_array()?.as_slice() else { return None };
    Some([fraction(first)?, fraction(second)?])
}

fn read_optimizer(mut optimizer: Section, training: &mut Training, unused: &mut UnusedKeys) -> Result<(), String> {
    let mut params = optimizer.section("params")?;
    if let Some(name) = optimizer.text("type")? {
        training.lr = params.number("lr")?;
        training.weight_decay = params.number("weight_decay")?;
        match name.as_str() {
            "adam" | "adamw" => {
                training.optimizer = Some(OptimizerKind::AdamW);
                training.betas = params.take("betas", "two numbers that are at least 0 and below 1", two_fractions)?;
                training.epsilon = params.number("eps")?;
                training.couples_decay = params.flag("adam_w_mode")? == Some(false) && name == "adam";
                if params.flag("bias_correction")? == Some(false) {
                    unused.unsupported.push(params.name("bias_correction"));
                }
            }
            "sgd" => {
                training.optimizer = Some(OptimizerKind::Sgd);
                training.momentum = params.take("momentum", "at least 0 and below 1", fraction)?;
            }
            _ => return Err(format!("optimizer.type is {name}, and hasten has AdamW, Adam and SGD")),
        }
        unused.tuning.extend(params.take_all(&["torch_adam", "fused", "foreach"]));
    }
    unused.tuning.extend(optimizer.take_all(&["legacy_fusion"]));
    unused.unsupported.extend([params.rest(), optimizer.rest()].concat());
    Ok(())
}

fn read_scheduler(mut scheduler: Section, training: &mut Training, unused: &mut UnusedKeys) -> Result<(), String> {
    let mut params = scheduler.section("params")?;
    if let Some(name) = scheduler.text("type")? {
        let decay = match name.as_str() {
            "warmuplr" => Decay::Constant,
            "warmupdecaylr" => Decay::Linear,
            "warmupcosinelr" => Decay::Cosine,
            _ => {
                return Err(format!(
                    "scheduler.type is {name}, and hasten has WarmupLR, WarmupDecayLR and WarmupCosineLR"
                ));
            }
        };
        let is_logarithmic = |value: &Value| match value.as_str()? {
            "log" => Some(true),
            "linear" => Some(false),
            _ => None,
        };
        let mut curve = Curve {
            is_logarithmic: params.take("warmup_type", "log or linear", is_logarithmic)?.unwrap_or(true),
            first_rate: 0.0,
            last_rate: 0.0,
            total_steps: params.count("total_num_steps", 1)?,
        };
        let mut least_lr = 0.0;
        if decay == Decay::Cosine {
            curve.first_rate = params.number("warmup_min_ratio")?.unwrap_or(0.0);
            curve.last_rate = params.number("cos_min_ratio")?.unwrap_or(1e-4);
        } else {
            // These schedules overwrite the optimizer's rate.
            if decay == Decay::Linear && !params.has("warmup_max_lr") {
                training.lr = Some(DEFAULT_WARMUP_MAX_LR);
            }
            training.lr = params.number("warmup_max_lr")?.or(training.lr);
            least_lr = params.number("warmup_min_lr")?.unwrap_or(0.0);
        }
        let default_warmup_steps = if params.has("warmup_num_steps") { None } else { Some(DEFAULT_WARMUP_STEPS) };
        let warmup_steps = params.count("warmup_num_steps", 0)?.or(default_warmup_steps);
        params.take("last_batch_iteration", "-1", |value| (*value == -1).then_some(()))?;
        training.scheduler = Some(Scheduler { decay, warmup_steps, least_lr, curve });
    }
    unused.unsupported.extend([params.rest(), scheduler.rest()].concat());
    Ok(())
}
