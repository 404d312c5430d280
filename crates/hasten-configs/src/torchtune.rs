//! torchtune's configs. They do not name their recipe, so the objective is told by the loss and the teacher.

use crate::keys::Keys;
use crate::trainer::{self, FOUR_BITS, NO_TRACKER, OTHER_OPTIMIZER, PAGED};
use crate::{parallel, qat, torchtune_data};

const CROSS_ENTROPIES: [&str; 3] = ["LinearCrossEntropyLoss", "CEWithChunkedOutputLoss", "CrossEntropyLoss"];
const MODEL_SIZES: &str = "model.vocab_size model.num_layers model.num_heads model.num_kv_heads model.embed_dim \
    model.intermediate_dim model.max_seq_len model.norm_eps model.rope_base model.head_dim";
const TOKENIZER_FILES: &str = "tokenizer._component_ tokenizer.path tokenizer.merges_file tokenizer.merges_path \
    tokenizer.vocab_path tokenizer.special_tokens_path";
const SPEED: &str = "compile enable_activation_offloading activation_offloading_use_streams custom_sharded_layers \
    tensor_parallel_plan data_parallel_shard_dim memory_efficient_fsdp_wrap low_cpu_ram \
    ac_option enable_async_checkpointing cudnn_deterministic_mode batch_size_val optimizer.fused optimizer.foreach \
    loss.num_output_chunks kd_loss.num_output_chunks use_flex";

pub(crate) fn claims_override(key: &str, value: &str) -> bool {
    match key {
        "batch_size" | "gradient_accumulation_steps" | "epochs" | "seed" => true,
        "model" => value.starts_with("torchtune."),
        "optimizer" => value.contains('.'),
        _ => false,
    }
}

pub(crate) fn translate(keys: &mut Keys) {
    if refuse_other_recipes(keys) {
        return;
    }
    model(keys);
    objective(keys);
    lora(keys);
    qat::torchtune(keys);
    torchtune_data::translate(keys);
    optimizer(keys);
    schedule(keys);
    device_and_batch(keys);
    output(keys);
    keys.only_speed(SPEED);
}

/// The last part of a block's `_component_`.
pub(crate) fn component(keys: &mut Keys, block: &str) -> Option<String> {
    let path = keys.text(&format!("{block}._component_"))?;
    path.rsplit('.').next().map(str::to_owned)
}

/// Those recipes have dozens of keys of their own, which need not be listed one by one.
fn refuse_other_recipes(keys: &mut Keys) -> bool {
    if keys.has("policy_model") {
        keys.refuse_with("policy_model", "hasten has no PPO", "*");
    } else if let Some(key) = ["reward_functions", "grpo_samples"].into_iter().find(|key| keys.has(key)) {
        keys.refuse_with(key, "hasten cannot run torchtune's rewards. Its own GRPO is --objective grpo", "*");
    } else if !keys.has("optimizer dataset datasets") {
        keys.refuse_with("optimizer", "there is none, so this is no config for training", "*");
    } else {
        return false;
    }
    true
}

fn model(keys: &mut Keys) {
    keys.copy("checkpointer.keep_last_n_checkpoints", "keep_checkpoints");
    if keys.has("ref_checkpointer") && !keys.user_gave("model") {
        let key = "ref_checkpointer.checkpoint_dir";
        if keys.value(key) != keys.value("checkpointer.checkpoint_dir") {
            keys.refuse(key, "in hasten the reference is the model as the run begins");
        }
    }
    keys.unused("ref_checkpointer", "the reference is the model as the run begins");
    keys.lacks("resize_token_embeddings", "such switch. --add-tokens grows the tables");
    keys.lacks("model.attn_dropout", "rate for attention's dropout alone");
    vision(keys);

    if keys.user_gave("model") {
        keys.replaced_by("model", &format!("checkpointer {TOKENIZER_FILES} {MODEL_SIZES}"));
        return;
    }
    if component(keys, "checkpointer").is_some_and(|name| name != "FullModelHFCheckpointer") {
        keys.refuse("checkpointer._component_", "hasten reads Hugging Face's format. Pass model=HUB_ID");
    }
    keys.lacks("checkpointer.adapter_checkpoint", "reader for torchtune's adapter files. Pass PEFT's folder as model=");
    keys.copy("checkpointer.checkpoint_dir", "model");
    keys.remark("checkpointer.checkpoint_dir", "model=HUB_ID needs no `tune download`");
    keys.unused(&format!("checkpointer {TOKENIZER_FILES} {MODEL_SIZES}"), "read from the model's folder");
}

/// Text gives a vision encoder no gradient, so such a model trains as a text model does, unless its decoder is frozen.
fn vision(keys: &mut Keys) {
    const OF_IMAGES: &str =
        "model.encoder_trainable model.fusion_trainable model.image_size tokenizer.image_size tokenizer.max_num_tiles";
    let builder = component(keys, "model").unwrap_or_default();
    // By default Llama 4 trains its decoder, and Llama 3.2 Vision does not.
    if keys.has("model.decoder_trainable") || builder.contains("llama4") {
        keys.must_be("model.decoder_trainable", &[if builder.contains("lora_") { "lora" } else { "true" }]);
        keys.unused(OF_IMAGES, "hasten trains on text alone");
    }
    keys.lacks(OF_IMAGES, "training on images");
}

fn objective(keys: &mut Keys) {
    const LOSS: &str = "loss._component_";
    let loss = component(keys, "loss").unwrap_or_else(|| CROSS_ENTROPIES[0].to_owned());
    if loss == "DPOLoss" {
        keys.set(LOSS, "objective", "dpo");
        keys.copy_or("loss.beta", "beta", 0.1);
    } else if !CROSS_ENTROPIES.contains(&loss.as_str()) {
        keys.refuse_with(LOSS, "hasten has no such loss", "loss");
    } else if keys.has("teacher_model teacher_checkpointer kd_loss") {
        keys.set(LOSS, "objective", "distill");
        teacher(keys);
    } else {
        keys.set(LOSS, "objective", "sft");
    }
    keys.lacks("loss.label_smoothing", "label smoothing");
    keys.must_be("loss.ignore_index", &["-100"]);
}

fn teacher(keys: &mut Keys) {
    keys.copy("teacher_checkpointer.checkpoint_dir", "teacher");
    keys.copy_or("kd_ratio", "kd_ratio", 0.5);
    if component(keys, "kd_loss").is_some_and(|name| !name.starts_with("ForwardKL")) {
        keys.refuse("kd_loss._component_", "hasten distils by the forward KL divergence");
    }
    keys.unused("kd_loss._component_", "what hasten does anyway");
    keys.unused("teacher_model teacher_checkpointer", "read from the teacher's folder");
}

/// The builder's name says whether there is an adapter: `llama3_8b`, `lora_llama3_8b` or `qlora_llama3_8b`.
fn lora(keys: &mut Keys) {
    const BUILDER: &str = "model._component_";
    let path = keys.text(BUILDER).unwrap_or_default();
    let builder = component(keys, "model").unwrap_or_default();
    if !path.is_empty() && !path.starts_with("torchtune.models.") {
        keys.refuse_with(BUILDER, "hasten cannot run a model's Python builder", "model");
        return;
    }
    if !builder.starts_with("lora_") && !builder.starts_with("qlora_") {
        keys.remark(BUILDER, "the whole model is trained");
        return;
    }
    keys.remark(BUILDER, "an adapter is trained");
    if keys.switch("model.quantize_base").unwrap_or(builder.starts_with("qlora_")) {
        keys.set(if keys.has("model.quantize_base") { "model.quantize_base" } else { BUILDER }, "quantize", "nf4");
    }
    keys.unused("model.quantize_base", "empty or off");
    keys.copy_or("model.lora_rank", "lora_rank", 8);
    keys.copy_or("model.lora_alpha", "lora_alpha", 16);
    keys.copy_or("model.lora_dropout", "lora_dropout", 0);
    keys.copy_switch("model.use_dora", "lora_dora");

    if keys.user_gave("lora_targets") {
        keys.replaced_by("lora_targets", "model.lora_attn_modules model.apply_lora_to_mlp model.apply_lora_to_output");
        return;
    }
    keys.lacks("model.apply_lora_to_output", "LoRA on the head");
    if builder.contains("_phi") && !keys.user_gave("model") {
        let reason = "Phi's checkpoints fuse these layers. Pass lora_targets=qkv_proj,o_proj,gate_up_proj,down_proj";
        keys.refuse("model.lora_attn_modules", reason);
    }
    let attention = keys.list("model.lora_attn_modules");
    let mut targets: Vec<_> = attention.iter().map(|name| name.replace("output_proj", "o_proj")).collect();
    if keys.is_on("model.apply_lora_to_mlp") {
        targets.extend(["gate_proj", "up_proj", "down_proj"].map(str::to_owned));
        keys.remark("model.apply_lora_to_mlp", "gate_proj, up_proj and down_proj are among lora_targets");
    }
    if targets.is_empty() {
        keys.refuse("model.lora_attn_modules", "it must name the layers to adapt");
    } else {
        keys.set_list("model.lora_attn_modules", "lora_targets", targets);
    }
}

/// The arguments go to the optimizer's class as they are, so the defaults are that class's.
fn optimizer(keys: &mut Keys) {
    const CLASS: &str = "optimizer._component_";
    let class = component(keys, "optimizer").unwrap_or_default();
    match class.trim_start_matches("Paged") {
        _ if keys.user_gave("optimizer") => keys.replaced_by("optimizer", CLASS),
        "AdamW" | "AdamW32bit" => keys.set(CLASS, "optimizer", "adamw"),
        "AdamW8bit" | "AdamW4bit" => keys.set(CLASS, "optimizer", "adamw-8bit"),
        "Adam" if keys.number("optimizer.weight_decay").unwrap_or(0.0) == 0.0 => keys.set(CLASS, "optimizer", "adamw"),
        "SGD" => keys.set(CLASS, "optimizer", "sgd"),
        _ => keys.refuse(CLASS, OTHER_OPTIMIZER),
    }
    if class.starts_with("Paged") && !keys.user_gave("optimizer") {
        keys.differs(CLASS, PAGED);
    } else if class == "AdamW4bit" && !keys.user_gave("optimizer") {
        keys.differs(CLASS, FOUR_BITS);
    }
    keys.copy_or("optimizer.lr", "lr", "1e-3");
    keys.copy_or("optimizer.weight_decay", "weight_decay", if class.contains("AdamW") { 0.01 } else { 0.0 });
    keys.set("optimizer.weight_decay", "decay_all", true);
    if keys.option("optimizer") == Some("sgd") {
        keys.copy("optimizer.momentum", "momentum");
    } else {
        match keys.list("optimizer.betas").as_slice() {
            [] => {}
            [beta1, beta2] => {
                keys.set("optimizer.betas", "adam_beta1", beta1);
                keys.set("optimizer.betas", "adam_beta2", beta2);
            }
            _ => keys.refuse("optimizer.betas", "it must be two numbers"),
        }
        keys.copy("optimizer.eps", "adam_epsilon");
    }
    keys.lacks("optimizer.amsgrad optimizer.nesterov optimizer.dampening optimizer.maximize", "such optimizer");
    // `inf` is how a config has the norm logged and not clipped.
    let norm = keys.number("clip_grad_norm").filter(|norm| norm.is_finite());
    keys.set("clip_grad_norm", "max_grad_norm", norm.unwrap_or(0.0));
}

fn schedule(keys: &mut Keys) {
    const CLASS: &str = "lr_scheduler._component_";
    match component(keys, "lr_scheduler").as_deref() {
        None => {
            keys.set("lr_scheduler", "lr_schedule", "constant");
            keys.set("lr_scheduler", "warmup_steps", 0);
        }
        Some("get_cosine_schedule_with_warmup") => {
            keys.set(CLASS, "lr_schedule", "cosine");
            keys.copy_or("lr_scheduler.num_warmup_steps", "warmup_steps", 0);
            keys.must_be("lr_scheduler.num_cycles", &["0.5"]);
        }
        Some(_) if keys.user_gave("lr_schedule") => keys.replaced_by("lr_schedule", "lr_scheduler"),
        Some(_) => keys.refuse_with(CLASS, "hasten has no such schedule. Pass --lr-schedule", "lr_scheduler"),
    }
    keys.copy_or("epochs", "epochs", 1);
    if let Some(steps) = keys.count("max_steps_per_epoch") {
        let epochs = keys.option("epochs").and_then(|epochs| epochs.parse().ok()).unwrap_or(1);
        keys.set("max_steps_per_epoch", "step_limit", steps.saturating_mul(epochs));
    }
    if keys.has("seed") {
        keys.copy("seed", "seed");
    } else {
        keys.remark("seed", "hasten's own seed, where torchtune would draw one");
    }
}

fn device_and_batch(keys: &mut Keys) {
    keys.copy("device", "device");
    match keys.text("dtype").as_deref() {
        _ if keys.user_gave("precision") => keys.replaced_by("precision", "dtype"),
        Some("bf16") => keys.set("dtype", "precision", "pure-bf16"),
        Some("fp32") | None => keys.set("dtype", "precision", "fp32"),
        Some(_) => keys.refuse("dtype", "it must be bf16 or fp32"),
    }
    if keys.is_on("enable_fp8_training") {
        keys.set("enable_fp8_training", "precision", "fp8");
    }
    keys.copy_switch("enable_activation_checkpointing", "activation_checkpointing");
    if keys.has("ac_mode") {
        keys.set("ac_mode", "activation_checkpointing", true);
    }
    keys.copy_switch("optimizer_in_bwd", "optimizer_in_backward");

    // Every recipe for several devices shards the model.
    let offload_key = ["fsdp_cpu_offload", "fsdp.cpu_offload"].into_iter().find(|key| keys.is_on(key));
    let level = if keys.switch("fsdp_reshard_after_forward") == Some(false) { "gradients" } else { "full" };
    if keys.context.processes > 1 || offload_key.is_some() {
        parallel::fsdp(keys, "fsdp_reshard_after_forward", level, offload_key);
    }
    keys.only_speed("fsdp_reshard_after_forward fsdp.cpu_offload fp8_recipe_name");

    let tensor_parallel = parallel::degree(keys, "tensor_parallel_dim", "tensor_parallel");
    let context_parallel = parallel::degree(keys, "context_parallel_dim", "context_parallel");
    parallel::replicas(keys, "data_parallel_replicate_dim");
    let factors = ["batch_size", "gradient_accumulation_steps"].map(|key| (key, keys.count(key).unwrap_or(1)));
    parallel::batch_size(keys, &factors, tensor_parallel.saturating_mul(context_parallel));
    keys.remark("batch_size", "an epoch's last, smaller batch is trained too, where torchtune drops it");
}

fn output(keys: &mut Keys) {
    const LOGGER: &str = "metric_logger._component_";
    keys.copy("output_dir", "output");
    trainer::resume(keys, "resume_from_checkpoint");
    if keys.has("save_every_n_steps") {
        keys.copy("save_every_n_steps", "save_every");
    } else {
        keys.set("save_every_n_steps", "saves_per_epoch", 1);
    }
    if keys.option("lora_rank").is_some() && keys.switch("save_adapter_weights_only") != Some(true) {
        keys.remark("save_adapter_weights_only", "hasten saves the adapter alone. `hasten merge-weights` merges it");
    }
    keys.unused("save_adapter_weights_only", "what hasten does anyway");

    match component(keys, "metric_logger").as_deref() {
        None | Some("DiskLogger" | "StdoutLogger") => {}
        Some("TensorBoardLogger") => keys.set(LOGGER, "tracker", "tensorboard"),
        Some("WandBLogger") => {
            keys.set(LOGGER, "tracker", "wandb");
            keys.copy_or("metric_logger.project", "tracker_project", "torchtune");
            keys.copy("metric_logger.name", "run_name");
            keys.lacks("metric_logger.entity metric_logger.mode", "such option. Set WANDB_ENTITY or WANDB_MODE");
        }
        Some("MLFlowLogger") => {
            keys.set(LOGGER, "tracker", "mlflow");
            keys.copy("metric_logger.experiment_name", "tracker_project");
            keys.copy("metric_logger.run_name", "run_name");
            keys.lacks("metric_logger.tracking_uri", "such option. Set MLFLOW_TRACKING_URI");
        }
        Some(_) => keys.notice(LOGGER, NO_TRACKER),
    }
    keys.notice("profiler.enabled", "hasten does not run PyTorch's profiler");
    keys.only_logging("metric_logger profiler log_every_n_steps log_peak_memory_stats log_level");
}
