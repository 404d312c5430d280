//! The text that `serde_json` reads values from, with the place that it has reached and the limit on one value.
//!
//! `serde_json` takes one byte at a time and keeps no buffer, so this place is the parser's own.

use std::io::{self, BufRead, Read};

use serde::Deserialize;
use serde_json::{Deserializer, Value};

use super::parse;
use crate::error::{ErrorKind, JsonMistake, Result, RowError};
use crate::row::{LONGEST_RECORD, Position};
use crate::text::Stream;

pub(super) struct JsonStream {
    text: Stream,
    pub(super) place: TextPlace,
    /// Where the current value starts.
    value_start: TextPlace,
    /// The last two bytes that were read, for an error's advice.
    recent: [u8; 2],
    previous_line_length: usize,
}

/// The place of the next byte. The line counts from 1, and the others from 0.
#[derive(Clone, Copy)]
pub(super) struct TextPlace {
    pub(super) offset: usize,
    pub(super) line: usize,
    column: usize,
}

impl JsonStream {
    pub(super) fn new(text: Stream) -> Self {
        let place = TextPlace { offset: 0, line: 1, column: 0 };
        Self { text, place, value_start: place, recent: [0; 2], previous_line_length: 0 }
    }

    pub(super) fn next_byte(&mut self) -> io::Result<Option<u8>> {
        let Some(&byte) = self.text.fill_buf()?.first() else { return Ok(None) };
        self.text.consume(1);
        self.recent = [self.recent[1], byte];
        self.place.offset += 1;
        self.place.column += 1;
        if byte == b'\n' {
            self.previous_line_length = self.place.column;
            self.place.line += 1;
            self.place.column = 0;
        }
        Ok(Some(byte))
    }

    /// Moves to the next byte that is not white space, and shows it.
    pub(super) fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            match self.text.fill_buf()?.first() {
                Some(byte) if byte.is_ascii_whitespace() => self.next_byte()?,
                other => return Ok(other.copied()),
            };
        }
    }

    /// Moves past `sign` if it comes next.
    pub(super) fn accept(&mut self, sign: u8) -> Result<bool> {
        let is_next = self.peek()? == Some(sign);
        if is_next {
            self.next_byte()?;
        }
        Ok(is_next)
    }

    /// The limit on one value counts from here.
    pub(super) fn start_value(&mut self) {
        self.value_start = self.place;
    }

    /// The next value. After a number, the parser has taken one more byte.
    pub(super) fn value(&mut self) -> Result<Value> {
        self.peek()?;
        self.start_value();
        let start = self.place;
        Value::deserialize(&mut Deserializer::from_reader(&mut *self)).map_err(|error| self.explain(error, start))
    }

    /// `start` is where the parser that gave `error` began.
    pub(super) fn explain(&mut self, error: serde_json::Error, start: TextPlace) -> ErrorKind {
        if error.is_io() {
            return io::Error::from(error).into();
        }
        let near = [&self.recent, self.text.fill_buf().unwrap_or_default()].concat();
        // The parser may have looked one byte beyond the one that it did not accept.
        let mistake = parse::mistake(&near).or_else(|| parse::mistake(&near[1..]));
        let mistake = if error.is_eof() { Some(JsonMistake::CutShort) } else { mistake };
        let (line, column) = match (error.line(), error.column()) {
            (0 | 1, column) => (start.line, start.column + column),
            // The parser stopped at a line's end, as in a string that is not closed.
            (line, 0) => (start.line + line - 2, self.previous_line_length),
            (line, column) => (start.line + line - 1, column),
        };
        ErrorKind::BadRow { position: Position::Line(line), error: parse::invalid(&error, column, mistake) }
    }

    /// The error for a next byte that is not the `expected` one.
    pub(super) fn unexpected(&mut self, expected: &str) -> ErrorKind {
        let mistake = match self.peek() {
            Ok(Some(_)) => None,
            Ok(None) => Some(JsonMistake::CutShort),
            Err(error) => return error,
        };
        let reason = format!("expected {expected}");
        let error = RowError::InvalidJson { reason, column: self.place.column + 1, mistake };
        ErrorKind::BadRow { position: Position::Line(self.place.line), error }
    }
}

impl Read for JsonStream {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        if self.place.offset - self.value_start.offset >= LONGEST_RECORD {
            return Err(ErrorKind::too_long(self.value_start.line).into());
        }
        let Some(slot) = target.first_mut() else { return Ok(0) };
        let Some(byte) = self.next_byte()? else { return Ok(0) };
        *slot = byte;
        Ok(1)
    }
}
