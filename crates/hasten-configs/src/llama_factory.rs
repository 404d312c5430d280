//! LLaMA-Factory's configs, which are its own arguments beside those of transformers' Trainer.

use crate::keys::Keys;
use crate::trainer::{self, LINEAR_LAYERS, NO_TRACKER};
use crate::{llama_factory_data, parallel};

const SPEED: &str = "flash_attn enable_liger_kernel use_liger_kernel use_unsloth use_unsloth_gc use_reentrant_gc \
    use_v1_kernels use_kv_cache use_fast_tokenizer upcast_layernorm upcast_lmhead_output double_quantization \
    quantization_device_map offload_folder cache_dir per_device_eval_batch_size fp8_backend use_kt kt_cpu_activation \
    kt_config.kt_backend kt_config.kt_max_cache_depth kt_config.kt_model_max_length kt_config.kt_num_threads \
    kt_config.kt_share_backward_bb kt_config.kt_threadpool_count kt_config.kt_tp_enabled \
    kt_config.kt_weight_lifecycle sequence_parallel expert_model_parallel_size bias_activation_fusion \
    apply_rope_fusion use_distributed_optimizer overlap_grad_reduce overlap_param_gather moe_grouped_gemm \
    moe_token_dispatcher_type recompute_granularity master_addr master_port full_determinism bf16_full_eval \
    fp16_full_eval save_on_each_node";
const OF_OTHER_MEDIA: &str = "image_* video_* audio_sampling_rate use_audio_in_video crop_to_patches media_dir";
const OF_GENERATION: &str = "do_sample temperature top_p top_k num_beams eval_num_beams max_length max_new_tokens \
    repetition_penalty length_penalty skip_special_tokens predict_with_generate compute_accuracy eval_on_each_dataset";
/// What hasten lacks: the key that turns it on, its other keys, and its name.
const LACKING: [(&str, &str, &str); 21] = [
    ("use_galore", "galore_*", "GaLore"),
    ("use_apollo", "apollo_*", "APOLLO"),
    ("use_badam", "badam_*", "BAdam"),
    ("use_adam_mini", "", "Adam-mini"),
    ("use_muon", "", "Muon"),
    ("use_asft_loss", "asft_alpha", "ASFT loss"),
    ("use_eaft_loss", "eaft_alpha", "EAFT loss"),
    ("use_llama_pro", "", "LLaMA Pro"),
    ("mixture_of_depths", "", "mixture of depths"),
    ("pissa_init", "pissa_*", "PiSSA"),
    ("shift_attn", "", "shifted attention"),
    ("rope_scaling moe_aux_loss_coef", "", "way to edit a model's config"),
    ("train_from_scratch", "", "training from scratch"),
    ("train_on_prompt", "", "training on prompts. A column of plain `text` is trained whole"),
    ("mask_history", "", "training on a conversation's last turn alone"),
    ("pref_ftx pref_bco_weight ld_alpha", "simpo_gamma ppo_* reward_model*", "such preference loss"),
    ("ref_model ref_model_adapters", "ref_model_quantization_bit", "reference but the model as the run begins"),
    ("new_special_tokens_config split_special_tokens", "init_special_tokens", "such change to the vocabulary"),
    ("freeze_language_model", "", "training of a vision tower"),
    ("kt_weight_path kt_non_expert_weight_path kt_use_lora_experts", "", "reader for KTransformers' weights"),
    ("do_predict export_dir infer_backend", "export_*", "such job in `finetune`. See `hasten --help`"),
];

pub(crate) fn claims_override(key: &str, value: &str) -> bool {
    match key {
        "per_device_train_batch_size" | "gradient_accumulation_steps" | "max_steps" | "warmup_steps" | "lora_rank" => {
            true
        }
        // hasten's takes the repository's name.
        "push_to_hub" => !value.contains('/'),
        _ => false,
    }
}

pub(crate) fn translate(keys: &mut Keys) {
    let only_scores = keys.switch("do_eval") == Some(true) && !keys.has("do_train");
    if only_scores || keys.switch("do_train") == Some(false) {
        keys.refuse("do_train", "this config trains nothing. `hasten evaluate` scores a model");
    }
    keys.unused("do_train", "what hasten does anyway");
    trainer::model(keys, "model_name_or_path", "model_revision");
    keys.notice("hf_hub_token ms_hub_token om_hub_token hub_token", "hasten takes its token from HF_TOKEN");
    objective(keys);
    adapter(keys);
    quantization(keys);
    llama_factory_data::translate(keys);
    optimization(keys);
    device_and_batch(keys);
    evaluation(keys);
    output(keys);
    trainer::translate_common(keys);

    keys.only_speed(SPEED);
    keys.must_be("kt_config.kt_expert_weight_format", &["bf16"]);
    keys.must_be("freeze_vision_tower", &["true"]);
    keys.must_be("freeze_multi_modal_projector", &["true"]);
    keys.unused(OF_OTHER_MEDIA, "hasten trains on text alone");
    for (switches, settings, feature) in LACKING {
        keys.lacks(switches, feature);
        keys.of_something_off(settings);
    }
}

fn objective(keys: &mut Keys) {
    match keys.text("stage").as_deref().unwrap_or("sft") {
        "sft" if keys.is_on("use_dft_loss") => {
            keys.set("use_dft_loss", "objective", "dft");
            keys.remark("stage", "the objective is that of use_dft_loss");
        }
        "sft" | "pt" => keys.set("stage", "objective", "sft"),
        "dpo" => {
            match keys.text("pref_loss").as_deref().unwrap_or("sigmoid") {
                "sigmoid" => keys.set("pref_loss", "objective", "dpo"),
                _ if keys.user_gave("objective") => keys.replaced_by("objective", "pref_loss"),
                "orpo" => {
                    keys.refuse("pref_loss", "hasten's ORPO is TRL's, whose loss differs. For it, pass objective=orpo");
                }
                _ => keys.refuse("pref_loss", "hasten has only sigmoid, which is DPO"),
            }
            keys.remark("stage", "the objective is that of pref_loss");
            keys.copy_or("pref_beta", "beta", 0.1);
        }
        "kto" => {
            keys.set("stage", "objective", "kto");
            keys.copy_or("pref_beta", "beta", 0.1);
            keys.copy_or("kto_chosen_weight", "desirable_weight", 1);
            keys.copy_or("kto_rejected_weight", "undesirable_weight", 1);
        }
        _ => keys.refuse("stage", "hasten has only pt, sft, dpo and kto"),
    }
    keys.unused(
        "use_dft_loss pref_loss pref_beta kto_chosen_weight kto_rejected_weight",
        "settings of another objective",
    );
}

fn adapter(keys: &mut Keys) {
    const SHAPE: &str = "lora_rank lora_alpha lora_target additional_target use_rslora use_dora";
    const OTHER_KINDS: &str = "freeze_trainable_* freeze_extra_modules oft_* module_dropout";
    let kind = keys.text("finetuning_type").unwrap_or_else(|| "lora".to_owned());
    match kind.as_str() {
        "lora" => keys.copy("loraplus_lr_ratio", "loraplus_lr_ratio"),
        "full" => keys.remark("finetuning_type", "it asks for no adapter"),
        "freeze" => {
            keys.remark("finetuning_type", "some of the model is trained");
            freeze(keys, "");
        }
        _ => keys.refuse("finetuning_type", "hasten has only lora, freeze and full"),
    }
    keys.of_something_off(OTHER_KINDS);
    if kind != "lora" {
        keys.lacks("loraplus_lr_ratio", "LoRA+ without an adapter");
        keys.of_something_off(&format!("{SHAPE} lora_dropout create_new_adapter"));
        return;
    }
    keys.remark("finetuning_type", "an adapter is trained");
    trainer::lora_dropout(keys, "lora_dropout");
    if trainer::continued_adapter(keys, "adapter_name_or_path", "model_name_or_path") {
        keys.lacks("create_new_adapter", "second adapter over a first. Merge the first with `hasten merge-weights`");
        keys.unused(SHAPE, "read from the adapter's config");
        return;
    }
    keys.unused("create_new_adapter", "what hasten does anyway");
    keys.copy_or("lora_rank", "lora_rank", 8);
    let rank = keys.option("lora_rank").and_then(|rank| rank.parse::<usize>().ok()).unwrap_or(8);
    keys.copy_or("lora_alpha", "lora_alpha", rank.saturating_mul(2));
    lora_targets(keys, "lora_target");
    let mut modules = keys.names("additional_target");
    // LLaMA-Factory trains the tables whole when it may have resized them.
    if modules.is_empty() && (keys.has("add_tokens") || keys.switch("resize_vocab") == Some(true)) {
        modules = vec!["embed_tokens".to_owned(), "lm_head".to_owned()];
    }
    trainer::modules_to_save(keys, "additional_target", modules);
    keys.copy_switch("use_rslora", "lora_rslora");
    keys.copy_switch("use_dora", "lora_dora");
}

/// The keys of `freeze`, which in v1 have a `prefix`.
pub(crate) fn freeze(keys: &mut Keys, prefix: &str) {
    keys.copy_or(&format!("{prefix}freeze_trainable_layers"), "train_layers", 2);
    keys.must_be(&format!("{prefix}freeze_trainable_modules"), &["all", "[\"all\"]"]);
    let key = format!("{prefix}freeze_extra_modules");
    // It looks for a name anywhere in a parameter's, so `norm` is every block's norms too.
    let patterns: Vec<_> = keys.names(&key).iter().map(|name| format!(".*{name}.*")).collect();
    if !patterns.is_empty() {
        keys.set_list(&key, "train_only", patterns);
    }
}

pub(crate) fn lora_targets(keys: &mut Keys, key: &str) {
    let names = keys.names(key);
    if keys.user_gave("lora_targets") {
        keys.replaced_by("lora_targets", key);
    } else if names.is_empty() || names == ["all"] {
        trainer::set_lora_targets(keys, key, vec![LINEAR_LAYERS.to_owned()]);
    } else {
        trainer::named_lora_targets(keys, key, names);
    }
}

fn quantization(keys: &mut Keys) {
    if keys.user_gave("quantize") {
        keys.replaced_by("quantize", "quantization_bit quantization_method quantization_type");
    } else if keys.has("quantization_bit") {
        quantization_bit(keys, "quantization_bit");
        keys.must_be("quantization_method", &["bnb", "bitsandbytes"]);
        keys.must_be("quantization_type", &["nf4"]);
    }
    keys.of_something_off("quantization_method quantization_type");
}

pub(crate) fn quantization_bit(keys: &mut Keys, key: &str) {
    match keys.count(key) {
        Some(4) => keys.set(key, "quantize", "nf4"),
        Some(8) => keys.set(key, "quantize", "int8"),
        _ => keys.refuse(key, "hasten quantises to 4 or 8 bits"),
    }
}

fn optimization(keys: &mut Keys) {
    keys.copy_or("learning_rate", "lr", "5e-5");
    let deepspeed = parallel::deepspeed(keys, "deepspeed");
    trainer::optimizer(keys, "optim", &deepspeed);
    trainer::length(keys, "num_train_epochs", 3);
    if trainer::schedule(keys, "lr_scheduler_type", "linear", &deepspeed) {
        let steps = keys.number("warmup_steps").unwrap_or(0.0);
        if steps == 0.0 && keys.has("warmup_ratio") {
            keys.copy("warmup_ratio", "warmup_ratio");
            keys.unused("warmup_steps", "empty or off");
        } else {
            trainer::warmup_steps(keys, steps);
        }
    }
}

fn device_and_batch(keys: &mut Keys) {
    let precisions = [("fp8", "fp8"), ("pure_bf16", "pure-bf16"), ("bf16", "bf16"), ("fp16", "fp16")];
    match precisions.into_iter().find(|(key, _)| keys.switch(key) == Some(true)) {
        Some((key, precision)) => keys.set(key, "precision", precision),
        None => keys.set("bf16", "precision", "fp32"),
    }
    keys.unused("fp8 pure_bf16 bf16 fp16", "off, or overruled by another precision");
    if keys.is_on("use_cpu") {
        keys.set("use_cpu", "device", "cpu");
    }
    if keys.switch("disable_gradient_checkpointing") == Some(true) {
        keys.remark("disable_gradient_checkpointing", "activations are kept");
    } else {
        keys.set("disable_gradient_checkpointing", "activation_checkpointing", true);
    }
    keys.copy_switch("gradient_checkpointing", "activation_checkpointing");
    parallel::trainer_fsdp(keys);

    let mut sharing = parallel::degree(keys, "tensor_model_parallel_size", "tensor_parallel");
    for (key, option) in
        [("pipeline_model_parallel_size", "pipeline_parallel"), ("context_parallel_size", "context_parallel")]
    {
        sharing = sharing.saturating_mul(parallel::degree(keys, key, option));
    }
    let factors = [("per_device_train_batch_size", 8), ("gradient_accumulation_steps", 1)];
    let factors = factors.map(|(key, default)| (key, keys.count(key).unwrap_or(default)));
    parallel::batch_size(keys, &factors, sharing);
}

fn evaluation(keys: &mut Keys) {
    const SCHEDULE: &str = "do_eval eval_strategy evaluation_strategy eval_steps eval_on_start";
    trainer::held_out_share(keys, "val_size");
    if trainer::has_held_out(keys) {
        let strategy = keys.text("eval_strategy").or_else(|| keys.text("evaluation_strategy"));
        if strategy.is_some_and(|strategy| strategy == "steps") {
            let logging_steps = keys.number("logging_steps").unwrap_or(500.0);
            trainer::interval(keys, "eval_steps", "eval_every", Some(logging_steps));
            keys.unused("eval_strategy evaluation_strategy", "eval_steps says how often");
        }
        keys.unused(SCHEDULE, "hasten scores the held-out data before and after the run, and by default each epoch");
        trainer::best_step(keys, "early_stopping_steps");
    }
    let best = "early_stopping_steps load_best_model_at_end metric_for_best_model greater_is_better";
    keys.unused(&format!("{SCHEDULE} {best}"), "there is no held-out data");
    keys.notice(OF_GENERATION, "hasten reports its own scores");
}

fn output(keys: &mut Keys) {
    keys.copy("output_dir", "output");
    // Leave to overwrite is for the config's own folder.
    if keys.user_gave("output") {
        keys.replaced_by("output", "overwrite_output_dir");
    } else {
        keys.copy_switch("overwrite_output_dir", "overwrite");
    }
    trainer::resume(keys, "resume_from_checkpoint");
    match keys.text("save_strategy").as_deref() {
        Some("no") => keys.set("save_strategy", "save_every", 0),
        Some("epoch") => keys.set("save_strategy", "saves_per_epoch", 1),
        _ => trainer::interval(keys, "save_steps", "save_every", Some(500.0)),
    }
    keys.unused("save_strategy save_steps", "another key says how often to save");
    keys.copy("save_total_limit", "keep_checkpoints");
    if !keys.has("save_total_limit") && !keys.user_gave("keep_checkpoints") {
        keys.remark("save_total_limit", "hasten keeps the newest two checkpoints, where LLaMA-Factory keeps all");
    }

    if keys.is_on("push_to_hub") {
        if !keys.has("hub_model_id") && !keys.user_gave("push_to_hub") {
            keys.refuse("push_to_hub", "hasten needs the repository's name. Pass hub_model_id=OWNER/NAME");
        }
        keys.copy("hub_model_id", "push_to_hub");
        keys.remark("push_to_hub", "the finished model is pushed, and a new repository is private");
    }
    keys.unused(
        "hub_model_id hub_strategy hub_private_repo",
        "hasten pushes only the finished model, if it is asked to",
    );
    trackers(keys);
}

fn trackers(keys: &mut Keys) {
    let mut names = keys.names("report_to");
    names.retain(|name| !name.eq_ignore_ascii_case("none"));
    let (known, others): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|name| ["tensorboard", "mlflow", "wandb"].contains(&name.as_str()));
    if !others.is_empty() {
        keys.differs("report_to", format!("{}: {NO_TRACKER}", others.join(", ")));
    }
    if !known.is_empty() {
        keys.set_list("report_to", "tracker", known);
    }
    if keys.option("tracker").is_some() {
        keys.copy("run_name", "run_name");
    }
    keys.notice("use_swanlab", NO_TRACKER);
    keys.notice("enable_torch_profiler", "hasten does not run PyTorch's profiler");
    keys.only_logging("report_to run_name swanlab_* plot_loss print_param_status profiler_* profile_modules");
    keys.only_logging("include_effective_tokens_per_second include_num_input_tokens_seen");
}
