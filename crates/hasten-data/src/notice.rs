//! What was assumed or skipped while the data was read.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use crate::error::{STRAY_QUOTE_REMEDY, counted, listed};
use crate::{Delimiter, Position};

/// Something about the data that its user should know. Reading goes on.
#[derive(Clone, Debug)]
pub struct Notice {
    /// The file, the folder or the glob that the notice is about.
    pub path: PathBuf,
    /// What was assumed or skipped.
    pub kind: NoticeKind,
}

/// The subject of a [`Notice`]. Its text is worded to follow the path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants' comments describe their fields")]
pub enum NoticeKind {
    /// A folder holds `files` that have no data extension.
    SkippedFiles { files: Vec<String> },
    /// A folder holds `files` that a run wrote.
    SkippedOutput { files: Vec<String> },
    /// Some Markdown files are named like the splits `names`, and all files are read.
    DocumentsAreNotSplits { names: Vec<String> },
    /// A file that is not named as text is read line by line.
    PlainText,
    /// The records are the items of the list under `key`.
    RecordsUnder { key: String },
    /// The file's one object is read as a record, though one of its `lists` might hold the records.
    OneRecord { lists: Vec<String> },
    /// The sheet `name` is read, because each of the `others` has only one column.
    OnlyTable { name: String, others: Vec<String> },
    /// The table's separator is not the one that the extension names.
    OtherDelimiter { delimiter: Delimiter },
    /// No separator divides the table.
    OneColumn,
    /// The table starts at `start`, below `rows` rows of which the first says `text`.
    Title { start: Position, rows: usize, text: String },
    /// No option pointed to the header, so the first row below any title is taken for it.
    AssumedHeader { position: Position },
    /// Columns were asked for by number, so the `first_row` is read as data.
    NoHeader { first_row: Vec<String> },
    /// Spaces follow the header's separators, so all cells are trimmed.
    PaddedCells,
    /// The header repeats names, and the later columns are `renamed`.
    RepeatedNames { renamed: Vec<String> },
    /// The header comes again, first at `position`.
    RepeatedHeader { position: Position },
    /// The last row's number in `column` is the sum of those above it.
    TotalRow { position: Position, column: String },
    /// The quotes on `line` break the rules of CSV, and are read as text.
    OrdinaryQuotes { line: usize },
    /// A quoted cell spans lines that look like rows, and is trusted.
    QuoteSpansRows { first_line: usize, last_line: usize },
    /// There are further notices about quotes, which are not given.
    MoreQuotes,
}

impl Display for Notice {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}", self.path.display(), self.kind)
    }
}

impl Display for NoticeKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::SkippedFiles { files } => {
                write!(f, "also holds {}. Only its JSON, CSV, TSV, Parquet and text files are read.", listed(files))
            }
            Self::SkippedOutput { files } => {
                write!(f, "also holds a model's or a run's output, which is skipped: {}.", listed(files))
            }
            Self::DocumentsAreNotSplits { names } => {
                write!(f, "holds documents, which are all read. Names with {} are not taken for splits.", listed(names))
            }
            Self::PlainText => {
                write!(f, "is neither JSON nor a regular table, so each line is read as a record of plain text.")
            }
            Self::RecordsUnder { key } => {
                write!(f, "holds its records under `{key}`. If the whole object is one record, put it within [ and ].")
            }
            Self::OneRecord { lists } => write!(f, "is read as one record, which has lists under {}.", listed(lists)),
            Self::OnlyTable { name, others } => {
                write!(f, "is read from `{name}`, its only sheet of several columns, and not from {}.", listed(others))
            }
            Self::OtherDelimiter { delimiter } => write!(f, "is read as a table with {delimiter} between its cells."),
            Self::OneColumn => write!(f, "is read as a table of one column, since no separator divides it evenly."),
            Self::Title { start, rows, text } => {
                write!(f, "has a title of {} above {start}, which is skipped: `{text:.60}`.", counted(*rows, "row"))
            }
            Self::AssumedHeader { position } => write!(f, "is read with {position} as its header."),
            Self::NoHeader { first_row } => write!(
                f,
                "is read without a header, since its columns were named by number. Its first row is {:.200}.",
                listed(first_row)
            ),
            Self::PaddedCells => {
                write!(f, "has spaces after the separators of its header. Spaces around cells are removed.")
            }
            Self::RepeatedNames { renamed } => {
                write!(f, "repeats names in its header. The repeats are read as {}.", listed(renamed))
            }
            Self::RepeatedHeader { position } => write!(f, "repeats its header on {position}. Such rows are skipped."),
            Self::TotalRow { position, column } => write!(
                f,
                "ends with {position}, whose `{column:.80}` is the sum of all the rows above. It is read as a record, \
                 so remove it if it is a total."
            ),
            Self::OrdinaryQuotes { line } => {
                write!(f, "has quotes on line {line} that enclose no cell. They are read as ordinary characters.")
            }
            Self::QuoteSpansRows { first_line, last_line } => write!(
                f,
                "has a quote on line {first_line} that closes on line {last_line}. These lines are read as one \
                 record, though both look like rows. {STRAY_QUOTE_REMEDY}"
            ),
            Self::MoreQuotes => write!(f, "has further doubtful quotes, which are not listed."),
        }
    }
}

/// The notices that have not been given out yet. Clones share one list.
#[derive(Clone, Default)]
pub(crate) struct Notices(Arc<Mutex<Vec<Notice>>>);

impl Notices {
    pub(crate) fn add(&self, path: &Path, kind: NoticeKind) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(Notice { path: path.to_owned(), kind });
    }

    pub(crate) fn take(&self) -> Vec<Notice> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
