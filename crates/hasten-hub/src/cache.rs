//! One model's part of the cache, laid out as `huggingface_hub` lays it out.

use std::fs::{Metadata, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use crate::{Error, Result, atomic, names};

const PARTIAL_SUFFIX: &str = ".incomplete";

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

    /// Whether a snapshot has weights, and not only the small files that a dry run fetches.
    pub(crate) fn has_weights(&self, commit: &str) -> bool {
        let mut files = std::fs::read_dir(self.snapshot(commit)).into_iter().flatten().flatten();
        files.any(|file| file.path().extension().is_some_and(|kind| kind == "safetensors" || kind == "bin"))
    }

    pub(crate) fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// A new file to download a blob into. It is no other process's, since on Lustre, GPFS and some NFS mounts every
    /// machine gets the lock.
    pub(crate) fn new_partial_blob(&self, etag: &str) -> Result<(fs_err::File, TempPath)> {
        let blob = self.blob(etag);
        let folder = atomic::create_parent(&blob)?;
        let partial = tempfile::Builder::new()
            .prefix(&format!("{etag}."))
            .suffix(PARTIAL_SUFFIX)
            .permissions(Permissions::from_mode(atomic::UMASK_DECIDES))
            .tempfile_in(folder)
            .map_err(|cause| Error::disk("create a file in", folder, &cause))?;
        let (file, path) = partial.into_parts();
        Ok((fs_err::File::from_parts(file, path.to_path_buf()), path))
    }

    /// The unfinished downloads of a blob. Their processes may be dead or still at work.
    pub(crate) fn partial_blobs(&self, etag: &str) -> Vec<(PathBuf, Metadata)> {
        let prefix = format!("{etag}.");
        let mut found = Vec::new();
        for entry in std::fs::read_dir(self.folder.join("blobs")).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(&prefix)
                && name.ends_with(PARTIAL_SUFFIX)
                && let Ok(metadata) = entry.metadata()
            {
                found.push((entry.path(), metadata));
            }
        }
        found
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
        atomic::lock(&self.locks.join(format!("{etag}.lock")), on_wait)
    }
}
