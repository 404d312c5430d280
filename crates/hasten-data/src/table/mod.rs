//! CSV and TSV. Cells stay strings.

mod cells;
mod header;
mod layout;

use std::io;

use self::cells::{Cells, is_blank};
pub(crate) use self::layout::Layout;
use crate::Record;
use crate::input::Input;
use crate::row::{Entry, Position, Reader, reader, utf8};
use crate::source::Source;

const GUESSES_SHOWN: usize = 3;

pub(crate) fn read(text: Input, layout: Layout, source: Source) -> Reader {
    let mut cells = Cells::new(text, layout.separator);
    cells.is_padded = layout.is_padded;
    cells.uses_quoting = layout.uses_quoting;
    let mut table = Table { cells, layout, source, header_repeats: false, guesses_shown: 0 };
    reader(move || table.next_entry())
}

struct Table {
    cells: Cells,
    layout: Layout,
    source: Source,
    header_repeats: bool,
    guesses_shown: usize,
}

impl Table {
    fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        self.cells.skip_to_line(self.layout.first_line)?;
        while let Some((line, cells)) = self.cells.next_row(Some(self.layout.columns.len()))? {
            self.report_guess();
            match cells {
                Ok(cells) if is_blank(&cells) => {}
                Ok(cells) if self.layout.header.as_ref().is_some_and(|header| cells.len() > 1 && *header == cells) => {
                    if !std::mem::replace(&mut self.header_repeats, true) {
                        self.source.notice(format!("repeats its header on line {line}. Such lines are skipped."));
                    }
                }
                cells => return Ok(Some((Position::Line(line), cells.and_then(|cells| self.record(&cells))))),
            }
        }
        Ok(None)
    }

    fn report_guess(&mut self) {
        if let Some(guess) = self.cells.guess.take()
            && self.guesses_shown < GUESSES_SHOWN
        {
            self.guesses_shown += 1;
            let more = if self.guesses_shown == GUESSES_SHOWN { " Further such lines are not listed." } else { "" };
            self.source.notice(format!("{guess}{more}"));
        }
    }

    fn record(&self, cells: &[Vec<u8>]) -> Result<Record, String> {
        let columns = &self.layout.columns;
        let lacks_cells = columns.iter().skip(cells.len()).any(|column| !column.is_spare);
        if lacks_cells || !is_blank(cells.get(columns.len()..).unwrap_or_default()) {
            return Err(format!(
                "has {} {}, but the table has {} columns. Give each row a cell for each column, \
                 and put double quotes around a cell that holds {} or a line break.",
                cells.len(),
                if cells.len() == 1 { "cell" } else { "cells" },
                columns.len(),
                cells::name_of(self.layout.separator),
            ));
        }
        let filled = columns.iter().zip(cells).filter(|(column, cell)| !(column.is_spare && cell.is_empty()));
        let text = |cell| utf8(cell).map(|text| if self.layout.is_padded { text.trim_matches(' ') } else { text });
        filled.map(|(column, cell)| Ok((column.name.clone(), text(cell)?.into()))).collect()
    }
}
