//! How to start hasten again.

use std::ffi::OsString;
use std::sync::OnceLock;

static COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();

/// States the command that starts hasten, where the running executable is an interpreter.
pub fn set_own_command(command: Vec<OsString>) {
    COMMAND.get_or_init(|| command);
}

/// The program, and any arguments before hasten's own.
pub fn own_command() -> std::io::Result<Vec<OsString>> {
    COMMAND.get().cloned().map_or_else(|| Ok(vec![std::env::current_exe()?.into()]), Ok)
}
