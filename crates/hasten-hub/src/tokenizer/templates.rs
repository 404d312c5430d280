//! Where a tokenizer's chat templates come from, and how they are saved.

use std::path::Path;

use serde_json::{Value, json};

use super::sources::{CONFIG, PROCESSOR_TEMPLATE, Source, Sources, TEMPLATE};
use super::{SpecialTokens, Tokenizer};
use crate::chat::{DEFAULT, TOOL_USE};
use crate::files::JsonObject;
use crate::{ChatTemplate, Error, ModelFiles, Result, TemplateSources};

const KEY: &str = "chat_template";
const ADDITIONAL: &str = "additional_chat_templates";

impl Tokenizer {
    /// The model's chat template, if it has any.
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        self.chat_template.as_ref()
    }

    /// A template that knows this tokenizer's special tokens. Messages say that it came from `origin`.
    pub fn compile_template(&self, origin: &Path, sources: TemplateSources) -> ChatTemplate {
        ChatTemplate::new(origin, Ok(sources), &self.special)
    }

    /// Replaces the model's templates, also in what [`Self::save`] writes.
    pub fn set_chat_template(&mut self, origin: &Path, sources: TemplateSources) -> Result<()> {
        self.sources.store_templates(origin, &sources)?;
        self.chat_template = Some(self.compile_template(origin, sources));
        Ok(())
    }
}

impl Sources {
    /// Makes these files hold just these templates. Several go in the config, so that a model stays one flat folder.
    fn store_templates(&mut self, origin: &Path, templates: &TemplateSources) -> Result<()> {
        let source = |text: String| Source { path: origin.to_owned(), bytes: text.into_bytes() };
        let mut config = self.object(CONFIG)?;
        config.shift_remove(KEY);
        self.remove(PROCESSOR_TEMPLATE);
        if let (Some(only), 1) = (templates.get(DEFAULT), templates.len()) {
            self.insert(TEMPLATE, source(only.clone()));
        } else {
            let named = templates.iter().map(|(name, template)| json!({ "name": name, "template": template }));
            config.insert(KEY.to_owned(), named.collect());
            self.remove(TEMPLATE);
        }
        self.insert(CONFIG, source(format!("{:#}\n", Value::Object(config))));
        Ok(())
    }
}

/// The files win over the config, as in transformers.
pub(super) fn read(
    files: &ModelFiles,
    sources: &mut Sources,
    config: &JsonObject,
    special: &SpecialTokens,
) -> Result<Option<ChatTemplate>> {
    let Some(file) = sources.get(TEMPLATE) else {
        return match sources.get(CONFIG).zip(config.get(KEY).filter(|value| !value.is_null())) {
            Some((file, value)) => Ok(Some(ChatTemplate::new(&file.path, of_config(value), special))),
            None => of_processor(sources, special),
        };
    };
    let path = file.path.clone();
    let Ok(default) = str::from_utf8(&file.bytes) else {
        return Ok(Some(ChatTemplate::new(&path, Err("it is not UTF-8"), special)));
    };
    let mut templates = additional(files)?;
    templates.insert(DEFAULT.to_owned(), default.to_owned());
    if templates.len() > 1 {
        sources.store_templates(&path, &templates)?;
    }
    Ok(Some(ChatTemplate::new(&path, Ok(templates), special)))
}

/// Mistral Small 3.1 has no other. It is saved where a tokenizer finds it too.
fn of_processor(sources: &mut Sources, special: &SpecialTokens) -> Result<Option<ChatTemplate>> {
    let Some(file) = sources.get(PROCESSOR_TEMPLATE) else { return Ok(None) };
    let path = file.path.clone();
    let templates = of_config(sources.object(PROCESSOR_TEMPLATE)?.get(KEY).unwrap_or(&Value::Null));
    if let Ok(templates) = &templates {
        sources.store_templates(&path, templates)?;
    }
    Ok(Some(ChatTemplate::new(&path, templates, special)))
}

fn of_config(value: &Value) -> std::result::Result<TemplateSources, &'static str> {
    let entry = |entry: &Value| Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()));
    match value {
        Value::String(text) => Ok([(DEFAULT.to_owned(), text.clone())].into()),
        Value::Array(named) => Ok(named.iter().filter_map(entry).collect()),
        _ => Err("it is neither a string nor a list of named templates"),
    }
}

/// The Hub is asked only for the one that transformers picks by itself.
fn additional(files: &ModelFiles) -> Result<TemplateSources> {
    let mut names = vec![TOOL_USE.to_owned()];
    if let Some(entries) = files.folder().and_then(|folder| folder.join(ADDITIONAL).read_dir().ok()) {
        let stem = |entry: std::fs::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(".jinja")?.to_owned());
        names.extend(entries.flatten().filter_map(stem));
    }
    let mut templates = TemplateSources::new();
    for name in names {
        if let Some(path) = files.get(&format!("{ADDITIONAL}/{name}.jinja"))? {
            templates.insert(name, fs_err::read_to_string(path).map_err(Error::Disk)?);
        }
    }
    Ok(templates)
}
