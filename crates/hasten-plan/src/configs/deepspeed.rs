//! DeepSpeed's JSON. `"auto"` leaves a value to the flags and their defaults.

use serde_json::Value;

use super::section::Section;
use super::{Imported, MixedPrecision, OptimizerKind, Scheduler, Training};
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
    mics_hierarchical_params_gather mics_shard_size overlap_comm override_module_apply param_persistence_threshold \
    prefetch_bucket_size reduce_bucket_size reduce_scatter round_robin_gradients \
    stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save stage3_max_live_parameters \
    stage3_max_reuse_distance stage3_model_persistence_threshold stage3_module_granularity_threshold \
    stage3_param_persistence_threshold stage3_prefetch_bucket_size stage3_use_all_reduce_for_fetch_params \
    sub_group_size use_multi_rank_bucket_allreduce zero_hpz_partition_size";

const OFFLOAD_TUNING: &str =
    "buffer_count buffer_size fast_init max_in_cpu nvme_path pin_memory pipeline_read pipeline_write ratio";
/// hasten has its own loss scale, and always keeps the weights in 32 bits.
const PRECISION_TUNING: &str = "auto_cast check_grad_overflow consecutive_hysteresis hysteresis immediate_grad_update \
    initial_scale_power loss_scale loss_scale_window min_loss_scale opt_level";

fn words(list: &str) -> Vec<&str> {
    list.split(' ').collect()
}

/// The names of the keys that were not used.
#[derive(Default)]
struct Left {
    tuning: Vec<String>,
    unsupported: Vec<String>,
}

impl Left {
    fn sort(&mut self, mut section: Section, tuning: &str) {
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
    let (mut top, mut left) = (Section::top(keys), Left::default());
    if top.has("distributed_type") {
        return Err("this is accelerate's config. Pass it to `hasten launch --config_file`.".to_owned());
    }
    read_zero(top.section("zero_optimization")?, imported, &mut left)?;
    read_precision(&mut top, imported, &mut left)?;
    let mut tensor_parallel = top.section("tensor_parallel")?;
    imported.tensor_parallel =
        tensor_parallel.count("autotp_size", 0)?.map(|size| size.max(1)).or(imported.tensor_parallel);
    left.sort(tensor_parallel, "keep_module_on_host tp_grain_size tp_overlap_comm");

    let training = &mut imported.training;
    training.batch_size = top.count("train_batch_size", 1)?;
    training.micro_batch_size = top.count("train_micro_batch_size_per_gpu", 1)?;
    let unstated = (training.micro_batch_size.is_some() && !top.has("gradient_accumulation_steps")).then_some(1);
    training.accumulation_steps =
        top.count("gradient_accumulation_steps", 1)?.or(training.accumulation_steps).or(unstated);
    training.max_grad_norm = top.number("gradient_clipping")?.or(training.max_grad_norm);
    read_optimizer(top.section("optimizer")?, training, &mut left)?;
    read_scheduler(top.section("scheduler")?, training, &mut left)?;

    left.sort(top, TUNING);
    if !left.unsupported.is_empty() {
        left.unsupported.truncate(10);
        return Err(format!(
            "hasten does not support {}, which may change what is learnt. Remove it, or check its spelling.",
            left.unsupported.join(" or ")
        ));
    }
    if !left.tuning.is_empty() {
        imported.notices.push(format!(
            "no effect, because they only tune DeepSpeed's speed, memory or logs: {}",
            left.tuning.join(", ")
        ));
    }
    Ok(())
}

fn read_zero(mut zero: Section, imported: &mut Imported, left: &mut Left) -> Result<(), String> {
    zero.count("stage", 0)?.into_iter().try_for_each(|stage| imported.set_stage(stage))?;
    if imported.sharding < Some(crate::Sharding::Full) {
        imported.offload = imported.offload.min(Some(Offload::Optimizer));
    }
    let offloads = [
        ("offload_optimizer", "cpu_offload", Offload::Optimizer),
        ("offload_param", "cpu_offload_param", Offload::All),
    ];
    for (key, old_key, level) in offloads {
        let mut offload = zero.section(key)?;
        let of_old_key = zero.flag(old_key)?.filter(|is_on| *is_on).map(|_| "cpu".to_owned());
        if let Some(device) = offload.text("device")?.or(of_old_key) {
            imported.set_offload(&offload.name("device"), &device, level)?;
        }
        left.sort(offload, OFFLOAD_TUNING);
    }
    left.sort(zero, ZERO_TUNING);
    Ok(())
}

fn read_precision(top: &mut Section, imported: &mut Imported, left: &mut Left) -> Result<(), String> {
    let (mut chosen, mut is_open) = (Vec::new(), false);
    let is_stated = ["fp16", "bf16", "bfloat16"].iter().any(|key| top.has(key));
    for (key, name) in
        [("fp16", MixedPrecision::Fp16), ("bf16", MixedPrecision::Bf16), ("bfloat16", MixedPrecision::Bf16)]
    {
        let mut section = top.section(key)?;
        let has_switch = section.has("enabled");
        match section.flag("enabled")? {
            Some(true) => {
                chosen.push(name);
                left.sort(section, PRECISION_TUNING);
            }
            Some(false) => {}
            None => is_open |= has_switch,
        }
    }
    match chosen[..] {
        [] if is_stated && !is_open => imported.precision = Some(MixedPrecision::No),
        [] => {}
        [name] => imported.precision = Some(name),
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

fn read_optimizer(mut optimizer: Section, training: &mut Training, left: &mut Left) -> Result<(), String> {
    let mut parameters = optimizer.section("params")?;
    if let Some(name) = optimizer.text("type")? {
        (training.lr, training.weight_decay) = (parameters.number("lr")?, parameters.number("weight_decay")?);
        match name.as_str() {
            "adam" | "adamw" => {
                let pair = |value: &Value| match value.as_array()?.as_slice() {
                    [first, second] => Some([fraction(first)?, fraction(second)?]),
                    _ => None,
                };
                training.optimizer = Some(OptimizerKind::AdamW);
                (training.betas, training.epsilon) = (
                    parameters.take("betas", "two numbers that are at least 0 and below 1", pair)?,
                    parameters.number("eps")?,
                );
                training.couples_decay = parameters.flag("adam_w_mode")? == Some(false) && name == "adam";
                if parameters.flag("bias_correction")? == Some(false) {
                    left.unsupported.push(parameters.name("bias_correction"));
                }
            }
            "sgd" => {
                training.optimizer = Some(OptimizerKind::Sgd);
                training.momentum = parameters.take("momentum", "at least 0 and below 1", fraction)?;
            }
            _ => return Err(format!("optimizer.type is {name}, and hasten has AdamW, Adam and SGD")),
        }
        left.tuning.extend(parameters.take_all(&["torch_adam", "fused", "foreach"]));
    }
    left.tuning.extend(optimizer.take_all(&["legacy_fusion"]));
    left.unsupported.extend([parameters.rest(), optimizer.rest()].concat());
    Ok(())
}

fn read_scheduler(mut scheduler: Section, training: &mut Training, left: &mut Left) -> Result<(), String> {
    let mut parameters = scheduler.section("params")?;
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
        let is_logarithmic = |value: &Value| ["linear", "log"].iter().position(|name| value == name).map(|at| at == 1);
        let mut curve = Curve {
            is_logarithmic: parameters.take("warmup_type", "log or linear", is_logarithmic)?.unwrap_or(true),
            first_rate: 0.0,
            last_rate: 0.0,
            total_steps: parameters.count("total_num_steps", 1)?,
        };
        let mut least_lr = 0.0;
        if decay == Decay::Cosine {
            curve.first_rate = parameters.number("warmup_min_ratio")?.unwrap_or(0.0);
            curve.last_rate = parameters.number("cos_min_ratio")?.unwrap_or(1e-4);
        } else {
            // These schedules overwrite the optimizer's rate.
            let unstated = (decay == Decay::Linear && !parameters.has("warmup_max_lr")).then_some(1e-3);
            training.lr = parameters.number("warmup_max_lr")?.or(unstated).or(training.lr);
            least_lr = parameters.number("warmup_min_lr")?.unwrap_or(0.0);
        }
        let unstated = (!parameters.has("warmup_num_steps")).then_some(1000);
        let warmup_steps = parameters.count("warmup_num_steps", 0)?.or(unstated);
        parameters.take("last_batch_iteration", "-1", |value| (*value == -1).then_some(()))?;
        training.scheduler = Some(Scheduler { decay, warmup_steps, least_lr, curve });
    }
    left.unsupported.extend([parameters.rest(), scheduler.rest()].concat());
    Ok(())
}
