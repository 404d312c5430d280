//! Which PyTorch to use.

use std::env::consts::DLL_EXTENSION;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::process::run;
use super::{Setup, install};
use crate::{Error, Result};

const OLDEST: (u32, u32) = (2, 7);

/// Asks where torch is without importing it, which takes seconds. The current folder is not searched.
const FIND_TORCH: &str = "import importlib.util, sys
sys.path[:] = [entry for entry in sys.path if entry]
spec = importlib.util.find_spec('torch')
print(spec.submodule_search_locations[0] if spec and spec.origin and spec.submodule_search_locations else '')";

/// A folder that holds PyTorch's libraries and headers.
pub(super) struct Torch {
    pub(super) folder: PathBuf,
    pub(super) version: String,
}

/// The PyTorch to use, and why.
pub(super) fn find_torch(setup: &Setup) -> Result<(Torch, String)> {
    if let Some(named) = &setup.named_torch {
        let torch = named_torch(named).map_err(|cause| {
            Error::Setup(format!(
                "HASTEN_TORCH is {}, but {cause}\nSet it to a Python interpreter that has torch, or to a libtorch \
                 folder, or unset it.",
                named.display()
            ))
        })?;
        return Ok((torch, "named by HASTEN_TORCH".to_owned()));
    }

    let active = setup.active_environment.iter().map(|folder| folder.join("bin/python"));
    let python =
        active.chain(["python3".into(), "python".into()]).find_map(|python| Some((torch_of(&python).ok()?, python)));
    if let Some((Some(folder), _)) = &python {
        let torch = Torch::open(folder).map_err(|cause| {
            Error::Setup(format!(
                "the active Python environment has torch, but {cause}\nUpgrade it, or set HASTEN_TORCH to another, or \
                 leave the environment so that hasten installs its own."
            ))
        })?;
        return Ok((torch, "from the active Python environment".to_owned()));
    }

    let private = install::private_torch(setup, python.as_ref().map(|(_, python)| python.as_path()))?;
    let torch = Torch::open(&private.join("torch")).map_err(|cause| {
        Error::Setup(format!("hasten's own PyTorch is damaged: {cause}\nDelete {} and run again.", private.display()))
    })?;
    Ok((torch, "hasten's own copy".to_owned()))
}

fn named_torch(named: &Path) -> Result<Torch, String> {
    if named.is_dir() {
        return Torch::open(named);
    }
    Torch::open(&torch_of(named)?.ok_or("that Python has no torch.")?)
}

fn torch_of(python: &Path) -> Result<Option<PathBuf>, String> {
    let printed = run(Command::new(python).args(["-c", FIND_TORCH]))?;
    Ok(printed.lines().last().map(PathBuf::from))
}

impl Torch {
    fn open(folder: &Path) -> Result<Self, String> {
        let folder = fs_err::canonicalize(folder).map_err(|error| error.to_string())?;
        let version = read_version(&folder);
        let torch = Self { version: version.clone().unwrap_or_default(), folder };
        for needed in [torch.cpu_library(), torch.folder.join("include/ATen/core/Tensor.h")] {
            if !needed.is_file() {
                return Err(format!("{} is missing.", needed.display()));
            }
        }
        let version = version.ok_or_else(|| format!("{} does not state its version.", torch.folder.display()))?;
        let mut numbers = version.split('.').map(|part| part.parse().unwrap_or(0));
        if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) < OLDEST {
            return Err(format!("its version is {version} and hasten needs {}.{} or later.", OLDEST.0, OLDEST.1));
        }
        Ok(torch)
    }

    pub(super) fn cpu_library(&self) -> PathBuf {
        self.folder.join("lib/libtorch_cpu").with_extension(DLL_EXTENSION)
    }
}

/// A libtorch archive and a wheel each state it in their own file.
fn read_version(folder: &Path) -> Option<String> {
    if let Ok(version) = fs_err::read_to_string(folder.join("build-version")) {
        return Some(version.trim().to_owned());
    }
    let source = fs_err::read_to_string(folder.join("version.py")).ok()?;
    let line = source.lines().find(|line| line.starts_with("__version__"))?;
    Some(line.split(['\'', '"']).nth(1)?.to_owned())
}
