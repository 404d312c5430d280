//! Reading little-endian fields from bytes that may end anywhere.

use std::ops::Range;

use super::Parsed;

pub(super) struct Cursor<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(bytes: &'a [u8], position: usize) -> Self {
        Self { bytes, position }
    }

    /// Moves on, and tells what was passed.
    pub(super) fn skip(&mut self, length: usize) -> Parsed<Range<usize>> {
        let start = self.position;
        self.position = start.checked_add(length).filter(|&end| end <= self.bytes.len()).ok_or("it ends too early")?;
        Ok(start..self.position)
    }

    pub(super) fn take(&mut self, length: usize) -> Parsed<&'a [u8]> {
        Ok(&self.bytes[self.skip(length)?])
    }

    /// An unsigned number of up to eight bytes.
    pub(super) fn number(&mut self, width: usize) -> Parsed<usize> {
        Ok(self.take(width)?.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// The bytes that follow their length.
    pub(super) fn counted(&mut self, width: usize) -> Parsed<&'a [u8]> {
        let length = self.number(width)?;
        self.take(length)
    }

    pub(super) fn line(&mut self) -> Parsed<&'a [u8]> {
        let length = self.bytes.iter().skip(self.position).take_while(|&&byte| byte != b'\n').count();
        Ok(&self.take(length + 1)?[..length])
    }
}
