//! Which PyTorch to use.

use std::env::consts::DLL_EXTENSION;
use std::path::{Path, PathBuf};

use hasten_hardware::internal::{Card, Layer, Obstacle, Package};
use hasten_hardware::{DeviceKind, Host};

use super::python::{Python, stated_version};
use super::{HostPython, Setup, install};
use crate::open::Unusable;
use crate::{Error, Result};

const OLDEST: (u32, u32) = (2, 7);
const PRIVATE: &str = "hasten's own copy";

/// A folder that holds PyTorch's libraries and headers.
#[derive(Clone, Debug)]
pub(crate) struct Torch {
    pub(crate) folder: PathBuf,
    pub(crate) version: String,
    /// Why it was chosen.
    pub(crate) origin: &'static str,
}

/// The Python that the user names or has active, and the PyTorch.
pub(crate) struct Environment {
    pub(crate) python: Option<Python>,
    pub(crate) torch: Option<Torch>,
}

impl Environment {
    pub(crate) fn find(setup: &Setup) -> Result<Self> {
        if let Some(HostPython { executable, paths, imported_torch: Some(folder) }) = HostPython::get().cloned() {
            let torch = Torch::open(&folder, "imported by this program")
                .map_err(|cause| Error::Setup(format!("this program has imported torch, but {cause}")))?;
            let python = Python { executable, paths, torch: Some(folder), ..Python::default() };
            return Ok(Self { python: Some(python), torch: Some(torch) });
        }
        let active_python = || {
            let active = setup.active_environment.iter().map(|folder| folder.join("bin/python"));
            let active = HostPython::get().map(|host| host.executable.clone()).into_iter().chain(active);
            active.chain(["python3".into(), "python".into()]).find_map(|program| Python::probe(&program).ok())
        };
        let Some(named) = &setup.named_torch else {
            let python = active_python();
            let folder = python.as_ref().and_then(|python| python.torch.as_ref());
            let torch = folder.map(|folder| Torch::open(folder, "from the active Python environment")).transpose();
            let torch = torch.map_err(|cause| {
                Error::Setup(format!(
                    "the active Python environment has torch, but {cause}\nUpgrade it, or set HASTEN_TORCH to another, \
                     or leave the environment so that hasten installs its own."
                ))
            })?;
            return Ok(Self { python, torch });
        };
        let open = || {
            let (python, folder) = if named.is_dir() {
                (active_python(), named.clone())
            } else {
                let python = Python::probe(named)?;
                let folder = python.torch.clone().ok_or("that Python has no torch.")?;
                (Some(python), folder)
            };
            Ok(Self { python, torch: Some(Torch::open(&folder, "named by HASTEN_TORCH")?) })
        };
        open().map_err(|cause: String| {
            Error::Setup(format!(
                "HASTEN_TORCH is {}, but {cause}\nSet it to a Python interpreter that has torch, or to a libtorch \
                 folder, or unset it.",
                named.display()
            ))
        })
    }

    /// The PyTorch that the processor would use, unless one has yet to be installed.
    pub(crate) fn present_torch(&self, setup: &Setup) -> Result<Option<Torch>> {
        match &self.torch {
            Some(torch) => Ok(Some(torch.clone())),
            None => install::any_installed(setup).as_deref().map(Torch::private).transpose(),
        }
    }

    /// Any build drives the processor.
    pub(crate) fn any_torch(&self, setup: &Setup) -> Result<Torch> {
        match self.present_torch(setup)? {
            Some(torch) => Ok(torch),
            None => Torch::private(&install::for_processor(setup, self.python.as_ref())?),
        }
    }

    /// A PyTorch that drives one kind of card. A private one that is in the cache was asked for once, and so is used.
    pub(crate) fn torch_for(&self, setup: &Setup, need: &Need) -> Result<Torch, Unusable> {
        let Need { host, kind, card, install } = *need;
        let build = card.build;
        // Such a plug-in is compiled against the PyTorch beside it.
        if let Some(Package { title, module, required: Some(remedy), .. }) =
            kind.vendor().packages.iter().find(|package| package.required.is_some())
        {
            let missing = |cause| Err(Obstacle::new(Layer::Plugin, cause, *remedy).into());
            if self.python.as_ref().and_then(|python| python.find_module(module)).is_none() {
                return missing(format!("{title} (`{module}`) is not in the Python environment"));
            }
            return self.torch.clone().map_or_else(|| missing(format!("{title} has no PyTorch beside it")), Ok);
        }
        let Some((library, wheel)) = build.library.zip(build.wheel.as_ref()) else {
            if self.torch.is_none() && install == Install::Never && install::any_installed(setup).is_none() {
                return Err(not_installed(kind, "no PyTorch is installed".to_owned()));
            }
            return Ok(self.any_torch(setup)?);
        };
        if let Some(torch) = &self.torch {
            if torch.library(library).is_file() {
                return Ok(torch.clone());
            }
            if HostPython::has_imported_torch() {
                let remedy = format!("Install a {} build of PyTorch in this Python environment", build.name);
                return Err(Obstacle::new(Layer::Build, torch.lacks(library), remedy).into());
            }
            if setup.named_torch.is_some() {
                let remedy =
                    format!("Name a {} build, or run `unset HASTEN_TORCH; hasten setup --device {kind}`", build.name);
                return Err(Obstacle::new(Layer::Build, torch.lacks(library), remedy).into());
            }
        }
        if let Some(folder) = install::installed(setup, build, wheel) {
            return Ok(Torch::private(&folder)?);
        }
        (wheel.check)(host, card)?;
        match (&self.torch, install) {
            (Some(torch), Install::Never | Install::IfThereIsNone) => Err(not_installed(kind, torch.lacks(library))),
            (None, Install::Never) => Err(not_installed(kind, format!("no {} build is installed", build.name))),
            (None, Install::IfThereIsNone) if setup.offline_by.is_some() => {
                Err(not_installed(kind, format!("no {} build is installed, and this run is offline", build.name)))
            }
            _ => match install::for_accelerator(setup, self.python.as_ref(), build, wheel, library) {
                Ok(entry) => Ok(Torch::private(&entry)?),
                // The processor's build may be at hand, or within reach of another index.
                Err(error) if install == Install::IfThereIsNone => Err(not_installed(kind, error.to_string())),
                Err(error) => Err(error.into()),
            },
        }
    }
}

fn not_installed(kind: DeviceKind, cause: String) -> Unusable {
    let remedy = format!("Run `hasten setup --device {kind}`, which installs one into hasten's cache");
    Obstacle::new(Layer::Build, cause, remedy).into()
}

/// When to download a build of PyTorch for an accelerator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Install {
    /// For a report.
    Never,
    /// A user who has a PyTorch is asked first.
    IfThereIsNone,
    /// The user has asked.
    IfNeeded,
}

#[derive(Clone, Copy)]
pub(crate) struct Need<'a> {
    pub(crate) host: &'a Host,
    pub(crate) kind: DeviceKind,
    pub(crate) card: &'a Card,
    pub(crate) install: Install,
}

impl Torch {
    fn private(entry: &Path) -> Result<Self> {
        let folder = install::torch_folder(entry).ok_or_else(|| "it has no `torch` folder.".to_owned());
        folder.and_then(|folder| Self::open(&folder, PRIVATE)).map_err(|cause| {
            Error::Setup(format!("hasten's own PyTorch is damaged: {cause}\nDelete {} and run again.", entry.display()))
        })
    }

    fn open(folder: &Path, origin: &'static str) -> Result<Self, String> {
        let folder = fs_err::canonicalize(folder).map_err(|error| error.to_string())?;
        let version = read_version(&folder);
        let torch = Self { version: version.clone().unwrap_or_default(), folder, origin };
        for needed in [torch.library("libtorch_cpu"), torch.folder.join("include/ATen/core/Tensor.h")] {
            if !needed.is_file() {
                return Err(format!("{} is missing.", needed.display()));
            }
        }
        let version = version.ok_or_else(|| format!("{} does not state its version.", torch.folder.display()))?;
        if release_of(&version) < OLDEST {
            return Err(format!("its version is {version} and hasten needs {}.{} or later.", OLDEST.0, OLDEST.1));
        }
        Ok(torch)
    }

    pub(crate) fn library(&self, name: &str) -> PathBuf {
        self.folder.join("lib").join(name).with_extension(DLL_EXTENSION)
    }

    pub(crate) fn lacks(&self, library: &str) -> String {
        format!("PyTorch {} ({}) has no {library}", self.version, self.origin)
    }

    /// The folders of its wheel and of those installed with it. Fedora and its kin put wheels with compiled modules,
    /// such as torch, under `lib64`, and the others under `lib`.
    pub(crate) fn site_folders(&self) -> Vec<PathBuf> {
        let Some(own) = self.folder.parent() else { return Vec::new() };
        let mut folders = vec![own.to_owned()];
        if let Some(lib64) = own.ancestors().nth(2).filter(|folder| folder.ends_with("lib64"))
            && let Ok(rest) = own.strip_prefix(lib64)
        {
            folders.push(lib64.with_file_name("lib").join(rest));
        }
        folders
    }

    /// Whether hasten installed it, in its cache.
    pub(crate) fn is_private(&self) -> bool {
        self.origin == PRIVATE
    }

    /// Why Python cannot import this PyTorch, if so.
    pub(crate) fn import_obstacle(&self) -> Option<&'static str> {
        if !self.folder.join("__init__.py").is_file() {
            return Some("PyTorch is a libtorch folder, which Python cannot import");
        }
        let has_dependencies = self.site_folders().iter().any(|folder| folder.join("sympy").is_dir());
        (self.is_private() && !has_dependencies)
            .then_some("hasten's own PyTorch for processors has no Python dependencies")
    }
}

/// A libtorch archive and a wheel each state it in their own file.
/// The major and minor numbers of a version.
pub(super) fn release_of(version: &str) -> (u32, u32) {
    let mut numbers = version.split('.').map(|part| part.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

fn read_version(folder: &Path) -> Option<String> {
    let of_archive = fs_err::read_to_string(folder.join("build-version")).ok();
    of_archive.map(|version| version.trim().to_owned()).or_else(|| stated_version(&folder.join("version.py")))
}
