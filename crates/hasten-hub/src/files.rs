//! One interface to a model's files, wherever they are.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::repo::Repo;
use crate::{Error, Result, names};

pub(crate) type JsonObject = Map<String, Value>;

/// The files of a local folder, or of one commit of a model on the Hub.
///
/// Without the Hub, a file that is not in the cache counts as absent, and [`Self::require`] says why.
#[derive(Clone)]
pub struct ModelFiles {
    name: String,
    pinned_commit: Option<String>,
    source: Source,
}

#[derive(Clone)]
enum Source {
    Folder(PathBuf),
    Repo(Arc<Repo>),
}

impl ModelFiles {
    pub(crate) fn in_folder(folder: PathBuf) -> Self {
        Self { name: folder.display().to_string(), pinned_commit: None, source: Source::Folder(folder) }
    }

    pub(crate) fn in_repo(repo: Repo, is_pinned: bool) -> Self {
        let pinned_commit = is_pinned.then(|| repo.commit().to_owned());
        Self { name: repo.id().id.clone(), pinned_commit, source: Source::Repo(Arc::new(repo)) }
    }

    /// The Hub id without a revision, or the canonical path of the folder.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The commit, if the model was opened at a revision.
    pub fn pinned_commit(&self) -> Option<&str> {
        self.pinned_commit.as_deref()
    }

    /// The canonical path of the folder, if the model is a local one.
    pub fn folder(&self) -> Option<&Path> {
        match &self.source {
            Source::Folder(folder) => Some(folder),
            Source::Repo(_) => None,
        }
    }

    /// The path of `file`, downloaded if need be, or `None` if the model has no such file.
    pub fn get(&self, file: &str) -> Result<Option<PathBuf>> {
        names::check_file(file)?;
        match &self.source {
            Source::Folder(folder) => {
                let path = folder.join(file);
                Ok(is_file(&path)?.then_some(path))
            }
            Source::Repo(repo) => repo.get(file),
        }
    }

    /// Whether the model has `file`. This may ask the Hub, but never downloads.
    pub fn contains(&self, file: &str) -> Result<bool> {
        names::check_file(file)?;
        match &self.source {
            Source::Folder(folder) => is_file(&folder.join(file)),
            Source::Repo(repo) => repo.contains(file),
        }
    }

    /// Like [`Self::get`], for a file that the model must have.
    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.get(file)?.ok_or_else(|| {
            self.not_cached(file).unwrap_or_else(|| Error::NotFound(format!("{} has no file {file}", self.name)))
        })
    }

    /// Like [`Self::require`] for each file. Nothing is downloaded unless the disk has room for all.
    pub fn require_all(&self, files: &[String]) -> Result<Vec<PathBuf>> {
        if let Source::Repo(repo) = &self.source {
            let mut blobs = Vec::new();
            for file in files {
                names::check_file(file)?;
                blobs.extend(repo.blob_to_download(file)?);
            }
            repo.check_free_disk(&blobs)?;
        }
        files.iter().map(|file| self.require(file)).collect()
    }

    /// The JSON object in `file`, or `None` if the model has no such file.
    pub fn json(&self, file: &str) -> Result<Option<Map<String, Value>>> {
        let Some(path) = self.get(file)? else { return Ok(None) };
        parse_object(&path, &fs_err::read(&path).map_err(Error::Disk)?).map(Some)
    }

    /// The error for an absent file, if it may only be absent for want of the Hub.
    pub(crate) fn not_cached(&self, file: &str) -> Option<Error> {
        match &self.source {
            Source::Folder(_) => None,
            Source::Repo(repo) => repo.not_cached(file),
        }
    }
}

pub(crate) fn parse_object(path: &Path, bytes: &[u8]) -> Result<JsonObject> {
    serde_json::from_slice(bytes).or_else(|problem| {
        let lenient = str::from_utf8(bytes).ok().and_then(|text| serde_json::from_str(&wrap_infinities(text)).ok());
        lenient.ok_or_else(|| Error::malformed(path, problem))
    })
}

/// Python writes a bare `Infinity`, which is no JSON, as in the configs of Mamba 2. This gives it transformers 5's form.
fn wrap_infinities(text: &str) -> String {
    let mut wrapped = String::new();
    let mut rest = text;
    let mut is_in_string = false;
    while let Some(first) = rest.chars().next() {
        let infinity = ["Infinity", "-Infinity"].into_iter().find(|word| !is_in_string && rest.starts_with(word));
        if let Some(word) = infinity {
            wrapped.extend([r#"{"__float__": ""#, word, r#""}"#]);
            rest = &rest[word.len()..];
            continue;
        }
        let is_escape = rest.starts_with(r#"\""#) || rest.starts_with(r"\\");
        let (taken, after) = rest.split_at(if is_escape { 2 } else { first.len_utf8() });
        is_in_string ^= first == '"';
        wrapped.push_str(taken);
        rest = after;
    }
    wrapped
}

/// Unlike [`Path::is_file`], does not mistake a file that cannot be reached for a missing one.
pub(crate) fn is_file(path: &Path) -> Result<bool> {
    match fs_err::metadata(path) {
        Ok(metadata) => Ok(metadata.is_file()),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(false),
        Err(error) if error.kind() == ErrorKind::InvalidFilename => Err(Error::Invalid(error.to_string())),
        Err(error) => Err(Error::Disk(error)),
    }
}
