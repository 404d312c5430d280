//! Text with no columns: a record for each line, or one for a whole document.

use std::io;

use crate::input::Input;
use crate::row::{LONGEST_RECORD, Position, Reader, reader, text_record, too_long, utf8};

/// Blank lines are records too.
pub(crate) fn read_lines(mut text: Input) -> Reader {
    let mut line = 0;
    reader(move || {
        line += 1;
        Ok(text.next_line()?.map(|bytes| (Position::Line(line), bytes.and_then(utf8).map(text_record))))
    })
}

pub(crate) fn read_document(mut text: Input) -> io::Result<Reader> {
    let bytes = text.peek(LONGEST_RECORD + 1)?;
    let record = if bytes.len() > LONGEST_RECORD { Err(too_long()) } else { utf8(bytes).map(text_record) };
    Ok(Box::new(std::iter::once(Ok((Position::Record(1), record)))))
}
