//! The flags that say how a file's rows become a model's texts, which `finetune`, `evaluate` and `generate` share.

use clap::{ArgAction, Args};
use hasten::{Result, refuse};
use hasten_data::ReadOptions;
use hasten_models::{Pretrained, Usage, hub_error};

use crate::finetune::announce::say;
use crate::finetune::flags::whole;

const LONGEST_DEFAULT: usize = 2048;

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
    /// The sources' language, for a model with codes such as fra_Latn
    #[arg(long, value_name = "CODE", help_heading = "Data")]
    pub(crate) source_lang: Option<String>,
    /// The targets' language
    #[arg(long, value_name = "CODE", help_heading = "Data")]
    pub(crate) target_lang: Option<String>,
    /// The split to take, from data that has several
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    pub(crate) split: Option<String>,
    /// Whether a table's first row names its columns [default: by its look]
    #[arg(long, action = ArgAction::Set, help_heading = "Data")]
    pub(crate) header: Option<bool>,
    /// Cut longer texts to this [default: the model's, at most 2048]
    #[arg(long, value_name = "TOKENS", value_parser = whole::<2>, help_heading = "Data")]
    pub(crate) max_length: Option<usize>,
}

/// How rows become examples.
#[derive(Clone)]
pub(crate) struct Reading {
    /// The flags, over what the model was saved with. Its columns are those that were named.
    pub(crate) usage: Usage,
    pub(crate) max_length: usize,
}

impl DataFlags {
    pub(crate) fn file_options(&self, split: Option<&String>) -> ReadOptions {
        let mut options = ReadOptions::default();
        (options.split, options.header) = (split.cloned(), self.header);
        options.columns = self.source.iter().chain(&self.target).cloned().collect();
        options
    }

    /// A model that learnt from columns by their numbers expects no header.
    pub(crate) fn file_options_for(&self, model: &Pretrained) -> ReadOptions {
        let (mut options, saved) = (self.file_options(self.split.as_ref()), &model.usage().source);
        if options.columns.is_empty() && saved.iter().all(|name| name.parse::<usize>().is_ok()) {
            options.columns.clone_from(saved);
        }
        options
    }

    pub(crate) fn reading(&self, model: &Pretrained) -> Result<Reading> {
        let most_sources = if model.is_classifier() { 2 } else { 1 };
        if self.source.len() > most_sources {
            refuse!("--source was given {} times, but this model takes at most {most_sources}", self.source.len());
        }
        if let Some((asked, limit)) = self.max_length.zip(model.length_limit()).filter(|(asked, limit)| asked > limit) {
            refuse!(
                "--max-length is {asked}, and hasten computes this model's positions for at most {limit}. Lower it."
            );
        }
        if let Some((asked, own)) = self.max_length.zip(model.max_length()).filter(|(asked, own)| asked > own) {
            say(format_args!(
                "Warning: --max-length is {asked}, and the model was made for texts of up to {own} tokens"
            ));
        }
        if let Some(both) = self.target.as_ref().filter(|target| self.source.contains(target)) {
            say(format_args!("Warning: `{both}` is both the source and the target"));
        }
        let mut usage = model.usage().clone();
        if let Some(prefix) = usage.prefix.as_ref().filter(|_| self.prefix.is_none()) {
            say(format_args!("Prefix: {prefix:?} (as the model was trained)"));
        }
        usage.prefix = self.prefix.clone().or(usage.prefix).filter(|prefix| !prefix.is_empty());
        (usage.source, usage.target) = (self.source.clone(), self.target.clone());
        usage.source_lang = self.source_lang.clone().or(usage.source_lang);
        usage.target_lang = self.target_lang.clone().or(usage.target_lang);
        self.check_languages(model, &usage)?;
        let own = model.max_length().unwrap_or(LONGEST_DEFAULT).clamp(2, LONGEST_DEFAULT);
        Ok(Reading { usage, max_length: self.max_length.unwrap_or(own) })
    }

    /// Without its codes such a model would take every text for English, and say nothing.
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
