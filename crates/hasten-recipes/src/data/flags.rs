//! The flags that say how a file's rows become a model's texts, which `finetune`, `evaluate` and `generate` share.

use std::path::Path;
use std::time::SystemTime;

use clap::{ArgAction, Args};
use hasten::{Result, refuse};
use hasten_data::{Delimiter, Encoding, ReadOptions};
use hasten_models::{ChatTemplate, Hub, Pretrained, Task, TemplateSources, Tokenizer, Usage, hub_error};
use serde_json::Value;

use super::chat::plain_template;
use super::label_flags::LabelFlags;
use super::{Columns, NamedColumns, RecordKind};
use crate::finetune::announce::say;
use crate::finetune::flags::whole;
use crate::implementation_flags::ImplementationFlags;
use crate::remedies::refusal_at;

const LONGEST_DEFAULT: usize = 2048;
const LARGEST_TEMPLATE: u64 = 1 << 20;

#[derive(Clone, Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct DataFlags {
    /// The column that the model is given: a name, a dotted path, or without a header a number. A classifier may be
    /// given two [default: by the file's shape]
    #[arg(long, value_name = "COLUMN", help_heading = "Data")]
    pub(crate) source: Vec<String>,
    /// The column that the model learns to produce. A causal model with --source alone learns all of that text
    #[arg(long, value_name = "COLUMN", help_heading = "Data")]
    pub(crate) target: Option<String>,
    /// Text to put before each source [default: what the model was trained with]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Data")]
    pub(crate) prefix: Option<String>,
    /// The system prompt of each record that has none [default: what the model was trained with]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Data")]
    system: Option<String>,
    /// A Jinja file, or a model to take the chat template from. It is saved with the model [default: the model's]
    #[arg(long, value_name = "FILE_OR_MODEL", help_heading = "Data")]
    pub(crate) chat_template: Option<String>,
    /// A variable for the chat template, such as enable_thinking=false. It may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_argument, help_heading = "Data")]
    chat_template_arg: Vec<(String, Value)>,
    /// The sources' language, for a model with codes such as fra_Latn
    #[arg(long, value_name = "CODE", help_heading = "Data")]
    pub(crate) source_lang: Option<String>,
    /// The targets' language
    #[arg(long, value_name = "CODE", help_heading = "Data")]
    pub(crate) target_lang: Option<String>,
    /// The split or the sheet to take, or a slice such as `train[:10%]`
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    pub(crate) split: Option<String>,
    /// The encoding of text files that have no byte-order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    encoding: Option<Encoding>,
    /// What separates a table's cells: one character, or `tab` [default: by the first rows]
    #[arg(long, value_name = "CHARACTER", help_heading = "Data")]
    delimiter: Option<Delimiter>,
    /// Whether a table has a row that names its columns [default: true, unless they are given by number]
    #[arg(long, action = ArgAction::Set, help_heading = "Data")]
    pub(crate) header: Option<bool>,
    /// The longest example. Longer documents are split, and other records cut [default: the model's, at most 2048]
    #[arg(long, value_name = "TOKENS", value_parser = whole::<2>, help_heading = "Data")]
    pub(crate) max_length: Option<usize>,
    /// Make the default of --max-length the model's own, also above 2048
    #[arg(long, action = ArgAction::Set, help_heading = "Data")]
    full_length: bool,
    /// Whether a large file's tokens are kept in hasten's cache, so that the next start is quick [default: true]
    #[arg(long, action = ArgAction::Set, help_heading = "Data")]
    cache_tokens: Option<bool>,
    #[command(flatten)]
    pub(crate) labels: LabelFlags,
}

/// How rows become examples.
pub(crate) struct Reading {
    /// The flags, over what the model was saved with. Only the flags give its columns.
    pub(crate) usage: Usage,
    pub(crate) records: RecordKind,
    pub(crate) columns: NamedColumns,
    pub(crate) max_length: usize,
    /// The time that a template is told, so that one with today's date gives a resumed run the same tokens.
    pub(crate) started: SystemTime,
    pub(super) plain_template: ChatTemplate,
    pub(super) caches_tokens: bool,
}

impl Reading {
    /// The same for a source that has these columns named.
    pub(crate) fn with_columns(&self, model: &Pretrained, columns: Columns) -> Self {
        let mut usage = self.usage.clone();
        usage.source = columns.source;
        usage.target = columns.target;
        Self { usage, columns: self.columns.clone(), plain_template: plain_template(model), ..*self }
    }
}

/// The value is JSON if it can be. Python's `True`, `False` and `None` count too.
fn parse_argument(text: &str) -> Result<(String, Value), String> {
    let Some((key, value)) = text.split_once('=').filter(|(key, _)| !key.trim().is_empty()) else {
        return Err("it must be KEY=VALUE, such as enable_thinking=false".to_owned());
    };
    if ["messages", "tools", "add_generation_prompt"].contains(&key.trim()) {
        return Err(format!("`{key}` comes from the data, and cannot be set"));
    }
    let value = match value {
        "True" => true.into(),
        "False" => false.into(),
        "None" => Value::Null,
        _ => serde_json::from_str(value).unwrap_or_else(|_| value.into()),
    };
    Ok((key.trim().to_owned(), value))
}

/// `name` is a file, or a model's folder or Hub id.
fn read_templates(hub: &Hub, name: &str) -> Result<TemplateSources> {
    let path = Path::new(name);
    if path.is_dir() || (!path.exists() && path.extension().is_none_or(|extension| extension != "jinja")) {
        let tokenizer = hub.open(name).and_then(|files| Tokenizer::load(&files));
        let tokenizer = tokenizer.map_err(|error| refusal_at("--chat-template", hub_error(error)))?;
        let Some(template) = tokenizer.chat_template() else { refuse!("--chat-template: {name} has none") };
        return Ok(template.sources().clone());
    }
    if path.metadata().is_ok_and(|file| file.len() > LARGEST_TEMPLATE) {
        refuse!("--chat-template: {name} holds more than 1 MiB. Is this the right file?");
    }
    let text =
        fs_err::read_to_string(path).or_else(|error| refuse!("--chat-template: {error}. It must be in UTF-8."))?;
    Ok([("default".to_owned(), text.trim_start_matches('\u{feff}').to_owned())].into())
}

impl DataFlags {
    /// Opens a model, with any other chat template in place of its own.
    pub(crate) fn open_model(&self, name: &str, implementation: &ImplementationFlags) -> Result<Pretrained> {
        let hub = Hub::from_env().map_err(hub_error)?;
        implementation.revision.check(name)?;
        let mut model =
            Pretrained::open_with(&hub, &implementation.revision.name_of(name), implementation.open_options())?;
        say(format_args!("Implementation: {}", model.implementation()));
        if let Some(origin) = &self.chat_template {
            if model.task() != Task::Causal {
                refuse!("--chat-template is for a causal model, such as Llama. Leave it out.");
            }
            model.set_chat_template(Path::new(origin), read_templates(&hub, origin)?)?;
        }
        if let Some(threshold) = self.labels.threshold {
            model.set_threshold(threshold);
        }
        Ok(model)
    }

    pub(crate) fn columns(&self) -> Columns {
        Columns { source: self.source.clone(), target: self.target.clone() }
    }

    pub(crate) fn file_options(&self, split: Option<&String>) -> ReadOptions {
        let mut options = ReadOptions::default();
        options.split = split.cloned();
        options.encoding = self.encoding.unwrap_or_default();
        options.delimiter = self.delimiter;
        options.header = self.header;
        options.columns = self.source.iter().chain(&self.target).chain(&self.labels.label_columns).cloned().collect();
        options
    }

    /// A model that learnt from columns by their numbers expects no header.
    pub(crate) fn file_options_for(&self, model: &Pretrained) -> ReadOptions {
        let mut options = self.file_options(self.split.as_ref());
        let saved = &model.usage().source;
        if options.columns.is_empty() && saved.iter().all(|name| name.parse::<usize>().is_ok()) {
            options.columns.clone_from(saved);
        }
        options
    }

    pub(crate) fn reading(&self, model: &Pretrained, records: RecordKind) -> Result<Reading> {
        let most_sources = records.most_sources();
        if self.source.len() > most_sources {
            refuse!("--source was given {} times, but this model takes at most {most_sources}", self.source.len());
        }
        if let Some(asked) = self.max_length
            && let Some(limit) = model.length_limit()
            && asked > limit
        {
            refuse!(
                "--max-length is {asked}, and hasten computes this model's positions for at most {limit}. Lower it."
            );
        }
        if let Some(asked) = self.max_length
            && let Some(own) = model.max_length()
            && asked > own
        {
            say(format_args!(
                "Warning: --max-length is {asked}, and the model was made for texts of up to {own} tokens"
            ));
        }
        if let Some(both) = &self.target
            && self.source.contains(both)
        {
            say(format_args!("Warning: `{both}` is both the source and the target"));
        }
        let mut usage = model.usage().clone();
        if let Some(prefix) = &usage.prefix
            && self.prefix.is_none()
        {
            say(format_args!("Prefix: {prefix:?} (as the model was trained)"));
        }
        usage.prefix = self.prefix.clone().or(usage.prefix).filter(|prefix| !prefix.is_empty());
        usage.source.clone_from(&self.source);
        usage.target.clone_from(&self.target);
        usage.source_lang = self.source_lang.clone().or(usage.source_lang);
        usage.target_lang = self.target_lang.clone().or(usage.target_lang);
        self.labels.apply(records, &mut usage)?;
        self.check_languages(model, &usage)?;
        self.set_chat_options(model, records, &mut usage)?;
        let longest = if self.full_length { model.length_limit().unwrap_or(usize::MAX) } else { LONGEST_DEFAULT };
        let own = model.max_length().unwrap_or(LONGEST_DEFAULT).min(longest).max(2);
        let max_length = self.max_length.unwrap_or(own);
        Ok(Reading {
            usage,
            records,
            columns: NamedColumns::default(),
            max_length,
            started: SystemTime::now(),
            plain_template: plain_template(model),
            caches_tokens: self.cache_tokens.unwrap_or(true),
        })
    }

    fn set_chat_options(&self, model: &Pretrained, records: RecordKind, usage: &mut Usage) -> Result<()> {
        if self.system.is_some() && !records.is_answered_in_text() {
            refuse!("a classifier has no system prompt. Leave out --system, or use --prefix.");
        }
        if let Some(system) = &self.system {
            usage.system = if system.is_empty() { None } else { Some(system.clone()) };
        } else if let Some(saved) = &usage.system {
            say(format_args!("System prompt: {saved:?} (as the model was trained)"));
        }
        for (key, value) in &self.chat_template_arg {
            let Some(template) = model.chat_template() else {
                refuse!("--chat-template-arg needs a chat template, and this model has none. Pass --chat-template.");
            };
            if !template.sources().values().any(|source| source.contains(key)) {
                say(format_args!("Warning: the chat template does not use `{key}` (--chat-template-arg)"));
            }
            usage.chat_template_args.insert(key.clone(), value.clone());
        }
        Ok(())
    }

    /// Without its language codes, a model such as NLLB would take every text for English, and say nothing.
    fn check_languages(&self, model: &Pretrained, usage: &Usage) -> Result<()> {
        let tokenizer = model.tokenizer();
        if tokenizer.languages().is_empty() {
            if self.source_lang.is_some() || self.target_lang.is_some() {
                refuse!(
                    "this model has no language codes. Leave out --source-lang and --target-lang; T5 is told by --prefix."
                );
            }
            return Ok(());
        }
        let sides = [
            ("--source-lang", &usage.source_lang, self.source.first()),
            ("--target-lang", &usage.target_lang, self.target.as_ref()),
        ];
        let problems = sides.into_iter().filter_map(|(flag, code, column)| {
            let Some(code) = code else {
                let word = column.and_then(|column| column.rsplit('.').next()).unwrap_or_default();
                let near = if word.is_empty() { Vec::new() } else { tokenizer.near_languages(word) };
                let examples =
                    || tokenizer.languages().iter().take(5).map(String::as_str).collect::<Vec<_>>().join(", ");
                let advice = if near.is_empty() {
                    format!("Its codes begin {}", examples())
                } else {
                    format!("Near to `{word}`: {}", near.join(", "))
                };
                return Some(format!("this model needs {flag}. {advice}."));
            };
            tokenizer.language_token(code).err().map(|error| format!("{flag}: {}", hub_error(error)))
        });
        let problems: Vec<_> = problems.collect();
        if !problems.is_empty() {
            refuse!("{}", problems.join("\n"));
        }
        say(format_args!(
            "Languages: {} to {}",
            usage.source_lang.as_deref().unwrap_or_default(),
            usage.target_lang.as_deref().unwrap_or_default()
        ));
        Ok(())
    }
}
