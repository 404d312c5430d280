//! Folders in the cache, each of which exists whole or not at all.

use std::fs::TryLockError;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::note;
use crate::{Error, Result};

/// Returns `cache/name`, after `fill` has made its content if no process has done so yet.
///
/// The folder is filled under another name, by one process at a time, and renamed once it is on disk.
pub(super) fn entry(cache: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = cache.join(name);
    if folder.is_dir() {
        return Ok(folder);
    }
    let unusable = |error: std::io::Error| {
        Error::Setup(format!("cannot write to the cache: {error}\nSet HASTEN_CACHE to a folder that you can write to."))
    };
    fs_err::create_dir_all(cache).map_err(unusable)?;
    let lock = fs_err::File::create(cache.join(format!("{name}.lock"))).map_err(unusable)?;
    match lock.file().try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            note(format_args!("Waiting for another process that is preparing {}", folder.display()));
            lock.file().lock().map_err(unusable)?;
        }
        Err(TryLockError::Error(error)) => return Err(unusable(error)),
    }
    if folder.is_dir() {
        return Ok(folder);
    }

    // Each attempt gets a new name, because the pip or compiler of a killed process may still be writing to its own.
    let prefix = format!("{name}.partial-");
    for leftover in fs_err::read_dir(cache).map_err(unusable)?.flatten() {
        if leftover.file_name().to_string_lossy().starts_with(&prefix) {
            let _ = fs_err::remove_dir_all(leftover.path());
        }
    }
    let readable_by_all = std::fs::Permissions::from_mode(0o777);
    let partial =
        tempfile::Builder::new().prefix(&prefix).permissions(readable_by_all).tempdir_in(cache).map_err(unusable)?;
    fill(partial.path())?;
    flush(&lock).map_err(unusable)?;
    fs_err::rename(partial.path(), &folder).map_err(unusable)?;
    Ok(folder)
}

/// One flush of the file system that holds `file` is much quicker than one for each of PyTorch's files.
#[cfg(target_os = "linux")]
fn flush(file: &fs_err::File) -> std::io::Result<()> {
    Ok(rustix::fs::syncfs(file.file())?)
}

#[cfg(not(target_os = "linux"))]
fn flush(file: &fs_err::File) -> std::io::Result<()> {
    rustix::fs::sync();
    file.sync_all()
}
