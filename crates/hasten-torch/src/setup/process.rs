//! Running the compiler and Python.

use std::process::{Command, Stdio};

/// Runs a program to its end. Gives its stdout, or why it failed with the end of its stderr.
pub(super) fn run(command: &mut Command) -> Result<String, String> {
    const LINES_KEPT: usize = 20;
    let program = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output().map_err(|error| format!("cannot run {program}: {error}"))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned());
    }
    let errors = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<&str> = errors.trim().lines().collect();
    let end = lines[lines.len().saturating_sub(LINES_KEPT)..].join("\n  ");
    Err(format!("{program} ended with {}:\n  {end}", output.status))
}
