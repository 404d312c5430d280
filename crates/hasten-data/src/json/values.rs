//! Records from JSON values that may span lines. `serde_json` parses one item at a time, so memory stays flat.

use super::stream::JsonStream;
use super::{parse, squad};
use crate::error::{ErrorKind, Result};
use crate::row::{Entry, Position, Reader, reader};

/// Reads a file that is an array. Files that were joined end to end hold one array after another.
pub(super) fn read_arrays(stream: JsonStream) -> Reader {
    let mut list = List::new(stream);
    let mut is_open = false;
    reader(move || {
        loop {
            if is_open && let Some(entry) = list.next_entry()? {
                return Ok(Some(entry));
            }
            if list.stream.peek()?.is_none() {
                return Ok(None);
            }
            if !list.stream.accept(b'[')? {
                return Err(list.stream.unexpected("the end of the file"));
            }
            list.is_at_start = true;
            list.previous_line = list.stream.place.line;
            is_open = true;
        }
    })
}

/// Reads the list whose `[` ends at `offset`.
pub(super) fn read_wrapped_list(mut stream: JsonStream, offset: usize) -> Result<Reader> {
    while stream.place.offset < offset && stream.next_byte()?.is_some() {}
    let mut list = List::new(stream);
    Ok(reader(move || list.next_entry()))
}

/// Reads objects that follow one another, with or without commas.
pub(super) fn read_objects(mut stream: JsonStream) -> Reader {
    reader(move || {
        stream.accept(b',')?;
        if stream.peek()?.is_none() {
            return Ok(None);
        }
        let position = Position::Line(stream.place.line);
        let record = parse::object(stream.value()?).map_err(|error| ErrorKind::BadRow { position, error })?;
        Ok(Some((position, Ok(record))))
    })
}

struct List {
    stream: JsonStream,
    is_at_start: bool,
    records: usize,
    /// The line of the previous item, or of the `[`.
    previous_line: usize,
    /// What is left of the current SQuAD article.
    questions: squad::Questions,
}

impl List {
    fn new(stream: JsonStream) -> Self {
        let previous_line = stream.place.line;
        Self { stream, is_at_start: true, records: 0, previous_line, questions: Box::new(std::iter::empty()) }
    }

    /// `None` once the `]` has been read.
    fn next_entry(&mut self) -> Result<Option<Entry>> {
        let number = self.records + 1;
        let entry = loop {
            if let Some(question) = self.questions.next() {
                break (Position::Record(number), question);
            }
            if !self.has_item()? {
                return Ok(None);
            }
            let line = self.stream.place.line;
            let position = if line > self.previous_line { Position::Line(line) } else { Position::Record(number) };
            self.previous_line = line;
            let record = parse::element(self.stream.value()?).map_err(|error| ErrorKind::BadRow { position, error })?;
            if !squad::is_article(&record) {
                break (position, Ok(record));
            }
            self.questions = squad::questions(record);
        };
        self.records = number;
        Ok(Some(entry))
    }

    /// Moves to the next item, or past the `]`. A comma before the `]` is let pass.
    fn has_item(&mut self) -> Result<bool> {
        let is_separated = self.is_at_start || self.stream.accept(b',')?;
        self.is_at_start = false;
        if self.stream.accept(b']')? {
            return Ok(false);
        }
        if is_separated { Ok(true) } else { Err(self.stream.unexpected("`,` or `]`")) }
    }
}
