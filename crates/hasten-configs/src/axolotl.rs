//! Axolotl's configs.

use crate::keys::Keys;
use crate::trainer::{self, LINEAR_LAYERS, NO_TRACKER};
use crate::{axolotl_data, parallel, qat};

const SPEED: &str = "attn_implementation flash_attention flash_attn_cross_entropy flash_attn_fuse_mlp flash_attn_d512 \
    flash_attn_rms_norm flash_optimum sdp_attention xformers_attention eager_attention flex_attention \
    flex_attn_compile_kwargs sdpa_varlen large_head_attention fused_attn_kernel gemma4_hybrid_attn_impl liger_* \
    cut_cross_entropy chunked_cross_entropy* tiled_mlp* lora_mlp_kernel lora_qkv_kernel lora_o_kernel \
    lora_embedding_kernel use_kernels use_scattermoe use_sonicmoe use_dsv4_kernels use_glm_dsa_kernels \
    experts_implementation llama4_linearized_experts activation_offloading layer_offloading selective_checkpointing \
    experimental_skip_move_to_device qlora_sharded_model_loading lora_on_cpu device device_map max_memory \
    gpu_memory_limit world_size gc_steps gc_collect_steps deepcompile fsdp_final_state_dict_type expert_parallel_* \
    heads_k_stride ring_attn_func eval_batch_size use_ray embeddings_skip_upcast fp32_norms \
    fp32_norm_classes resize_token_embeddings_to_32x precompute_ref_log_probs dpo_use_liger_kernel dpo_padding_free \
    accelerator_config.gradient_accumulation_kwargs.sync_each_batch bnb_config_kwargs.bnb_4bit_use_double_quant \
    bnb_config_kwargs.bnb_4bit_quant_storage bnb_config_kwargs.bnb_4bit_compute_dtype";
/// Plugins that only bring kernels, a split of the model, or a tracker.
const HARMLESS_PLUGINS: [&str; 5] =
    ["CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin", "ExpertParallelPlugin", "SwanLabPlugin"];
/// Keys of Axolotl's own examples that are in no schema of its, and that `validate_config` therefore drops.
const NEVER_READ: &str = "eta_min adam_eps test_value context_parapllel_size";
/// What hasten lacks: the key that turns it on, its other keys, and its name.
const LACKING: [(&str, &str, &str); 22] = [
    ("quantization", "", "quantising of the finished model"),
    ("nvfp4_merge_aware dsv4_fp4_grouped_mode", "", "training in NVFP4"),
    ("use_onebitllms", "", "ternary training"),
    ("reward_model process_reward_model", "num_labels center_rewards_coefficient", "training of reward models"),
    ("unfrozen_parameters", "", "way to unfreeze weights beside an adapter but lora_modules_to_save"),
    ("reinit_weights", "", "training from scratch"),
    ("train_on_inputs", "", "training on prompts. A column of plain `text` is trained whole"),
    ("use_eaft", "eaft_*", "EAFT loss"),
    ("diffusion", "", "diffusion training"),
    ("llmcompressor", "", "pruning"),
    ("relora", "relora_*", "ReLoRA"),
    ("jagged_restart_steps", "jagged_restart_*", "restarts of the schedule"),
    ("lisa_n_layers", "lisa_*", "LISA"),
    ("cosine_constant_lr_ratio", "", "schedule that ends early"),
    ("embedding_lr embedding_lr_scale lr_groups", "", "rates for single layers"),
    ("peft peft_layer_replication", "peft_layers_pattern", "such kind of LoRA"),
    ("lora_rank_pattern lora_alpha_pattern lora_exclude_modules peft_trainable_token_indices", "", "such LoRA option"),
    ("sage_attention s2_attention scaling_softmax", "scaling_softmax_*", "such attention"),
    ("use_pose", "pose_*", "PoSE"),
    ("fix_untrained_tokens shrink_embeddings added_tokens_overrides", "", "such change to the vocabulary"),
    ("dpo_use_weighting dpo_loss_weights dpo_norm_loss rpo_alpha cpo_alpha simpo_gamma", "", "such preference loss"),
    ("trainer_cls merge_lora", "", "such job. `hasten merge-weights` merges an adapter"),
];

pub(crate) fn claims_override(key: &str, value: &str) -> bool {
    match key {
        "batch_size"
        | "micro_batch_size"
        | "gradient_accumulation_steps"
        | "max_steps"
        | "warmup_steps"
        | "lora_modules_to_save" => true,
        // hasten's take no 0.
        "evals_per_epoch" | "saves_per_epoch" => value == "0",
        "optimizer" => !matches!(value, "adamw" | "adamw-8bit"),
        // hasten's is a file or a model, and Axolotl's is a name.
        "chat_template" => !value.contains(['/', '.']),
        _ => false,
    }
}

pub(crate) fn translate(keys: &mut Keys) {
    model(keys);
    objective(keys);
    adapter(keys);
    qat::axolotl(keys);
    axolotl_data::translate(keys);
    optimization(keys);
    device_and_batch(keys);
    evaluation(keys);
    output(keys);
    trackers(keys);
    trainer::translate_common(keys);

    let plugins = keys.list("plugins");
    if !plugins.iter().all(|plugin| HARMLESS_PLUGINS.iter().any(|name| plugin.ends_with(name))) {
        keys.refuse("plugins", "hasten cannot run Axolotl's plugins");
    }
    keys.only_speed("plugins");
    keys.only_speed(SPEED);
    keys.notice(NEVER_READ, "left out, as Axolotl itself has no such key and ignores it");
    for (switches, settings, feature) in LACKING {
        keys.lacks(switches, feature);
        keys.of_something_off(settings);
    }
    keys.unused("strict hf_use_auth_token", "what hasten does anyway");
}

fn model(keys: &mut Keys) {
    const OF_THE_MODEL: &str = "model_type type_of_model cls_model_config tokenizer_type tokenizer_use_fast \
        tokenizer_legacy tokenizer_use_mistral_common tokenizer_save_jinja_files gptq gptq_* \
        is_llama_derived_model is_mistral_derived_model is_qwen_derived_model is_falcon_derived_model";
    const OTHER_FILES: [&str; 2] = ["base_model_config", "tokenizer_config"];
    const QUANTIZED: &str = "model_quantization_config model_quantization_config_kwargs";
    trainer::model(keys, "base_model", "revision_of_model");
    // Here even `false` and 0 change the model.
    for key in ["model_config", "overrides_of_model_config", "overrides_of_model_kwargs", "rope_scaling"] {
        if keys.has(key) {
            keys.refuse_with(key, "hasten takes the model's config as it is", key);
        }
    }
    keys.unused("freeze_mm_modules", "what hasten does anyway");
    if keys.user_gave("model") {
        keys.replaced_by(
            "model",
            &format!("{OF_THE_MODEL} {QUANTIZED} dsv4_fp4_grouped_mode {}", OTHER_FILES.join(" ")),
        );
        return;
    }
    for key in OTHER_FILES {
        if keys.has(key) && keys.value(key) != keys.value("base_model") {
            keys.refuse(key, "hasten takes the config and the tokenizer from the model's own folder");
        }
        keys.unused(key, "read from the model's folder");
    }
    if keys.switch("model_quantization_config_kwargs.dequantize") == Some(true) {
        keys.unused(QUANTIZED, "what hasten does anyway");
    }
    keys.lacks(QUANTIZED, "such quantisation. It has quantize=nf4 and int8");
    keys.notice("tokenizer_use_mistral_common", "hasten uses the model's tokenizer.json and chat template");
    keys.unused(OF_THE_MODEL, "read from the model's folder");
}

fn objective(keys: &mut Keys) {
    match keys.text("rl").as_deref() {
        None => keys.set("rl", "objective", "sft"),
        Some(name @ ("dpo" | "orpo" | "kto")) => {
            keys.set("rl", "objective", name);
            let betas = ["trl.beta", "rl_beta", "dpo_beta", "orpo_alpha"];
            let beta = betas.into_iter().find(|key| keys.has(key)).unwrap_or("rl_beta");
            keys.copy_or(beta, "beta", 0.1);
            keys.unused(&betas.join(" "), format!("overruled by {beta}"));
            if name == "kto" {
                keys.copy_or("kto_desirable_weight", "desirable_weight", 1);
                keys.copy_or("kto_undesirable_weight", "undesirable_weight", 1);
            }
            keys.must_be("dpo_loss_type", &["sigmoid", "[\"sigmoid\"]"]);
        }
        Some("grpo") => {
            let reason = "hasten's GRPO has its own rewards and batches. Write the run with --objective grpo";
            keys.refuse_with("rl", reason, "trl vllm rl_beta");
        }
        Some(_) => {
            keys.refuse_with("rl", "hasten has no such objective", "trl vllm ebft rl_beta simpo_gamma cpo_alpha");
        }
    }
    keys.unused("rl_beta orpo_alpha kto_desirable_weight kto_undesirable_weight", "settings of another objective");
}

fn adapter(keys: &mut Keys) {
    const SHAPE: &str = "lora_r lora_alpha lora_target_modules lora_target_linear lora_target_parameters peft_use_dora \
        peft_use_rslora lora_modules_to_save peft_ensure_weight_tying";
    if keys.is_on("load_in_4bit") {
        keys.set("load_in_4bit", "quantize", "nf4");
    }
    if keys.is_on("load_in_8bit") {
        keys.set("load_in_8bit", "quantize", "int8");
    }
    keys.must_be("bnb_config_kwargs.bnb_4bit_quant_type", &["nf4"]);
    keys.unused("quantize_moe_experts", "hasten quantises the experts with the other layers");
    keys.unused("lora_fan_in_fan_out", "read from the model's folder");
    keys.must_be("peft_init_lora_weights", &["true"]);

    match keys.text("adapter").as_deref() {
        Some("lora" | "qlora") => keys.remark("adapter", "an adapter is trained"),
        Some(_) => keys.refuse("adapter", "hasten has only LoRA"),
        None => {
            keys.remark("adapter", "it asks for no adapter");
            unfrozen_parameters(keys);
            keys.lacks("loraplus_lr_ratio", "LoRA+ without an adapter");
            keys.of_something_off(&format!("{SHAPE} lora_dropout lora_model_dir"));
            return;
        }
    }
    trainer::lora_dropout(keys, "lora_dropout");
    keys.copy("loraplus_lr_ratio", "loraplus_lr_ratio");
    if keys.has("loraplus_lr_ratio") && keys.number("weight_decay").is_some_and(|decay| decay > 0.0) {
        keys.refuse("weight_decay", "with LoRA+, Axolotl decays nothing. To do the same, pass weight_decay=0");
    }
    if trainer::continued_adapter(keys, "lora_model_dir", "base_model") {
        keys.unused(SHAPE, "read from the adapter's config");
        return;
    }
    for (key, option) in [("lora_r", "lora_rank"), ("lora_alpha", "lora_alpha")] {
        if !keys.has(key) && !keys.user_gave(option) {
            keys.refuse(key, "an adapter needs it, and Axolotl has no default");
        }
        keys.copy(key, option);
    }
    if keys.has("peft_layers_to_transform") {
        keys.refuse("peft_layers_to_transform", "hasten chooses layers by a regular expression in lora_targets");
    }
    keys.copy_switch("peft_use_dora", "lora_dora");
    keys.copy_switch("peft_use_rslora", "lora_rslora");
    if keys.is_on("peft_ensure_weight_tying") {
        keys.set("peft_ensure_weight_tying", "lora_ensure_weight_tying", true);
        keys.copy_names("lora_modules_to_save", "lora_modules_to_save");
    } else {
        let modules = keys.names("lora_modules_to_save");
        trainer::modules_to_save(keys, "lora_modules_to_save", modules);
    }
    lora_targets(keys);
}

fn unfrozen_parameters(keys: &mut Keys) {
    const KEY: &str = "unfrozen_parameters";
    let patterns = keys.list(KEY);
    if unfreezes_the_text_model(keys) {
        keys.unused(KEY, "hasten trains the text model, and leaves any tower as it is");
    } else if patterns.iter().any(|pattern| has_range(pattern)) {
        keys.refuse(KEY, "hasten trains whole parameters, and not ranges of their rows");
    } else if !patterns.is_empty() {
        // Axolotl matches the start of a name, and a dot is only a dot unless `+` follows.
        let as_whole = |pattern: &String| {
            let parts: Vec<_> = pattern.split(".+").map(|part| part.replace('.', "\\.")).collect();
            format!("(?:{}).*", parts.join(".+"))
        };
        keys.set_list(KEY, "train_only", patterns.iter().map(as_whole).collect());
    }
}

/// As in `embed_tokens.weight$[:32000]`.
fn has_range(pattern: &str) -> bool {
    let range = pattern.strip_suffix(']').and_then(|rest| rest.rsplit_once('['));
    range.is_some_and(|(_, range)| range.chars().all(|each| each.is_ascii_digit() || each == ':'))
}

fn unfreezes_the_text_model(keys: &mut Keys) -> bool {
    let patterns = keys.list("unfrozen_parameters");
    let mut names: Vec<_> = patterns.iter().map(|pattern| pattern.trim_matches(['^', '.', '*'])).collect();
    names.retain(|name| *name != "embed_tokens");
    names.sort_unstable();
    names == ["lm_head", "model.language_model"]
}

fn lora_targets(keys: &mut Keys) {
    const MODULES: &str = "lora_target_modules";
    let mut targets = keys.list(MODULES);
    if keys.user_gave("lora_targets") {
        keys.replaced_by("lora_targets", "lora_target_modules lora_target_linear lora_target_parameters");
    } else if keys.is_on("lora_target_linear") && !trainer::names_a_table(&targets) {
        // Axolotl puts them all in one list of names, in which a regular expression matches nothing.
        targets.retain(|name| name.chars().all(|each| each.is_alphanumeric() || "._".contains(each)));
        targets.insert(0, LINEAR_LAYERS.to_owned());
        targets.extend(keys.list("lora_target_parameters"));
        if targets.len() > 1 {
            keys.set("lora_target_linear", "skip_absent_lora_targets", true);
        }
        trainer::set_lora_targets(keys, "lora_target_linear", targets);
        keys.unused("lora_target_modules lora_target_parameters", "among the targets of lora_target_linear");
    } else {
        // PEFT takes one text as a regular expression, and hasten tells those by their special characters.
        let is_pattern = keys.value(MODULES).is_some_and(|value| value.is_string() && value != "all-linear");
        if is_pattern && !targets[0].contains(['*', '+', '|', '(', '[', '\\']) {
            targets[0] = format!("({})", targets[0]);
        }
        targets.extend(keys.list("lora_target_parameters"));
        if targets.is_empty() {
            keys.refuse(MODULES, "an adapter needs it, or lora_target_linear");
            return;
        }
        trainer::named_lora_targets(keys, MODULES, targets);
        keys.unused("lora_target_parameters lora_target_linear", "among lora_targets");
    }
}

fn optimization(keys: &mut Keys) {
    if !keys.has("learning_rate") && !keys.user_gave("lr") {
        keys.refuse("learning_rate", "Axolotl has no default for it");
    }
    keys.copy("learning_rate", "lr");
    let deepspeed = parallel::deepspeed(keys, "deepspeed");
    trainer::optimizer(keys, "optimizer", &deepspeed);
    trainer::length(keys, "num_epochs", 1);

    let has_warmup = trainer::schedule(keys, "lr_scheduler", "cosine", &deepspeed);
    if keys.option("lr_schedule") == Some("cosine") {
        if trainer::is_supervised(keys) && keys.is_on("lr_quadratic_warmup") {
            keys.set("lr_quadratic_warmup", "quadratic_warmup", true);
            keys.unused("cosine_min_lr_ratio", "overruled by lr_quadratic_warmup");
        } else {
            keys.copy("cosine_min_lr_ratio", "min_lr_ratio");
        }
    }
    keys.notice("lr_quadratic_warmup", "left out, as Axolotl reads it only for a cosine in supervised training");
    keys.unused("cosine_min_lr_ratio", "the schedule is not a cosine");
    if !has_warmup {
        return;
    }
    match keys.number("warmup_steps") {
        // Axolotl turns one step into two.
        Some(1.0) => trainer::warmup_steps(keys, 2.0),
        Some(steps) => trainer::warmup_steps(keys, steps),
        None => {
            keys.copy("warmup_ratio", "warmup_ratio");
            if !keys.user_gave("warmup_steps") {
                keys.set("warmup_ratio", "axolotl_warmup", true);
            }
            if keys.option("warmup_ratio").is_none() && !keys.user_gave("warmup_steps") {
                keys.remark("warmup_ratio", "3% of the run, and at most 100 steps");
            }
        }
    }
}

fn device_and_batch(keys: &mut Keys) {
    precision(keys);
    if keys.text("gradient_checkpointing").is_some_and(|mode| mode.starts_with("offload")) {
        keys.set("gradient_checkpointing", "activation_checkpointing", true);
        keys.remark("gradient_checkpointing", "the blocks' inputs stay on the device");
    } else {
        keys.copy_switch("gradient_checkpointing", "activation_checkpointing");
    }
    parallel::trainer_fsdp(keys);
    keys.only_speed("dp_shard_size");

    let mut sharing = parallel::degree(keys, "tensor_parallel_size", "tensor_parallel");
    let context_key =
        if keys.has("context_parallel_size") { "context_parallel_size" } else { "sequence_parallel_degree" };
    sharing = sharing.saturating_mul(parallel::degree(keys, context_key, "context_parallel"));
    parallel::replicas(keys, "dp_replicate_size");
    let micro_batch = keys.count("micro_batch_size").unwrap_or(1);
    let accumulation = match keys.count("batch_size") {
        Some(size) if !keys.has("gradient_accumulation_steps") => ("batch_size", (size / micro_batch).max(1)),
        Some(_) => {
            return keys.refuse("batch_size", "Axolotl takes it or gradient_accumulation_steps. Ours is --batch-size");
        }
        None => ("gradient_accumulation_steps", keys.count("gradient_accumulation_steps").unwrap_or(1)),
    };
    parallel::batch_size(keys, &[("micro_batch_size", micro_batch), accumulation], sharing);
}

/// `bf16` is `auto` unless it is given, and wins over `fp16` only if it is true.
fn precision(keys: &mut Keys) {
    let is_auto = keys.text("bf16").is_none_or(|value| value == "auto");
    let bf16_key =
        if !is_auto && keys.is_on("bf16") { Some("bf16") } else { keys.is_on("bfloat16").then_some("bfloat16") };
    let fp16_key = ["fp16", "float16"].into_iter().find(|key| keys.is_on(key));
    if keys.is_on("fp8") {
        keys.set("fp8", "precision", "fp8");
    } else if let Some(key) = bf16_key {
        keys.set(key, "precision", "bf16");
    } else if let Some(key) = fp16_key {
        keys.set(key, "precision", "fp16");
    } else if is_auto {
        keys.remark("bf16", "hasten's own choice: bf16 on an accelerator that has it");
    } else {
        keys.set("float32", "precision", "fp32");
    }
    keys.unused("bf16 bfloat16 fp16 float16 float32", "overruled by another precision");
}

fn evaluation(keys: &mut Keys) {
    const SCHEDULE: &str = "eval_steps evals_per_epoch eval_strategy evaluation_strategy";
    trainer::held_out_share(keys, "val_set_size");
    if trainer::has_held_out(keys) {
        if keys.number("evals_per_epoch").is_some_and(|count| count > 0.0) {
            keys.copy("evals_per_epoch", "evals_per_epoch");
        } else {
            trainer::interval(keys, "eval_steps", "eval_every", None);
        }
        keys.unused(SCHEDULE, "hasten scores the held-out data after each epoch, unless it is told how often");
        trainer::best_step(keys, "early_stopping_patience");
        if keys.option("early_stopping").is_some() {
            keys.set("early_stopping_patience", "keep_best", true);
        }
    }
    let best = "early_stopping_patience load_best_model_at_end metric_for_best_model greater_is_better";
    keys.unused(&format!("{SCHEDULE} {best}"), "there is no held-out data");
    keys.notice("loss_watchdog_*", "hasten stops a run only when its loss is not finite");
    let extras = "do_causal_lm_eval eval_causal_lm_metrics do_bench_eval bench_* eval_table_size eval_max_new_tokens \
        eval_sequence_len generate_samples num_generation_samples generation_*";
    keys.notice(extras, "hasten reports its own scores");
}

fn output(keys: &mut Keys) {
    keys.copy_or("output_dir", "output", "./model-out");
    trainer::resume(keys, "resume_from_checkpoint");
    trainer::resume(keys, "auto_resume_from_checkpoints");
    if keys.number("saves_per_epoch").is_some_and(|count| count > 0.0) {
        keys.copy("saves_per_epoch", "saves_per_epoch");
    } else if keys.has("save_steps") {
        trainer::interval(keys, "save_steps", "save_every", None);
    } else if keys.text("save_strategy").is_some_and(|strategy| strategy == "no") {
        keys.set("save_strategy", "save_every", 0);
    } else {
        keys.set("save_strategy", "saves_per_epoch", 1);
    }
    keys.unused("saves_per_epoch save_steps save_strategy", "another key says how often to save");
    keys.copy_or("save_total_limit", "keep_checkpoints", 4);
    keys.notice("save_first_step dynamic_checkpoint", "hasten saves at its intervals, and at SIGTERM");

    keys.copy("hub_model_id", "push_to_hub");
    keys.notice("hub_strategy", "hasten pushes only the finished model");
    keys.lacks("hub_revision push_dataset_to_hub", "way to push to a branch, or to push data");
}

/// A project's name is enough to turn its tracker on.
fn trackers(keys: &mut Keys) {
    const OF_TRACKERS: &str = "use_wandb wandb_* use_mlflow mlflow_* hf_mlflow_log_artifacts use_tensorboard";
    let is_disabled = keys.text("wandb_mode").is_some_and(|mode| mode == "disabled");
    let uses_wandb = (keys.is_on("use_wandb") || keys.has("wandb_project")) && !is_disabled;
    let uses_mlflow = keys.is_on("use_mlflow") || keys.has("mlflow_experiment_name");
    let asked = [("wandb", uses_wandb), ("mlflow", uses_mlflow), ("tensorboard", keys.is_on("use_tensorboard"))];
    let names: Vec<_> = asked.iter().filter(|(_, is_on)| *is_on).map(|(name, _)| (*name).to_owned()).collect();
    if keys.user_gave("tracker") {
        keys.replaced_by("tracker", OF_TRACKERS);
    } else if let Some(first) = names.first() {
        let switches = [format!("use_{first}"), "wandb_project".to_owned(), "mlflow_experiment_name".to_owned()];
        let key = switches.iter().find(|key| keys.value(key).is_some_and(|value| *value != false));
        keys.set_list(key.unwrap_or(&switches[0]), "tracker", names.clone());
        keys.unused("use_wandb use_mlflow use_tensorboard", "among the trackers");
        if uses_mlflow {
            keys.copy("mlflow_experiment_name", "tracker_project");
            keys.copy("mlflow_run_name", "run_name");
            keys.lacks("mlflow_tracking_uri", "such option. Set MLFLOW_TRACKING_URI");
        }
        if uses_wandb {
            keys.copy("wandb_project", "tracker_project");
            keys.copy("wandb_name", "run_name");
            keys.lacks("wandb_entity wandb_mode", "such option. Set WANDB_ENTITY or WANDB_MODE");
            keys.notice("wandb_*", "hasten sends a tracker its own metrics, and no files");
        }
    }
    keys.unused(OF_TRACKERS, "no such tracker is on");
    keys.notice("use_comet comet_* use_trackio trackio_* use_swanlab swanlab_* use_otel_metrics otel_*", NO_TRACKER);
    keys.only_logging("include_tkps profiler_steps profiler_steps_start gradio_*");
}
