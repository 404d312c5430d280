//! Finding the files of a source that is a dataset on the Hub.

use std::collections::BTreeMap;
use std::rc::Rc;

use hasten::{Error, Result, refuse};
use hasten_data::ReadOptions;
use hasten_hub::{Dataset, DatasetConfig, Error as HubError, Hub};
use hasten_models::hub_error;

use super::advice::FileFlag;
use super::remarks::{MOST_NAMED, list};
use super::source::HubDataset;
use super::split::{Origin, Split, TRAIN};
use crate::finetune::announce::say;

/// Where the Hub keeps a dataset that it has converted.
const CONVERTED: &str = "refs/convert/parquet";
/// The splits to score on, if none is named.
const HELD_OUT_SPLITS: [&str; 2] = ["validation", "test"];

pub(super) struct HubSource {
    id: String,
    dataset: Rc<Dataset>,
    config: DatasetConfig,
}

impl HubSource {
    pub(super) fn open(asked: &HubDataset, flag: FileFlag) -> Result<Self> {
        let id = &asked.id;
        if asked.config.is_some() && !asked.files.is_empty() {
            refuse!("{id} is given both `config` and `files`, which each choose its files. Leave one out.");
        }
        let hub = Hub::from_env().map_err(hub_error)?;
        let dataset = hub.open_dataset(id, asked.revision.as_deref()).map_err(|error| match error {
            HubError::NotFound(cause) => {
                Error::refused(format!("{}: there is no file or folder {id}, and as a dataset: {cause}", flag.name()))
            }
            other => hub_error(other),
        })?;
        if dataset.has_script() && asked.files.is_empty() {
            refuse!(
                "the records of {id} are made by a script, which hasten never runs. Name its data files, as in \
                 '{id},files=data/*.jsonl', or any that the Hub has converted: '{id}@{CONVERTED},files=CONFIG/train/*'."
            );
        }

        let config = match &asked.files[..] {
            [] => dataset.config(asked.config.as_deref()),
            patterns => dataset.config_of_files(patterns),
        };
        let config = config.map_err(|error| match error {
            HubError::Invalid(cause) => Error::refused(format!("{cause}. Choose one with --data-config NAME.")),
            HubError::Malformed(cause) => {
                Error::refused(format!("{cause}. Name the files to read, as in '{id},files=data/*.jsonl'."))
            }
            other => hub_error(other),
        })?;
        if let Some(files) = list(config.other_formats.clone(), MOST_NAMED) {
            say(format_args!("Notice: these files of {id} are not read, because most have another format: {files}"));
        }
        Ok(Self { id: id.clone(), dataset: Rc::new(dataset), config })
    }

    pub(super) fn class_names(&self) -> BTreeMap<String, Vec<String>> {
        self.config.class_names.clone()
    }

    /// Says what is read, with the commit by which it can be had again.
    pub(super) fn announce(&self, split: &str) {
        say(format_args!(
            "Dataset: {} at {:.10}, config {}, split {split}",
            self.id,
            self.dataset.commit(),
            self.config.name
        ));
    }

    /// The split for a source that names none. Test data is never trained on unasked.
    pub(super) fn default_split(&self, flag: FileFlag) -> Result<&str> {
        let splits = &self.config.splits;
        let usual: &[&str] = if flag == FileFlag::Data { &[TRAIN] } else { &HELD_OUT_SPLITS };
        if let Some(name) = usual.iter().find(|name| splits.contains_key(**name)) {
            return Ok(name);
        }
        match splits.keys().next() {
            Some(only) if splits.len() == 1 && flag != FileFlag::Data => Ok(only),
            _ => Err(self.no_such_split(usual[0], flag)),
        }
    }

    /// The user's options win over the card's.
    pub(super) fn split(&self, name: &str, options: &ReadOptions, flag: FileFlag) -> Result<Split> {
        let Some(files) = self.config.splits.get(name) else { return Err(self.no_such_split(name, flag)) };
        let mut options = options.clone();
        options.split.clone_from(&self.config.field);
        if let Some(delimiter) = &self.config.delimiter
            && options.delimiter.is_none()
        {
            options.delimiter = Some(self.parse_option(delimiter)?);
        }
        if let Some(encoding) = &self.config.encoding
            && options.encoding == hasten_data::Encoding::default()
        {
            options.encoding = self.parse_option(encoding)?;
        }
        Ok(Split { origin: Origin::Hub(Rc::clone(&self.dataset), files.clone().into()), options, flag })
    }

    fn parse_option<T: std::str::FromStr<Err: std::fmt::Display>>(&self, text: &str) -> Result<T> {
        text.parse().or_else(|error| refuse!("the card of {} has an option {text:?}, and {error}", self.id))
    }

    fn no_such_split(&self, name: &str, flag: FileFlag) -> Error {
        let names = list(self.config.splits.keys().cloned().collect(), MOST_NAMED).unwrap_or_default();
        Error::refused(format!(
            "{} has no split `{name}`, only {names}. Choose one with {} NAME.",
            self.id,
            flag.split_flag()
        ))
    }
}
