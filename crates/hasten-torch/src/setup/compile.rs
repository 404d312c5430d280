//! Compiling the bridge against one PyTorch.

use std::env::consts::DLL_EXTENSION;
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};

use super::locate::Torch;
use super::process::run;
use super::{Setup, cache, note};
use crate::{Error, Result};

macro_rules! sources {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../bridge/", $name)))),*] };
}

const SOURCES: &[(&str, &str)] =
    sources!["bridge.cpp", "common.h", "allocator.cpp", "autograd.cpp", "devices.cpp", "operators.cpp", "tensors.cpp"];

const FLAGS: &[&str] = &[
    "-std=c++20",
    "-O1",
    "-DNDEBUG",
    "-shared",
    "-fPIC",
    // Ties the bridge to the PyTorch that it was compiled against, whatever LD_LIBRARY_PATH holds.
    #[cfg(target_os = "linux")]
    "-Wl,--disable-new-dtags",
];

const REMEDY: &str = "Install a C++20 compiler (apt install g++, dnf install gcc-c++, or xcode-select --install), \
                      or set CXX to one.";

/// The path of the compiled bridge.
pub(super) fn cached_bridge(setup: &Setup, torch: &Torch) -> Result<PathBuf> {
    let library = Path::new("libhasten_bridge").with_extension(DLL_EXTENSION);
    let folder = cache::entry(&setup.cache, &format!("bridge-{}", fingerprint(torch)?), |folder| {
        let mut compiler = find_compiler(setup)?;
        note(format_args!("Compiling the bridge to PyTorch {} (once; about a minute)", torch.version));
        for (name, source) in SOURCES {
            fs_err::write(folder.join(name), source)?;
        }
        let libraries = torch.folder.join("lib");
        compiler.args(FLAGS).arg(folder.join(SOURCES[0].0)).arg("-o").arg(folder.join(&library));
        for headers in ["include", "include/torch/csrc/api/include"] {
            compiler.arg("-isystem").arg(torch.folder.join(headers));
        }
        compiler
            .arg("-L")
            .arg(&libraries)
            .args(["-ltorch_cpu", "-lc10", "-Xlinker", "-rpath", "-Xlinker"])
            .arg(&libraries);
        run(&mut compiler).map(drop).map_err(|cause| {
            Error::Setup(format!("cannot compile the bridge to PyTorch {}: {cause}\n{REMEDY}", torch.version))
        })
    })?;
    Ok(folder.join(library))
}

/// Changes whenever the compiled bridge would. It leaves out file times, which container images do not keep.
fn fingerprint(torch: &Torch) -> Result<String> {
    let library_size = fs_err::metadata(torch.cpu_library())?.len();
    let digest = Sha256::digest(format!("{:?}", (SOURCES, FLAGS, &torch.folder, &torch.version, library_size)));
    Ok(format!("{digest:x}")[..16].to_owned())
}

pub(super) fn find_compiler(setup: &Setup) -> Result<Command> {
    // CXX may hold a wrapper or flags, as in `ccache g++`.
    let command = |line: &str| {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap_or(line));
        command.args(words);
        command
    };
    let probe = |line: &str| run(command(line).arg("--version")).map(|_| command(line));
    match &setup.compiler {
        Some(named) => probe(named).map_err(|cause| format!("the C++ compiler that CXX names does not work: {cause}")),
        None => ["c++", "g++", "clang++"]
            .into_iter()
            .find_map(|name| probe(name).ok())
            .ok_or_else(|| "no C++ compiler was found on PATH (c++, g++ or clang++).".to_owned()),
    }
    .map_err(|cause| Error::Setup(format!("{cause}\n{REMEDY}")))
}
