//! Turning the name of a model or a dataset into its files.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use crate::cache::Cache;
use crate::client::Client;
use crate::repo::Repo;
use crate::repo_id::{RepoId, RepoType};
use crate::settings::{Settings, expand_home};
use crate::{DatasetRepo, Destination, Error, ModelFiles, Result, Visibility, names};

/// The way to models and datasets: local folders, the Hugging Face cache and the Hub behind it.
#[derive(Clone)]
pub struct Hub {
    settings: Arc<Settings>,
    client: Arc<Client>,
}

impl Hub {
    /// Reads the `HF_*` and proxy variables, without touching the network.
    pub fn from_env() -> Result<Self> {
        Self::from_vars(|name| std::env::var_os(name))
    }

    /// Like [`Self::from_env`], with `lookup` in place of the process environment.
    pub fn from_vars(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let settings = Settings::read(&lookup)?;
        Ok(Self { client: Arc::new(Client::new(&settings)), settings: Arc::new(settings) })
    }

    /// Opens a folder if `model` names one, and otherwise the current commit of that model on the Hub.
    ///
    /// `owner/name@revision` opens a branch, a tag, a commit or `refs/pr/N`.
    pub fn open(&self, model: &str) -> Result<ModelFiles> {
        let path = expand_home(Path::new(model), self.settings.home.as_deref());
        if path.is_dir() {
            return Ok(ModelFiles::in_folder(fs_err::canonicalize(path).map_err(Error::Disk)?));
        }
        if path.is_file() {
            return Err(Error::Invalid(format!("{model} is a file. Give the folder that holds the model's files")));
        }
        let (id, revision) = names::split_revision(model);
        if names::looks_like_path(id) {
            return Err(match path.try_exists() {
                Ok(_) => Error::NotFound(format!("there is no folder {model}")),
                Err(cause) => Error::NotFound(format!("cannot open the folder {model}: {cause}")),
            });
        }
        if !names::is_repo_id(id) {
            return Err(Error::Invalid(format!(
                "{model:?} is neither a folder nor a Hub id such as google-t5/t5-small"
            )));
        }
        let repo = self.open_repo(RepoId::new(RepoType::Model, id, revision)?)?;
        Ok(ModelFiles::in_repo(repo, revision.is_some()))
    }

    /// Opens the dataset `id` on the Hub, at a branch, a tag or a commit, and otherwise at `main`.
    pub fn open_dataset_repo(&self, id: &str, revision: Option<&str>) -> Result<DatasetRepo> {
        self.open_repo(RepoId::new(RepoType::Dataset, id, revision)?).map(DatasetRepo::new)
    }

    /// Makes sure that the token may write to the model repository `name`, which is created if need be.
    ///
    /// A name without an owner is the token's user's. `visibility` is for a new repository: check the result's.
    pub fn open_destination(&self, name: &str, visibility: Visibility) -> Result<Destination> {
        if let Some(variable) = self.settings.offline_by {
            return Err(Error::Invalid(format!("{variable} forbids pushing to {name}. Unset it")));
        }
        Destination::open(Arc::clone(&self.client), self.settings.uploads.clone(), name, visibility)
    }

    fn open_repo(&self, id: RepoId) -> Result<Repo> {
        let Some(root) = &self.settings.cache else {
            return Err(Error::Invalid(format!("there is no place to cache {id}. Set HF_HOME or HOME")));
        };
        let cache = Cache::new(root, &id);
        match self.settings.offline_by {
            Some(variable) => Repo::open_offline(id, cache, variable),
            None => Repo::open(id, cache, &self.client),
        }
    }
}
