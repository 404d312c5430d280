//! Which files of a folder are pushed, and the paths of this machine that are taken out of them.

use std::collections::BTreeMap;
use std::path::Path;

use hasten::torch::note;
use hasten::{Result, refuse};
use hasten_hub::{Contents, Hub, ModelFiles, is_local_path};
use hasten_models::{code_files, hub_error, is_model_file};
use serde_json::{Map, Value};

pub(super) const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";
const BASE_MODEL: &str = "base_model_name_or_path";
const TEMPLATES: &str = "additional_chat_templates";
const CARD: &str = "README.md";
/// A run gives its card this name if the folder has a README of the user's.
const SPARE_CARD: &str = "README.hasten.md";

/// What a push holds.
#[derive(Clone, Copy)]
pub(super) enum Payload<'a> {
    Model,
    /// `base` is the Hub id of the model under it, which an adapter that was trained on a folder lacks.
    Adapter {
        base: Option<&'a str>,
    },
}

pub(super) struct ModelFolder {
    /// By their paths in the repository.
    pub(super) files: BTreeMap<String, Contents>,
    /// For an adapter, the Hub id of the model under it.
    base_model: Option<String>,
}

/// Whether a loader would read a file of this path. Left from an earlier model, it could be read in place of the new one's.
pub(super) fn is_part_of_model(path: &str) -> bool {
    match path.split_once('/') {
        Some((folder, name)) => folder == TEMPLATES && Path::new(name).extension().is_some_and(|kind| kind == "jinja"),
        None => is_model_file(path),
    }
}

impl ModelFolder {
    pub(super) fn read(folder: &Path, base_model: Option<&str>) -> Result<Self> {
        if !folder.is_dir() {
            refuse!("there is no folder {}. Give --model the folder of a saved model.", folder.display());
        }
        let Some(name) = folder.to_str() else { refuse!("the name {} is not UTF-8. Rename it.", folder.display()) };
        let model = Hub::from_env().and_then(|hub| hub.open(name)).map_err(hub_error)?;
        let mut this = Self { files: BTreeMap::new(), base_model: None };
        for path in paths_in(folder)? {
            if is_part_of_model(&path) {
                this.files.insert(path.clone(), Contents::File(folder.join(path)));
            }
        }
        this.check_is_whole(&model)?;
        for file in code_files(&model)? {
            let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
            this.files.insert(name, Contents::File(file));
        }
        this.add_card(folder)?;

        for name in [CONFIG, "tokenizer_config.json"] {
            if let Some(mut config) = model.json(name).map_err(hub_error)?
                && remove_local_paths(&mut config)
            {
                this.replace(name, config);
            }
        }
        match model.json(ADAPTER_CONFIG).map_err(hub_error)? {
            Some(config) => this.name_base_model(config, base_model),
            None if base_model.is_some() => refuse!("--base-model is for an adapter, and {name} holds a whole model."),
            None => {}
        }
        Ok(this)
    }

    pub(super) fn payload(&self) -> Payload<'_> {
        if self.files.contains_key(ADAPTER_CONFIG) {
            Payload::Adapter { base: self.base_model.as_deref() }
        } else {
            Payload::Model
        }
    }

    /// A part of a model would replace a whole one on the Hub.
    fn check_is_whole(&self, model: &ModelFiles) -> Result<()> {
        let folder = model.name();
        let has = |name: &str| self.files.contains_key(name);
        let has_weights = |stem: &str, extension: &str| {
            has(&format!("{stem}.{extension}")) || has(&format!("{stem}.{extension}.index.json"))
        };
        let is_whole = if has(ADAPTER_CONFIG) {
            has_weights("adapter_model", "safetensors") || has_weights("adapter_model", "bin")
        } else {
            has(CONFIG) && (has_weights("model", "safetensors") || has_weights("pytorch_model", "bin"))
        };
        if !is_whole {
            refuse!(
                "{folder} holds no model or adapter with its config and its weights. `hasten merge-weights` makes one \
                 of a checkpoint."
            );
        }
        for index in self.files.keys().filter(|name| name.ends_with(".index.json")) {
            let content = model.json(index).map_err(hub_error)?.unwrap_or_default();
            let shards = content.get("weight_map").and_then(Value::as_object).into_iter().flat_map(Map::values);
            if let Some(missing) = shards.filter_map(Value::as_str).find(|shard| !has(shard)) {
                refuse!("{folder} lacks the shard {missing}, which {index} names. Put it back.");
            }
        }
        Ok(())
    }

    /// A README that is no model card may be the user's private notes.
    fn add_card(&mut self, folder: &Path) -> Result<()> {
        for name in [CARD, SPARE_CARD] {
            let path = folder.join(name);
            if !path.is_file() {
                continue;
            }
            if is_model_card(&String::from_utf8_lossy(&fs_err::read(&path)?)) {
                self.files.insert(CARD.to_owned(), Contents::File(path));
                return Ok(());
            }
            note(format_args!(
                "Notice: {} is not pushed, as it does not start with a model card's metadata",
                path.display()
            ));
        }
        Ok(())
    }

    fn name_base_model(&mut self, mut config: Map<String, Value>, base_model: Option<&str>) {
        let recorded = config.get(BASE_MODEL).and_then(Value::as_str).map(str::to_owned);
        let on_hub = recorded.clone().filter(|name| !is_local_path(name));
        self.base_model = base_model.map(str::to_owned).or(on_hub);
        if self.base_model.is_none() {
            note(
                "Warning: the adapter was trained on a folder, whose path is not pushed, so its copy on the Hub names no \
                 base model. To name one, run `hasten push` with --base-model, or push what `hasten merge-weights` makes.",
            );
        }
        if self.base_model != recorded {
            config.insert(BASE_MODEL.to_owned(), self.base_model.clone().into());
            config.shift_remove("revision");
            self.replace(ADAPTER_CONFIG, config);
        }
    }

    /// Only what is pushed changes, and not the file on the disk.
    fn replace(&mut self, name: &str, config: Map<String, Value>) {
        self.files.insert(name.to_owned(), Contents::Bytes(format!("{:#}\n", Value::Object(config)).into_bytes()));
    }
}

/// Notes may have front matter too, so it must have a key that only a card has.
fn is_model_card(text: &str) -> bool {
    let mut lines = text.lines().map(str::trim_end);
    let is_of_card =
        |line: &str| ["library_name:", "base_model:", "pipeline_tag:"].iter().any(|key| line.starts_with(key));
    lines.next() == Some("---") && lines.take_while(|line| *line != "---").any(is_of_card)
}

/// The names in the folder, and those in its folder of chat templates.
fn paths_in(folder: &Path) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    for prefix in [String::new(), format!("{TEMPLATES}/")] {
        let place = folder.join(&prefix);
        if place.is_dir() {
            for entry in fs_err::read_dir(place)? {
                paths.push(format!("{prefix}{}", entry?.file_name().to_string_lossy()));
            }
        }
    }
    Ok(paths)
}

/// transformers has recorded where it loaded a config or a tokenizer's file from. Tells whether there was such a key.
fn remove_local_paths(config: &mut Map<String, Value>) -> bool {
    let keys = config.len();
    config.retain(|key, value| {
        let names_a_place = key.ends_with("name_or_path") || key.ends_with("_file");
        !(names_a_place && value.as_str().is_some_and(is_local_path))
    });
    let mut has_changed = config.len() < keys;
    for inner in config.values_mut().filter_map(Value::as_object_mut) {
        has_changed |= remove_local_paths(inner);
    }
    has_changed
}
