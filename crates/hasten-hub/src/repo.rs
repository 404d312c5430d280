//! One commit of a model or a dataset on the Hub, seen through the cache.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use hasten_terminal::note;
use indicatif::DecimalBytes;
use serde::Deserialize;

use crate::cache::Cache;
use crate::client::{Blob, Client, Lookup, escape_segment};
use crate::download::{Download, missing_bytes};
use crate::files::is_file;
use crate::repo_id::{RepoId, RepoType};
use crate::retry::{Backoff, Failure};
use crate::tree::Tree;
use crate::{Error, Result, names};

/// Files to ask for in order to learn the commit. The Hub names it even for a missing file; mirrors do not.
const PROBES: [&str; 3] = ["config.json", "adapter_config.json", "tokenizer.json"];
const RETRIES: u32 = 3;
/// With a copy to fall back on, a prompt start is worth more than persistence.
const RETRIES_WHEN_CACHED: u32 = 1;

pub(crate) struct Repo {
    id: RepoId,
    commit: String,
    cache: Cache,
    access: Access,
    /// What the Hub has said about each file name so far.
    answers: Mutex<HashMap<String, Option<Blob>>>,
    tree: OnceLock<Tree>,
}

enum Access {
    Online(Arc<Client>),
    /// This variable asks for the cache alone.
    Offline(&'static str),
    /// Opening it on the Hub failed with this error, and the cache stands in.
    Failed(Error),
}

impl Repo {
    pub(crate) fn open_offline(id: RepoId, cache: Cache, variable: &'static str) -> Result<Self> {
        let Some(commit) = cache.commit_of(&id.revision)? else {
            return Err(Error::NotFound(format!(
                "{id} is neither {} nor in the cache at {}, and {variable} forbids downloads. \
                 Check the name, or unset {variable}",
                id.repo_type.local_form(),
                cache.folder().display()
            )));
        };
        Ok(Self::new(id, commit, cache, Access::Offline(variable)))
    }

    pub(crate) fn open(id: RepoId, cache: Cache, client: &Arc<Client>) -> Result<Self> {
        let cached = cache.commit_of(&id.revision)?;
        let retries = if cached.is_some() { RETRIES_WHEN_CACHED } else { RETRIES };
        let mut backoff = Backoff::new(retries);
        if cached.as_ref().is_some_and(|commit| id.repo_type == RepoType::Dataset || cache.has_weights(commit)) {
            backoff = backoff.impatient();
        }
        let found = match id.repo_type {
            RepoType::Model => find_model_commit(client, &id, &backoff),
            RepoType::Dataset => find_dataset_commit(client, &id, backoff),
        };
        let failure = match found {
            Ok(commit) => return Ok(Self::new(id, commit, cache, Access::Online(Arc::clone(client)))),
            Err(failure) => failure,
        };
        let label = id.to_string();
        let Some(commit) = cached else { return Err(client.explain(failure, &id, &label)) };
        note(format_args!("Using the cached copy of {id}, because {}", client.summarize(&failure)));
        let access = Access::Failed(client.explain(failure, &id, &label));
        Ok(Self::new(id, commit, cache, access))
    }

    fn new(id: RepoId, commit: String, cache: Cache, access: Access) -> Self {
        Self { id, commit, cache, access, answers: Mutex::default(), tree: OnceLock::new() }
    }

    pub(crate) fn id(&self) -> &RepoId {
        &self.id
    }

    pub(crate) fn commit(&self) -> &str {
        &self.commit
    }

    pub(crate) fn tree(&self) -> Result<&Tree> {
        if let Some(tree) = self.tree.get() {
            return Ok(tree);
        }
        let path = self.cache.tree(&self.commit);
        if let Some(tree) = Tree::read(&path) {
            return Ok(self.tree.get_or_init(|| tree));
        }
        let label = self.label("the list of the files");
        let client = self.client_for(&label)?;
        let tree =
            Tree::fetch(client, &self.id, &self.commit).map_err(|failure| client.explain(failure, &self.id, &label))?;
        tree.store(&path);
        // An earlier commit, which may have its files, stays the one for offline use until this one has a file.
        if self.cache.commit_of(&self.id.revision)?.is_none() {
            self.cache.set_commit_of(&self.id.revision, &self.commit)?;
        }
        Ok(self.tree.get_or_init(|| tree))
    }

    /// Refuses to start on downloads that the cache's disk cannot hold.
    pub(crate) fn check_free_disk(&self, blobs: &[Blob]) -> Result<()> {
        let Access::Online(_) = self.access else { return Ok(()) };
        // The disk is asked first, so that what another process downloads meanwhile is not counted twice.
        let Some(free) = self.cache.free_bytes() else { return Ok(()) };
        let missing: HashMap<_, _> = blobs.iter().map(|blob| (&blob.etag, missing_bytes(&self.cache, blob))).collect();
        let needed = missing.into_values().fold(0, u64::saturating_add);
        if needed <= free {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "downloading {} needs {}, and the disk of {} has {} free. Make room, or set HF_HUB_CACHE to a folder on \
             a larger disk",
            self.id,
            DecimalBytes(needed),
            self.cache.folder().display(),
            DecimalBytes(free)
        )))
    }

    pub(crate) fn contains(&self, file: &str) -> Result<bool> {
        if self.cached(file)?.is_some() {
            return Ok(true);
        }
        let Access::Online(client) = &self.access else { return Ok(false) };
        Ok(self.blob(client, file)?.is_some())
    }

    /// What [`Self::get`] would have to fetch.
    pub(crate) fn blob_to_download(&self, file: &str) -> Result<Option<Blob>> {
        match &self.access {
            Access::Online(client) if self.cached(file)?.is_none() => self.blob(client, file),
            _ => Ok(None),
        }
    }

    pub(crate) fn get(&self, file: &str) -> Result<Option<PathBuf>> {
        let cached = self.cached(file)?;
        let Access::Online(client) = &self.access else { return Ok(cached) };
        let path = if cached.is_some() { cached } else { self.download(client, file)? };
        if path.is_some() {
            // Not before now, or merely opening a model could point offline readers at an empty snapshot.
            self.cache.set_commit_of(&self.id.revision, &self.commit)?;
        }
        Ok(path)
    }

    /// The error for a file that [`Self::get`] did not find, if the Hub may have it after all.
    pub(crate) fn not_cached(&self, file: &str) -> Option<Error> {
        if self.cache.is_marked_absent(&self.commit, file) {
            return None;
        }
        self.client_for(&self.label(file)).err()
    }

    /// The way to the Hub, for `label`, which the cache lacks.
    fn client_for(&self, label: &str) -> Result<&Client> {
        let problem = format!("{label} is not in the cache at {}", self.cache.folder().display());
        match &self.access {
            Access::Online(client) => Ok(client),
            Access::Offline(variable) => Err(Error::NotFound(format!("{problem}. Unset {variable} to download it"))),
            Access::Failed(error) if error.is_refusal() => Err(Error::NotFound(format!("{problem}, and {error}"))),
            Access::Failed(error) => Err(Error::Network(format!("{problem}; {error}"))),
        }
    }

    pub(crate) fn cached(&self, file: &str) -> Result<Option<PathBuf>> {
        let path = self.cache.snapshot(&self.commit).join(file);
        Ok(is_file(&path)?.then_some(path))
    }

    fn download(&self, client: &Client, file: &str) -> Result<Option<PathBuf>> {
        let Some(blob) = self.blob(client, file)? else { return Ok(None) };
        self.check_free_disk(std::slice::from_ref(&blob))?;
        let url = client.file_url(&self.id, &self.commit, file);
        let label = self.label(file);
        Download { client, url: &url, blob: &blob, label: &label }
            .store_in(&self.cache)
            .map_err(|failure| client.explain(failure, &self.id, &label))?;
        self.cache.link(&self.commit, file, &blob.etag).map(Some)
    }

    fn blob(&self, client: &Client, file: &str) -> Result<Option<Blob>> {
        if let Some(answer) = self.answers().get(file) {
            return Ok(answer.clone());
        }
        if self.cache.is_marked_absent(&self.commit, file) {
            return Ok(None);
        }
        let label = self.label(file);
        let url = client.file_url(&self.id, &self.commit, file);
        let Lookup { commit, blob } = Backoff::new(RETRIES)
            .run(&label, || client.look_up(&url))
            .map_err(|failure| client.explain(failure, &self.id, &label))?;
        if let Some(other) = commit.as_ref().filter(|&commit| *commit != self.commit) {
            let cause = format!("it offered commit {other} instead of {}", self.commit);
            return Err(client.explain(Failure::Permanent(cause), &self.id, &label));
        }
        // A bare 404 may only mean that a mirror lacks the file, and a marker would hide it for good.
        if blob.is_none() && commit.is_some() {
            self.cache.mark_absent(&self.commit, file);
        }
        self.answers().insert(file.to_owned(), blob.clone());
        Ok(blob)
    }

    fn answers(&self) -> MutexGuard<'_, HashMap<String, Option<Blob>>> {
        self.answers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn label(&self, file: &str) -> String {
        format!("{file} of {}", self.id)
    }
}

fn find_model_commit(client: &Client, id: &RepoId, backoff: &Backoff) -> std::result::Result<String, Failure> {
    for file in PROBES {
        let url = client.file_url(id, &id.revision, file);
        match backoff.clone().run(&id.to_string(), || client.look_up(&url))? {
            Lookup { commit: Some(commit), .. } => return Ok(commit),
            Lookup { blob: Some(_), .. } => return Err(Failure::Permanent("it sent no x-repo-commit header".into())),
            Lookup { .. } => {}
        }
    }
    Err(Failure::Denied { status: 404, gated: false })
}

/// A dataset need have no file of any known name, so this asks the API.
fn find_dataset_commit(client: &Client, id: &RepoId, backoff: Backoff) -> std::result::Result<String, Failure> {
    #[derive(Deserialize)]
    struct Info {
        sha: String,
    }
    let url = client.url(&format!("{}/revision/{}?expand=sha", id.api(), escape_segment(&id.revision)));
    let info: Info = backoff.run(&id.to_string(), || client.get_json(&url))?.value;
    if !names::is_commit(&info.sha) {
        return Err(Failure::Permanent("it named no valid commit".into()));
    }
    Ok(info.sha)
}
