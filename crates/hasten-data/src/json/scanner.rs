//! Finding where JSON values start and end, without holding more than one. `serde_json` parses them afterwards.

use std::io;

use crate::error::bad_data;
use crate::input::{Input, UTF8_MARK};
use crate::row::{DEEPEST_NESTING, LONGEST_RECORD, too_deep, too_long};

pub(super) struct Scanner {
    text: Input,
    pub(super) line: usize,
    pub(super) offset: usize,
}

impl Scanner {
    pub(super) fn new(text: Input) -> Self {
        Self { text, line: 1, offset: 0 }
    }

    pub(super) fn duplicate_on_disk(mut self) -> io::Result<(Self, Self)> {
        let mut copy = tempfile::NamedTempFile::new()?;
        io::copy(&mut self.text, &mut copy)?;
        let reopen = || copy.reopen().map(|file| Self { text: Input::new(file), line: self.line, offset: self.offset });
        Ok((reopen()?, reopen()?))
    }

    fn advance(&mut self, count: usize) -> &[u8] {
        let bytes = self.text.take_bytes(count);
        self.line += bytes.split(|&byte| byte == b'\n').count() - 1;
        self.offset += count;
        bytes
    }

    pub(super) fn skip_to(&mut self, offset: usize) -> io::Result<()> {
        while self.offset < offset {
            match self.text.peek(1)?.len().min(offset - self.offset) {
                0 => return Err(bad_data("changed while it was read. Try again.")),
                count => self.advance(count),
            };
        }
        Ok(())
    }

    /// The next byte that is not white space.
    pub(super) fn peek_sign(&mut self) -> io::Result<Option<u8>> {
        loop {
            let ahead = self.text.peek(UTF8_MARK.len())?;
            let blank = match ahead.first() {
                Some(byte) if byte.is_ascii_whitespace() => ahead.len() - ahead.trim_ascii_start().len(),
                _ if ahead.starts_with(UTF8_MARK) => UTF8_MARK.len(),
                sign => return Ok(sign.copied()),
            };
            self.advance(blank);
        }
    }

    /// Moves past the sign if it comes next.
    pub(super) fn accept(&mut self, sign: u8) -> io::Result<bool> {
        let found = self.peek_sign()? == Some(sign);
        self.advance(usize::from(found));
        Ok(found)
    }

    pub(super) fn expect(&mut self, sign: u8) -> io::Result<()> {
        if self.accept(sign)? { Ok(()) } else { Err(self.unexpected(&format!("`{}`", char::from(sign)))) }
    }

    /// Whether a list or an object has a further item. A comma before the end is let pass.
    pub(super) fn has_item(&mut self, is_first: bool, end: u8) -> io::Result<bool> {
        if !is_first && self.peek_sign()? != Some(end) {
            self.expect(b',')?;
        }
        Ok(!self.accept(end)?)
    }

    pub(super) fn unexpected(&mut self, expected: &str) -> io::Error {
        match self.peek_sign() {
            Ok(Some(_)) => self.invalid(&format!("expected {expected}. Mend the file there.")),
            Ok(None) => self.invalid("it ends too early. The file may be cut short; get a whole copy."),
            Err(error) => error,
        }
    }

    fn invalid(&self, cause: &str) -> io::Error {
        bad_data(format!("is not valid JSON at line {}: {cause}", self.line))
    }

    /// The bytes of the next value.
    pub(super) fn value(&mut self) -> io::Result<&[u8]> {
        if matches!(self.peek_sign()?, None | Some(b',' | b':' | b']' | b'}')) {
            return Err(self.unexpected("a value"));
        }
        let beyond_limit = |line, problem| bad_data(format!("has a value at line {line} that {problem}"));
        let (mut length, mut nesting) = (0, Nesting::default());
        loop {
            let unseen = &self.text.peek(length + 1)?[length..];
            if unseen.is_empty() {
                return Err(self.invalid("the value that starts there never ends. The file may be cut short."));
            }
            let end = nesting.find_end(unseen);
            length += end.unwrap_or(unseen.len());
            if nesting.depth > DEEPEST_NESTING {
                return Err(beyond_limit(self.line, too_deep()));
            } else if length > LONGEST_RECORD {
                return Err(beyond_limit(self.line, too_long()));
            } else if nesting.in_string && end.is_some() {
                self.advance(length);
                return Err(self.invalid("a string is not closed. Check its quotes, and write line breaks as \\n."));
            } else if end.is_some() {
                return Ok(self.advance(length));
            }
        }
    }
}

#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Also stops at a line end within a string, and beyond the deepest nesting.
    fn find_end(&mut self, bytes: &[u8]) -> Option<usize> {
        for (index, &byte) in bytes.iter().enumerate() {
            match (self.in_string, byte) {
                (true, b'\n') => return Some(index),
                (true, _) if self.escaped => self.escaped = false,
                (true, b'\\') => self.escaped = true,
                (true, b'"') if self.depth == 0 => {
                    self.in_string = false;
                    return Some(index + 1);
                }
                (_, b'"') => self.in_string = !self.in_string,
                (false, b'{' | b'[') => {
                    self.depth += 1;
                    if self.depth > DEEPEST_NESTING {
                        return Some(index);
                    }
                }
                (false, b',' | b'}' | b']' | b'\n') if self.depth == 0 => return Some(index),
                (false, b'}' | b']') if self.depth == 1 => return Some(index + 1),
                (false, b'}' | b']') => self.depth -= 1,
                _ => {}
            }
        }
        None
    }
}
