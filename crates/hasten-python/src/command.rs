//! Telling the engine which Python it is in, and running the `hasten` command there.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use hasten::internal::HostPython;
use pyo3::prelude::*;

#[pyfunction]
pub(crate) fn announce_python(executable: PathBuf, paths: Vec<PathBuf>, imported_torch: Option<PathBuf>) {
    HostPython { executable, paths, imported_torch }.announce();
}

/// A notebook's kernel may be killed, and its job should then save and stop.
#[pyfunction]
pub(crate) fn end_with_parent() -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
    Ok(())
}

#[pyfunction]
pub(crate) fn run_command(py: Python<'_>, own_command: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    hasten_launch::set_own_command(own_command);
    let status = py.detach(|| hasten_cli::main(&arguments));
    // Rust's runtime would do this at exit, and Python's does not.
    let _ = std::io::stdout().flush();
    status
}
