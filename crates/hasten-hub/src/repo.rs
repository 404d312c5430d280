//! One commit of a model on the Hub, seen through the cache.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::cache::Cache;
use crate::client::{Blob, Client, Lookup};
use crate::download::Download;
use crate::files::is_file;
use crate::retry::{Backoff, Failure};
use crate::{Error, Result};
use hasten_terminal::note;

/// Files to ask for in order to learn the commit. The Hub names it even for a missing file; mirrors do not.
const PROBES: [&str; 3] = ["config.json", "adapter_config.json", "tokenizer.json"];
const RETRIES: u32 = 3;
/// With a copy to fall back on, a prompt start is worth more than persistence.
const RETRIES_WHEN_CACHED: u32 = 1;

pub(crate) struct Repo {
    id: String,
    commit: String,
    cache: Cache,
    access: Access,
    /// What the Hub has said about each file name so far.
    answers: Mutex<HashMap<String, Option<Blob>>>,
}

enum Access {
    Online(Arc<Client>),
    /// This variable asks for the cache alone.
    Offline(&'static str),
    /// Opening the model on the Hub failed with this error, and the cache stands in.
    Failed(Error),
}

impl Repo {
    pub(crate) fn open_offline(id: &str, cache: Cache, variable: &'static str) -> Result<Self> {
        let Some(commit) = cache.main_commit()? else {
            return Err(Error::NotFound(format!(
                "{id} is neither a folder nor in the cache at {}, and {variable} forbids downloads. \
                 Check the name, or unset {variable}",
                cache.folder().display()
            )));
        };
        Ok(Self::new(id, commit, cache, Access::Offline(variable)))
    }

    pub(crate) fn open(id: &str, cache: Cache, client: &Arc<Client>) -> Result<Self> {
        let cached = cache.main_commit()?;
        let retries = if cached.is_some() { RETRIES_WHEN_CACHED } else { RETRIES };
        let mut backoff = Backoff::new(retries);
        if cached.as_ref().is_some_and(|commit| cache.has_weights(commit)) {
            backoff = backoff.impatient();
        }
        let failure = match find_main_commit(client, id, &backoff) {
            Ok(commit) => return Ok(Self::new(id, commit, cache, Access::Online(Arc::clone(client)))),
            Err(failure) => failure,
        };
        let Some(commit) = cached else { return Err(client.explain(failure, id, id)) };
        note(format_args!("Using the cached copy of {id}, because {}", client.summarize(&failure)));
        Ok(Self::new(id, commit, cache, Access::Failed(client.explain(failure, id, id))))
    }

    fn new(id: &str, commit: String, cache: Cache, access: Access) -> Self {
        Self { id: id.to_owned(), commit, cache, access, answers: Mutex::default() }
    }

    pub(crate) fn contains(&self, file: &str) -> Result<bool> {
        if self.cached(file)?.is_some() {
            return Ok(true);
        }
        let Access::Online(client) = &self.access else { return Ok(false) };
        Ok(self.blob(client, file)?.is_some())
    }

    pub(crate) fn get(&self, file: &str) -> Result<Option<PathBuf>> {
        let cached = self.cached(file)?;
        let Access::Online(client) = &self.access else { return Ok(cached) };
        let path = if cached.is_some() { cached } else { self.download(client, file)? };
        if path.is_some() {
            // Not before now, or merely opening a model could point offline readers at an empty snapshot.
            self.cache.set_main_commit(&self.commit)?;
        }
        Ok(path)
    }

    /// The error for a file that [`Self::get`] did not find, if the Hub may have it after all.
    pub(crate) fn not_cached(&self, file: &str) -> Option<Error> {
        if self.cache.is_marked_absent(&self.commit, file) {
            return None;
        }
        let problem = format!("{} is not in the cache at {}", self.label(file), self.cache.folder().display());
        match &self.access {
            Access::Online(_) => None,
            Access::Offline(variable) => Some(Error::NotFound(format!("{problem}. Unset {variable} to download it"))),
            Access::Failed(error) if error.is_refusal() => Some(Error::NotFound(format!("{problem}, and {error}"))),
            Access::Failed(error) => Some(Error::Network(format!("{problem}; {error}"))),
        }
    }

    fn cached(&self, file: &str) -> Result<Option<PathBuf>> {
        let path = self.cache.snapshot(&self.commit).join(file);
        Ok(is_file(&path)?.then_some(path))
    }

    fn download(&self, client: &Client, file: &str) -> Result<Option<PathBuf>> {
        let Some(blob) = self.blob(client, file)? else { return Ok(None) };
        let url = client.url(&self.id, &self.commit, file);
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
        let Lookup { commit, blob } =
            look_up(client, &client.url(&self.id, &self.commit, file), &label, Backoff::new(RETRIES))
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

fn find_main_commit(client: &Client, id: &str, backoff: &Backoff) -> std::result::Result<String, Failure> {
    for file in PROBES {
        match look_up(client, &client.url(id, "main", file), id, backoff.clone())? {
            Lookup { commit: Some(commit), .. } => return Ok(commit),
            Lookup { blob: Some(_), .. } => return Err(Failure::Permanent("it sent no x-repo-commit header".into())),
            Lookup { .. } => {}
        }
    }
    Err(Failure::Denied { status: 404, gated: false })
}

fn look_up(client: &Client, url: &str, label: &str, mut backoff: Backoff) -> std::result::Result<Lookup, Failure> {
    loop {
        match client.look_up(url) {
            Ok(lookup) => return Ok(lookup),
            Err(failure) => backoff.wait(failure, label, |line| note(line))?,
        }
    }
}
