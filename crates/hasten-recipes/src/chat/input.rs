//! What the user says: typed in a terminal with line editing, or read from a pipe.

use std::io::{self, BufRead, IsTerminal, Read};

use hasten::torch::note;
use hasten::{Error, Result, refuse};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

/// A line of only this opens a message of several lines, and closes it.
const FENCE: &str = r#"""""#;
const LONGEST_MESSAGE: usize = 4 << 20;

pub(super) enum Entry {
    Message(String),
    /// A word after a slash, alone on its line.
    Command(String),
}

pub(super) enum Input {
    /// Its history of lines is kept only in memory.
    Terminal(Box<DefaultEditor>),
    Pipe,
}

enum Line {
    Text(String),
    /// Ctrl-C.
    Cancelled,
    End,
}

impl Input {
    pub(super) fn open() -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Pipe);
        }
        // When the answers go to a file, the prompt and the echo must not follow them.
        let behavior = if io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
        let config = Config::builder().behavior(behavior).auto_add_history(true).build();
        Ok(Self::Terminal(Box::new(DefaultEditor::with_config(config).map_err(terminal_error)?)))
    }

    pub(super) fn is_terminal(&self) -> bool {
        matches!(self, Self::Terminal(_))
    }

    /// `None` at the end of the input. Blank lines are passed over.
    pub(super) fn next_entry(&mut self) -> Result<Option<Entry>> {
        loop {
            let message = match self.read_line("> ")? {
                Line::End => return Ok(None),
                Line::Cancelled => {
                    note("To leave, type /exit or press Ctrl-D.");
                    continue;
                }
                Line::Text(line) if is_command(line.trim()) => return Ok(Some(Entry::Command(line.trim().to_owned()))),
                Line::Text(line) if line.trim() == FENCE => self.read_fenced()?,
                Line::Text(line) => line,
            };
            if !message.trim().is_empty() {
                return Ok(Some(Entry::Message(message)));
            }
        }
    }

    /// The lines up to the closing fence or the end of the input. Ctrl-C gives none.
    fn read_fenced(&mut self) -> Result<String> {
        let mut message = String::new();
        loop {
            match self.read_line(". ")? {
                Line::Text(line) if line.trim() != FENCE => {
                    message.push_str(&line);
                    message.push('\n');
                    check_length(message.len())?;
                }
                Line::Cancelled => return Ok(String::new()),
                Line::Text(_) | Line::End => {
                    message.pop();
                    return Ok(message);
                }
            }
        }
    }

    fn read_line(&mut self, prompt: &str) -> Result<Line> {
        let Self::Terminal(editor) = self else { return read_piped_line() };
        match editor.readline(prompt) {
            Ok(line) => Ok(Line::Text(line)),
            Err(ReadlineError::Interrupted) => Ok(Line::Cancelled),
            Err(ReadlineError::Eof) => Ok(Line::End),
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                note("Notice: that line is not UTF-8, so it is left out. Set the terminal to UTF-8.");
                Ok(Line::Cancelled)
            }
            Err(error) => Err(terminal_error(error)),
        }
    }
}

/// A path or a sentence that starts with a slash is a message.
fn is_command(line: &str) -> bool {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|character| character.is_ascii_alphabetic());
    line == "/?" || line.strip_prefix('/').is_some_and(is_name)
}

fn read_piped_line() -> Result<Line> {
    let mut bytes = Vec::new();
    if io::stdin().lock().take(LONGEST_MESSAGE as u64 + 1).read_until(b'\n', &mut bytes)? == 0 {
        return Ok(Line::End);
    }
    check_length(bytes.len())?;
    let Ok(line) = String::from_utf8(bytes) else {
        refuse!("a line of the input is not UTF-8. Convert it first, as with `iconv -f windows-1252 -t utf-8`.");
    };
    Ok(Line::Text(line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned()))
}

fn check_length(bytes: usize) -> Result<()> {
    if bytes > LONGEST_MESSAGE {
        refuse!("a message has more than {} MiB. Shorten it.", LONGEST_MESSAGE >> 20);
    }
    Ok(())
}

fn terminal_error(error: ReadlineError) -> Error {
    io::Error::other(error).into()
}
