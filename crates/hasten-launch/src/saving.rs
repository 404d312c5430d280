//! How a worker that saves on a signal keeps its launcher from killing it meanwhile.
//!
//! The launcher names a file in a variable, and such a worker holds a shared lock on it. That passes through any shell
//! between the two, and ends with the worker, however it dies.

use std::fs::{File, TryLockError};
use std::io;
use std::path::PathBuf;

use tempfile::TempPath;

pub(crate) const SAVE_LOCK_VARIABLE: &str = "HASTEN_SAVE_LOCK";

/// After a signal, the launcher waits for as long as the returned file is open. Without a launcher there is none.
pub fn hold_save_lock() -> io::Result<Option<File>> {
    let Some(path) = std::env::var_os(SAVE_LOCK_VARIABLE) else { return Ok(None) };
    let file = fs_err::File::open(path)?.into_file();
    file.lock_shared()?;
    Ok(Some(file))
}

/// The launcher's side.
pub(crate) struct SaveLock {
    pub(crate) path: PathBuf,
    file: File,
    _removed_on_drop: Option<TempPath>,
}

impl SaveLock {
    /// A launcher below another on the same machine shares that one's file, so that both wait.
    pub(crate) fn new() -> io::Result<Self> {
        if let Some(path) = std::env::var_os(SAVE_LOCK_VARIABLE)
            && let Ok(file) = File::options().append(true).open(&path)
        {
            return Ok(Self { path: path.into(), file, _removed_on_drop: None });
        }
        let (file, path) = tempfile::Builder::new().prefix("hasten-save-lock-").tempfile()?.into_parts();
        Ok(Self { path: path.to_path_buf(), file, _removed_on_drop: Some(path) })
    }

    pub(crate) fn is_held(&self) -> bool {
        let locked = self.file.try_lock();
        let _ = self.file.unlock();
        matches!(locked, Err(TryLockError::WouldBlock))
    }
}
