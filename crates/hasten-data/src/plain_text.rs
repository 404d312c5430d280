//! Text with no columns: a record for each line, or one for a whole document.

use crate::error::{Result, RowError};
use crate::lines::Lines;
use crate::row::{LONGEST_RECORD, Position, Reader, reader, text_record};

/// Blank lines are records too.
pub(crate) fn read_lines(mut lines: Lines) -> Reader {
    reader(move || Ok(lines.take_line()?.map(|(number, line)| (Position::Line(number), Ok(text_record(line))))))
}

pub(crate) fn read_document(lines: Lines) -> Result<Reader> {
    let record = lines.into_rest(LONGEST_RECORD)?.map(text_record).ok_or(RowError::TooLong);
    Ok(Box::new(std::iter::once(Ok((Position::Record(1), record)))))
}
