//! Which transformers to use: the one beside the user's PyTorch, or a private one beside hasten's own.

use std::path::PathBuf;

use super::install::{declared_requirements, pip_install};
use super::locate::release_of;
use super::{Installation, Python, Setup, Torch, cache};
use crate::{Error, Result, note, refuse};

const VERSION: &str = "5.27.1";
/// Earlier ones convert checkpoints in other ways.
const OLDEST: (u32, u32) = (5, 6);
const OLDEST_PYTHON: (u32, u32) = (3, 10);
const ALTERNATIVE: &str = "set HASTEN_TORCH to a Python interpreter that has torch and transformers";

impl Setup {
    /// The folders to put first on Python's path, so that it can import both transformers and this PyTorch.
    pub(crate) fn find_transformers(&self, installation: &Installation) -> Result<Vec<PathBuf>> {
        let torch = &installation.found;
        let Some(python) = &installation.python else { refuse!("there is no python3 on PATH. Install Python 3.") };
        if torch.is_private() {
            let mut folders = torch.site_folders();
            folders.push(self.private_transformers(python, torch)?);
            return Ok(folders);
        }
        if let Some(obstacle) = torch.import_obstacle() {
            refuse!("{obstacle}. Unset HASTEN_TORCH, or {ALTERNATIVE}.");
        }
        check_users_transformers(python)?;
        Ok(Vec::new())
    }

    /// The cache's entry with transformers, and with whatever Python needs to import this private PyTorch.
    fn private_transformers(&self, python: &Python, torch: &Torch) -> Result<PathBuf> {
        let (major, minor) = release_of(&python.version);
        if (major, minor) < OLDEST_PYTHON {
            refuse!("transformers needs a later Python than {}. Install one, or {ALTERNATIVE}.", python.version);
        }
        check_is_built_for(torch, &format!("{major}{minor}"))?;
        let lacks_dependencies = torch.import_obstacle().is_some();
        let companion = if lacks_dependencies { format!("-for-torch-{}", torch.version) } else { String::new() };
        let name = format!("transformers-{VERSION}{companion}-python{major}.{minor}-{}", std::env::consts::ARCH);

        cache::entry(&self.cache, &name, |folder| {
            if let Some(variable) = self.offline_by {
                refuse!(
                    "transformers is not installed, and {variable} forbids downloading it. Run `hasten setup \
                     --transformers` once with the network and without {variable}, or {ALTERNATIVE}."
                );
            }
            let mut requirements = vec![format!("transformers[sentencepiece]=={VERSION}")];
            let mut what = format!("transformers {VERSION}");
            if lacks_dependencies && let Some(site_folder) = torch.folder.parent() {
                // On Linux these include NVIDIA's libraries, without which that wheel cannot be imported at all.
                let declared = declared_requirements(site_folder)?.into_iter();
                requirements.extend(declared.filter(|line| !line.contains("extra ==") && !line.starts_with("triton")));
                what.push_str(" and the dependencies of PyTorch");
            }
            let size = if lacks_dependencies { "about 3.5 GB on Linux" } else { "about 200 MB" };
            note(format_args!("Installing {what} into {} (once; {size})", self.cache.join(&name).display()));
            pip_install(&python.executable, "--target", folder, &requirements).map_err(|cause| {
                Error::Setup(format!(
                    "cannot install transformers {VERSION}: {cause}\nCheck the network, pip's index (PIP_INDEX_URL) and \
                     the free disk space. Or {ALTERNATIVE}."
                ))
            })
        })
    }
}

/// hasten never changes a user's environment, so it gives the command.
fn check_users_transformers(python: &Python) -> Result<()> {
    let executable = python.executable.display();
    let command = format!("{executable} -m pip install 'transformers>={}.{}'", OLDEST.0, OLDEST.1);
    match python.module_version("transformers") {
        None => refuse!("{executable} has torch but not transformers. Install it: {command}"),
        Some(version) if release_of(&version) < OLDEST => {
            refuse!("{executable} has transformers {version}, which is too old. Upgrade it: {command}")
        }
        Some(_) => Ok(()),
    }
}

/// Only PyTorch's extension module depends on the Python, so until now any could use this copy. `tag` is as in `311`.
fn check_is_built_for(torch: &Torch, tag: &str) -> Result<()> {
    for entry in fs_err::read_dir(&torch.folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.strip_prefix("_C.cpython-").is_some_and(|rest| !rest.starts_with(tag)) {
            refuse!(
                "hasten's own PyTorch, in {}, was installed for another version of Python. Delete its entry of the \
                 cache, or {ALTERNATIVE}.",
                torch.folder.display()
            );
        }
    }
    Ok(())
}
