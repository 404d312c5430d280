//! A stream of bytes that can be looked into before it is read.

use std::io::{self, Read};

use crate::row::{LONGEST_RECORD, too_long};

pub(crate) const BLOCK: usize = 64 << 10;
pub(crate) const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";

pub(crate) struct Input {
    stream: Box<dyn Read + Send>,
    buffer: Vec<u8>,
    start: usize,
    ended: bool,
}

impl Input {
    pub(crate) fn new(stream: impl Read + Send + 'static) -> Self {
        Self { stream: Box::new(stream), buffer: Vec::new(), start: 0, ended: false }
    }

    /// At least `count` bytes, or all that are left.
    pub(crate) fn peek(&mut self, count: usize) -> io::Result<&[u8]> {
        if self.buffer.len() - self.start < count && !self.ended {
            self.buffer.drain(..self.start);
            self.start = 0;
            let wanted = (count - self.buffer.len()).max(BLOCK);
            self.ended = self.stream.by_ref().take(wanted as u64).read_to_end(&mut self.buffer)? < wanted;
        }
        Ok(&self.buffer[self.start..])
    }

    /// Moves past bytes that were peeked at.
    pub(crate) fn take_bytes(&mut self, count: usize) -> &[u8] {
        self.start += count;
        &self.buffer[self.start - count..self.start]
    }

    /// The length of the line that starts `offset` bytes ahead, with its end. Stops once it is too long for a record.
    pub(crate) fn line_length(&mut self, offset: usize) -> io::Result<usize> {
        let mut length = 0;
        while length <= LONGEST_RECORD {
            let unseen = self.peek(offset + length + 1)?.get(offset + length..).unwrap_or_default();
            match unseen.iter().position(|&byte| byte == b'\n') {
                Some(end) => return Ok(length + end + 1),
                None if unseen.is_empty() => break,
                None => length += unseen.len(),
            }
        }
        Ok(length)
    }

    /// A line without its end. One that is too long ends the input, since its end may never come.
    pub(crate) fn next_line(&mut self) -> io::Result<Option<Result<&[u8], String>>> {
        Ok(match self.line_length(0)? {
            0 => None,
            length if length > LONGEST_RECORD => {
                self.close();
                Some(Err(too_long()))
            }
            length => {
                let line = self.take_bytes(length);
                let line = line.strip_suffix(b"\n").unwrap_or(line);
                // Files that were joined end to end have a mark on later lines too.
                Some(Ok(line.strip_prefix(UTF8_MARK).unwrap_or(line)))
            }
        })
    }

    pub(crate) fn close(&mut self) {
        *self = Self::new(io::empty());
    }
}

impl Read for Input {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let count = self.peek(1)?.len().min(target.len());
        target[..count].copy_from_slice(self.take_bytes(count));
        Ok(count)
    }
}
