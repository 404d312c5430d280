//! Replacing a file in one step, so that neither a reader nor a crash meets half of it.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use crate::{Error, Result};

/// Replaces `path` with a plain file. A link that was there is replaced, not written through.
pub(crate) fn write(path: &Path, contents: &[u8]) -> Result<()> {
    let folder = create_parent(path)?;
    let attempt = || {
        // Temporary files are private by default; this leaves the choice to the umask.
        let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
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
