//! From PROGRAM and its arguments to the command that a worker runs.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use hasten_hardware::Host;

use crate::options::Options;

/// The package's module that puts hasten in accelerate's place, and then runs a script or a module.
const ENGINE_MODULE: &str = "hasten.compat";

/// Whether a program that imports accelerate is to get hasten's engine.
pub(crate) fn uses_hasten_engine(options: &Options) -> bool {
    options.get("engine") == Some("hasten")
}

/// The command, and what would keep it from starting.
pub(crate) fn command(options: &Options, host: &Host) -> (Vec<OsString>, Option<String>) {
    let mut command = options.program.clone();
    let program = Path::new(&options.program[0]);
    let missing = |what: &str| Some(format!("cannot find the {what} {}. Check its path.", program.display()));
    let is_python = !options.is_on("no_python")
        && (options.is_on("module")
            || options.is_on("run_path")
            || program.extension().is_some_and(|extension| extension == "py")
            || (program.is_file() && (!is_executable(program) || is_bare_text(program)))
            || program.join("__main__.py").is_file());
    if !is_python && uses_hasten_engine(options) {
        // Such as the command that a package installs.
        let script = find_on_path(host, program).unwrap_or_else(|| program.to_owned());
        if options.is_on("no_python") || !names_python(&script) {
            let problem = format!(
                "--engine hasten needs a Python script or module, and {} is neither. Launch the script itself, or call \
                 hasten.install() in it.",
                program.display()
            );
            return (command, Some(problem));
        }
        command[0] = script.into();
    } else if !is_python {
        let itself = (program == "hasten").then(crate::own_command).and_then(Result::ok);
        // As a script may be, an executable may be named without `./`.
        let here = || Some(Path::new(".").join(program)).filter(|path| is_executable(path));
        match (itself, find_on_path(host, program)) {
            (None, Some(_)) => {}
            (itself, _) => match itself.or_else(|| Some(vec![here()?.into()])) {
                Some(start) => drop(command.splice(..1, start)),
                None if program.is_file() => {
                    return (command, Some(format!("{0} is not executable. Run `chmod +x {0}`.", program.display())));
                }
                None => return (command, missing("program")),
            },
        }
        return (command, None);
    }

    let python = python(host);
    let problem = match &python {
        None => Some("cannot find Python. Activate an environment, or set PYTHON_EXEC.".to_owned()),
        Some(_) if !options.is_on("module") && !Path::new(&command[0]).exists() => missing("script"),
        Some(python) if uses_hasten_engine(options) && !options.is_on("dry_run") && !has_package(python) => {
            Some(format!(
                "--engine hasten needs hasten's Python package, and {} does not have it. Install it there with pip.",
                python.display()
            ))
        }
        Some(_) => None,
    };
    // Unbuffered, so that a worker that is killed has shown all that it printed.
    let mut start = vec![python.map_or_else(|| "python3".into(), OsString::from), "-u".into()];
    if uses_hasten_engine(options) {
        start.extend(["-m".into(), ENGINE_MODULE.into()]);
    }
    if options.is_on("module") {
        start.push("-m".into());
    }
    ([start, command].concat(), problem)
}

fn has_package(python: &Path) -> bool {
    let probe = Command::new(python).args(["-c", &format!("import {ENGINE_MODULE}")]).stdin(Stdio::null()).output();
    probe.is_ok_and(|probe| probe.status.success())
}

/// Whether the file's `#!` line starts Python. pip puts a long path to it on the next line.
fn names_python(path: &Path) -> bool {
    let mut start = Vec::new();
    let is_read = std::fs::File::open(path).and_then(|file| file.take(1024).read_to_end(&mut start)).is_ok();
    let text = String::from_utf8_lossy(&start);
    let first_line = text.lines().next().unwrap_or_default();
    is_read && first_line.starts_with("#!") && (first_line.contains("python") || text.contains("\n'''exec'"))
}

fn python(host: &Host) -> Option<PathBuf> {
    let variable = |name| host.variable(name).filter(|value| !value.is_empty()).map(Path::new);
    if let Some(named) = variable("PYTHON_EXEC") {
        return find_on_path(host, named);
    }
    let active = variable("VIRTUAL_ENV").map(|folder| folder.join("bin/python"));
    active.into_iter().chain(["python3".into(), "python".into()]).find_map(|python| find_on_path(host, &python))
}

/// A name with a slash is a path, as for a shell.
pub(crate) fn find_on_path(host: &Host, program: &Path) -> Option<PathBuf> {
    if program.components().count() > 1 {
        return is_executable(program).then(|| program.to_owned());
    }
    let folders = std::env::split_paths(host.variable("PATH").unwrap_or("/usr/bin:/bin"));
    folders.map(|folder| folder.join(program)).find(|path| is_executable(path))
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
}

/// Neither a binary nor a script that names its interpreter, as on a disk where every file is executable.
fn is_bare_text(path: &Path) -> bool {
    let mut start = Vec::new();
    let is_read = std::fs::File::open(path).and_then(|file| file.take(64).read_to_end(&mut start)).is_ok();
    is_read && !start.starts_with(b"#!") && !start.contains(&0)
}

/// torchrun's one substitution.
pub(crate) fn with_local_rank(argument: &OsStr, local_rank: usize) -> OsString {
    argument
        .to_str()
        .map_or_else(|| argument.to_owned(), |text| text.replace("${local_rank}", &local_rank.to_string()).into())
}
