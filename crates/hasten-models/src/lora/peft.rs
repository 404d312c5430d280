//! PEFT's files for a LoRA adapter.

use std::collections::BTreeSet;

use hasten::Result;
use serde_json::{Value, json};

use super::{Lora, layer_names};
use crate::architectures::ModelSpec;
use crate::json_config::JsonConfig;

pub(crate) const CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
pub(crate) const PICKLED_FILE: &str = "adapter_model.bin";
/// What the file puts before each parameter's name.
pub(crate) const PREFIX: &str = "base_model.model.";
const TRAINED_TOKENS: &str = "trainable_token_indices";

/// Options that change what an adapter computes.
const UNSUPPORTED: &[&str] = &[
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "exclude_modules",
    "layer_replication",
    "layers_to_transform",
    "lora_bias",
    "rank_pattern",
    "revision",
    "target_parameters",
    "use_bdlora",
    "use_dora",
    "use_qalora",
];

/// The base model's name, and the adapter's shape.
pub(crate) fn read_config(config: &JsonConfig) -> Result<(String, Lora)> {
    if config.required("peft_type", JsonConfig::string)? != "LORA" {
        return Err(config.unsupported("peft_type", "LORA"));
    }
    config.forbid(UNSUPPORTED)?;
    if config.string("task_type")?.as_deref() != Some("SEQ_CLS") {
        config.forbid(&["modules_to_save"])?;
    }
    if config.string("bias")?.is_some_and(|bias| bias != "none") {
        return Err(config.unsupported("bias", "none"));
    }
    // Initialisations such as PiSSA also change the base weights.
    if let Some(Value::String(init)) = config.get("init_lora_weights")
        && !["gaussian", "eva", "orthogonal"].contains(&init.as_str())
    {
        return Err(config.unsupported("init_lora_weights", "starts that leave the base model as it is"));
    }
    let targets = match config.get("target_modules").and_then(Value::as_str) {
        Some("all-linear") => Vec::new(),
        Some(_) => return Err(config.unsupported("target_modules", "a list of names, or all-linear")),
        None => config.required("target_modules", JsonConfig::strings)?,
    };
    let lora = Lora {
        rank: config.required("r", JsonConfig::size)?,
        alpha: config.required("lora_alpha", JsonConfig::positive)?,
        rank_stabilised: config.flag("use_rslora")?.unwrap_or(false),
        dropout: config.rate("lora_dropout")?.unwrap_or(0.0),
        targets,
        trained_tokens: trained_tokens(config)?,
    };
    Ok((config.required("base_model_name_or_path", JsonConfig::string)?, lora))
}

/// A list is for the embedding table, and any head that is tied to it. An object has one for each table.
fn trained_tokens(config: &JsonConfig) -> Result<Vec<u32>> {
    let lists: Vec<&Value> = match config.get(TRAINED_TOKENS) {
        None => return Ok(Vec::new()),
        Some(Value::Object(tables)) => tables.values().collect(),
        Some(list) => vec![list],
    };
    if let Some(&first) = lists.first()
        && lists.iter().all(|&list| list == first)
        && let Ok(tokens) = serde_json::from_value(first.clone())
    {
        return Ok(tokens);
    }
    Err(config.unsupported(TRAINED_TOKENS, "one list of token ids, the same for each table"))
}

/// PEFT adapts every module whose path ends in a target. Where that would be more than hasten did, it gets whole paths.
fn target_modules(lora: &Lora, spec: &ModelSpec) -> Vec<String> {
    let targets = if lora.targets.is_empty() { layer_names(spec) } else { lora.targets.clone() };
    let names_another_module = |target: &String| {
        let name = target.rsplit('.').next().unwrap_or(target);
        spec.transformers.as_ref().is_some_and(|architecture| architecture.is_ambiguous_target(name))
    };
    if targets.iter().any(names_another_module) {
        return lora.adapted(spec).map(|shape| shape.path.clone()).collect();
    }
    targets
}

/// The content of `adapter_config.json`.
pub(crate) fn config(base_model: &str, lora: &Lora, spec: &ModelSpec, is_tied: bool) -> Value {
    let mut config = json!({
        "peft_type": "LORA",
        "task_type": if spec.is_encoder_decoder { "SEQ_2_SEQ_LM" } else { "CAUSAL_LM" },
        "base_model_name_or_path": base_model,
        "r": lora.rank,
        // Some servers read it as a whole number.
        "lora_alpha": if lora.alpha.fract() == 0.0 { json!(lora.alpha as u64) } else { json!(lora.alpha) },
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rank_stabilised,
        "target_modules": target_modules(lora, spec),
        "bias": "none",
        "inference_mode": true,
    });
    if !lora.trained_tokens.is_empty() {
        let tables = [spec.embedding_name(), spec.head_name()].map(|name| name.trim_end_matches(".weight"));
        let per_table: Value = tables.into_iter().map(|table| (table, lora.trained_tokens.clone())).collect();
        config[TRAINED_TOKENS] = if is_tied { json!(lora.trained_tokens) } else { per_table };
    }
    if spec.fan_in_fan_out {
        config["fan_in_fan_out"] = true.into();
    }
    if spec.is_classifier() {
        // PEFT wraps whole modules, and must not take the head's `dense` for one of the blocks'.
        let module =
            |layer: &&str| layer.trim_start_matches(spec.base_model_prefix).split('.').next().map(str::to_owned);
        let modules: BTreeSet<_> = spec.classifier_layers.iter().filter_map(module).collect();
        config["task_type"] = "SEQ_CLS".into();
        config["modules_to_save"] = json!(modules);
    }
    config
}
