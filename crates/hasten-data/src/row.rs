//! One record, where it came from, and the limits on it.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

pub(crate) const LONGEST_RECORD: usize = 16 << 20;
/// `serde_json` stops here too.
pub(crate) const DEEPEST_NESTING: usize = 127;

/// Values by column name, in the file's order.
pub type Record = Map<String, Value>;

/// A record, or what is wrong with it. Later rows can still be read.
#[derive(Clone, Debug)]
pub struct Row {
    /// Where the record starts.
    pub place: Place,
    /// A problem is worded to follow "line N" or "record N".
    pub record: Result<Record, String>,
}

/// Displays as `FILE:7: line 7`, or as `FILE: record 7` where there are no lines.
#[derive(Clone, Debug)]
pub struct Place {
    pub(crate) file: Arc<Path>,
    pub(crate) position: Position,
}

/// Counted from 1.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Position {
    Line(usize),
    Record(usize),
}

/// A row as a reader gives it, without its file.
pub(crate) type Entry = (Position, Result<Record, String>);
pub(crate) type Reader = Box<dyn Iterator<Item = io::Result<Entry>> + Send>;

/// `next` is not called again once it gives `None`.
pub(crate) fn reader(mut next: impl FnMut() -> io::Result<Option<Entry>> + Send + 'static) -> Reader {
    Box::new(std::iter::from_fn(move || next().transpose()).fuse())
}

impl Place {
    /// Whether its file is named as Markdown.
    pub fn is_in_markdown(&self) -> bool {
        crate::source::is_markdown(&self.file)
    }

    /// `line 7` or `record 7`.
    pub fn within_file(&self) -> String {
        match self.position {
            Position::Line(line) => format!("line {line}"),
            Position::Record(record) => format!("record {record}"),
        }
    }
}

impl Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:", self.file.display())?;
        if let Position::Line(line) = self.position {
            write!(formatter, "{line}:")?;
        }
        write!(formatter, " {}", self.within_file())
    }
}

pub(crate) fn text_record(text: impl Into<Value>) -> Record {
    Record::from_iter([("text".to_owned(), text.into())])
}

pub(crate) fn utf8(bytes: &[u8]) -> Result<&str, String> {
    std::str::from_utf8(bytes).map_err(|_| {
        "is not UTF-8, or not in the encoding of the other lines. Save the whole file as UTF-8.".to_owned()
    })
}

pub(crate) fn too_long() -> String {
    format!("is longer than {} MiB, the limit for one record. Divide it into smaller records.", LONGEST_RECORD >> 20)
}

pub(crate) fn too_deep() -> String {
    format!("is nested more than {DEEPEST_NESTING} levels deep, which is the limit. Flatten it.")
}
