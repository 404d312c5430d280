//! What ends a stream of records, and what can be wrong with one row.

use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};

use crate::row::{DEEPEST_NESTING, LONGEST_RECORD_MIB};
use crate::{Delimiter, Encoding, Place, Position};

pub(crate) type Result<T, E = ErrorKind> = std::result::Result<T, E>;

pub(crate) const STRAY_QUOTE_REMEDY: &str = "If the quote is stray, remove it, or quote its whole cell and double it.";

/// Why the data cannot be read any further.
#[derive(Debug)]
pub struct Error {
    /// The file, the folder or the glob at fault.
    pub path: PathBuf,
    /// What is wrong with it.
    pub kind: ErrorKind,
}

/// The cause of an [`Error`]. Its text is worded to follow the path.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message describes it")]
pub enum ErrorKind {
    /// The disk or the system failed. Every other kind is a fault of the data or the options.
    #[error("cannot be read: {0}")]
    Io(io::Error),
    #[error("does not exist. Check the path of the data.")]
    NotFound,
    #[error("is neither a file nor a valid pattern: {reason}.")]
    InvalidPattern { reason: &'static str },
    #[error("matches no data file. Check the pattern.")]
    NoMatch,
    #[error("holds no JSON, CSV, TSV, Parquet or text files{}. Name a data file.", only(others))]
    NoDataFiles { others: Vec<String> },
    #[error("holds only a model's or a run's output: {}. Name a data file.", listed(files))]
    OnlyOutput { files: Vec<String> },
    #[error("holds no records. Check that it is the right file.")]
    NoRecords,

    #[error("is {0}")]
    Unsupported(UnsupportedFormat),
    #[error("is a damaged or incomplete gzip file: {reason}. Get a new copy.")]
    DamagedGzip { reason: String },
    #[error("is a damaged or unsupported Parquet file ({reason:.200}). Get a new copy, or save it as JSON Lines.")]
    DamagedParquet { reason: String },
    #[error("is a damaged, encrypted or unsupported spreadsheet ({reason:.200}). Save the sheet as CSV.")]
    DamagedSpreadsheet { reason: String },

    #[error("is not {encoding} text: line {line} has bytes that are invalid in that encoding.")]
    InvalidBytes { line: usize, encoding: Encoding },
    #[error("is not {encoding} text: line {line} has a NUL byte, as UTF-16 and binary files do.")]
    NulByte { line: usize, encoding: Encoding },
    #[error(
        "has more than {LONGEST_RECORD_MIB} MiB of white space in a row. Check that it is the right file, or remove \
         the blanks."
    )]
    EndlessBlanks,
    /// A bad row after which the start of the next row cannot be found.
    #[error("{position} {error}")]
    BadRow { position: Position, error: RowError },

    #[error("holds the splits {}, which are never merged.", listed(names))]
    SeveralSplits { names: Vec<String> },
    #[error("holds the sheets {}, which are never merged.", listed(names))]
    SeveralSheets { names: Vec<String> },
    #[error("holds files of {} and files of no split, such as {}. They are never merged.", listed(names), file.display())]
    FileOutsideSplits { names: Vec<String>, file: PathBuf },
    #[error("has no split `{wanted}`, only {}.", listed(names))]
    NoSuchSplit { wanted: String, names: Vec<String> },
    #[error("has no splits, so `{wanted}` cannot be chosen.")]
    NoSplits { wanted: String },

    #[error("holds a key for each column, not a list of records. In pandas, save it with orient=\"records\".")]
    JsonColumns,
    #[error("could have {first} or {second} between its cells: both divide its rows evenly.")]
    AmbiguousDelimiter { first: Delimiter, second: Delimiter },
    #[error("has several columns named `{name}`. Give each a name of its own.")]
    RepeatedColumn { name: String },
}

/// A format that is recognised, and not read. Its text says what to do with such a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message describes it")]
pub enum UnsupportedFormat {
    #[error("an Arrow file, which hasten does not read. Save the data as Parquet or JSON Lines.")]
    Arrow,
    #[error("a zip archive, which hasten does not read. Unpack it, or save the data as CSV.")]
    Zip,
    #[error("a tar archive, which hasten does not read. Unpack it first.")]
    Tar,
    #[error("compressed with {0}, which hasten does not read. Decompress it first.")]
    Compressed(&'static str),
    #[error("a PDF file, which hasten does not read. Save its text as a text file.")]
    Pdf,
    #[error("a Git LFS pointer. Fetch the data with `git lfs pull`.")]
    GitLfsPointer,
    #[error("UTF-32, which hasten does not read. Save it as UTF-8.")]
    Utf32,
}

/// What is wrong with one row. Its text is worded to follow "line N" or "record N".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message describes it")]
pub enum RowError {
    #[error("is longer than {LONGEST_RECORD_MIB} MiB, the limit for one record. Divide it into smaller records.")]
    TooLong,
    #[error("is nested more than {DEEPEST_NESTING} levels deep, which is the limit. Flatten it.")]
    TooDeep,
    #[error("is not valid JSON: {reason} at column {column}.{}", mistake.map_or("", JsonMistake::advice))]
    InvalidJson { reason: String, column: usize, mistake: Option<JsonMistake> },
    #[error(r#"is {found}, not an object. A record looks like {{"prompt": "...", "completion": "..."}}"#)]
    NotAnObject { found: &'static str },
    #[error(
        "has {}, but the table has {}. Give each row a cell for each column, and put double quotes around a cell \
         that holds the separator or a line break.",
        counted(*cells, "cell"),
        counted(*columns, "column")
    )]
    CellCount { cells: usize, columns: usize },
    #[error("opens a quote that is not closed within {LONGEST_RECORD_MIB} MiB. Close it or remove it.")]
    UnclosedQuote,
    #[error("has a stray quote. Put double quotes around the whole cell, and double those within it.")]
    StrayQuote,
    #[error(
        "opens a quote that closes only on line {last_line}, and both lines look like rows. {STRAY_QUOTE_REMEDY} \
         If the cell does span them, put quotes around a name in the header too."
    )]
    QuoteSpansRows { last_line: usize },
}

/// A usual cause of invalid JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JsonMistake {
    /// `NaN` or `Infinity`.
    NonFiniteNumber,
    /// Strings in single quotes, as Python's `str` writes them.
    SingleQuotes,
    /// The file ends within a value.
    CutShort,
}

impl JsonMistake {
    fn advice(self) -> &'static str {
        match self {
            Self::NonFiniteNumber => " Python writes NaN and Infinity, which JSON lacks. Replace them with null.",
            Self::SingleQuotes => " JSON needs double quotes. In Python, write it with json.dumps.",
            Self::CutShort => " The file may be cut short; get a whole copy.",
        }
    }
}

impl Error {
    /// Whether the data or the options are at fault, and not the disk or the system.
    pub fn is_refusal(&self) -> bool {
        !matches!(self.kind, ErrorKind::Io(_))
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if let ErrorKind::BadRow { position, error } = &self.kind {
            let place = Place { file: self.path.as_path().into(), position: *position };
            return write!(formatter, "{place} {error}");
        }
        write!(formatter, "{} {}", self.path.display(), self.kind)
    }
}

impl std::error::Error for Error {}

impl ErrorKind {
    pub(crate) fn at(self, path: &Path) -> Error {
        Error { path: path.to_owned(), kind: self }
    }

    /// For a failure to open or list the data. A missing temporary folder, say, is not the data's fault.
    pub(crate) fn of_opening(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Self::NotFound,
            _ => Self::Io(error),
        }
    }

    pub(crate) fn too_long(line: usize) -> Self {
        Self::BadRow { position: Position::Line(line), error: RowError::TooLong }
    }
}

/// A kind travels through `Read` adapters and parsers inside an `io::Error`.
impl From<ErrorKind> for io::Error {
    fn from(kind: ErrorKind) -> Self {
        Self::other(kind)
    }
}

impl From<io::Error> for ErrorKind {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Io)
    }
}

/// The first names of a list, for a message.
pub(crate) fn listed(names: &[String]) -> String {
    const SHOWN: usize = 12;
    let shown: Vec<_> = names.iter().take(SHOWN).map(|name| format!("`{name:.200}`")).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// A count and its noun: "1 step", "2 steps", "3 classes".
#[doc(hidden)]
pub fn counted(count: usize, noun: &str) -> String {
    match count {
        1 => format!("1 {noun}"),
        _ if noun.ends_with('s') => format!("{count} {noun}es"),
        _ => format!("{count} {noun}s"),
    }
}

fn only(names: &[String]) -> String {
    if names.is_empty() { String::new() } else { format!(", only {}", listed(names)) }
}
