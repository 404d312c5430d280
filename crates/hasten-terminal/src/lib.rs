//! Messages that cannot act on the user's terminal. Every crate writes to stderr through this one.

use std::io::Write;

/// Names a file that gets a copy of each error, so that the Python package need not pick them out of the log.
const ERROR_FILE_VARIABLE: &str = "_HASTEN_ERROR_FILE";

/// Tells the user something on stderr. A closed stream is no reason to stop a run.
pub fn note(message: impl std::fmt::Display) {
    // One write keeps the lines of several processes apart.
    let _ = std::io::stderr().write_all(printable(&format!("{message}\n")).as_bytes());
}

/// Tells the user why the command has failed.
pub fn note_error(message: impl std::fmt::Display) {
    note(format_args!("error: {message}"));
    // A job's ranks and its launcher may each have something to add.
    if let Some(path) = std::env::var_os(ERROR_FILE_VARIABLE)
        && let Ok(mut file) = std::fs::File::options().create(true).append(true).open(path)
    {
        let _ = file.write_all(printable(&format!("{message}\n")).as_bytes());
    }
}

/// `text` with each control character but a newline or a tab written as JSON writes it, such as `\u001b`.
///
/// Names, labels and answers come from files and models, and a terminal would take such characters for commands.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown.extend(format!("\\u{:04x}", u32::from(character)).chars());
        } else {
            shown.push(character);
        }
    }
    shown
}
