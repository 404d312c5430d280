//! What the options of Trainer, TRL, PEFT, LLaMA-Factory and Axolotl come to in hasten.

/// hasten's key, anything more to say, and the other tools' names for it.
const RENAMED: &[(&str, &str, &[&str])] = &[
    (
        "model",
        "",
        &["model_name_or_path", "model_name", "model_id", "model_path", "base_model", "pretrained_model_name_or_path"],
    ),
    ("model", ", which also takes an adapter", &["adapter_name_or_path", "lora_model_dir"]),
    (
        "data",
        ", which takes a path or a Hub id",
        &[
            "dataset",
            "datasets",
            "dataset_name",
            "dataset_dir",
            "dataset_path",
            "data_path",
            "data_dir",
            "data_files",
            "train_file",
            "train_dataset",
        ],
    ),
    (
        "eval_data",
        ", which takes a path or a Hub id",
        &["eval_dataset", "validation_file", "test_datasets", "val_dataset", "do_eval"],
    ),
    ("eval_fraction", "", &["val_size", "val_set_size", "test_size"]),
    ("keep_best", "", &["load_best_model_at_end"]),
    ("best_metric", "", &["metric_for_best_model"]),
    ("early_stopping", "", &["early_stopping_patience", "early_stopping_steps"]),
    ("data_config", "", &["dataset_config", "dataset_config_name"]),
    ("data_weights", "", &["interleave_probs"]),
    ("split", "", &["dataset_train_split", "train_split", "train_on_split"]),
    ("eval_split", "", &["dataset_test_split"]),
    ("source", "", &["dataset_text_field", "text_column", "text_column_name", "text_column_names"]),
    ("target", "", &["summary_column", "label_column_name"]),
    ("prefix", "", &["source_prefix"]),
    ("output", "", &["output_dir", "out_dir", "save_dir"]),
    ("max_shard_size", ", as in `max_shard_size: 2GB`", &["export_size"]),
    ("overwrite", "", &["overwrite_output_dir"]),
    (
        "resume",
        ", a switch that takes the newest checkpoint in `output`",
        &["resume_from_checkpoint", "auto_resume_from_checkpoints"],
    ),
    (
        "max_length",
        "",
        &[
            "cutoff_len",
            "sequence_len",
            "max_seq_length",
            "max_seq_len",
            "model_max_length",
            "block_size",
            "max_source_length",
            "max_target_length",
        ],
    ),
    ("epochs", "", &["num_train_epochs", "num_epochs", "n_epochs", "max_epochs"]),
    ("max_steps", "", &["max_train_steps", "num_train_steps", "num_steps", "steps"]),
    (
        "batch_size",
        ", the examples per update over all processes",
        &["train_batch_size", "global_batch_size", "per_gpu_train_batch_size"],
    ),
    ("lr", "", &["learning_rate"]),
    ("lr_schedule", "", &["lr_scheduler_type", "lr_scheduler", "scheduler"]),
    ("warmup_steps", "", &["num_warmup_steps"]),
    ("min_lr_ratio", ", a share of the peak", &["cosine_min_lr_ratio", "min_lr_rate", "min_lr"]),
    ("optimizer", "", &["optim"]),
    ("max_grad_norm", "", &["gradient_clipping", "clip_grad_norm"]),
    ("seed", "", &["data_seed"]),
    ("no_shuffle", "", &["disable_shuffling"]),
    ("no_shuffle", ", with the opposite meaning", &["shuffle", "shuffle_dataset", "shuffle_merged_datasets"]),
    ("lora_rank", "", &["lora_r", "r"]),
    (
        "lora_rank",
        ": with it a run trains an adapter, and without it the whole model",
        &["use_peft", "use_lora", "lora", "adapter", "finetuning_type", "peft_config"],
    ),
    (
        "lora_targets",
        ", which by default is every linear layer",
        &["lora_target", "lora_target_modules", "target_modules", "lora_target_linear"],
    ),
    ("lora_modules_to_save", "", &["modules_to_save", "additional_target"]),
    ("train_layers", "", &["freeze_trainable_layers"]),
    ("train_only", "", &["unfrozen_parameters", "freeze_extra_modules"]),
    ("qat_after", "", &["fake_quant_after_n_steps"]),
    ("lora_rslora", "", &["use_rslora", "peft_use_rslora"]),
    ("lora_dora", "", &["use_dora", "peft_use_dora"]),
    (
        "add_tokens",
        ", which also resizes the tables and trains the new rows",
        &["tokens", "add_special_tokens", "new_special_tokens", "resize_vocab", "trainable_token_indices"],
    ),
    (
        "quantize",
        ", as in `quantize: nf4`",
        &[
            "load_in_4bit",
            "load_in_8bit",
            "quantization_bit",
            "quantization_method",
            "quantization_config",
            "bnb_4bit_quant_type",
        ],
    ),
    (
        "precision",
        ", as in `precision: bf16`",
        &["bf16", "fp16", "fp8", "pure_bf16", "bfloat16", "float16", "mixed_precision", "dtype", "torch_dtype"],
    ),
    ("device", ", as in `device: cpu`", &["use_cpu", "no_cuda"]),
    (
        "activation_checkpointing",
        "",
        &[
            "gradient_checkpointing",
            "gradient_checkpointing_kwargs",
            "use_gradient_checkpointing",
            "enable_activation_checkpointing",
        ],
    ),
    ("activation_checkpointing", ", with the opposite meaning", &["disable_gradient_checkpointing"]),
    ("num_processes", "", &["nproc_per_node", "num_gpus"]),
    ("shard", ", as in `shard: full`", &["fsdp", "fsdp_config", "fsdp_version", "zero_stage"]),
    ("tensor_parallel", "", &["tensor_parallel_size", "tp_size"]),
    ("context_parallel", "", &["context_parallel_size", "cp_size", "sequence_parallel_degree"]),
    ("pipeline_parallel", "", &["pipeline_parallel_size", "pipeline_model_parallel_size", "pp_size"]),
    ("shard_group_size", "", &["dp_shard_size", "zero_hpz_partition_size"]),
    ("timeout", "", &["ddp_timeout"]),
    ("save_every", ", a number of steps", &["save_steps", "save_strategy", "checkpointing_steps"]),
    ("keep_checkpoints", "", &["save_total_limit"]),
    ("eval_every", ", a number of steps", &["eval_steps", "eval_strategy", "evaluation_strategy"]),
    ("tracker", "", &["report_to", "use_tensorboard"]),
    ("max_new_tokens", "", &["generation_max_length", "eval_max_new_tokens", "max_completion_length"]),
    ("num_beams", "", &["generation_num_beams"]),
    ("objective", "", &["stage", "rl", "pref_loss"]),
    ("beta", "", &["pref_beta", "rl_beta", "dpo_beta", "orpo_alpha"]),
    ("desirable_weight", "", &["kto_chosen_weight", "kto_desirable_weight"]),
    ("undesirable_weight", "", &["kto_rejected_weight", "kto_undesirable_weight"]),
    ("reward", "", &["reward_funcs", "reward_model", "reward_model_name_or_path"]),
    ("group_size", "", &["num_generations", "grpo_samples"]),
    ("teacher", "", &["teacher_model", "teacher_model_name_or_path"]),
];

/// Why an option is not needed, and its names.
const NOT_NEEDED: &[(&str, &[&str])] = &[
    (
        "hasten logs every step to metrics.jsonl",
        &["logging_steps", "logging_strategy", "logging_first_step", "logging_dir"],
    ),
    ("hasten plots the loss in report.html", &["plot_loss"]),
    (
        "hasten computes nothing on padding",
        &[
            "packing",
            "sample_packing",
            "eval_sample_packing",
            "neat_packing",
            "padding_free",
            "group_by_length",
            "pad_to_sequence_len",
        ],
    ),
    (
        "hasten chooses its own kernels",
        &[
            "attn_implementation",
            "flash_attention",
            "flash_attn",
            "sdp_attention",
            "xformers_attention",
            "use_liger_kernel",
            "enable_liger_kernel",
            "torch_compile",
        ],
    ),
    (
        "hasten sizes the batches that it scores",
        &["per_device_eval_batch_size", "eval_batch_size", "eval_accumulation_steps"],
    ),
    (
        "hasten reads the data on all cores, in each run",
        &[
            "dataloader_num_workers",
            "preprocessing_num_workers",
            "dataset_num_proc",
            "dataset_processes",
            "overwrite_cache",
            "dataset_prepared_path",
        ],
    ),
    (
        "hasten trains only the answers",
        &["train_on_inputs", "train_on_prompt", "assistant_only_loss", "completion_only_loss"],
    ),
    ("the reference is the model as the run begins", &["ref_model", "precompute_ref_log_probs"]),
    ("hasten samples with its own decoder", &["use_vllm", "vllm_mode"]),
    ("hasten uses the model's chat template", &["template"]),
    (
        "hasten takes the task from the model",
        &["do_train", "task_type", "model_type", "tokenizer_type", "predict_with_generate"],
    ),
];

/// A sentence on what to do about another tool's key.
pub(super) fn advice(key: &str) -> Option<String> {
    if let Some((own_key, remark, _)) = RENAMED.iter().find(|(.., names)| names.contains(&key)) {
        return Some(format!("In hasten it is `{own_key}` (--{}){remark}.", own_key.replace('_', "-")));
    }
    let (reason, _) = NOT_NEEDED.iter().find(|(_, names)| names.contains(&key))?;
    Some(format!("Leave it out: {reason}."))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    #[test]
    fn each_foreign_name_is_no_option_and_leads_to_one() {
        for (own_key, _, names) in RENAMED {
            Options::check_key(own_key).unwrap();
            for name in *names {
                assert!(Options::check_key(name).unwrap_err().to_string().contains(&format!("`{own_key}`")), "{name}");
            }
        }
        for (reason, names) in NOT_NEEDED {
            for name in *names {
                assert!(Options::check_key(name).unwrap_err().to_string().contains(reason), "{name}");
            }
        }
    }
}
