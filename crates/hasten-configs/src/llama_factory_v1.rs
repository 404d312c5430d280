//! The configs of LLaMA-Factory's second trainer (`USE_V1=1`), which has its own loop and is made of named plugins.

use crate::keys::Keys;
use crate::llama_factory::{freeze, lora_targets, quantization_bit};
use crate::{parallel, trainer};

const SPEED: &str = "flash_attn kernel_config init_config batching_workers cp_mode dp_size mp_replicate_size \
    mp_shard_size dist_timeout full_determinism save_ckpt_as_hf dist_config.pin_memory dist_config.ep_size \
    dist_config.ep_dispatcher";

pub(crate) fn translate(keys: &mut Keys) {
    trainer::model(keys, "model", "model_revision");
    keys.must_be("model_class", &["llm"]);
    adapter(keys);
    data(keys);
    optimization(keys);
    device_and_batch(keys);

    keys.copy("output_dir", "output");
    trainer::resume(keys, "resume_from_checkpoint");
    keys.copy("save_steps", "save_every");
    keys.copy("save_total_limit", "keep_checkpoints");
    keys.notice("save_epochs", "hasten saves every 15 minutes, unless it is given --saves-per-epoch");
    keys.only_logging("logging_steps");
    keys.unused("sample_backend max_new_tokens", "for sampling, and not for training");
    keys.only_speed(SPEED);
}

fn adapter(keys: &mut Keys) {
    match keys.text("peft_config.name").as_deref() {
        None => keys.remark("peft_config", "it asks for no adapter"),
        Some("lora") => {
            keys.remark("peft_config.name", "an adapter is trained");
            keys.copy_or("peft_config.r", "lora_rank", 8);
            keys.copy_or("peft_config.lora_alpha", "lora_alpha", 16);
            keys.copy_or("peft_config.lora_dropout", "lora_dropout", 0.05);
            lora_targets(keys, "peft_config.target_modules");
            keys.copy_switch("peft_config.use_rslora", "lora_rslora");
            keys.copy_switch("peft_config.use_dora", "lora_dora");
            let modules = keys.names("peft_config.modules_to_save");
            trainer::modules_to_save(keys, "peft_config.modules_to_save", modules);
            keys.lacks("peft_config.adapter_name_or_path", "such key. Pass the adapter as model=");
        }
        Some("freeze") => {
            keys.remark("peft_config.name", "some of the model is trained");
            freeze(keys, "peft_config.");
            keys.must_be("peft_config.cast_trainable_params_to_fp32", &["true"]);
        }
        Some(_) => keys.refuse_with("peft_config.name", "hasten has only lora and freeze", "peft_config"),
    }
    if keys.has("quant_config") {
        keys.must_be("quant_config.name", &["bnb", "auto"]);
        keys.must_be("quant_config.quantization_type", &["nf4"]);
        quantization_bit(keys, "quant_config.quantization_bit");
    }
}

/// The command decides between supervised training and DPO there, so here the records do, unless a key is DPO's.
fn data(keys: &mut Keys) {
    keys.copy_or("cutoff_len", "max_length", 2048);
    if keys.has("pref_loss pref_beta") {
        keys.set("pref_loss", "objective", "dpo");
        if keys.text("pref_loss").is_some_and(|loss| loss != "sigmoid") {
            keys.refuse("pref_loss", "hasten has only sigmoid here, which is DPO");
        }
        keys.copy_or("pref_beta", "beta", 0.1);
    }
    keys.lacks("pref_ftx dpo_label_smoothing ld_alpha", "such preference loss");
    if keys.user_gave("data") {
        keys.replaced_by("data", "train_dataset eval_dataset custom_chat_template");
    } else {
        let reason = "hasten cannot read these lists of datasets. Name the data itself with data=";
        keys.refuse_with("train_dataset", reason, "eval_dataset custom_chat_template");
    }
}

/// Without plugins, that is PyTorch's AdamW with all its defaults, at a constant rate.
fn optimization(keys: &mut Keys) {
    keys.copy_or("learning_rate", "lr", "1e-4");
    keys.copy_or("max_grad_norm", "max_grad_norm", 1);
    keys.copy_or("seed", "seed", 42);
    trainer::length(keys, "num_train_epochs", 3);
    if keys.has("optim_config") {
        keys.refuse_with("optim_config.name", "hasten has no such optimizer", "optim_config");
    }
    keys.set("optim_config", "weight_decay", 0.01);
    keys.set("optim_config", "decay_all", true);
    keys.lacks("lr_scheduler_config", "such schedule");
    keys.set("lr_scheduler_config", "lr_schedule", "constant");
    keys.set("lr_scheduler_config", "warmup_steps", 0);
}

fn device_and_batch(keys: &mut Keys) {
    let precision = if keys.switch("bf16") == Some(false) { "fp32" } else { "bf16" };
    keys.set("bf16", "precision", precision);
    let recomputes = keys.switch("enable_activation_checkpointing").unwrap_or(true);
    keys.set("enable_activation_checkpointing", "activation_checkpointing", recomputes);
    match keys.text("dist_config.name").as_deref() {
        None => {}
        Some("deepspeed") => {
            parallel::deepspeed(keys, "dist_config.config_file");
            keys.remark("dist_config.name", "config_file says how the model is split");
        }
        Some("fsdp2" | "fsdpturbo") => {
            let level =
                if keys.switch("dist_config.reshard_after_forward") == Some(false) { "gradients" } else { "full" };
            let offload_key = keys.is_on("dist_config.offload_params").then_some("dist_config.offload_params");
            parallel::fsdp(keys, "dist_config.name", level, offload_key);
            keys.unused("dist_config.reshard_after_forward", "part of `shard`");
        }
        Some(_) => keys.refuse("dist_config.name", "hasten has no such way to split a model"),
    }
    keys.lacks("dist_config.dcp_path", "reader for distributed checkpoints");

    if keys.text("batching_strategy").is_some_and(|strategy| strategy.starts_with("dynamic")) {
        keys.refuse("batching_strategy", "hasten's batches have a fixed number of examples");
    }
    keys.only_speed("batching_strategy");
    let context_parallel = parallel::degree(keys, "cp_size", "context_parallel");
    if keys.has("global_batch_size") {
        keys.copy("global_batch_size", "batch_size");
        keys.only_speed("micro_batch_size");
    } else {
        let micro_batch = keys.count("micro_batch_size").unwrap_or(1);
        parallel::batch_size(keys, &[("micro_batch_size", micro_batch)], context_parallel);
    }
}
