//! Compiling the bridge against one PyTorch.

use std::env::consts::DLL_EXTENSION;
use std::path::{Path, PathBuf};
use std::process::Command;

use hasten_hardware::internal::{PRIVATE_USE, simulated_kinds};
use sha2::{Digest, Sha256};

use super::locate::Torch;
use super::process::run;
use super::{Setup, cache};
use crate::note;
use crate::{Error, Result};

macro_rules! sources {
    ($($name:literal),*) => { vec![$(($name, include_str!(concat!("../../bridge/", $name)).to_owned())),*] };
}

/// A library that is compiled on first use. Most runs need only the first.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Bridge,
    Simulator,
    Groups,
    Profiler,
}

impl Part {
    /// Its name in the cache, and for people.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Bridge => ("bridge", "the bridge to"),
            Self::Simulator => ("simulator", "the simulated device for"),
            Self::Groups => ("groups", "process groups for"),
            Self::Profiler => ("profiler", "the profiler for"),
        }
    }

    /// Its files, of which the first includes the others.
    fn sources(self) -> Vec<(&'static str, String)> {
        match self {
            Self::Bridge => sources![
                "bridge.cpp",
                "common.h",
                "allocator.cpp",
                "autograd.cpp",
                "cuda.cpp",
                "devices.cpp",
                "host.cpp",
                "operators.cpp",
                "placement.cpp",
                "products.cpp",
                "tensors.cpp"
            ],
            Self::Simulator => {
                let mut sources = sources![
                    "simulator/simulator.cpp",
                    "common.h",
                    "simulator/attention.h",
                    "simulator/capture.h",
                    "simulator/fallback.h",
                    "simulator/kernels.h",
                    "simulator/launches.h",
                    "simulator/loan.h",
                    "simulator/memory.h",
                    "simulator/optional.h",
                    "simulator/parameter.h",
                    "simulator/pipeline.h",
                    "simulator/profile.h",
                    "simulator/runtime.h"
                ];
                sources.push(backends_header());
                sources
            }
            Self::Groups => {
                let mut sources = sources!["groups/groups.cpp", "common.h", "groups/gloo_declarations.h"];
                let headers = [
                    "gloo/algorithm.h",
                    "gloo/common/error.h",
                    "gloo/context.h",
                    "gloo/rendezvous/store.h",
                    "gloo/transport/device.h",
                ];
                sources.extend(headers.map(|name| (name, "#include <groups/gloo_declarations.h>\n".to_owned())));
                sources
            }
            Self::Profiler => {
                let mut sources = sources!["profiler.cpp", "common.h"];
                sources.push(backends_header());
                sources
            }
        }
    }
}

/// Lists the accelerators that PyTorch has names for, so that no C++ file need name a vendor.
fn backends_header() -> (&'static str, String) {
    let built_in = simulated_kinds().filter(|kind| kind.torch_code() != PRIVATE_USE);
    let calls: Vec<_> = built_in.map(|kind| format!("X({})", kind.to_string().to_uppercase())).collect();
    ("backends.h", format!("#define HASTEN_BUILT_IN_BACKENDS(X) {}\n", calls.join(" ")))
}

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

/// The name of its folder in the cache, and of its file.
fn place(part: Part, torch: &Torch) -> Result<(String, PathBuf)> {
    let (name, _) = part.names();
    let library = Path::new(&format!("libhasten_{name}")).with_extension(DLL_EXTENSION);
    Ok((format!("{name}-{}", fingerprint(&part.sources(), torch)?), library))
}

pub(super) fn is_cached(setup: &Setup, part: Part, torch: &Torch) -> Result<bool> {
    Ok(setup.cache.join(place(part, torch)?.0).is_dir())
}

/// The path of the compiled library.
pub(super) fn cached(setup: &Setup, part: Part, torch: &Torch) -> Result<PathBuf> {
    let ((_, title), sources, (entry, library)) = (part.names(), part.sources(), place(part, torch)?);
    let folder = cache::entry(&setup.cache, &entry, |folder| {
        let mut compiler = find_compiler(setup)?;
        note(format_args!("Compiling {title} PyTorch {} (once; up to a minute)", torch.version));
        write_sources(folder, &sources)?;
        let libraries = torch.folder.join("lib");
        compiler.args(FLAGS).arg(folder.join(sources[0].0)).arg("-o").arg(folder.join(&library));
        for headers in
            [torch.folder.join("include"), torch.folder.join("include/torch/csrc/api/include"), folder.to_owned()]
        {
            compiler.arg("-isystem").arg(headers);
        }
        compiler
            .arg("-L")
            .arg(&libraries)
            .args(["-ltorch_cpu", "-lc10", "-Xlinker", "-rpath", "-Xlinker"])
            .arg(&libraries);
        run(&mut compiler).map(drop).map_err(|cause| {
            Error::Setup(format!("cannot compile {title} PyTorch {}: {cause}\n{REMEDY}", torch.version))
        })
    })?;
    Ok(folder.join(library))
}

/// The path of a GPU's kernel, compiled as a library for the simulator.
pub(super) fn kernel_for_host(setup: &Setup, source: &str, name: &str) -> Result<PathBuf> {
    let mut sources = sources!["simulator/cuda_on_host.h", "simulator/parameter.h"];
    sources.push((
        "kernel.cpp",
        format!("#include \"simulator/cuda_on_host.h\"\n{source}\nHASTEN_EXPORT_KERNEL({name})\n"),
    ));
    // A card reads a tensor's numbers as vectors, and so do these.
    let mut flags: Vec<_> = ["-fno-strict-aliasing", "-fvisibility=hidden"].map(str::to_owned).into();
    if let Some(sanitizers) = &setup.sanitizers {
        flags.extend(["-g", "-pthread", "-DHASTEN_SANITIZED", "-fno-sanitize-recover=all"].map(str::to_owned));
        flags.push(format!("-fsanitize={sanitizers}"));
    }
    let digest = Sha256::digest(format!("{:?}", (&sources, FLAGS, &flags)));
    let library = Path::new("libkernel").with_extension(DLL_EXTENSION);
    let folder = cache::entry(&setup.cache.join("simulated-kernels"), &format!("{digest:.16x}"), |folder| {
        write_sources(folder, &sources)?;
        let mut compiler = find_compiler(setup)?;
        // A sanitizer's run-time library is meant for this process, and not for the compiler.
        compiler.env_remove("LD_PRELOAD");
        compiler.args(FLAGS).args(&flags).arg(folder.join("kernel.cpp")).arg("-o").arg(folder.join(&library));
        run(&mut compiler).map(drop).map_err(|cause| Error::Setup(format!("cannot compile {name}: {cause}")))
    })?;
    Ok(folder.join(library))
}

fn write_sources(folder: &Path, sources: &[(&str, String)]) -> Result<()> {
    for (file, source) in sources {
        let path = folder.join(file);
        fs_err::create_dir_all(path.parent().unwrap_or(folder))?;
        fs_err::write(path, source)?;
    }
    Ok(())
}

/// Changes whenever the compiled library would. It leaves out file times, which container images do not keep.
fn fingerprint(sources: &[(&str, String)], torch: &Torch) -> Result<String> {
    let library_size = fs_err::metadata(torch.library("libtorch_cpu"))?.len();
    let digest = Sha256::digest(format!("{:?}", (sources, FLAGS, &torch.folder, &torch.version, library_size)));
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
