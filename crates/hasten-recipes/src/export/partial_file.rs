//! A file that gets its name only once it is whole.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use hasten::internal::format_bytes;
use hasten::{Result, refuse};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tempfile::NamedTempFile;

/// Dropping it removes what was written.
pub(super) struct PartialFile {
    pub(super) file: NamedTempFile,
    destination: PathBuf,
}

impl PartialFile {
    /// Makes the folder, and checks that its disk has room for `size` bytes.
    pub(super) fn create(destination: &Path, size: u64) -> Result<Self> {
        let folder = match destination.parent() {
            Some(parent) if !parent.as_os_str().is_empty() => parent,
            _ => Path::new("."),
        };
        // Temporary files are otherwise private.
        let mut builder = tempfile::Builder::new();
        builder.prefix("export-").suffix(".partial").permissions(Permissions::from_mode(0o666));
        let file = match std::fs::create_dir_all(folder).and_then(|()| builder.tempfile_in(folder)) {
            Ok(file) => file,
            Err(error) => refuse!("{} cannot be written: {error}. Choose another --output.", destination.display()),
        };

        // A file system that does not count its space reports no blocks at all.
        if let Ok(disk) = rustix::fs::fstatvfs(&file)
            && disk.f_blocks > 0
            && let free = disk.f_bavail.saturating_mul(disk.f_frsize)
            && free < size
        {
            refuse!(
                "{} needs {}, and its disk has {} free. Make room, or choose another --output or a smaller --dtype.",
                destination.display(),
                format_bytes(size),
                format_bytes(free)
            );
        }
        Ok(Self { file, destination: destination.to_owned() })
    }

    /// Without `overwrite`, it fails if a file of that name has appeared meanwhile.
    pub(super) fn finish(self, overwrite: bool) -> Result<()> {
        let Self { file, destination } = self;
        file.as_file().sync_all()?;
        let outcome = if overwrite { file.persist(&destination) } else { file.persist_noclobber(&destination) };
        if let Err(error) = outcome {
            refuse!("{} cannot be written: {}. Choose another --output.", destination.display(), error.error);
        }
        Ok(())
    }
}

/// Ctrl-C would otherwise leave gigabytes behind.
pub(super) fn remove_on_signal(files: [&PartialFile; 2]) -> Result<()> {
    let paths = files.map(|partial| partial.file.path().to_owned());
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    std::thread::Builder::new().name("hasten-signals".to_owned()).spawn(move || {
        for signal in &mut signals {
            for path in &paths {
                let _ = std::fs::remove_file(path);
            }
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    })?;
    Ok(())
}
