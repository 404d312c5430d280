//! Telling from its first rows whether text is a table, and how that table is laid out.

use std::cmp::Reverse;
use std::io::{self, Cursor};

use super::cells::{Cells, NO_SEPARATOR, is_blank, name_of};
use super::header::{self, Column};
use crate::input::{BLOCK, Input};
use crate::row::LONGEST_RECORD;
use crate::source::{Source, extension};

/// Where two fit equally well, the one that is rarer in prose wins.
const SEPARATORS: [u8; 4] = [b'\t', b'|', b';', b','];
const SAMPLE_ROWS: usize = 100;
const MOST_TITLE_ROWS: usize = 20;

pub(crate) struct Layout {
    pub(super) separator: u8,
    pub(super) columns: Vec<Column>,
    pub(super) header: Option<Vec<Vec<u8>>>,
    /// Spaces follow the separators.
    pub(super) is_padded: bool,
    /// The first rows have a cell that is properly quoted.
    pub(super) uses_quoting: bool,
    pub(super) first_line: usize,
}

pub(super) struct SampleRow {
    line: usize,
    next_line: usize,
    raw: Vec<Vec<u8>>,
    /// Without padding.
    pub(super) cells: Vec<String>,
}

/// The first rows that are not blank, as one separator divides them.
struct Sample {
    separator: u8,
    rows: Vec<SampleRow>,
    /// The commonest number of cells.
    width: usize,
    fitting: usize,
    broken: usize,
    uses_quoting: bool,
}

impl Sample {
    fn new(head: &[u8], separator: u8, first_line: usize) -> io::Result<Self> {
        let mut cells = Cells::new(Input::new(Cursor::new(head.to_vec())), separator);
        cells.skip_to_line(first_line)?;
        let (mut rows, mut broken) = (Vec::new(), 0);
        while rows.len() + broken < SAMPLE_ROWS {
            match cells.next_row((separator == NO_SEPARATOR).then_some(1))? {
                None => break,
                Some((_, Err(_))) => broken += 1,
                Some((_, Ok(raw))) if is_blank(&raw) => {}
                Some((line, Ok(raw))) => {
                    let text = raw.iter().map(|cell| String::from_utf8_lossy(cell).trim().to_owned()).collect();
                    rows.push(SampleRow { line, next_line: cells.line(), raw, cells: text });
                }
            }
        }
        let count = |width| rows.iter().filter(|row| row.cells.len() == width).count();
        let widths = rows.iter().map(|row| row.cells.len()).filter(|&width| width > 1);
        let width = widths.min_by_key(|&width| Reverse(count(width))).unwrap_or(1);
        Ok(Self {
            separator,
            fitting: if width > 1 { count(width) } else { 0 },
            rows,
            width,
            broken,
            uses_quoting: cells.uses_quoting,
        })
    }

    fn fits(&self, percent: usize) -> bool {
        self.fitting > 0 && 100 * self.fitting >= percent * (self.rows.len() + self.broken)
    }

    fn hinted_header(&self, hints: &[String]) -> Option<usize> {
        let mut rows = self.rows.iter().take(MOST_TITLE_ROWS);
        rows.position(|row| row.cells.len() > 1 && header::has_all(row, hints))
    }

    fn is_title(&self, index: usize) -> bool {
        let row = &self.rows[index];
        row.cells.len() < self.width || (self.width > 1 && row.cells[1..].iter().all(String::is_empty))
    }

    /// The first row below any title.
    fn start(&self) -> usize {
        let last = self.rows.len().saturating_sub(1).min(MOST_TITLE_ROWS);
        let is_header = |index: usize| header::is_evident(&self.rows[index], &self.rows[index + 1..]);
        let has_gap_above = |index: usize| self.rows[index - 1].next_line < self.rows[index].line;
        let is_named = |index: usize| header::has_usual_names(&self.rows[index].cells);
        let is_lone_name = |index: usize| is_named(index) && !is_named(index + 1);
        let below_titles = (0..last).find(|&index| is_lone_name(index) || !self.is_title(index)).unwrap_or(last);
        // Headings over groups of columns leave gaps between them.
        let has_gaps = |index: usize| self.rows[index].cells[1..].iter().any(String::is_empty);
        if below_titles < last && has_gaps(below_titles) && !has_gaps(below_titles + 1) && is_named(below_titles + 1) {
            return below_titles + 1;
        } else if self.rows.is_empty() || is_header(below_titles) {
            return below_titles;
        }
        // A title that holds separators looks like a row, but a header below it gives it away.
        let below_gap = (below_titles + 1..last.min(6))
            .find(|&index| (has_gap_above(index) || self.is_title(index - 1)) && is_header(index));
        below_gap.unwrap_or(below_titles)
    }

    fn is_table(&self, source: &Source) -> bool {
        let is_asked_for = source.is_table_asked_for();
        let is_regular = self.fits(80) && self.rows.len() > 1;
        let has_names = self.fits(50) && self.has_usual_names();
        match &*extension(&source.path) {
            "txt" | "text" | "md" | "markdown" => is_asked_for && (is_regular || has_names),
            _ => has_names || (is_regular && (is_asked_for || self.separator == b'\t' || self.has_header())),
        }
    }

    fn has_usual_names(&self) -> bool {
        self.rows.get(self.start()).is_some_and(|row| row.cells.len() > 1 && header::has_usual_names(&row.cells))
    }

    fn has_header(&self) -> bool {
        let start = self.start();
        !header::is_data(&self.rows[start], &self.rows[start + 1..])
    }
}

impl Layout {
    /// `None` if the text is not a table.
    pub(crate) fn find(text: &mut Input, source: &Source) -> io::Result<Option<Self>> {
        let head = whole_lines(text)?;
        let hints = &source.options.columns;
        let declared = declared_separator(head);
        let mut samples = Vec::new();
        for separator in declared.as_ref().map_or(&SEPARATORS[..], std::slice::from_ref) {
            samples.push(Sample::new(head, *separator, 1 + usize::from(declared.is_some()))?);
        }
        let best = samples.into_iter().min_by_key(|each| Reverse((each.hinted_header(hints).is_some(), each.fitting)));
        let Some(mut sample) = best else { return Ok(None) };
        let extension = extension(&source.path);
        let is_named_table = declared.is_some() || matches!(&*extension, "csv" | "tsv" | "tab" | "psv");
        let mut hinted = sample.hinted_header(hints);
        if hinted.is_none() {
            let single = Sample::new(head, NO_SEPARATOR, 1 + usize::from(declared.is_some()))?;
            let is_named = |row: &SampleRow| header::has_all(row, hints) || header::has_usual_names(&row.cells);
            let has_names = sample.has_usual_names();
            if is_named_table && !has_names && (single.rows.first().is_some_and(is_named) || !sample.fits(50)) {
                hinted = single.rows.iter().take(MOST_TITLE_ROWS).position(|row| header::has_all(row, hints));
                sample = single;
            } else if !is_named_table && !sample.is_table(source) {
                return Ok(None);
            }
        }
        if sample.rows.is_empty() {
            return Ok(None);
        }
        let is_as_named =
            matches!((&*extension, sample.separator), ("csv", b',') | ("tsv" | "tab", b'\t') | ("psv", b'|'));
        if sample.separator == NO_SEPARATOR {
            source.notice("is read as a table of one column, since no separator divides its rows evenly.");
        } else if declared.is_none() && !is_as_named {
            source.notice(format!(
                "is read as a table with {} between its cells. To name another separator, add a first line such as `sep=,`.",
                name_of(sample.separator)
            ));
        }
        Self::new(sample, hinted, source).map(Some)
    }

    fn new(mut sample: Sample, hinted: Option<usize>, source: &Source) -> io::Result<Self> {
        let mut start = hinted.unwrap_or_else(|| sample.start());
        let guess = || hinted.is_some() || header::guess(&sample.rows[start], &sample.rows[start + 1..], source);
        let has_header = source.options.header.unwrap_or_else(guess);
        if !has_header {
            // Without a header, a row with empty cells is data like any other.
            start = sample.rows.iter().take(start).take_while(|row| row.cells.len() < sample.width).count();
        }
        if let Some(title) = sample.rows[..start].first() {
            let (line, words) = (sample.rows[start].line, title.cells.join(" "));
            source.notice(format!("has a title above line {line}, which is skipped: `{:.60}`.", words.trim()));
        }
        let first = sample.rows.swap_remove(start);
        let Sample { separator, uses_quoting, .. } = sample;
        if !has_header {
            let columns = (1..=sample.width).map(|number| Column { name: number.to_string(), is_spare: false });
            return Ok(Self {
                separator,
                columns: columns.collect(),
                header: None,
                is_padded: false,
                uses_quoting,
                first_line: first.line,
            });
        }
        let is_padded = first.raw.len() > 1 && first.raw[1..].iter().all(|name| name.starts_with(b" "));
        if is_padded {
            source.notice("has spaces after the separators of its header. Spaces around cells are removed.");
        }
        let columns = header::columns(&first, source)?;
        Ok(Self { separator, columns, header: Some(first.raw), is_padded, uses_quoting, first_line: first.next_line })
    }
}

/// The start of the text: several lines even if they are long, and no part of a line.
fn whole_lines(text: &mut Input) -> io::Result<&[u8]> {
    let (mut length, mut lines) = (0, 0);
    while length < 4 * BLOCK || (lines < 10 && length < LONGEST_RECORD) {
        match text.line_length(length)? {
            0 => break,
            more => (length, lines) = (length + more, lines + 1),
        }
    }
    Ok(&text.peek(length)?[..length])
}

/// Excel's first line, such as `sep=;`.
fn declared_separator(head: &[u8]) -> Option<u8> {
    match head.strip_prefix(b"\"").unwrap_or(head).split_at_checked(4)? {
        (start, [separator, end, ..]) if start.eq_ignore_ascii_case(b"sep=") && !end.is_ascii_alphanumeric() => {
            Some(*separator).filter(|separator| separator.is_ascii() && !b"\"\n".contains(separator))
        }
        _ => None,
    }
}
