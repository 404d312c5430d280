//! Loading vendors' libraries ahead of PyTorch's, as `import torch` does.

use std::path::{Path, PathBuf};

use hasten_hardware::DeviceKind;
use hasten_hardware::internal::WheelLibrary;
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use crate::setup::Installation;

/// Loads the libraries in other wheels that one of PyTorch's needs, from beside PyTorch or else from `sys.path`.
///
/// One that is absent or does not load may be on the system instead. If it is not, loading PyTorch's will name it.
pub(crate) fn preload_for(torch_library: &str, installation: &Installation) {
    let mut folders = installation.found.site_folders();
    folders.extend(installation.python.iter().flat_map(|python| python.paths.clone()));
    let libraries = DeviceKind::ALL.iter().flat_map(|kind| kind.vendor().wheel_libraries);
    for library in libraries.filter(|library| [torch_library, "libtorch_cpu"].contains(&library.needed_by)) {
        let found = folders.iter().map(|folder| files_of(library, folder)).find(|files| !files.is_empty());
        // Two major versions have different names, so PyTorch takes only its own.
        for file in found.unwrap_or_default() {
            // SAFETY: the initialisers that run are those of the vendor's runtime, which PyTorch is about to load.
            if let Ok(loaded) = unsafe { Library::open(Some(&file), RTLD_LAZY | RTLD_LOCAL) } {
                std::mem::forget(loaded);
            }
        }
    }
}

fn files_of(library: &WheelLibrary, site_folder: &Path) -> Vec<PathBuf> {
    let children = |folder: &Path| fs_err::read_dir(folder).into_iter().flatten().flatten().map(|child| child.path());
    let package = site_folder.join(library.package);
    let start = format!("{}.so.", library.name);
    let mut files = Vec::new();
    for folder in children(&package).chain([package.clone()]) {
        files.extend(children(&folder.join("lib")));
    }
    files.retain(|file| file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&start)));
    files.sort();
    files
}
