//! Installing a private PyTorch with pip, into the cache and never into the user's environment.

use std::path::{Path, PathBuf};
use std::process::Command;

use hasten_hardware::internal::{Build, Wheel};

use super::process::run;
use super::python::Python;
use super::{Setup, cache};
use crate::note;
use crate::{Error, Result};

const VERSION: &str = "2.15.0";
const ALTERNATIVE: &str = "set HASTEN_TORCH to a Python interpreter that has torch, or to a libtorch folder";

fn entry_name(version: &str, build: &str) -> String {
    format!("torch-{version}-{build}-{}", std::env::consts::ARCH)
}

/// The cache's entry for an accelerator's build, if it has one.
pub(super) fn installed(setup: &Setup, build: &Build, wheel: &Wheel) -> Option<PathBuf> {
    Some(setup.cache.join(entry_name(wheel.version, build.name))).filter(|entry| entry.is_dir())
}

/// The cache's entry for processors, or else one for an accelerator, which saves a second download.
pub(super) fn any_installed(setup: &Setup) -> Option<PathBuf> {
    let own = setup.cache.join(entry_name(VERSION, "cpu"));
    if own.is_dir() {
        return Some(own);
    }
    let pattern = entry_name(VERSION, "*");
    let (start, end) = pattern.split_once('*')?;
    let is_build = |name: &str| name.starts_with(start) && name.ends_with(end) && !name.contains("partial");
    let entries = fs_err::read_dir(&setup.cache).ok()?.flatten();
    entries.filter(|entry| is_build(&entry.file_name().to_string_lossy())).map(|entry| entry.path()).min()
}

/// Where an entry holds the `torch` package. Under a prefix, the path depends on the Python and on who packaged it.
pub(super) fn torch_folder(entry: &Path) -> Option<PathBuf> {
    let children = |folder: PathBuf| fs_err::read_dir(folder).into_iter().flatten().flatten().map(|child| child.path());
    let pythons = ["lib", "lib64", "local/lib"].into_iter().flat_map(|libraries| children(entry.join(libraries)));
    let places = std::iter::once(entry.to_owned()).chain(pythons.flat_map(children));
    places.map(|place| place.join("torch")).find(|torch| torch.is_dir())
}

/// Only what the processor's library needs.
pub(super) fn for_processor(setup: &Setup, python: Option<&Python>) -> Result<PathBuf> {
    let name = entry_name(VERSION, "cpu");
    cache::entry(&setup.cache, &name, |folder| {
        let pip = Pip::ready(setup, python, VERSION, "PyTorch was not found")?;
        note(format_args!(
            "Installing PyTorch {VERSION} into {} (once; about 1.2 GB)",
            setup.cache.join(&name).display()
        ));
        pip.install("--target", folder, &["--no-deps".to_owned(), format!("torch=={VERSION}")])?;
        let runtime = runtime_requirements(folder)?;
        if runtime.is_empty() { Ok(()) } else { pip.install("--target", folder, &runtime) }
    })
}

/// With every dependency, and laid out as in an environment, because that is where the libraries look for each other.
pub(super) fn for_accelerator(
    setup: &Setup,
    python: Option<&Python>,
    build: &Build,
    wheel: &Wheel,
    library: &str,
) -> Result<PathBuf> {
    let name = entry_name(wheel.version, build.name);
    cache::entry(&setup.cache, &name, |folder| {
        let pip = Pip::ready(setup, python, wheel.version, &format!("PyTorch's {} build was not found", build.name))?;
        note(format_args!(
            "Installing the {} build of PyTorch {} into {} (once; 5 GB or more)",
            build.name,
            wheel.version,
            setup.cache.join(&name).display()
        ));
        let index = setup.index.as_deref().or(wheel.index);
        let mut arguments = vec!["--ignore-installed".to_owned(), format!("torch=={}", wheel.version)];
        arguments.extend(index.map(|index| format!("--index-url={index}")));
        pip.install("--prefix", folder, &arguments)?;
        if torch_folder(folder).is_some_and(|torch| torch.join("lib").join(library).with_extension("so").is_file()) {
            return Ok(());
        }
        Err(Error::Setup(format!(
            "the PyTorch that pip installed has no {library}.\nSet HASTEN_TORCH_INDEX to an index of {} builds, or \
             {ALTERNATIVE}.",
            build.name
        )))
    })
}

struct Pip<'a> {
    python: &'a Path,
    version: &'a str,
}

impl<'a> Pip<'a> {
    /// `problem` is why it is needed.
    fn ready(setup: &Setup, python: Option<&'a Python>, version: &'a str, problem: &str) -> Result<Self> {
        if let Some(variable) = setup.offline_by {
            return Err(Error::Setup(format!(
                "{problem}, and {variable} forbids downloading it.\nRun `hasten setup` once with the network and \
                 without {variable}, or {ALTERNATIVE}."
            )));
        }
        let python = python.map(|python| python.executable.as_path()).ok_or_else(|| {
            Error::Setup(format!(
                "{problem}, and there is no python3 on PATH to install it with.\nInstall Python 3 with pip (apt \
                 install python3 python3-pip), or {ALTERNATIVE}."
            ))
        })?;
        run(Command::new(python).args(["-m", "pip", "--version"])).map_err(|cause| {
            Error::Setup(format!(
                "{problem}, and Python has no pip to install it with: {cause}\nInstall pip (apt install python3-pip, \
                 or python3 -m ensurepip), or {ALTERNATIVE}."
            ))
        })?;
        // Better to learn this before a long download.
        super::compile::find_compiler(setup)?;
        Ok(Self { python, version })
    }

    fn install(&self, layout: &str, folder: &Path, arguments: &[String]) -> Result<()> {
        let version = self.version;
        pip_install(self.python, layout, folder, arguments).map_err(|cause| {
            Error::Setup(format!(
                "cannot install PyTorch {version}: {cause}\nCheck the network, pip's index (PIP_INDEX_URL, and for a GPU \
                 HASTEN_TORCH_INDEX) and the free disk space, and that torch {version} exists for this Python. Or \
                 {ALTERNATIVE}."
            ))
        })
    }
}

/// `layout` is pip's flag for `folder`: `--target` or `--prefix`.
pub(super) fn pip_install(python: &Path, layout: &str, folder: &Path, arguments: &[String]) -> Result<(), String> {
    // pip unpacks into the temporary folder first, which is often too small and would outlive a kill.
    let scratch = tempfile::tempdir_in(folder).map_err(|error| error.to_string())?;
    let mut pip = Command::new(python);
    pip.args(["-m", "pip", "install", "--quiet", "--no-input", "--no-compile", "--disable-pip-version-check"]);
    pip.args(["--no-user", "--only-binary=:all:", layout]).arg(folder).args(arguments);
    pip.env("TMPDIR", scratch.path()).env("PIP_REQUIRE_VIRTUALENV", "false");
    run(&mut pip).map(drop)
}

/// What the wheel's CPU library needs beside it, at the versions that the wheel asks for.
fn runtime_requirements(folder: &Path) -> Result<Vec<String>> {
    let declared = declared_requirements(folder)?;
    Ok(declared.iter().filter_map(|requirement| hasten_hardware::cpu_library_requirement(requirement)).collect())
}

/// All that the torch in `folder` asks for, as its wheel states it.
pub(super) fn declared_requirements(folder: &Path) -> Result<Vec<String>> {
    let mut requirements = Vec::new();
    for entry in fs_err::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with("torch-") && name.ends_with(".dist-info") {
            let metadata = fs_err::read_to_string(entry.path().join("METADATA"))?;
            let declared = metadata.lines().filter_map(|line| line.strip_prefix("Requires-Dist: "));
            requirements.extend(declared.map(str::to_owned));
        }
    }
    Ok(requirements)
}
