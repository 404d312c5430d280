//! The files of a dataset on the Hub.

use std::path::PathBuf;
use std::sync::Arc;

use crate::repo::Repo;
use crate::{Error, Result, names};

/// One commit of a dataset's repository.
#[derive(Clone)]
pub struct DatasetRepo {
    repo: Arc<Repo>,
}

/// A file of a repository.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepoFile {
    /// From the repository's root, with `/` between its parts.
    pub path: String,
    /// In bytes.
    pub size: u64,
}

impl DatasetRepo {
    pub(crate) fn new(repo: Repo) -> Self {
        Self { repo: Arc::new(repo) }
    }

    /// The commit that the revision pointed to when the dataset was opened.
    pub fn commit(&self) -> &str {
        self.repo.commit()
    }

    /// Every file in every folder, sorted by path. Without the Hub, this is the listing that the cache keeps.
    pub fn list(&self) -> Result<Vec<RepoFile>> {
        let files = &self.repo.tree()?.files;
        Ok(files.iter().map(|(path, file)| RepoFile { path: path.clone(), size: file.size }).collect())
    }

    /// The files' paths in the cache, in the same order. Nothing is downloaded unless the disk has room for all.
    pub fn download(&self, paths: &[String]) -> Result<Vec<PathBuf>> {
        let no_such_file = |path| Error::NotFound(format!("the dataset {} has no file {path:?}", self.repo.id()));
        let mut blobs = Vec::new();
        for path in paths {
            names::check_file(path)?;
            if self.repo.cached(path)?.is_none() {
                let file = self.repo.tree()?.files.get(path).ok_or_else(|| no_such_file(path))?;
                blobs.extend(file.blob());
            }
        }
        self.repo.check_free_disk(&blobs)?;
        let mut found = Vec::new();
        for path in paths {
            let Some(file) = self.repo.get(path)? else {
                return Err(self.repo.not_cached(path).unwrap_or_else(|| no_such_file(path)));
            };
            found.push(file);
        }
        Ok(found)
    }
}
