//! Dividing text into rows of cells.
//!
//! The `csv` crate lets one stray quote swallow the rows after it without a word, so quotes are judged here.

use std::io;

use crate::input::{Input, UTF8_MARK};
use crate::row::{LONGEST_RECORD, too_long};

/// The separator of a table with one column.
pub(super) const NO_SEPARATOR: u8 = b'\n';

const STRAY_REMEDY: &str = "If the quote is stray, remove it, or quote its whole cell and double it.";

/// A row's first line, and its cells or what is wrong with them.
pub(super) type RawRow = (usize, Result<Vec<Vec<u8>>, String>);

pub(super) struct Cells {
    text: Input,
    separator: u8,
    line: usize,
    /// Spaces follow the separators.
    pub(super) is_padded: bool,
    /// Some cell is properly quoted, so whoever wrote the file knew the rule.
    pub(super) uses_quoting: bool,
    /// How the quotes of the last row were read, if that was in doubt. It is worded to follow the file's name.
    pub(super) guess: Option<String>,
}

enum Split {
    Row { cells: Vec<Vec<u8>>, length: usize },
    Unclosed,
    StrayQuote,
}

/// What to make of quotes that pair up.
enum Quotes {
    Proper,
    /// They are characters like any other.
    Ordinary,
    /// They enclose what could be rows, and are trusted.
    Doubtful,
    /// They enclose what could be rows, and nothing else in the file suggests quoting.
    Stray,
}

impl Cells {
    pub(super) fn new(text: Input, separator: u8) -> Self {
        Self { text, separator, line: 1, is_padded: false, uses_quoting: false, guess: None }
    }

    pub(super) fn line(&self) -> usize {
        self.line
    }

    pub(super) fn skip_to_line(&mut self, line: usize) -> io::Result<()> {
        while self.line < line && self.text.next_line()?.is_some() {
            self.line += 1;
        }
        Ok(())
    }

    /// `width` is the number of columns, once it is known.
    pub(super) fn next_row(&mut self, width: Option<usize>) -> io::Result<Option<RawRow>> {
        if self.text.peek(UTF8_MARK.len())?.starts_with(UTF8_MARK) {
            self.text.take_bytes(UTF8_MARK.len());
        }
        let (line, separator, line_length) = (self.line, self.separator, self.text.line_length(0)?);
        if line_length == 0 {
            return Ok(None);
        } else if line_length > LONGEST_RECORD {
            self.text.close();
            return Ok(Some((line, Err(too_long()))));
        }
        let first_line = &self.text.peek(line_length)?[..line_length];
        let first_line = first_line.strip_suffix(b"\n").unwrap_or(first_line);
        let plain: Vec<_> = first_line.split(|&byte| byte == separator).map(<[u8]>::to_vec).collect();
        // Files with these separators are often written without any quoting.
        let may_be_plain = !matches!(separator, b',' | b';') && width.map_or(plain.len() > 1, |all| all == plain.len());
        let split = if first_line.contains(&b'"') { Some(self.split_quoted(line_length)?) } else { None };
        let (cells, length) = match split {
            Some(Split::Row { cells, length }) if cells == plain => (Ok(cells), length),
            Some(Split::Row { cells, length }) => {
                let bytes = &self.text.peek(length)?[..length];
                let last_line = line + bytes.split_inclusive(|&byte| byte == b'\n').count() - 1;
                let reading = if may_be_plain && separator != NO_SEPARATOR {
                    if pairs_by_chance(bytes, separator, cells.len(), width) {
                        Quotes::Ordinary
                    } else {
                        Quotes::Proper
                    }
                } else {
                    judge_span(bytes, separator, width, self.is_padded, self.uses_quoting)
                };
                match reading {
                    Quotes::Proper => {
                        self.uses_quoting = true;
                        (Ok(cells), length)
                    }
                    Quotes::Ordinary => {
                        self.guess = Some(read_as_ordinary(line));
                        (Ok(plain), line_length)
                    }
                    Quotes::Doubtful => {
                        self.guess = Some(format!(
                            "has a quote on line {line} that closes on line {last_line}. These lines are read as one \
                             record, though each looks like a row. {STRAY_REMEDY}"
                        ));
                        (Ok(cells), length)
                    }
                    Quotes::Stray => {
                        let problem = format!(
                            "opens a quote that closes only on line {last_line}, and each of these lines looks like a \
                             row. {STRAY_REMEDY} If the cell does span them, put quotes around a name in the header too."
                        );
                        (Err(problem), line_length)
                    }
                }
            }
            Some(Split::Unclosed) if !may_be_plain => {
                let limit = LONGEST_RECORD >> 20;
                (
                    Err(format!("opens a quote that is not closed within {limit} MiB. Close it or remove it.")),
                    line_length,
                )
            }
            Some(Split::StrayQuote) if !may_be_plain && separator != b'\t' => {
                let problem = "has a stray quote. Put double quotes around the whole cell, and double those within it.";
                (Err(problem.to_owned()), line_length)
            }
            Some(Split::Unclosed | Split::StrayQuote) => {
                self.guess = Some(read_as_ordinary(line));
                (Ok(plain), line_length)
            }
            None => (Ok(plain), line_length),
        };
        self.line += self.text.take_bytes(length).split_inclusive(|&byte| byte == b'\n').count();
        Ok(Some((line, cells)))
    }

    fn split_quoted(&mut self, mut wanted: usize) -> io::Result<Split> {
        loop {
            let ahead = self.text.peek(wanted)?;
            let is_all = ahead.len() < wanted;
            match split(&ahead[..wanted.min(ahead.len())], self.separator, is_all) {
                Split::Unclosed if !is_all && wanted < LONGEST_RECORD => wanted = (2 * wanted).min(LONGEST_RECORD),
                split => return Ok(split),
            }
        }
    }
}

/// Whether two stray quotes happen to pair up, around cells or rows that make sense without them.
fn pairs_by_chance(bytes: &[u8], separator: u8, cells: usize, width: Option<usize>) -> bool {
    let mut lines = bytes.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
    let count = |line: &[u8]| line.split(|&byte| byte == separator).count();
    let plain = lines.next().map_or(0, count);
    // A line that starts with a tab is more likely indented than a row.
    let (rows, others): (Vec<_>, Vec<_>) = lines.partition(|line| line[0] != separator && count(line) == plain);
    rows.len() > others.len() || width.map_or(cells == 1, |width| width != cells)
}

fn read_as_ordinary(line: usize) -> String {
    format!("has quotes on line {line} that enclose no cell. They are read as ordinary characters.")
}

/// Judges a quoted row by whether its lines would be rows by themselves.
fn judge_span(bytes: &[u8], separator: u8, width: Option<usize>, is_padded: bool, uses_quoting: bool) -> Quotes {
    let lines = bytes.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
    let lines: Vec<Vec<&[u8]>> = lines.map(|line| line.split(|&byte| byte == separator).collect()).collect();
    let [first, .., last] = &lines[..] else { return Quotes::Proper };
    // Only the header tells whether a table is padded.
    let may_be_padded = is_padded || width.is_none();
    let is_row = |cells: &[&[u8]]| {
        let has_spaces = cells[1..].iter().any(|cell| cell.starts_with(b" "));
        // Prose has a space or the end of the line after a comma.
        let is_prose = (has_spaces && !may_be_padded) || matches!(cells, [_, []]);
        cells.len() == width.unwrap_or(first.len()) && !is_prose
    };
    let rows = lines.iter().filter(|cells| is_row(cells)).count();
    if !is_row(first) || !is_row(last) || 2 * rows <= lines.len() {
        return Quotes::Proper;
    }
    let has_further_quotes = bytes.iter().filter(|&&byte| byte == b'"').nth(2).is_some();
    if uses_quoting || has_further_quotes || width.is_none() || separator == NO_SEPARATOR {
        Quotes::Doubtful
    } else {
        Quotes::Stray
    }
}

fn split(bytes: &[u8], separator: u8, is_all: bool) -> Split {
    let ends_cell = |byte: &u8| *byte == separator || *byte == b'\n';
    let spaces = |bytes: &[u8]| bytes.iter().take_while(|&&byte| byte == b' ').count();
    let (mut cells, mut rest) = (Vec::new(), bytes);
    loop {
        let mut cell = Vec::new();
        if let [b'"', quoted @ ..] = &rest[spaces(rest)..] {
            rest = quoted;
            loop {
                rest = match rest {
                    [] => return Split::Unclosed,
                    [b'"', b'"', after @ ..] => {
                        cell.push(b'"');
                        after
                    }
                    [b'"', after @ ..] => break rest = &after[spaces(after)..],

                    [byte, after @ ..] => {
                        cell.push(*byte);
                        after
                    }
                };
            }
        } else {
            let (content, after) = rest.split_at(rest.iter().position(ends_cell).unwrap_or(rest.len()));
            (cell, rest) = (content.to_vec(), after);
        }
        cells.push(cell);
        match rest {
            [] if is_all => return Split::Row { cells, length: bytes.len() },
            [] => return Split::Unclosed,
            [b'\n', after @ ..] => return Split::Row { cells, length: bytes.len() - after.len() },
            [byte, after @ ..] if *byte == separator => rest = after,
            _ => return Split::StrayQuote,
        }
    }
}

pub(super) fn is_blank(cells: &[Vec<u8>]) -> bool {
    cells.iter().all(|cell| cell.trim_ascii().is_empty())
}

pub(super) fn name_of(separator: u8) -> String {
    match separator {
        b'\t' => "a tab".to_owned(),
        other => format!("`{}`", other.escape_ascii()),
    }
}
