//! PEFT's files for a LoRA adapter.

use hasten::{Parameters, Result};
use hasten_hub::{ModelFiles, is_local_path};
use serde_json::{Value, json};

use super::Lora;
use super::saved_modules::module_of;
use super::targets::{in_text_model, read_layers, target_names};
use crate::architectures::{ModelSpec, ProjectionKind};
use crate::checkpoint_layout::CheckpointLayout;
use crate::json_config::JsonConfig;
use crate::stored_weights::StoredWeights;

pub(crate) const CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
pub(crate) const PICKLED_FILE: &str = "adapter_model.bin";
/// What the file puts before each parameter's name.
pub(crate) const PREFIX: &str = "base_model.model.";
const TRAINED_TOKENS: &str = "trainable_token_indices";
/// What PEFT puts between a table's name and `.weight`, if some of its rows are trained.
const UNDER_TRAINED_ROWS: &str = ".token_adapter.base_layer";
/// The modules beside a wrapped text model. Their layers have the same names as its own.
const TOWERS: &str = r"(.*\.)?(vision_tower|audio_tower|visual|multi_modal_projector|embed_vision|embed_audio)\..*";

/// Options that change what an adapter computes.
const UNSUPPORTED: &[&str] = &[
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "use_bdlora",
    "use_qalora",
];

/// The base model's name with any revision, and the adapter's shape but for its layers, which [`read_modules`] adds.
pub(crate) fn read_config(config: &JsonConfig) -> Result<(String, Lora)> {
    if config.required("peft_type", JsonConfig::string)? != "LORA" {
        return Err(config.unsupported("peft_type", "LORA"));
    }
    config.forbid(UNSUPPORTED)?;
    if config.string("bias")?.is_some_and(|bias| bias != "none") {
        return Err(config.unsupported("bias", "none"));
    }
    // Initialisations such as PiSSA also change the base weights.
    if let Some(Value::String(init)) = config.get("init_lora_weights")
        && !["gaussian", "eva", "orthogonal"].contains(&init.as_str())
    {
        return Err(config.unsupported("init_lora_weights", "starts that leave the base model as it is"));
    }
    let lora = Lora {
        alpha: config.required("lora_alpha", JsonConfig::positive)?,
        rank_stabilised: config.flag("use_rslora")?.unwrap_or(false),
        dropout: config.rate("lora_dropout")?.unwrap_or(0.0),
        dora: config.flag("use_dora")?.unwrap_or(false),
        modules_to_save: config.strings("modules_to_save")?.unwrap_or_default(),
        trained_tokens: trained_tokens(config)?,
        ..Lora::new(config.required("r", JsonConfig::size)?)
    };
    let base = config.required("base_model_name_or_path", JsonConfig::string)?;
    match config.string("revision")? {
        // As in transformers, a folder has no revisions to choose from.
        Some(revision) if !is_local_path(&base) => Ok((format!("{base}@{revision}"), lora)),
        _ => Ok((base, lora)),
    }
}

/// Applies what the config says of modules to those that the model has.
pub(crate) fn read_modules(config: &JsonConfig, lora: &mut Lora, spec: &ModelSpec) -> Result<()> {
    lora.remove_absent_modules(spec);
    if spec.tables().any(|table| lora.saves(table)) {
        lora.ensure_weight_tying = config.flag("ensure_weight_tying")?.unwrap_or(false)
            || (spec.is_encoder_decoder && lora.saves(spec.embedding_name()));
    }
    read_layers(config, lora, spec)
}

/// The model's name for a tensor in an adapter's file, unless it is a spare copy.
pub(crate) fn parameter_name(stored: &str, layout: &CheckpointLayout) -> Option<String> {
    // Beside a resized table that it trains, PEFT saves both members of its wrapper.
    if stored.contains(".modules_to_save.") || stored.contains(".original_module.") {
        return None;
    }
    Some(layout.module_name(&stored.strip_prefix(PREFIX).unwrap_or(stored).replace(UNDER_TRAINED_ROWS, "")))
}

/// Each tensor of the adapter's file, with the name of the parameter that it is.
pub(crate) fn saved_tensors(
    lora: &Lora,
    spec: &ModelSpec,
    stored: &StoredWeights,
    parameters: &Parameters,
) -> Vec<(String, String)> {
    let tables_with_trained_rows = lora.tables_with_trained_rows(spec);
    let stored_name = |name: &str| {
        if tables_with_trained_rows.contains(&name) {
            format!("{PREFIX}{}{UNDER_TRAINED_ROWS}.weight", module_of(name))
        } else {
            format!("{PREFIX}{name}")
        }
    };
    let mut tensors = Vec::new();
    for parameter in parameters.all() {
        let name = parameter.name();
        // A frozen table that came with the adapter stays with it.
        if !(parameter.is_trainable() || lora.saves(name) || stored.is_replaced(name)) {
            continue;
        }
        tensors.push((stored_name(name), name.to_owned()));
        // PEFT has a module, and wants a tensor, for each use of a shared table.
        for (copy, table) in spec.tied_weights(stored.is_tied) {
            if table == name {
                tensors.push((stored_name(copy), name.to_owned()));
            }
        }
    }
    tensors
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

/// The content of `adapter_config.json`.
pub(crate) fn config(base: &ModelFiles, lora: &Lora, spec: &ModelSpec, is_tied: bool) -> Value {
    let (target_modules, target_parameters) = target_names(lora, spec);
    let mut config = json!({
        "peft_type": "LORA",
        "task_type": if spec.is_encoder_decoder { "SEQ_2_SEQ_LM" } else { "CAUSAL_LM" },
        "base_model_name_or_path": base.name(),
        "r": lora.rank,
        "lora_alpha": alpha_value(lora.alpha),
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rank_stabilised,
        "target_modules": target_modules,
        "bias": "none",
        "inference_mode": true,
    });
    // The commit, because a branch or a tag may move.
    if let Some(commit) = base.pinned_commit() {
        config["revision"] = commit.into();
    }
    if !target_parameters.is_empty() {
        config["target_parameters"] = target_parameters.into();
    }
    if spec.layout.has_towers {
        config["exclude_modules"] = TOWERS.into();
    }
    if lora.dora {
        config["use_dora"] = true.into();
    }
    if !lora.layer_shapes.is_empty() {
        let shapes = || {
            lora.adapted(spec).filter_map(|layer| {
                let name = if layer.kind == ProjectionKind::Linear { layer.path.clone() } else { layer.weight_name() };
                Some((in_text_model(&name).to_owned(), lora.layer_shapes.get(&layer.path)?))
            })
        };
        config["rank_pattern"] = shapes().map(|(path, shape)| (path, shape.rank)).collect();
        config["alpha_pattern"] = shapes().map(|(path, shape)| (path, alpha_value(shape.alpha))).collect();
    }
    let tables = lora.tables_with_trained_rows(spec);
    if !tables.is_empty() {
        let per_table: Value =
            tables.into_iter().map(|table| (module_of(table), lora.trained_tokens.clone())).collect();
        config[TRAINED_TOKENS] = if is_tied { json!(lora.trained_tokens) } else { per_table };
    }
    if spec.fan_in_fan_out {
        config["fan_in_fan_out"] = true.into();
    }
    // With this key, PEFT would run an encoder-decoder's embeddings as linear layers. It gets equal copies instead.
    if is_tied && lora.saves(spec.embedding_name()) && !spec.is_encoder_decoder {
        config["ensure_weight_tying"] = true.into();
    }
    let mut modules_to_save = lora.modules_for_peft(spec);
    if !spec.classifier_layers.is_empty() {
        // PEFT wraps whole modules, and must not take the head's `dense` for one of the blocks'.
        let module =
            |layer: &&str| layer.trim_start_matches(spec.base_model_prefix).split('.').next().map(str::to_owned);
        modules_to_save.extend(spec.classifier_layers.iter().filter_map(module));
        config["task_type"] = "SEQ_CLS".into();
    }
    if !modules_to_save.is_empty() {
        config["modules_to_save"] = json!(modules_to_save);
    }
    config
}

/// Some servers read it as a whole number.
fn alpha_value(alpha: f64) -> Value {
    if alpha.fract() == 0.0 { json!(alpha as u64) } else { json!(alpha) }
}
