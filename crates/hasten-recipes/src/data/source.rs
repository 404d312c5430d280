//! What one `--data` names: a path or a dataset on the Hub, and which part of it.

use std::path::{Path, PathBuf};

use clap::Args;
use hasten::{Result, refuse};

/// The keys that may follow a source's name, as in `openai/gsm8k,config=main,split=train[:10%]`.
const KEYS: [&str; 6] = ["config", "split", "revision", "files", "source", "target"];
const HUB_PREFIX: &str = "hf://datasets/";
/// A name that ends so is a path, even if nothing is there.
const FILE_EXTENSIONS: [&str; 18] = [
    "json", "jsonl", "ndjson", "csv", "tsv", "tab", "psv", "parquet", "pq", "txt", "text", "md", "gz", "xlsx", "xls",
    "ods", "arrow", "zip",
];

/// The flags that apply to each dataset on the Hub which has no such key of its own.
#[derive(Clone, Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct DatasetFlags {
    /// The config, or subset, of a dataset on the Hub [default: the dataset's]
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    data_config: Option<String>,
    /// The branch, tag or commit of a dataset on the Hub [default: main]
    #[arg(long, value_name = "REVISION", help_heading = "Data")]
    pub(crate) data_revision: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Source {
    pub(super) location: Location,
    pub(crate) split: Option<String>,
    /// The columns that were named for this source alone.
    pub(crate) columns: Columns,
}

#[derive(Clone, Debug)]
pub(super) enum Location {
    /// A file, a folder, a glob or a pipe.
    Path(PathBuf),
    Hub(HubDataset),
}

#[derive(Clone, Debug, Default)]
pub(super) struct HubDataset {
    pub(super) id: String,
    pub(super) revision: Option<String>,
    pub(super) config: Option<String>,
    /// Globs in the repository, in place of a config.
    pub(super) files: Vec<String>,
}

/// As `--source` and `--target` give them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Columns {
    pub(crate) source: Vec<String>,
    pub(crate) target: Option<String>,
}

impl Columns {
    pub(crate) fn names(&self) -> impl Iterator<Item = &String> {
        self.source.iter().chain(&self.target)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.names().next().is_none()
    }
}

impl DatasetFlags {
    /// `split` is for each source that names none.
    pub(crate) fn sources(&self, typed: &[PathBuf], split: Option<&String>) -> Result<Vec<Source>> {
        let mut sources = typed.iter().map(|text| Source::parse(text)).collect::<Result<Vec<_>>>()?;
        for source in &mut sources {
            source.split = source.split.take().or(split.cloned());
            if let Location::Hub(dataset) = &mut source.location {
                dataset.revision = dataset.revision.take().or(self.data_revision.clone());
                if dataset.files.is_empty() {
                    dataset.config = dataset.config.take().or(self.data_config.clone());
                }
            }
        }
        Ok(sources)
    }

    /// Refuses these flags if they apply to none of the sources.
    pub(crate) fn check_apply_to<'a>(&self, mut sources: impl Iterator<Item = &'a Source>) -> Result<()> {
        if (self.data_config.is_some() || self.data_revision.is_some()) && !sources.any(Source::is_on_hub) {
            refuse!(
                "--data-config and --data-revision are for a dataset on the Hub, and this data is local. Leave them out."
            );
        }
        Ok(())
    }
}

impl Source {
    fn at(location: Location) -> Self {
        Self { location, split: None, columns: Columns::default() }
    }

    /// What exists is a path, whatever its name has in it.
    fn parse(typed: &Path) -> Result<Self> {
        let text = match typed.to_str() {
            Some(text) if !typed.exists() => text,
            _ => return Ok(Self::at(Location::Path(typed.to_owned()))),
        };
        let mut pieces = split_at_keys(text).into_iter();
        let mut source = Self::at(Location::parse(pieces.next().unwrap_or_default()));
        for (key, value) in pieces.filter_map(|piece| piece.split_once('=')) {
            if let Err(problem) = source.set(key, value) {
                refuse!("`{text}`: {problem}.");
            }
        }
        Ok(source)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        if !KEYS.contains(&key) {
            return Err(format!("a source has no key `{key}`. The keys are {}", KEYS.join(", ")));
        }
        if value.is_empty() {
            return Err(format!("`{key}` needs a value"));
        }
        let value = value.to_owned();
        let earlier = match (key, &mut self.location) {
            ("split", _) => self.split.replace(value),
            ("target", _) => self.columns.target.replace(value),
            ("source", _) => {
                self.columns.source.push(value);
                None
            }
            (_, Location::Path(_)) => return Err(format!("`{key}` is for a dataset on the Hub, and this is a path")),
            ("config", Location::Hub(dataset)) => dataset.config.replace(value),
            ("revision", Location::Hub(dataset)) => dataset.revision.replace(value),
            (_, Location::Hub(dataset)) => {
                dataset.files.push(value);
                None
            }
        };
        if earlier.is_some() {
            return Err(format!("`{key}` is given twice"));
        }
        Ok(())
    }

    pub(crate) fn is_on_hub(&self) -> bool {
        matches!(self.location, Location::Hub(_))
    }

    /// `None` for a dataset on the Hub.
    pub(crate) fn path(&self) -> Option<&PathBuf> {
        match &self.location {
            Location::Path(path) => Some(path),
            Location::Hub(_) => None,
        }
    }

    pub(super) fn name(&self) -> String {
        match &self.location {
            Location::Path(path) => path.display().to_string(),
            Location::Hub(dataset) => dataset.id.clone(),
        }
    }
}

/// Cuts at each comma that a `word=` follows, so that names and values may have other commas.
fn split_at_keys(text: &str) -> Vec<&str> {
    let is_key = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_');
    let mut pieces = Vec::new();
    let mut start = 0;
    for (comma, _) in text.match_indices(',') {
        let rest = text[comma + 1..].trim_start();
        if rest.split_once('=').is_some_and(|(word, _)| is_key(word)) {
            pieces.push(&text[start..comma]);
            start = text.len() - rest.len();
        }
    }
    pieces.push(&text[start..]);
    pieces
}

impl Location {
    fn parse(name: &str) -> Self {
        let explicit = name.strip_prefix(HUB_PREFIX);
        let (id, revision) = match explicit.unwrap_or(name).split_once('@') {
            Some((id, revision)) => (id, Some(revision.to_owned())),
            None => (explicit.unwrap_or(name), None),
        };
        if explicit.is_some() || is_dataset_id(id) {
            return Self::Hub(HubDataset { id: id.to_owned(), revision, ..HubDataset::default() });
        }
        Self::Path(name.into())
    }
}

/// A slip in a local path is not sent to the Hub if it can be told: its first folder exists, or it ends as a file does.
fn is_dataset_id(text: &str) -> bool {
    let Some((owner, name)) = text.split_once('/') else { return false };
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    let is_file_name = name.rsplit_once('.').is_some_and(|(_, end)| FILE_EXTENSIONS.contains(&&*end.to_lowercase()));
    is_name(owner) && is_name(name) && !is_file_name && !Path::new(owner).exists()
}
