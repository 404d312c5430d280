//! Records from JSON values that may span lines.

use std::io;

use super::scanner::Scanner;
use super::{parse, squad};
use crate::row::{Position, Reader, reader};

/// Reads the list that the scanner is at.
pub(super) fn read_list(mut scanner: Scanner, is_whole_file: bool) -> io::Result<Reader> {
    scanner.expect(b'[')?;
    let (mut count, mut is_first, mut previous_line) = (0, true, scanner.line);
    let mut questions: squad::Questions = Box::new(std::iter::empty());
    Ok(reader(move || {
        count += 1;
        loop {
            if let Some(question) = questions.next() {
                return Ok(Some((Position::Record(count), question)));
            }
            while !scanner.has_item(std::mem::take(&mut is_first), b']')? {
                if !is_whole_file || scanner.peek_sign()?.is_none() {
                    return Ok(None);
                }
                // Files that were joined end to end hold one array after another.
                if !scanner.accept(b'[')? {
                    return Err(scanner.unexpected("the end of the file"));
                }
                is_first = true;
            }
            let line = scanner.line;
            let has_own_line = std::mem::replace(&mut previous_line, line) < line;
            let position = if has_own_line { Position::Line(line) } else { Position::Record(count) };
            match parse::value(scanner.value()?).and_then(parse::element) {
                Ok(article) if squad::is_article(&article) => questions = squad::questions(article),
                record => return Ok(Some((position, record))),
            }
        }
    }))
}

/// Reads objects that follow one another, with or without commas.
pub(super) fn read_objects(mut scanner: Scanner) -> Reader {
    reader(move || {
        scanner.accept(b',')?;
        if scanner.peek_sign()?.is_none() {
            return Ok(None);
        }
        Ok(Some((Position::Line(scanner.line), parse::value(scanner.value()?).and_then(parse::object))))
    })
}
