//! Text line by line, with line numbers and a way back to an earlier line.

use std::io::{BufRead, Read};

use crate::error::{ErrorKind, Result};
use crate::row::LONGEST_RECORD;
use crate::text::Stream;

pub(crate) struct Lines {
    text: Stream,
    /// The lines that have been read and not forgotten, with their ends.
    kept: String,
    next: Mark,
}

/// The start of a line. It is valid until the next [`Lines::forget`].
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    offset: usize,
    pub(crate) line: usize,
}

impl Lines {
    pub(crate) fn new(text: Stream) -> Self {
        Self { text, kept: String::new(), next: Mark { offset: 0, line: 1 } }
    }

    /// The next line, without its end. A line that is too long is an error, since its end may never come.
    pub(crate) fn next_line(&mut self) -> Result<Option<&str>> {
        if self.next.offset == self.kept.len() {
            let mut line = Vec::new();
            match self.text.by_ref().take(LONGEST_RECORD as u64 + 1).read_until(b'\n', &mut line)? {
                0 => return Ok(None),
                length if length > LONGEST_RECORD => return Err(ErrorKind::too_long(self.next.line)),
                _ => {}
            }
            // The text has been checked, so nothing is lost.
            self.kept += &String::from_utf8_lossy(&line);
        }
        let line = self.kept[self.next.offset..].split_inclusive('\n').next().unwrap_or_default();
        self.next.offset += line.len();
        self.next.line += 1;
        Ok(Some(line.trim_end_matches('\n')))
    }

    pub(crate) fn mark(&self) -> Mark {
        self.next
    }

    pub(crate) fn rewind(&mut self, mark: Mark) {
        self.next = mark;
    }

    pub(crate) fn since(&self, mark: Mark) -> &str {
        &self.kept[mark.offset..self.next.offset]
    }

    /// Frees the lines above the next one. It waits until they outweigh the lines that would have to be moved.
    pub(crate) fn forget(&mut self) {
        if 2 * self.next.offset >= self.kept.len() {
            self.kept.drain(..self.next.offset);
            self.next.offset = 0;
        }
    }

    /// The next line and its number, for a reader that never goes back.
    pub(crate) fn take_line(&mut self) -> Result<Option<(usize, &str)>> {
        self.forget();
        let number = self.next.line;
        Ok(self.next_line()?.map(|line| (number, line)))
    }

    /// All the text from the next line on. `None` if that is more than `limit` bytes.
    pub(crate) fn into_rest(self, limit: usize) -> Result<Option<String>> {
        let mut rest = Vec::new();
        self.kept.as_bytes()[self.next.offset..].chain(self.text).take(limit as u64 + 1).read_to_end(&mut rest)?;
        if rest.len() > limit {
            return Ok(None);
        }
        Ok(Some(String::from_utf8_lossy(&rest).into_owned()))
    }
}
