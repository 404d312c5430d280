//! One file to read, with the user's options and a way to report guesses.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use crate::ReadOptions;
use crate::error::bad_data;

#[derive(Clone, Default)]
pub(crate) struct Notices(Arc<Mutex<Vec<String>>>);

impl Notices {
    /// The guess is worded to follow the file's name.
    pub(crate) fn add(&self, path: &Path, guess: impl Display) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(format!("{} {guess}", path.display()));
    }

    pub(crate) fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

#[derive(Clone)]
pub(crate) struct Source {
    pub(crate) path: Arc<Path>,
    pub(crate) options: ReadOptions,
    /// The split chose this file, so the file need not hold splits itself.
    pub(crate) split_by_files: bool,
    pub(crate) notices: Notices,
}

impl Source {
    pub(crate) fn notice(&self, guess: impl Display) {
        self.notices.add(&self.path, guess);
    }

    /// Whether the user's options speak of a table.
    pub(crate) fn is_table_asked_for(&self) -> bool {
        self.options.header.is_some() || self.options.columns.iter().any(|column| column != "text")
    }

    /// For a file that turned out to hold no splits.
    pub(crate) fn refuse_split(&self) -> io::Result<()> {
        match &self.options.split {
            Some(split) if !self.split_by_files => {
                Err(bad_data(format!("has no splits, so `{split}` cannot be chosen. Leave out --split.")))
            }
            _ => Ok(()),
        }
    }
}

pub(crate) fn is_markdown(path: &Path) -> bool {
    matches!(&*extension(path), "md" | "markdown")
}

/// In lower case, and looking through `.gz`.
pub(crate) fn extension(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    name.rsplit_once('.').map_or("", |(_, extension)| extension).to_owned()
}
