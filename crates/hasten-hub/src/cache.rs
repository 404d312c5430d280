//! One repository's part of the cache, laid out as `huggingface_hub` lays it out.

use std::fs::{Metadata, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use crate::files::is_file;
use crate::repo_id::RepoId;
use crate::{Error, Result, atomic, names};

const PARTIAL_SUFFIX: &str = ".incomplete";

/// Callers pass only names that [`names`] has accepted.
pub(crate) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(crate) fn new(root: &Path, repo: &RepoId) -> Self {
        let name = format!("{}s--{}", repo.repo_type.noun(), repo.id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// The commit that `revision` is or last pointed to, if it has a snapshot here.
    pub(crate) fn commit_of(&self, revision: &str) -> Result<Option<String>> {
        let reference = self.folder.join("refs").join(revision);
        let commit = if names::is_commit(revision) {
            revision.to_owned()
        } else if is_file(&reference)? {
            String::from_utf8_lossy(&fs_err::read(reference).map_err(Error::Disk)?).trim().to_owned()
        } else {
            return Ok(None);
        };
        Ok((names::is_commit(&commit) && self.snapshot(&commit).is_dir()).then_some(commit))
    }

    /// Writes only on a change, so that a complete cache may be read-only.
    pub(crate) fn set_commit_of(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit_of(revision)?.as_deref() == Some(commit) {
            return Ok(());
        }
        fs_err::create_dir_all(self.snapshot(commit)).map_err(Error::Disk)?;
        if names::is_commit(revision) {
            return Ok(());
        }
        atomic::write(&self.folder.join("refs").join(revision), commit.as_bytes())
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Whether a snapshot has weights, and not only the small files that a dry run fetches.
    pub(crate) fn has_weights(&self, commit: &str) -> bool {
        let mut files = std::fs::read_dir(self.snapshot(commit)).into_iter().flatten().flatten();
        files.any(|file| file.path().extension().is_some_and(|kind| kind == "safetensors" || kind == "bin"))
    }

    /// Where the list of a commit's files is kept.
    pub(crate) fn tree(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }

    /// The bytes that this user may still write to the cache's disk, if it tells.
    pub(crate) fn free_bytes(&self) -> Option<u64> {
        let absolute = std::path::absolute(self.folder.join("blobs")).ok()?;
        let disk = absolute.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
        // Some network file systems report a size of zero.
        (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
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
