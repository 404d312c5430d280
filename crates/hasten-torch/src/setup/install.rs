//! Installing a private PyTorch with pip, into the cache and never into the user's environment.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::process::run;
use super::{Setup, cache, note};
use crate::{Error, Result};

const VERSION: &str = "2.15.0";
const ALTERNATIVE: &str = "set HASTEN_TORCH to a Python interpreter that has torch, or to a libtorch folder";

/// The folder that holds the private copy's packages.
pub(super) fn private_torch(setup: &Setup, python: Option<&Path>) -> Result<PathBuf> {
    let name = format!("torch-{VERSION}-cpu-{}", std::env::consts::ARCH);
    cache::entry(&setup.cache, &name, |folder| {
        if let Some(variable) = setup.offline_by {
            return Err(Error::Setup(format!(
                "PyTorch was not found, and {variable} forbids downloading it.\nRun `hasten setup` once with the \
                 network and without {variable}, or {ALTERNATIVE}."
            )));
        }
        let python = python.ok_or_else(|| {
            Error::Setup(format!(
                "PyTorch was not found, and there is no python3 on PATH to install it with.\nInstall Python 3 with \
                 pip (apt install python3 python3-pip), or {ALTERNATIVE}."
            ))
        })?;
        run(Command::new(python).args(["-m", "pip", "--version"])).map_err(|cause| {
            Error::Setup(format!(
                "PyTorch was not found, and Python has no pip to install it with: {cause}\nInstall pip (apt install \
                 python3-pip, or python3 -m ensurepip), or {ALTERNATIVE}."
            ))
        })?;
        // Better to learn this before a long download.
        super::compile::find_compiler(setup)?;

        let destination = setup.cache.join(&name);
        note(format_args!("Installing PyTorch {VERSION} into {} (once; about 1.2 GB)", destination.display()));
        pip_install(python, folder, &["--no-deps".to_owned(), format!("torch=={VERSION}")])?;
        let runtime = runtime_requirements(folder)?;
        if runtime.is_empty() { Ok(()) } else { pip_install(python, folder, &runtime) }
    })
}

fn pip_install(python: &Path, folder: &Path, arguments: &[String]) -> Result<()> {
    // pip unpacks into the temporary folder first, which is often too small and would outlive a kill.
    let scratch = tempfile::tempdir_in(folder)?;
    let mut pip = Command::new(python);
    pip.args(["-m", "pip", "install", "--quiet", "--no-input", "--no-compile", "--disable-pip-version-check"]);
    pip.args(["--no-user", "--only-binary=:all:", "--target"]).arg(folder).args(arguments);
    pip.env("TMPDIR", scratch.path()).env("PIP_REQUIRE_VIRTUALENV", "false");
    run(&mut pip).map(drop).map_err(|cause| {
        Error::Setup(format!(
            "cannot install PyTorch {VERSION}: {cause}\nCheck the network, pip's index (PIP_INDEX_URL) and the free \
             disk space, and that torch {VERSION} exists for this Python. Or {ALTERNATIVE}."
        ))
    })
}

/// What the wheel's CPU library needs beside it, at the versions that the wheel asks for.
fn runtime_requirements(folder: &Path) -> Result<Vec<String>> {
    let mut requirements = Vec::new();
    for entry in fs_err::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "dist-info") {
            let metadata = fs_err::read_to_string(path.join("METADATA"))?;
            let declared = metadata.lines().filter_map(|line| line.strip_prefix("Requires-Dist: "));
            requirements.extend(declared.filter_map(hasten_hardware::cpu_library_requirement));
        }
    }
    Ok(requirements)
}
