//! Parquet, row by row, with lists, structs and maps as JSON.

use std::fs::File;
use std::io;

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use serde_json::Value;

use crate::error::{ErrorKind, Result, RowError};
use crate::panics;
use crate::row::{DEEPEST_NESTING, LONGEST_RECORD, Position, Reader, Record, reader};

/// A small batch, since a value may be a whole document.
const VALUES_AT_ONCE: usize = 64;

pub(crate) fn read(file: File) -> Result<Reader> {
    let file = guarded(|| SerializedFileReader::new(file))?;
    let columns = file.metadata().file_metadata().schema_descr().columns();
    match columns.iter().map(|column| column.path().parts().len()).max() {
        None => return Ok(Box::new(std::iter::empty())),
        Some(depth) if depth > DEEPEST_NESTING => {
            return Err(ErrorKind::BadRow { position: Position::Record(1), error: RowError::TooDeep });
        }
        Some(_) => {}
    }
    let mut rows = guarded(|| Ok(RowIter::from_file_into(Box::new(file)).with_batch_size(VALUES_AT_ONCE)))?;
    let mut count = 0;
    Ok(reader(move || {
        let Some(row) = guarded(|| rows.next().transpose())? else { return Ok(None) };
        count += 1;
        let mut size = 0;
        let record = to_record(&row, &mut size)?;
        let record = if size > LONGEST_RECORD { Err(RowError::TooLong) } else { Ok(record) };
        Ok(Some((Position::Record(count), record)))
    }))
}

fn to_record(row: &Row, size: &mut usize) -> Result<Record> {
    row.get_column_iter().map(|(name, field)| Ok((name.clone(), to_value(field, size)?))).collect()
}

fn to_value(field: &Field, size: &mut usize) -> Result<Value> {
    let value = match field {
        Field::Group(row) => Value::Object(to_record(row, size)?),
        Field::ListInternal(list) => list.elements().iter().map(|item| to_value(item, size)).collect::<Result<_>>()?,
        // Some writers store text without marking it as text.
        Field::Bytes(bytes) if let Ok(text) = bytes.as_utf8() => text.into(),
        _ => guarded(|| Ok(field.to_json_value()))?,
    };
    *size += value.as_str().map_or(1, str::len);
    Ok(value)
}

/// Calls the library, and tells a damaged file from a failing disk.
fn guarded<T>(call: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let reason = match panics::catch(call) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(ParquetError::External(error))) => match error.downcast::<io::Error>() {
            Ok(error) if error.raw_os_error().is_some() => return Err(ErrorKind::Io(*error)),
            Ok(error) => error.to_string(),
            Err(error) => error.to_string(),
        },
        Ok(Err(error)) => error.to_string(),
        Err(message) => message,
    };
    Err(ErrorKind::DamagedParquet { reason })
}
