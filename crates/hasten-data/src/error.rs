//! What ends a stream of records.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind};
use std::path::Path;

/// Why the data cannot be read any further. The message names the file, the cause and the remedy.
#[derive(Debug)]
pub struct Error {
    message: String,
    refusal: bool,
}

impl Error {
    /// Whether the data or the options are at fault, and not the disk or the system.
    pub fn is_refusal(&self) -> bool {
        self.refusal
    }

    /// The problem is worded to follow the file's name.
    pub(crate) fn refusal(path: &Path, problem: impl Display) -> Self {
        Self { message: format!("{} {problem}", path.display()), refusal: true }
    }

    pub(crate) fn io(path: &Path, error: &io::Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => {
                Self::refusal(path, "does not exist. Check the path of the data.")
            }
            // The gzip decoder reports bad content with these kinds.
            ErrorKind::InvalidInput | ErrorKind::UnexpectedEof => {
                Self::refusal(path, format!("is a damaged or incomplete gzip file: {error}. Get a new copy."))
            }
            ErrorKind::InvalidData => Self::refusal(path, error),
            _ => Self { message: format!("{} cannot be read: {error}", path.display()), refusal: false },
        }
    }
}

/// A refusal from code that does not know the file's name. The problem is worded to follow that name.
pub(crate) fn bad_data(problem: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem.into())
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// The first names of a list, for a message.
pub(crate) fn listed(names: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 12;
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(SHOWN).map(|name| format!("`{name}`")).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
