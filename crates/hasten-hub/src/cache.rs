//! One model's part of the cache, laid out as `huggingface_hub` lays it out.

use std::fs::TryLockError;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::{Error, Result, atomic, names};

/// Callers pass only names that [`names`] has accepted.
pub(crate) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(crate) fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// The commit that `main` last pointed to, if any of its files are here.
    pub(crate) fn main_commit(&self) -> Result<Option<String>> {
        match fs_err::read(self.folder.join("refs/main")) {
            Ok(bytes) => {
                let commit = String::from_utf8_lossy(&bytes).trim().to_owned();
                Ok((names::is_commit(&commit) && self.snapshot(&commit).is_dir()).then_some(commit))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::Disk(error)),
        }
    }

    /// Writes only on a change, so that a complete cache may be read-only.
    pub(crate) fn set_main_commit(&self, commit: &str) -> Result<()> {
        if self.main_commit()?.as_deref() == Some(commit) {
            return Ok(());
        }
        atomic::write(&self.folder.join("refs/main"), commit.as_bytes())
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub(crate) fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub(crate) fn partial_blob(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}.incomplete"))
    }

    /// Adds a blob to a snapshot. The link is relative so that the cache can be moved.
    pub(crate) fn link(&self, commit: &str, file: &str, etag: &str) -> Result<PathBuf> {
        let path = self.snapshot(commit).join(file);
        let up = "../".repeat(2 + file.matches('/').count());
        atomic::link(&path, &Path::new(&up).join("blobs").join(etag))?;
        Ok(path)
    }

    pub(crate) fn is_marked_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_marker(commit, file).is_file()
    }

    pub(crate) fn mark_absent(&self, commit: &str, file: &str) {
        // The marker only saves a request next time, so a read-only cache can do without it.
        let _ = atomic::write(&self.absence_marker(commit, file), b"");
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    /// Locks a blob until the returned file is dropped or the process dies.
    pub(crate) fn lock(&self, etag: &str, on_wait: impl FnOnce()) -> Result<fs_err::File> {
        let path = self.locks.join(format!("{etag}.lock"));
        atomic::create_parent(&path)?;
        let lock = fs_err::OpenOptions::new().append(true).create(true).open(&path).map_err(Error::Disk)?;
        let locked = match lock.file().try_lock() {
            Ok(()) => Ok(()),
            Err(TryLockError::WouldBlock) => {
                on_wait();
                lock.file().lock()
            }
            Err(TryLockError::Error(cause)) => Err(cause),
        };
        locked.map_err(|cause| Error::disk("lock", &path, &cause))?;
        Ok(lock)
    }
}
