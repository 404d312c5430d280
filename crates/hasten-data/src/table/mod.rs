//! Tables, from delimited text or from a sheet. Cells are strings.

mod cells;
pub(crate) mod delimited;
mod header;
pub(crate) mod sheet;
mod totals;

pub use self::delimited::{Delimiter, InvalidDelimiter};
use self::header::Layout;
use self::totals::Totals;
use crate::error::{Result, RowError};
use crate::notice::NoticeKind;
use crate::row::{Entry, Position, Reader, Record, reader};
use crate::source::Source;

/// How many rows are looked at to find the separator and the header.
const SAMPLE_ROWS: usize = 100;

/// A row before its cells have names.
struct RawRow {
    position: Position,
    cells: Result<Vec<String>, RowError>,
}

fn is_blank(cells: &[String]) -> bool {
    cells.iter().all(|cell| cell.trim().is_empty())
}

/// Makes records of the rows below the header, which `next_row` gives.
fn read(
    layout: Layout,
    source: &Source,
    mut next_row: impl FnMut() -> Result<Option<RawRow>> + Send + 'static,
) -> Reader {
    let totals = Totals::new(layout.columns.len());
    let mut table = Table { layout, source: source.clone(), totals, has_repeated_header: false };
    reader(move || {
        while let Some(row) = next_row()? {
            if let Some(entry) = table.entry(row) {
                return Ok(Some(entry));
            }
        }
        table.report_total();
        Ok(None)
    })
}

struct Table {
    layout: Layout,
    source: Source,
    totals: Totals,
    has_repeated_header: bool,
}

impl Table {
    /// `None` for a row that is skipped.
    fn entry(&mut self, RawRow { position, cells }: RawRow) -> Option<Entry> {
        let cells = match cells {
            Ok(cells) => cells,
            Err(error) => return Some((position, Err(error))),
        };
        if is_blank(&cells) {
            return None;
        }
        if cells.len() > 1 && self.layout.header.as_ref() == Some(&cells) {
            if !self.has_repeated_header {
                self.has_repeated_header = true;
                self.source.notice(NoticeKind::RepeatedHeader { position });
            }
            return None;
        }
        self.totals.add(position, &cells);
        Some((position, self.record(cells)))
    }

    fn record(&self, cells: Vec<String>) -> Result<Record, RowError> {
        let columns = &self.layout.columns;
        let lacks_cells = columns.iter().skip(cells.len()).any(|column| !column.is_unnamed);
        let has_extra_cells = !is_blank(cells.get(columns.len()..).unwrap_or_default());
        if lacks_cells || has_extra_cells {
            return Err(RowError::CellCount { cells: cells.len(), columns: columns.len() });
        }
        let mut record = Record::with_capacity(columns.len());
        for (column, cell) in columns.iter().zip(cells) {
            let cell = if self.layout.is_padded { cell.trim_matches(' ').to_owned() } else { cell };
            if !(column.is_unnamed && cell.is_empty()) {
                record.insert(column.name.clone(), cell.into());
            }
        }
        Ok(record)
    }

    fn report_total(&self) {
        if let Some((position, index)) = self.totals.found() {
            let column = self.layout.columns[index].name.clone();
            self.source.notice(NoticeKind::TotalRow { position, column });
        }
    }
}
