//! Finding a table's title and header among its first rows, and naming the columns.

use std::collections::{BTreeMap, HashMap};

use super::{RawRow, is_blank};
use crate::error::{ErrorKind, Result};
use crate::notice::NoticeKind;
use crate::row::Position;
use crate::source::Source;

const MOST_TITLE_ROWS: usize = 20;

pub(super) struct Layout {
    pub(super) columns: Vec<Column>,
    /// The header's cells as they are written.
    pub(super) header: Option<Vec<String>>,
    /// Whether spaces follow the separators.
    pub(super) is_padded: bool,
    /// The header, or without one the first row of data.
    pub(super) start: Position,
}

pub(super) struct Column {
    pub(super) name: String,
    /// The header leaves the column unnamed, as after a separator that ends the line. Its empty cells are left out.
    pub(super) is_unnamed: bool,
}

/// A table's first rows that are not blank.
#[derive(Default)]
pub(super) struct Sample {
    rows: Vec<SampleRow>,
}

struct SampleRow {
    position: Position,
    /// Empty for a row that could not be divided.
    cells: Vec<String>,
    has_blank_row_below: bool,
}

impl SampleRow {
    /// The number of cells up to the last one that is filled.
    fn used_width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.trim().is_empty()).map_or(0, |last| last + 1)
    }

    fn is_padded(&self) -> bool {
        let used = &self.cells[..self.used_width()];
        used.len() > 1 && used[1..].iter().all(|cell| cell.starts_with(' '))
    }

    fn holds(&self, names: &[String]) -> bool {
        names.iter().all(|name| self.cells.iter().any(|cell| is_same_name(cell, name)))
    }

    /// Whether the row is `0,1,2`, the header that pandas writes for unnamed columns.
    fn counts_from_zero(&self) -> bool {
        self.cells.len() > 1 && self.cells.iter().enumerate().all(|(index, cell)| *cell == index.to_string())
    }
}

impl Sample {
    pub(super) fn add(&mut self, RawRow { position, cells }: RawRow) {
        if !cells.as_ref().is_ok_and(|cells| is_blank(cells)) {
            self.rows.push(SampleRow { position, cells: cells.unwrap_or_default(), has_blank_row_below: false });
        } else if let Some(above) = self.rows.last_mut() {
            above.has_blank_row_below = true;
        }
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    /// How many rows share the commonest number of cells above 1.
    pub(super) fn even_rows(&self) -> usize {
        let widths = self.rows.iter().map(|row| row.cells.len()).filter(|&width| width > 1);
        commonest(widths).map_or(0, |(_, rows)| rows)
    }

    pub(super) fn is_mostly_even(&self) -> bool {
        2 * self.even_rows() > self.len()
    }

    pub(super) fn starts_with_several_cells(&self) -> bool {
        self.rows.first().is_some_and(|row| row.cells.len() > 1)
    }

    /// Whether a row of several cells holds all of `names`.
    pub(super) fn has_named_header(&self, names: &[String]) -> bool {
        self.named_header(names).is_some_and(|index| self.rows[index].cells.len() > 1)
    }

    /// The first row that holds all of `names`. A title may be one of the names too, so a wider row is preferred.
    pub(super) fn named_header(&self, names: &[String]) -> Option<usize> {
        if names.is_empty() || are_numbers(names) {
            return None;
        }
        let candidates = || (0..self.len().min(MOST_TITLE_ROWS + 1)).filter(|&index| self.rows[index].holds(names));
        candidates().find(|&index| self.rows[index].used_width() > 1).or_else(|| candidates().next())
    }

    /// The first row below any title.
    fn below_title(&self, has_header: bool) -> usize {
        let widths = self.rows.iter().map(SampleRow::used_width).filter(|&width| width > 1);
        let Some((width, _)) = commonest(widths) else { return 0 };
        let is_title = |row: &SampleRow, next: &SampleRow| {
            if row.cells.is_empty() {
                return false;
            }
            let is_short = row.cells.len() < width;
            // A title may have a comma, as in `Tickets, May 2024`.
            let is_phrase = row.is_padded() && row.has_blank_row_below && !next.is_padded();
            // Without a header, a row with empty cells is data like any other.
            is_short || (has_header && (row.used_width() <= 1 || is_phrase))
        };
        self.rows.windows(2).take(MOST_TITLE_ROWS).take_while(|pair| is_title(&pair[0], &pair[1])).count()
    }

    /// `None` if the sample has no rows.
    pub(super) fn layout(&self, source: &Source) -> Result<Option<Layout>> {
        let Some(first_row) = self.rows.first() else { return Ok(None) };
        let names = &source.options.columns;
        let has_header = source.options.header.unwrap_or_else(|| {
            // Data whose first row is `0,1` has a number below the 0.
            let is_text_below = self.rows.get(1).and_then(|row| row.cells.first()?.parse::<f64>().err()).is_some();
            !are_numbers(names) || (first_row.counts_from_zero() && is_text_below)
        });
        let named_header = if has_header { self.named_header(names) } else { None };
        let title_rows = named_header.unwrap_or_else(|| self.below_title(has_header));
        let start = &self.rows[title_rows];
        if title_rows > 0 {
            let text = first_row.cells.join(" ").trim().to_owned();
            source.notice(NoticeKind::Title { start: start.position, rows: title_rows, text });
        }

        if !has_header {
            if source.options.header.is_none() {
                source.notice(NoticeKind::NoHeader { first_row: start.cells.clone() });
            }
            let widths = self.rows[title_rows..].iter().map(|row| row.cells.len()).filter(|&width| width > 0);
            let width = commonest(widths).map_or(1, |(width, _)| width);
            let columns = (1..=width).map(|number| Column { name: number.to_string(), is_unnamed: false }).collect();
            return Ok(Some(Layout { columns, header: None, is_padded: false, start: start.position }));
        }
        if named_header.is_none() && source.options.header.is_none() {
            source.notice(NoticeKind::AssumedHeader { position: start.position });
        }
        let is_padded = start.is_padded();
        if is_padded {
            source.notice(NoticeKind::PaddedCells);
        }
        let columns = name_columns(start, source)?;
        Ok(Some(Layout { columns, header: Some(start.cells.clone()), is_padded, start: start.position }))
    }
}

/// The commonest value, and how often it comes. Of values that tie, the largest.
fn commonest(values: impl Iterator<Item = usize>) -> Option<(usize, usize)> {
    let mut counts = BTreeMap::new();
    for value in values {
        *counts.entry(value).or_insert(0) += 1;
    }
    counts.into_iter().max_by_key(|&(_, count)| count)
}

fn is_same_name(left: &str, right: &str) -> bool {
    left.trim().to_lowercase() == right.trim().to_lowercase()
}

pub(super) fn are_numbers(names: &[String]) -> bool {
    !names.is_empty() && names.iter().all(|name| name.parse::<usize>().is_ok())
}

fn name_columns(header: &SampleRow, source: &Source) -> Result<Vec<Column>> {
    let asked = &source.options.columns;
    // A user who gives positions gets positions, unless the header's names are those very numbers.
    let is_by_position = are_numbers(asked) && !header.holds(asked);
    let mut columns = Vec::new();
    let mut uses = HashMap::new();
    let mut renamed = Vec::new();
    for (number, cell) in (1_usize..).zip(&header.cells) {
        let cell = cell.trim();
        let given = if is_by_position || cell.is_empty() { number.to_string() } else { cell.to_owned() };
        let mut name = given.clone();
        while let Some(count) = uses.get_mut(&name) {
            *count += 1;
            name = format!("{name}_{count}");
        }
        uses.insert(name.clone(), 1_usize);
        if name != given {
            if asked.iter().any(|column| is_same_name(column, &given)) {
                return Err(ErrorKind::RepeatedColumn { name: given });
            }
            renamed.push(name.clone());
        }
        columns.push(Column { name, is_unnamed: cell.is_empty() });
    }
    if !renamed.is_empty() {
        source.notice(NoticeKind::RepeatedNames { renamed });
    }
    Ok(columns)
}
