//! CSV and its relatives: telling whether text is a table, and what separates its cells.

use std::cmp::Reverse;
use std::fmt::{self, Display};
use std::str::FromStr;

use super::SAMPLE_ROWS;
use super::cells::Cells;
use super::header::{Layout, Sample, are_numbers};
use crate::error::{ErrorKind, Result};
use crate::lines::Lines;
use crate::notice::NoticeKind;
use crate::row::{LONGEST_RECORD, Position, Reader};
use crate::source::{Source, extension};

const COMMA: Delimiter = Delimiter(',');
const TAB: Delimiter = Delimiter('\t');
const PIPE: Delimiter = Delimiter('|');
const USUAL_DELIMITERS: [Delimiter; 4] = [COMMA, TAB, Delimiter(';'), PIPE];
const MOST_QUOTE_NOTICES: usize = 3;

/// What separates a table's cells. It is parsed from one ASCII character, or from `tab`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delimiter(char);

/// A text that is no [`Delimiter`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("it must be `tab` or one ASCII character other than a double quote, such as ';'")]
pub struct InvalidDelimiter;

impl Delimiter {
    /// The character itself.
    pub fn as_char(self) -> char {
        self.0
    }
}

impl FromStr for Delimiter {
    type Err = InvalidDelimiter;

    fn from_str(text: &str) -> Result<Self, InvalidDelimiter> {
        match text.as_bytes() {
            b"tab" | b"\\t" => Ok(TAB),
            [byte] if !b"\"\r\n\0".contains(byte) => Ok(Self(char::from(*byte))),
            _ => Err(InvalidDelimiter),
        }
    }
}

impl Display for Delimiter {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if *self == TAB { formatter.write_str("a tab") } else { write!(formatter, "`{}`", self.0) }
    }
}

pub(crate) enum Opened {
    Table(Reader),
    /// The text is given back unread.
    NoTable(Lines),
}

/// The first rows as one separator divides them. With no separator, the table has one column.
struct Trial {
    delimiter: Option<Delimiter>,
    sample: Sample,
    uses_quoting: bool,
}

pub(crate) fn open(mut lines: Lines, source: &Source) -> Result<Opened> {
    let start = lines.mark();
    let declared = lines.next_line()?.and_then(declared_delimiter);
    if declared.is_none() {
        lines.rewind(start);
    }
    let given = source.options.delimiter.or(declared);
    let delimiters = match given {
        Some(delimiter) => vec![Some(delimiter)],
        None => USUAL_DELIMITERS.into_iter().map(Some).chain([None]).collect(),
    };
    let mut trials = Vec::new();
    for delimiter in delimiters {
        let mut cells = Cells::new(lines, delimiter);
        let sample = take_sample(&mut cells)?;
        trials.push(Trial { delimiter, sample, uses_quoting: cells.uses_quoting });
        lines = cells.into_lines();
    }

    let chosen = if given.is_some() { trials.pop() } else { choose(trials, source)? };
    if let Some(trial) = chosen
        && let Some(layout) = trial.sample.layout(source)?
    {
        return read(Cells::new(lines, trial.delimiter), &trial, layout, source).map(Opened::Table);
    }
    Ok(Opened::NoTable(lines))
}

/// The separator in Excel's first line, such as `sep=;`.
fn declared_delimiter(line: &str) -> Option<Delimiter> {
    let (key, value) = line.trim_start_matches('"').split_once('=')?;
    let (delimiter, rest) = value.split_at_checked(1)?;
    if !key.eq_ignore_ascii_case("sep") || rest.contains(char::is_alphanumeric) {
        return None;
    }
    delimiter.parse().ok()
}

/// Reads the first rows, and goes back to where it began.
fn take_sample(cells: &mut Cells) -> Result<Sample> {
    let start = cells.lines().mark();
    let mut sample = Sample::default();
    while sample.len() < SAMPLE_ROWS
        && cells.lines().since(start).len() < LONGEST_RECORD
        && let Some((row, _)) = cells.next_row()?
    {
        sample.add(row);
    }
    cells.lines().rewind(start);
    Ok(sample)
}

/// Chooses the separator. `None` if the text is not a table. The last trial is the one with no separator.
fn choose(mut trials: Vec<Trial>, source: &Source) -> Result<Option<Trial>> {
    let Some(one_column) = trials.pop() else { return Ok(None) };
    let names = &source.options.columns;
    let by_extension = match &*extension(&source.path) {
        "csv" => Some(COMMA),
        "tsv" | "tab" => Some(TAB),
        "psv" => Some(PIPE),
        _ => None,
    };
    let fit = |trial: &Trial| (trial.sample.has_named_header(names), trial.sample.even_rows());
    trials.sort_by_key(|trial| Reverse((fit(trial), trial.delimiter == by_extension)));
    let best = trials.remove(0);
    let has_named_header = best.sample.has_named_header(names);

    let is_divided = if by_extension.is_some() {
        let is_named_alone = one_column.sample.named_header(names).is_some();
        let may_have_header = source.options.header.unwrap_or(!are_numbers(names));
        // A header of several cells tells the separator, even if most rows below it are ragged.
        let has_divided_header = may_have_header && best.sample.starts_with_several_cells();
        has_named_header || (!is_named_alone && (best.sample.is_mostly_even() || has_divided_header))
    } else if source.is_table_asked_for() {
        has_named_header || best.sample.is_mostly_even()
    } else if names.is_empty() {
        best.sample.is_mostly_even() && best.sample.len() > 1
    } else {
        // Only `text` was asked for, which is also the column of plain text.
        has_named_header && best.sample.is_mostly_even()
    };
    if !is_divided {
        if by_extension.is_none() {
            return Ok(None);
        }
        source.notice(NoticeKind::OneColumn);
        return Ok(Some(one_column));
    }

    // `.csv` is the name for tables with any separator, so it settles no tie.
    let is_settled = best.delimiter == by_extension && by_extension != Some(COMMA);
    if !is_settled
        && fit(&best) == fit(&trials[0])
        && let (Some(first), Some(second)) = (best.delimiter, trials[0].delimiter)
    {
        return Err(ErrorKind::AmbiguousDelimiter { first, second });
    }
    if best.delimiter != by_extension
        && let Some(delimiter) = best.delimiter
    {
        source.notice(NoticeKind::OtherDelimiter { delimiter });
    }
    Ok(Some(best))
}

fn read(mut cells: Cells, trial: &Trial, layout: Layout, source: &Source) -> Result<Reader> {
    while Position::Line(cells.lines().mark().line) < layout.start && cells.lines().next_line()?.is_some() {}
    if layout.header.is_some()
        && let Some((header, _)) = cells.next_row()?
    {
        header.cells.map_err(|error| ErrorKind::BadRow { position: header.position, error })?;
    }
    cells.width = Some(layout.columns.len());
    cells.may_be_padded = layout.is_padded;
    cells.uses_quoting = trial.uses_quoting;

    let file = source.clone();
    let mut quote_notices = 0;
    Ok(super::read(layout, source, move || {
        cells.lines().forget();
        let Some((row, notice)) = cells.next_row()? else { return Ok(None) };
        if let Some(notice) = notice
            && quote_notices <= MOST_QUOTE_NOTICES
        {
            file.notice(if quote_notices < MOST_QUOTE_NOTICES { notice } else { NoticeKind::MoreQuotes });
            quote_notices += 1;
        }
        Ok(Some(row))
    }))
}
