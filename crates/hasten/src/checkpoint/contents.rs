//! Telling a checkpoint's files from others in its folder, so that moving or removing it spares the user's.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use hasten_torch::note;

use super::manifest::{self, Manifest, is_rank_file};

/// What is in a folder that has a checkpoint's name.
pub(super) struct Contents {
    /// The files that hasten wrote, with the manifest last.
    checkpoint_files: Vec<OsString>,
    pub(super) has_user_files: bool,
}

impl Contents {
    pub(super) fn of(folder: &Path) -> io::Result<Self> {
        let mut checkpoint_files = Vec::new();
        let mut entries = 0;
        for entry in fs_err::read_dir(folder)? {
            let name = entry?.file_name();
            entries += 1;
            if name.to_str().is_some_and(is_rank_file) {
                checkpoint_files.push(name);
            }
        }
        // Beside a rank's file, even a manifest that is damaged past knowing is hasten's.
        if Manifest::is_in(folder) && (!checkpoint_files.is_empty() || Manifest::names_the_format(folder)?) {
            checkpoint_files.push(manifest::FILE.into());
        }
        Ok(Self { has_user_files: entries > checkpoint_files.len(), checkpoint_files })
    }

    pub(super) fn remove_checkpoint_files(&self, folder: &Path) -> io::Result<()> {
        for name in &self.checkpoint_files {
            fs_err::remove_file(folder.join(name))?;
        }
        Ok(())
    }
}

/// Whether the path holds a checkpoint's files. A folder that cannot be read counts too,
/// so that a resume does not pass over it.
pub(super) fn is_checkpoint(path: &Path) -> bool {
    path.is_dir() && !Contents::of(path).is_ok_and(|contents| contents.checkpoint_files.is_empty())
}

/// Whether the path is a folder, and no link to one, that holds nothing of the user's.
pub(super) fn has_only_checkpoint_files(path: &Path) -> bool {
    !path.is_symlink() && Contents::of(path).is_ok_and(|contents| !contents.has_user_files)
}

/// Moves a checkpoint over any that is at `to`. The user's files in either folder stay where they are.
pub(super) fn move_checkpoint(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_symlink() || to.is_symlink() || !to.is_dir() {
        set_aside(to)?;
    }
    if !to.exists() && (from.is_symlink() || has_only_checkpoint_files(from)) {
        return fs_err::rename(from, to);
    }
    fs_err::create_dir_all(to)?;
    Contents::of(to)?.remove_checkpoint_files(to)?;
    let moving = Contents::of(from)?;
    for name in &moving.checkpoint_files {
        set_aside(&to.join(name))?;
        fs_err::rename(from.join(name), to.join(name))?;
    }
    if !moving.has_user_files {
        fs_err::remove_dir(from)?;
    }
    fs_err::File::open(to)?.sync_all()
}

/// Frees a name that hasten needs. Whatever has it becomes `NAME.bak`, or `NAME.bak2` and so on, with a notice.
pub fn set_aside(path: &Path) -> io::Result<Option<PathBuf>> {
    if path.symlink_metadata().is_err() {
        return Ok(None);
    }
    let mut backup = path.with_added_extension("bak");
    let mut number = 1;
    while backup.symlink_metadata().is_ok() {
        number += 1;
        backup = path.with_added_extension(format!("bak{number}"));
    }
    fs_err::rename(path, &backup)?;
    note(format_args!("Notice: {} may be your work, so it is kept as {}", path.display(), backup.display()));
    Ok(Some(backup))
}
