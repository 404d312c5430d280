//! One record, where it came from, and the limits on it.

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::error::{Result, RowError};

pub(crate) const LONGEST_RECORD_MIB: usize = 16;
pub(crate) const LONGEST_RECORD: usize = LONGEST_RECORD_MIB << 20;
/// `serde_json` stops here too.
pub(crate) const DEEPEST_NESTING: usize = 127;

/// Values by column name, in the file's order.
pub type Record = Map<String, Value>;

/// A record, or what is wrong with it. Later rows can still be read.
#[derive(Clone, Debug)]
pub struct Row {
    /// Where the record starts.
    pub place: Place,
    /// The record, or why the row gives none.
    pub record: Result<Record, RowError>,
}

/// Displays as `FILE:7: line 7`, or as `FILE: record 7` where there are no lines.
#[derive(Clone, Debug)]
pub struct Place {
    pub(crate) file: Arc<Path>,
    pub(crate) position: Position,
}

/// A place within a file, counted from 1. Displays as `line 7`, `row 7` or `record 7`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Position {
    /// A line of a text file.
    Line(usize),
    /// A row of a sheet.
    Row(usize),
    /// A record that has no line of its own.
    Record(usize),
}

/// A row as a reader gives it, without its file.
pub(crate) type Entry = (Position, Result<Record, RowError>);
pub(crate) type Reader = Box<dyn Iterator<Item = Result<Entry>> + Send>;

/// `next` is not called again once it gives `None`.
pub(crate) fn reader(mut next: impl FnMut() -> Result<Option<Entry>> + Send + 'static) -> Reader {
    Box::new(std::iter::from_fn(move || next().transpose()).fuse())
}

impl Place {
    /// Whether the record's file is named as Markdown.
    pub fn is_in_markdown(&self) -> bool {
        crate::source::is_markdown(&self.file)
    }

    /// Whether the record's file is named as CSV or TSV, whose cells have no types.
    pub fn is_in_csv(&self) -> bool {
        matches!(&*crate::source::extension(&self.file), "csv" | "tsv")
    }

    /// The record's file.
    pub fn file(&self) -> &Path {
        &self.file
    }

    /// The place within its file.
    pub fn position(&self) -> Position {
        self.position
    }
}

impl Display for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Line(number) => write!(formatter, "line {number}"),
            Self::Row(number) => write!(formatter, "row {number}"),
            Self::Record(number) => write!(formatter, "record {number}"),
        }
    }
}

impl Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:", self.file.display())?;
        if let Position::Line(line) = self.position {
            write!(formatter, "{line}:")?;
        }
        write!(formatter, " {}", self.position)
    }
}

pub(crate) fn text_record(text: impl Into<Value>) -> Record {
    Record::from_iter([("text".to_owned(), text.into())])
}
