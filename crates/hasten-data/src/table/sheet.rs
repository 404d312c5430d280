//! Spreadsheets, through `calamine`, which holds a sheet in memory.

use std::io::{Cursor, Read};
use std::sync::Arc;

use calamine::{Data, ExcelDateTime, Range, Reader as _, SheetType, SheetVisible, Sheets};

use super::header::Sample;
use super::{RawRow, SAMPLE_ROWS};
use crate::error::{ErrorKind, Result, RowError, UnsupportedFormat};
use crate::notice::NoticeKind;
use crate::row::{LONGEST_RECORD, Position, Reader};
use crate::source::{Source, extension};
use crate::text::Stream;
use crate::{panics, splits};

/// The container of xlsx and ods.
const ZIP: &[u8] = b"PK\x03\x04";
/// The container of xls.
const COMPOUND_FILE: &[u8] = b"\xd0\xcf\x11\xe0";

type Workbook = Sheets<Cursor<Arc<[u8]>>>;

pub(crate) fn may_be_workbook(head: &[u8]) -> bool {
    head.starts_with(ZIP) || head.starts_with(COMPOUND_FILE)
}

pub(crate) fn read(bytes: Stream, source: &Source) -> Result<Reader> {
    let sheet = choose_sheet(&mut open_workbook(bytes, source)?, source)?;
    let mut sample = Sample::default();
    for index in 0..sheet.height() {
        if sample.len() == SAMPLE_ROWS {
            break;
        }
        sample.add(row_at(&sheet, index));
    }
    let Some(layout) = sample.layout(source)? else { return Ok(Box::new(std::iter::empty())) };

    let start = layout.start;
    let header_rows = usize::from(layout.header.is_some());
    let rows = (0..sheet.height()).map(move |index| row_at(&sheet, index));
    let mut rows = rows.skip_while(move |row| row.position < start).skip(header_rows);
    Ok(super::read(layout, source, move || Ok(rows.next())))
}

fn open_workbook(mut stream: Stream, source: &Source) -> Result<Workbook> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes)?;
    let is_named_workbook = matches!(&*extension(&source.path), "xlsx" | "xlsm" | "xlsb" | "xls" | "ods");
    let may_be_other_archive = bytes.starts_with(ZIP) && !is_named_workbook;
    match guarded(|| calamine::open_workbook_auto_from_rs(Cursor::new(Arc::from(bytes)))) {
        Err(_) if may_be_other_archive => Err(ErrorKind::Unsupported(UnsupportedFormat::Zip)),
        outcome => outcome,
    }
}

/// Sheets are splits. A hidden sheet is read only if it is named.
fn choose_sheet(workbook: &mut Workbook, source: &Source) -> Result<Range<Data>> {
    let all_names = workbook.sheet_names();
    if let Some(wanted) = &source.options.split
        && let Some(index) = splits::find_name(&all_names, wanted)
    {
        return guarded(|| workbook.worksheet_range(&all_names[index]));
    }
    let mut names = Vec::new();
    let mut sheets = Vec::new();
    for sheet in workbook.sheets_metadata().to_vec() {
        if sheet.typ == SheetType::WorkSheet && sheet.visible == SheetVisible::Visible {
            let cells = guarded(|| workbook.worksheet_range(&sheet.name))?;
            if cells.used_cells().next().is_some() {
                names.push(sheet.name);
                sheets.push(cells);
            }
        }
    }
    if let Some(wanted) = &source.options.split
        && !source.split_by_files
        && !names.is_empty()
    {
        return Err(ErrorKind::NoSuchSplit { wanted: wanted.clone(), names });
    }
    if sheets.len() <= 1 {
        return Ok(sheets.pop().unwrap_or_default());
    }

    // Beside a table, a sheet of one column holds notes.
    let tables: Vec<_> = (0..sheets.len()).filter(|&index| sheets[index].width() > 1).collect();
    let has_named_split = names.iter().any(|name| splits::named_in(name).is_some());
    match tables[..] {
        [index] if !has_named_split => {
            let name = names.remove(index);
            source.notice(NoticeKind::OnlyTable { name, others: names });
            Ok(sheets.swap_remove(index))
        }
        _ => Err(ErrorKind::SeveralSheets { names }),
    }
}

fn guarded<T>(call: impl FnOnce() -> Result<T, calamine::Error>) -> Result<T> {
    let outcome = panics::catch(call).and_then(|outcome| outcome.map_err(|error| error.to_string()));
    outcome.map_err(|reason| ErrorKind::DamagedSpreadsheet { reason })
}

/// `index` counts from the sheet's first row that is in use.
fn row_at(sheet: &Range<Data>, index: usize) -> RawRow {
    let rows_above = sheet.start().map_or(0, |(row, _)| row as usize);
    let cells: Vec<_> = sheet[index].iter().map(cell_text).collect();
    let is_too_long = cells.iter().map(String::len).sum::<usize>() > LONGEST_RECORD;
    let cells = if is_too_long { Err(RowError::TooLong) } else { Ok(cells) };
    RawRow { position: Position::Row(rows_above + index + 1), cells }
}

fn cell_text(cell: &Data) -> String {
    match cell {
        Data::String(text) => text.replace("\r\n", "\n"),
        // Spreadsheets show 15 digits, so that 0.1 + 0.2 is 0.3.
        Data::Float(number) if number.fract() != 0.0 => format!("{number:.14e}").parse().unwrap_or(*number).to_string(),
        Data::Bool(truth) => truth.to_string().to_uppercase(),
        Data::DateTime(moment) => panics::catch(|| moment.to_ymd_hms_milli())
            .map_or_else(|_| cell.to_string(), |parts| iso_date_time(moment, parts)),
        other => other.to_string(),
    }
}

/// A time of day or a duration has no date, and a date at midnight no time.
fn iso_date_time(moment: &ExcelDateTime, parts: (u16, u8, u8, u8, u8, u8, u16)) -> String {
    let (year, month, day, hour, minute, second, millisecond) = parts;
    let days = moment.as_f64();
    if moment.is_duration() || days < 1.0 {
        let seconds = (days.abs() * 86_400.0).round() as u64;
        let sign = if days < 0.0 { "-" } else { "" };
        return format!("{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    }
    let date = format!("{year:04}-{month:02}-{day:02}");
    match (hour, minute, second, millisecond) {
        (0, 0, 0, 0) => date,
        (.., 0) => format!("{date}T{hour:02}:{minute:02}:{second:02}"),
        _ => format!("{date}T{hour:02}:{minute:02}:{second:02}.{millisecond:03}"),
    }
}
