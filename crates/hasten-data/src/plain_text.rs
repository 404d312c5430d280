//! Plain text: a record for each line, blank ones included.

use crate::input::Input;
use crate::row::{Position, Reader, reader, text_record, utf8};

pub(crate) fn read(mut text: Input) -> Reader {
    let mut line = 0;
    reader(move || {
        line += 1;
        Ok(text.next_line()?.map(|bytes| (Position::Line(line), bytes.and_then(utf8).map(text_record))))
    })
}
