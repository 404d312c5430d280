//! Dividing text into rows of cells with the `csv` crate.
//!
//! `csv` accepts any input, so one stray quote would swallow the rows after it without a word. It is therefore fed one
//! line at a time, and the cells that it gives are checked against the lines that it took.

use std::io::{self, Read};

use csv::{ReaderBuilder, StringRecord, Terminator};

use super::{Delimiter, RawRow};
use crate::error::{ErrorKind, Result, RowError};
use crate::lines::{Lines, Mark};
use crate::notice::NoticeKind;
use crate::row::{LONGEST_RECORD, Position};

/// The separator of a table with one column. Text never holds a NUL.
const NO_SEPARATOR: char = '\0';

pub(super) struct Cells {
    parser: csv::Reader<Feed>,
    record: StringRecord,
    separator: char,
    /// The number of columns, once the header is known.
    pub(super) width: Option<usize>,
    /// Whether a space after a separator may be padding. Only the header can rule that out.
    pub(super) may_be_padded: bool,
    /// Whether some cell is properly quoted, so that whoever wrote the file knew the rule.
    pub(super) uses_quoting: bool,
}

/// What the quotes of a row amount to.
enum Quotes {
    /// No cell starts with a quote.
    Absent,
    Proper,
    Unclosed,
    /// Text follows a closing quote.
    Stray,
    /// The quotes pair up, around lines that look like rows.
    SpanRows,
}

impl Cells {
    /// With no `delimiter`, each row is one cell.
    pub(super) fn new(lines: Lines, delimiter: Option<Delimiter>) -> Self {
        let separator = delimiter.map_or(NO_SEPARATOR, Delimiter::as_char);
        let feed = Feed { row_start: lines.mark(), lines, separator, row: String::new(), given: 0, is_unclosed: false };
        let parser = ReaderBuilder::new()
            .delimiter(separator as u8)
            .terminator(Terminator::Any(b'\n'))
            .has_headers(false)
            .flexible(true)
            .from_reader(feed);
        Self { parser, record: StringRecord::new(), separator, width: None, may_be_padded: true, uses_quoting: false }
    }

    pub(super) fn lines(&mut self) -> &mut Lines {
        &mut self.parser.get_mut().lines
    }

    pub(super) fn into_lines(self) -> Lines {
        self.parser.into_inner().lines
    }

    /// The next row, and a notice if its quotes were in doubt.
    pub(super) fn next_row(&mut self) -> Result<Option<(RawRow, Option<NoticeKind>)>> {
        let start = self.lines().mark();
        if !self.parser.get_mut().start_row()? {
            return Ok(None);
        }
        let row = |cells| RawRow { position: Position::Line(start.line), cells };
        // The parser would pass over a blank line, and take the next.
        if self.parser.get_ref().row == "\n" {
            return Ok(Some((row(Ok(Vec::new())), None)));
        }
        self.parser.read_record(&mut self.record).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(error) => ErrorKind::from(error),
            other => ErrorKind::Io(io::Error::other(format!("the CSV parser failed on checked text: {other:?}"))),
        })?;
        let last_line = self.lines().mark().line - 1;
        let parsed = Ok(self.record.iter().map(str::to_owned).collect());

        let is_one_column = self.separator == NO_SEPARATOR;
        // Files with tabs or pipes are often written without any quoting.
        let may_be_unquoted = matches!(self.separator, '\t' | '|');
        let error = match self.judge_quotes() {
            Quotes::Absent => return Ok(Some((row(parsed), None))),
            Quotes::Proper if may_be_unquoted && self.fits_only_unquoted() => RowError::StrayQuote,
            Quotes::Proper => {
                self.uses_quoting = true;
                return Ok(Some((row(parsed), None)));
            }
            // In a sample, the lines of one long cell must not count as rows.
            Quotes::SpanRows if self.width.is_none() => return Ok(Some((row(parsed), None))),
            Quotes::SpanRows if !may_be_unquoted && (self.uses_quoting || is_one_column || self.has_more_quotes()) => {
                let notice = NoticeKind::QuoteSpansRows { first_line: start.line, last_line };
                return Ok(Some((row(parsed), Some(notice))));
            }
            Quotes::SpanRows => RowError::QuoteSpansRows { last_line },
            Quotes::Unclosed => RowError::UnclosedQuote,
            Quotes::Stray => RowError::StrayQuote,
        };

        // Only the first line belongs to this row, and the others are read again.
        let separator = self.separator;
        self.lines().rewind(start);
        let line = self.lines().next_line()?.unwrap_or_default();
        if may_be_unquoted || is_one_column {
            let cells = line.split(separator).map(str::to_owned).collect();
            return Ok(Some((row(Ok(cells)), Some(NoticeKind::OrdinaryQuotes { line: start.line }))));
        }
        Ok(Some((row(Err(error)), None)))
    }

    /// The lines of the current row, as the parser got them.
    fn text(&self) -> &str {
        &self.parser.get_ref().row
    }

    fn judge_quotes(&self) -> Quotes {
        if self.parser.get_ref().is_unclosed {
            return Quotes::Unclosed;
        }
        // A row that follows the rules of CSV is spelled just as its cells would be written.
        let mut rest = self.text();
        let mut is_quoted = false;
        for cell in &self.record {
            let mut length = cell.len();
            if rest.starts_with('"') {
                let spelling = format!("\"{}\"", cell.replace('"', "\"\""));
                if !rest.starts_with(&spelling) {
                    return Quotes::Stray;
                }
                is_quoted = true;
                length = spelling.len();
            }
            rest = rest.get(length + 1..).unwrap_or_default();
        }
        if !is_quoted {
            return Quotes::Absent;
        }
        let mut lines = self.text().lines();
        match (lines.next(), lines.next_back()) {
            (Some(first), Some(last)) if self.looks_like_row(first) && self.looks_like_row(last) => Quotes::SpanRows,
            _ => Quotes::Proper,
        }
    }

    fn looks_like_row(&self, line: &str) -> bool {
        let cells: Vec<_> = line.split(self.separator).collect();
        let is_prose = if self.separator == '\t' {
            line.starts_with('\t')
        } else {
            // Prose has a space or the end of the line after a comma.
            let has_spaces = cells[1..].iter().any(|cell| cell.starts_with(' '));
            (has_spaces && !self.may_be_padded) || matches!(cells[..], [_, ""])
        };
        !is_prose && cells.len() == self.width.unwrap_or(self.record.len())
    }

    /// Whether the row has the table's width only if its quotes are ordinary characters.
    fn fits_only_unquoted(&self) -> bool {
        let first_line = self.text().lines().next().unwrap_or_default();
        self.width.is_some_and(|width| self.record.len() != width && first_line.split(self.separator).count() == width)
    }

    /// Whether the row has more quotes than one pair, which hardly pair up by chance.
    fn has_more_quotes(&self) -> bool {
        self.text().matches('"').count() > 2
    }
}

/// Gives the parser one line at a time. Within a row, the parser asks for a further line only if a quote is open.
struct Feed {
    lines: Lines,
    separator: char,
    row_start: Mark,
    /// The text of the current row so far.
    row: String,
    /// How many bytes of `row` the parser has.
    given: usize,
    is_unclosed: bool,
}

impl Feed {
    /// Whether there is a further row.
    fn start_row(&mut self) -> Result<bool> {
        self.row_start = self.lines.mark();
        self.row.clear();
        self.given = 0;
        self.is_unclosed = false;
        self.add_line()
    }

    /// Whether there was a further line. Spaces before an opening quote are dropped, or `csv` would not see the quote.
    fn add_line(&mut self) -> Result<bool> {
        let Some(line) = self.lines.next_line()? else { return Ok(false) };
        let mut is_in_quotes = !self.row.is_empty();
        for piece in line.split_inclusive('"') {
            let before_quote = piece.strip_suffix('"').map(|text| text.trim_end_matches(' '));
            match before_quote {
                Some(text) if !is_in_quotes && (text.ends_with(self.separator) || self.row.len() + text.len() == 0) => {
                    self.row.extend([text, "\""]);
                }
                _ => self.row += piece,
            }
            is_in_quotes = !is_in_quotes;
        }
        self.row.push('\n');
        Ok(true)
    }
}

impl Read for Feed {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        if self.given == self.row.len()
            && (self.lines.since(self.row_start).len() > LONGEST_RECORD || !self.add_line()?)
        {
            // Closing the quote leaves the parser ready for the next row.
            self.is_unclosed = true;
            self.row += "\"\n";
        }
        let count = (&self.row.as_bytes()[self.given..]).read(target)?;
        self.given += count;
        Ok(count)
    }
}
