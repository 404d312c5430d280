//! A dataset's configs and splits, found as `datasets` finds them. Nothing in its repository is ever run.

mod card;
mod patterns;

use std::collections::BTreeMap;
use std::path::PathBuf;

use self::card::{Card, ConfigEntry, DEFAULT_CONFIG};
use self::patterns::SplitPatterns;
use crate::{DatasetRepo, Error, Hub, Result};

const README: &str = "README.md";
/// It holds what a README would have no room for.
const STANDALONE_CARD: &str = ".huggingface.yaml";
const LARGEST_CARD: u64 = 16 << 20;
const MOST_NAMES_LISTED: usize = 30;

/// One commit of a dataset on the Hub.
pub struct Dataset {
    id: String,
    repo: DatasetRepo,
    /// Sorted.
    files: Vec<String>,
    card: Card,
}

/// One config of a dataset, which the Hub's pages call a subset.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct DatasetConfig {
    /// `default` if the dataset names none.
    pub name: String,
    /// Each split's files in the repository, in the order of its records.
    pub splits: BTreeMap<String, Vec<String>>,
    /// The files that a split's patterns match, and that are left out for having another format than most.
    pub other_formats: Vec<String>,
    /// For each column of class numbers, the name of each class.
    pub class_names: BTreeMap<String, Vec<String>>,
    /// What separates a table's cells, if the card says.
    pub delimiter: Option<String>,
    /// The encoding of text files, if the card says.
    pub encoding: Option<String>,
    /// The key under which a JSON file has its records, if the card says.
    pub field: Option<String>,
}

impl Hub {
    /// Lists a dataset's files and reads its card. No data is downloaded.
    pub fn open_dataset(&self, id: &str, revision: Option<&str>) -> Result<Dataset> {
        let repo = self.open_dataset_repo(id, revision)?;
        let listing = repo.list()?;
        let mut card = Card::default();
        for name in [README, STANDALONE_CARD] {
            let Some(file) = listing.iter().find(|file| file.path == name) else { continue };
            let malformed = |problem: String| Error::Malformed(format!("{name} of {id} is malformed: {problem}"));
            if file.size > LARGEST_CARD {
                return Err(malformed("it holds more than 16 MiB".to_owned()));
            }
            for path in repo.download(&[name.to_owned()])? {
                let bytes = fs_err::read(path).map_err(Error::Disk)?;
                let text = String::from_utf8_lossy(&bytes);
                card.add(if name == README { card::front_matter(&text) } else { &text }).map_err(malformed)?;
            }
        }
        let mut files: Vec<_> = listing.into_iter().map(|file| file.path).collect();
        files.sort();
        Ok(Dataset { id: id.to_owned(), repo, files, card })
    }
}

/// The first names, with commas between.
fn listed(names: &[String]) -> String {
    match names.split_at_checked(MOST_NAMES_LISTED) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

impl Dataset {
    /// `owner/name`.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The commit that the revision stands for.
    pub fn commit(&self) -> &str {
        self.repo.commit()
    }

    /// Whether its records are made by a Python script. Its files may then mean anything.
    pub fn has_script(&self) -> bool {
        let name = self.id.rsplit('/').next().unwrap_or(&self.id);
        self.files.contains(&format!("{name}.py"))
    }

    /// The config of this name, or else the default one.
    pub fn config(&self, name: Option<&str>) -> Result<DatasetConfig> {
        let Some(entry) = self.find_config(name)? else {
            return self.resolve(DEFAULT_CONFIG.to_owned(), "", Vec::new());
        };
        let name = entry.name();
        let id = &self.id;
        if let Some(option) = entry.unsupported_option() {
            return Err(Error::Malformed(format!(
                "the config `{name}` of {id} is read with the option `{option}`, which hasten lacks"
            )));
        }
        let Some(patterns) = entry.patterns() else {
            return Err(Error::Malformed(format!("the config `{name}` of {id} has malformed `data_files`")));
        };
        let text = |key| entry.text(key).map(str::to_owned);
        Ok(DatasetConfig {
            delimiter: text("delimiter").or(text("sep")),
            encoding: text("encoding"),
            field: text("field"),
            ..self.resolve(name, entry.text("data_dir").unwrap_or_default(), patterns)?
        })
    }

    /// The files that match these globs, as the split `train`.
    pub fn config_of_files(&self, patterns: &[String]) -> Result<DatasetConfig> {
        self.resolve(DEFAULT_CONFIG.to_owned(), "", vec![("train".to_owned(), patterns.to_vec())])
    }

    /// Gives the places of these files in the cache.
    pub fn download(&self, files: &[String]) -> Result<Vec<PathBuf>> {
        self.repo.download(files)
    }

    /// `None` if the card declares no config.
    fn find_config(&self, wanted: Option<&str>) -> Result<Option<ConfigEntry<'_>>> {
        let configs = self.card.configs();
        if configs.is_empty() && wanted.is_none_or(|name| name == DEFAULT_CONFIG) {
            return Ok(None);
        }
        let is_wanted = |config: &ConfigEntry| match wanted {
            Some(name) => config.name() == name,
            None => config.is_default() || configs.len() == 1,
        };
        if let [only] = configs.iter().copied().filter(is_wanted).collect::<Vec<_>>()[..] {
            return Ok(Some(only));
        }
        let id = &self.id;
        let names = listed(&configs.iter().map(|config| config.name()).collect::<Vec<_>>());
        Err(Error::Invalid(match wanted {
            Some(name) if configs.is_empty() => format!("{id} has no config `{name}`, only `{DEFAULT_CONFIG}`"),
            Some(name) => format!("{id} has no config `{name}`, only {names}"),
            None => format!("{id} has the configs {names}, and none is the default"),
        }))
    }

    /// `patterns` are relative to `folder`. With none, the files' names tell the splits.
    fn resolve(&self, name: String, folder: &str, patterns: SplitPatterns) -> Result<DatasetConfig> {
        let malformed = |problem: String| Error::Malformed(format!("{}: {problem}", self.id));
        let folder = folder.trim_start_matches("./").trim_end_matches('/');
        let prefix = if ["", "."].contains(&folder) { String::new() } else { format!("{folder}/") };
        let below: Vec<_> = self.files.iter().filter_map(|file| file.strip_prefix(&prefix)).collect();
        let patterns = if patterns.is_empty() { patterns::infer(&below).map_err(malformed)? } else { patterns };

        let mut config = DatasetConfig { class_names: self.card.class_names(&name), name, ..DatasetConfig::default() };
        for (split, globs) in patterns {
            let matches = patterns::matching(&below, &globs).map_err(malformed)?;
            config.splits.insert(split, matches.into_iter().map(|file| format!("{prefix}{file}")).collect());
        }
        let Some(format) = patterns::main_format(config.splits.values().flatten()) else {
            return Err(malformed("no JSON, CSV, TSV, Parquet or text file belongs to a split".to_owned()));
        };
        for files in config.splits.values_mut() {
            files.retain(|file| patterns::format_of(file).is_some());
            config.other_formats.extend(files.extract_if(.., |file| patterns::format_of(file) != Some(format)));
        }
        config.splits.retain(|_, files| !files.is_empty());
        Ok(config)
    }
}
