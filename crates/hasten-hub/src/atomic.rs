//! Replacing a file in one step, so that neither a reader nor a crash meets half of it, and taking turns at one.

use std::fs::{Permissions, TryLockError};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use crate::{Error, Result};

/// Temporary files are private unless they are given this mode.
pub(crate) const UMASK_DECIDES: u32 = 0o666;

/// Replaces `path` with a plain file. A link that was there is replaced, not written through.
pub(crate) fn write(path: &Path, contents: &[u8]) -> Result<()> {
    write_with_mode(path, contents, UMASK_DECIDES)
}

/// Like [`write()`], with a file that only its owner may read.
pub(crate) fn write_private(path: &Path, contents: &[u8]) -> Result<()> {
    write_with_mode(path, contents, 0o600)
}

/// Replaces an existing file, or the one that it links to, with one that only its owner may read.
pub(crate) fn write_secret(path: &Path, contents: &[u8]) -> Result<()> {
    write_private(&fs_err::canonicalize(path).map_err(Error::Disk)?, contents)
}

fn write_with_mode(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let folder = create_parent(path)?;
    let attempt = || {
        let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(mode)).tempfile_in(folder)?;
        file.write_all(contents)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    attempt().map_err(|cause| Error::disk("write", path, &cause))
}

/// Replaces `path` with a symbolic link to `target`.
pub(crate) fn link(path: &Path, target: &Path) -> Result<()> {
    let folder = create_parent(path)?;
    tempfile::Builder::new()
        .make_in(folder, |temporary| symlink(target, temporary))
        .and_then(|link| Ok(link.persist(path)?))
        .map_err(|cause| Error::disk("create the link", path, &cause))
}

/// Creates and returns the folder that holds `path`.
pub(crate) fn create_parent(path: &Path) -> Result<&Path> {
    let folder = path.parent().unwrap_or(Path::new("."));
    fs_err::create_dir_all(folder).map_err(Error::Disk)?;
    Ok(folder)
}

/// Locks `path` until the returned file is dropped or the process dies.
pub(crate) fn lock(path: &Path, on_wait: impl FnOnce()) -> Result<fs_err::File> {
    create_parent(path)?;
    let lock = fs_err::OpenOptions::new().append(true).create(true).open(path).map_err(Error::Disk)?;
    let locked = match lock.file().try_lock() {
        Ok(()) => Ok(()),
        Err(TryLockError::WouldBlock) => {
            on_wait();
            lock.file().lock()
        }
        Err(TryLockError::Error(cause)) => Err(cause),
    };
    locked.map_err(|cause| Error::disk("lock", path, &cause))?;
    Ok(lock)
}
