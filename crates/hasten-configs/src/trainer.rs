//! The keys of transformers' `TrainingArguments`, which Axolotl and LLaMA-Factory both pass on.

use crate::Tool;
use crate::keys::Keys;
use crate::parallel::DeepSpeed;

const ADAMW: &str = "adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused adamw_torch_npu_fused paged_adamw_32bit";
const ADAMW_8BIT: &str = "adamw_bnb_8bit adamw_8bit adamw_torch_8bit ao_adamw_8bit paged_adamw_8bit";
const ADAMW_4BIT: &str = "adamw_torch_4bit ao_adamw_4bit";
const SPEED: &str = "tf32 torch_compile* ddp ddp_* dataloader_num_workers dataloader_pin_memory \
    dataloader_prefetch_factor dataloader_persistent_workers gradient_checkpointing_kwargs torch_empty_cache_steps \
    group_by_length auto_find_batch_size eval_accumulation_steps low_cpu_mem_usage fsdp_version \
    fsdp_transformer_layer_cls_to_wrap fp8_enable_fsdp_float8_all_gather ray_* resources_per_worker";
pub(crate) const NO_TRACKER: &str = "hasten cannot log there. It has --tracker tensorboard, mlflow and wandb";
pub(crate) const PAGED: &str = "hasten pages nothing. offload=optimizer keeps the state on the host";
pub(crate) const FOUR_BITS: &str = "hasten keeps AdamW's state in 8 bits and not 4, which takes more memory";
pub(crate) const OTHER_OPTIMIZER: &str = "hasten has no such optimizer. Pass --optimizer adamw, adamw-8bit or sgd";
/// As one of `lora_targets`, the names of the model's linear layers, which is what both tools give PEFT.
pub(crate) const LINEAR_LAYERS: &str = "linear-layers";

/// The keys that mean the same in both tools.
pub(crate) fn translate_common(keys: &mut Keys) {
    keys.copy_or("seed", "seed", 42);
    keys.copy_or("weight_decay", "weight_decay", 0);
    keys.copy_or("max_grad_norm", "max_grad_norm", 1);
    keys.lacks("neftune_noise_alpha", "NEFTune");
    keys.lacks("label_smoothing_factor dpo_label_smoothing", "label smoothing");
    keys.lacks("optim_args optim_target_modules", "such settings of an optimizer");
    keys.lacks("dataloader_drop_last", "way to drop an epoch's last, smaller batch");
    keys.unused("loraplus_lr_embedding", "no embedding table has an adapter");
    keys.notice("save_only_model", "hasten's checkpoints always hold the optimizer's state too");
    keys.unused("remove_unused_columns save_safetensors local_rank", "what hasten does anyway");
    keys.only_logging("logging_* log_level log_on_each_node disable_tqdm debug include_tokens_per_second");
    keys.only_speed(SPEED);
}

/// `trust_remote_code` is trust in the config's own model, and does not pass to another.
pub(crate) fn model(keys: &mut Keys, key: &str, revision_key: &str) {
    if keys.user_gave("model") {
        keys.replaced_by("model", &format!("{key} {revision_key} trust_remote_code"));
        return;
    }
    keys.copy(key, "model");
    keys.copy(revision_key, "revision");
    if keys.is_typed(key) && !keys.is_typed("trust_remote_code") {
        keys.replaced_by(key, "trust_remote_code");
    } else {
        keys.copy_switch("trust_remote_code", "trust_remote_code");
    }
}

/// PEFT trains a copy of each module, so by default a tied model's head and table come apart.
pub(crate) fn modules_to_save(keys: &mut Keys, key: &str, names: Vec<String>) {
    if !names.is_empty() {
        keys.set_list(key, "lora_modules_to_save", names);
        keys.set(key, "lora_ensure_weight_tying", false);
    }
}

/// An adapter to go on training. Gives whether there is one, since its own config then has the rank and the layers.
pub(crate) fn continued_adapter(keys: &mut Keys, key: &str, base_key: &str) -> bool {
    if keys.user_gave("model") {
        keys.replaced_by("model", key);
        return false;
    }
    let Some(adapter) = keys.text(key) else { return false };
    if adapter.contains(',') || !is_supervised(keys) {
        keys.refuse(key, "hasten continues one adapter, in supervised training. Merge it with `hasten merge-weights`");
    }
    keys.set(key, "model", adapter);
    keys.remark(base_key, "but the base is the one that the adapter's config names");
    true
}

/// PEFT passes over a name that matches no layer. In the config's own model, that may be a layer that only hasten
/// cannot adapt, so there it stays an error.
pub(crate) fn named_lora_targets(keys: &mut Keys, key: &str, names: Vec<String>) {
    if names_a_table(&names) {
        keys.refuse(key, "hasten has no LoRA on the head or the embeddings");
        return;
    }
    set_lora_targets(keys, key, names);
    if keys.user_gave("model") {
        keys.set(key, "skip_absent_lora_targets", true);
    }
}

pub(crate) fn set_lora_targets(keys: &mut Keys, key: &str, names: Vec<String>) {
    keys.set_list(key, "lora_targets", names);
    if keys.tool != Tool::Torchtune {
        keys.set(key, "lora_targets_as_in_peft", true);
    }
}

pub(crate) fn names_a_table(targets: &[String]) -> bool {
    targets.iter().any(|name| name.ends_with("lm_head") || name.ends_with("embed_tokens"))
}

/// Whether the run learns from plain answers, and not from preferences.
pub(crate) fn is_supervised(keys: &Keys) -> bool {
    matches!(keys.option("objective"), Some("sft" | "dft"))
}

/// TRL turns every dropout off when it learns from preferences, an adapter's too.
pub(crate) fn lora_dropout(keys: &mut Keys, key: &str) {
    if is_supervised(keys) {
        keys.copy(key, "lora_dropout");
    } else {
        keys.unused(key, format!("{} turns dropout off for preferences", keys.tool));
    }
}

pub(crate) fn optimizer(keys: &mut Keys, key: &str, deepspeed: &DeepSpeed) {
    let name = keys.text(key).unwrap_or_else(|| "adamw_torch_fused".to_owned());
    let is_among = |names: &str| names.split(' ').any(|known| known == name);
    if keys.user_gave("optimizer") {
        keys.replaced_by("optimizer", key);
    } else if deepspeed.has_optimizer {
        keys.unused(key, "decided by DeepSpeed's JSON");
    } else if is_among(ADAMW) {
        keys.set(key, "optimizer", "adamw");
    } else if is_among(ADAMW_8BIT) {
        keys.set(key, "optimizer", "adamw-8bit");
    } else if is_among(ADAMW_4BIT) {
        keys.set(key, "optimizer", "adamw-8bit");
        keys.differs(key, FOUR_BITS);
    } else if name == "sgd" {
        keys.set(key, "optimizer", "sgd");
    } else {
        keys.refuse(key, OTHER_OPTIMIZER);
    }
    if name.starts_with("paged_adamw") && !keys.user_gave("optimizer") {
        keys.differs(key, PAGED);
    }
    if keys.option("optimizer") == Some("sgd") {
        keys.unused("adam_beta1 adam_beta2 adam_epsilon", "nothing to SGD");
    } else {
        keys.copy_or("adam_beta1", "adam_beta1", 0.9);
        keys.copy_or("adam_beta2", "adam_beta2", 0.999);
        keys.copy_or("adam_epsilon", "adam_epsilon", "1e-8");
    }
}

/// `max_steps` wins over the epochs, unless it is -1.
pub(crate) fn length(keys: &mut Keys, epochs_key: &str, default_epochs: usize) {
    if keys.text("max_steps").is_some_and(|steps| steps.parse().is_ok_and(|steps: f64| steps <= 0.0)) {
        keys.unused("max_steps", "empty or off");
    } else {
        keys.copy("max_steps", "max_steps");
    }
    let epochs = keys.number(epochs_key).unwrap_or(default_epochs as f64);
    if epochs.fract() == 0.0 || keys.user_gave("epochs") {
        keys.set(epochs_key, "epochs", epochs);
    } else if keys.option("max_steps").is_some() {
        keys.unused(epochs_key, "overruled by max_steps");
    } else {
        keys.refuse(epochs_key, "hasten runs whole epochs. Pass max_steps=N for a part of one");
    }
}

/// Sets the schedule's shape, and gives whether it has a warm-up.
pub(crate) fn schedule(keys: &mut Keys, key: &str, default: &str, deepspeed: &DeepSpeed) -> bool {
    if keys.user_gave("lr_schedule") {
        keys.replaced_by("lr_schedule", &format!("{key} lr_scheduler_kwargs"));
        return true;
    }
    if deepspeed.has_scheduler {
        keys.unused(&format!("{key} lr_scheduler_kwargs"), "decided by DeepSpeed's JSON");
        return true;
    }
    match keys.text(key).as_deref().unwrap_or(default) {
        shape @ ("linear" | "cosine") => keys.set(key, "lr_schedule", shape),
        "constant_with_warmup" => keys.set(key, "lr_schedule", "constant"),
        "constant" => {
            keys.set(key, "lr_schedule", "constant");
            keys.set(key, "warmup_steps", 0);
            keys.unused("warmup_steps warmup_ratio", "transformers' constant schedule has no warm-up");
            return false;
        }
        "cosine_with_min_lr" => {
            keys.set(key, "lr_schedule", "cosine");
            keys.copy("lr_scheduler_kwargs.min_lr_rate", "min_lr_ratio");
            if let Some(least) = keys.number("lr_scheduler_kwargs.min_lr")
                && let Some(peak) = keys.option("lr").and_then(|lr| lr.parse::<f64>().ok())
            {
                keys.set("lr_scheduler_kwargs.min_lr", "min_lr_ratio", least / peak);
            }
        }
        _ => {
            let reason = "hasten has no such schedule. Pass --lr-schedule linear, cosine or constant";
            keys.refuse_with(key, reason, "lr_scheduler_kwargs");
        }
    }
    keys.lacks("lr_scheduler_kwargs", "such setting of a schedule");
    true
}

/// `warmup_steps` is a share of the run if it is below 1, and wins over `warmup_ratio`.
pub(crate) fn warmup_steps(keys: &mut Keys, steps: f64) {
    keys.set("warmup_steps", if steps > 0.0 && steps < 1.0 { "warmup_ratio" } else { "warmup_steps" }, steps);
    keys.unused("warmup_ratio", "overruled by warmup_steps");
}

/// `eval_steps` or `save_steps`. Below 1 they are a share of the run, which `max_steps` turns into steps.
pub(crate) fn interval(keys: &mut Keys, key: &str, option: &'static str, default: Option<f64>) {
    let Some(steps) = keys.number(key).or(default) else { return };
    if steps >= 1.0 {
        keys.set(key, option, steps);
    } else if let Some(total) = keys.option("max_steps").and_then(|total| total.parse::<f64>().ok()) {
        keys.set(key, option, (total * steps).ceil().max(1.0));
    } else if let Some(epochs) = keys.option("epochs").and_then(|epochs| epochs.parse::<f64>().ok()) {
        let per_epoch = if option == "eval_every" { "evals_per_epoch" } else { "saves_per_epoch" };
        keys.set(key, per_epoch, (1.0 / (steps * epochs)).round().clamp(1.0, 1e6));
        keys.remark(key, "the nearest whole number in an epoch");
    }
}

/// A share below 1, or a number of records.
pub(crate) fn held_out_share(keys: &mut Keys, key: &str) {
    match keys.number(key) {
        _ if keys.option("eval_data").is_some() && keys.user_gave("eval_data") => keys.replaced_by("eval_data", key),
        _ if keys.option("eval_split").is_some() => keys.replaced_by("eval_split", key),
        Some(share) if share > 0.0 => keys.set(key, "eval_fraction", share),
        _ => keys.unused(key, "empty or off"),
    }
}

pub(crate) fn has_held_out(keys: &Keys) -> bool {
    ["eval_data", "eval_split", "eval_fraction"].iter().any(|option| keys.option(option).is_some())
}

pub(crate) fn best_step(keys: &mut Keys, patience_key: &str) {
    keys.copy_switch("load_best_model_at_end", "keep_best");
    if keys.number(patience_key).is_some_and(|patience| patience > 0.0) {
        keys.copy(patience_key, "early_stopping");
    }
    keys.unused(patience_key, "empty or off");
    if keys.option("keep_best").is_some() || keys.option("early_stopping").is_some() {
        best_metric(keys);
    }
    keys.of_something_off("metric_for_best_model greater_is_better");
}

/// transformers takes a score to be better when higher, unless its name ends in "loss".
fn best_metric(keys: &mut Keys) {
    const KEY: &str = "metric_for_best_model";
    if keys.user_gave("best_metric") {
        keys.replaced_by("best_metric", "metric_for_best_model greater_is_better");
        return;
    }
    let name = keys.text(KEY).unwrap_or_else(|| "loss".to_owned());
    // Axolotl passes the key on only in supervised training.
    let has_rewards = keys.tool == Tool::LlamaFactory && matches!(keys.option("objective"), Some("dpo" | "orpo"));
    let metric = match name.strip_prefix("eval_").unwrap_or(&name) {
        "loss" if keys.option("objective") == Some("dft") => {
            let reason = "hasten scores DFT by the plain cross-entropy. To go by that, pass best_metric=loss";
            return keys.refuse_with(KEY, reason, "greater_is_better");
        }
        "loss" => "loss",
        "rewards/accuracies" if has_rewards => "reward_accuracy",
        "rewards/margins" if has_rewards => "reward_margin",
        "rewards/chosen" if has_rewards => "reward_chosen",
        _ => return keys.refuse_with(KEY, "hasten has no such score. Name one with best_metric=", "greater_is_better"),
    };
    keys.set(KEY, "best_metric", metric);
    keys.must_be("greater_is_better", &[if metric == "loss" { "false" } else { "true" }]);
}

/// Only `true` can be followed, since a path names one of the tool's own checkpoints.
pub(crate) fn resume(keys: &mut Keys, key: &str) {
    match keys.text(key).map(|value| value.to_lowercase()).as_deref() {
        None | Some("false") => keys.unused(key, "empty or off"),
        Some("true") => {
            keys.set(key, "resume", true);
            keys.remark(key, format!("from hasten's checkpoints, and not from {}'s", keys.tool));
        }
        Some(_) => {
            keys.refuse(key, "hasten resumes only its own runs, with --resume. model= starts from saved weights");
        }
    }
}
