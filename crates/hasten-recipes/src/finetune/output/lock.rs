//! Keeping the output folder to one run, and taking another if it is removed or moved during the run.

use std::ffi::OsString;
use std::fs::TryLockError;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use hasten::torch::note;
use hasten::{Result, refuse};
use tempfile::TempDir;

use super::overwrite::{OverwritePolicy, check_is_usable};
use super::saving::fresh_staging;
use super::{Output, unwritable};

/// The workers of a launcher that was killed may still be saving.
const WAIT_FOR_LOCK: Duration = Duration::from_secs(10);

/// Rank 0's part of [`Output::claim`]. The lock lasts as long as the handle that it gives.
pub(super) fn claim(folder: &Path, policy: OverwritePolicy, needed_bytes: u64) -> Result<fs_err::File> {
    let unwritable = |error: std::io::Error| unwritable(folder, &error);
    fs_err::create_dir_all(folder).map_err(unwritable)?;
    let handle = fs_err::File::open(folder).map_err(unwritable)?;
    let started = Instant::now();
    // Some network file systems cannot lock a folder, which is no reason to refuse them.
    while let Err(TryLockError::WouldBlock) = handle.file().try_lock() {
        if !policy.may_resume || started.elapsed() > WAIT_FOR_LOCK {
            refuse!("another run is writing to {}. Wait for it, or choose another --output.", folder.display());
        }
        std::thread::sleep(WAIT_FOR_LOCK / 200);
    }

    check_is_usable(folder, policy)?;
    let staging = fresh_staging(folder).map_err(unwritable)?;
    fs_err::remove_dir(staging).map_err(unwritable)?;
    if let Some(free_bytes) = free_space(&handle)
        && free_bytes < needed_bytes
    {
        refuse!(
            "the model will need {:.1} MB in {}, and {:.1} MB are free. Make room, or choose another --output.",
            needed_bytes as f64 / 1e6,
            folder.display(),
            free_bytes as f64 / 1e6
        );
    }
    Ok(handle)
}

impl Output {
    /// Whether this process has locked the folder that now has the name. Only rank 0 ever has.
    pub(super) fn is_held(&self) -> bool {
        self.handle.as_ref().is_some_and(|handle| is_same_file(handle, &self.folder))
    }

    /// Takes a new folder if this one has been removed or moved, and says whether it has. Every process calls this
    /// before a save, because the name may be another job's by now.
    pub(in crate::finetune) fn replace_if_lost(&mut self) -> Result<bool> {
        let is_lost = self.group.is_main() && !self.is_held();
        let new_folder = if is_lost { self.take_new_folder().map(Some) } else { Ok(None) };
        let new_folder: Option<OsString> = self.group.agree("looking for the output folder", new_folder)?;
        let Some(new_folder) = self.group.broadcast_value(&new_folder, 0)? else { return Ok(false) };
        self.folder = new_folder.into();
        Ok(true)
    }

    fn take_new_folder(&mut self) -> Result<OsString> {
        let name = self.folder.display();
        if let Some(handle) = lock_if_empty(&self.folder) {
            note(format_args!(
                "Warning: {name} was removed or moved during the run, with any checkpoints. It is made again."
            ));
            self.handle = Some(handle);
            return Ok(self.folder.clone().into());
        }
        let parent = self.folder.parent().unwrap_or(Path::new("."));
        let folder = rescue_folder(parent).or_else(|_| rescue_folder(&std::env::temp_dir()))?.keep();
        note(format_args!(
            "Warning: {name} is no longer the folder that this run began in, so the run saves to {} instead",
            folder.display()
        ));
        self.handle = lock_if_empty(&folder);
        Ok(folder.into())
    }
}

/// While a file is open, no other gets its inode.
pub(super) fn is_same_file(open: &fs_err::File, path: &Path) -> bool {
    let Ok(open) = open.metadata() else { return false };
    let Ok(named) = path.metadata() else { return false };
    open.dev() == named.dev() && open.ino() == named.ino()
}

/// Makes the folder if need be, and locks it, unless it has files or another job has it.
fn lock_if_empty(folder: &Path) -> Option<fs_err::File> {
    fs_err::create_dir_all(folder).ok()?;
    let handle = fs_err::File::open(folder).ok()?;
    if let Err(TryLockError::WouldBlock) = handle.file().try_lock() {
        return None;
    }
    let is_empty = fs_err::read_dir(folder).ok()?.next().is_none();
    is_empty.then_some(handle)
}

pub(super) fn rescue_folder(parent: &Path) -> std::io::Result<TempDir> {
    tempfile::Builder::new().prefix("hasten-rescued-").tempdir_in(parent)
}

/// `None` on a file system that does not count its space, and so reports no blocks at all.
pub(super) fn free_space(folder: &fs_err::File) -> Option<u64> {
    let disk = rustix::fs::fstatvfs(folder.file()).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}
