//! Parquet, row by row, with lists, structs and maps as JSON.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use serde_json::Value;

use crate::error::bad_data;
use crate::row::{DEEPEST_NESTING, LONGEST_RECORD, Position, Reader, Record, reader, too_deep, too_long};

/// Small, since a value may be a whole document.
const VALUES_AT_ONCE: usize = 64;

pub(crate) fn read(file: File) -> io::Result<Reader> {
    let file = guarded(|| SerializedFileReader::new(file))?;
    let columns = file.metadata().file_metadata().schema_descr().columns();
    match columns.iter().map(|column| column.path().parts().len()).max() {
        None => return Ok(Box::new(std::iter::empty())),
        Some(depth) if depth > DEEPEST_NESTING => return Err(bad_data(too_deep())),
        Some(_) => {}
    }
    let mut rows = guarded(|| Ok(RowIter::from_file_into(Box::new(file)).with_batch_size(VALUES_AT_ONCE)))?;
    let mut count = 0;
    Ok(reader(move || {
        count += 1;
        guarded(|| {
            Ok(rows.next().transpose()?.map(|row| {
                let mut size = 0;
                let record = to_record(&row, &mut size);
                (Position::Record(count), if size > LONGEST_RECORD { Err(too_long()) } else { Ok(record) })
            }))
        })
    }))
}

fn to_record(row: &Row, size: &mut usize) -> Record {
    row.get_column_iter().map(|(name, field)| (name.clone(), to_value(field, size))).collect()
}

fn to_value(field: &Field, size: &mut usize) -> Value {
    let value = match field {
        Field::Group(row) => Value::Object(to_record(row, size)),
        Field::ListInternal(list) => list.elements().iter().map(|element| to_value(element, size)).collect(),
        // Some writers store text without marking it as text.
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| field.to_json_value(), Value::from),
        _ => field.to_json_value(),
    };
    *size += value.as_str().map_or(1, str::len);
    value
}

/// The library panics on some damaged files and on types that it lacks. That becomes an error, and prints nothing.
fn guarded<T>(work: impl FnOnce() -> Result<T, ParquetError>) -> io::Result<T> {
    thread_local!(static GUARDED: Cell<bool> = const { Cell::new(false) });
    static QUIET_HOOK: Once = Once::new();
    QUIET_HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |details| {
            if !GUARDED.get() {
                usual(details);
            }
        }));
    });
    GUARDED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    GUARDED.set(false);
    let cause = match outcome {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(ParquetError::External(error))) => match error.downcast::<io::Error>() {
            Ok(error) if error.raw_os_error().is_some() => return Err(*error),
            Ok(error) => error.to_string(),
            Err(error) => error.to_string(),
        },
        Ok(Err(error)) => error.to_string(),
        Err(payload) => payload.downcast::<String>().map_or_else(|_| "bad structure".to_owned(), |text| *text),
    };
    Err(bad_data(format!(
        "is a damaged or unsupported Parquet file ({cause:.200}). Get a new copy, or save it as JSON Lines."
    )))
}
