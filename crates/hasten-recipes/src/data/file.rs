//! Going through a file's records on all cores, and refusing it for its bad ones.

use std::path::Path;

use hasten::{Error, Result, refuse};
use hasten_data::{Place, ReadOptions, Record, Records, Row};
use rayon::prelude::*;
use serde_json::Value;

use super::encode::Encoded;
use crate::finetune::announce::say;

const ROWS_PER_CHUNK: usize = 1024;
const BYTES_PER_CHUNK: usize = 8 << 20;
const PROBLEMS_SHOWN: usize = 5;

/// A file that is open and has a first record.
pub(crate) struct DataFile {
    pub(super) name: String,
    place: Place,
    pub(super) first: Record,
    /// The rows that have been read and not yet given out. At first it holds the first.
    chunk: Vec<Row>,
    rest: Records,
}

fn data_error(error: hasten_data::Error) -> Error {
    if error.is_refusal() { Error::refused(error.to_string()) } else { Error::Other(error.into()) }
}

fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.values().map(text_bytes).sum(),
        _ => 1,
    }
}

impl DataFile {
    /// Quick, so that a wrong path or format is found before any download. `flag` is what named it.
    pub(crate) fn open(path: &Path, flag: &str, options: &ReadOptions) -> Result<Self> {
        let name = path.display().to_string();
        let mut rest = Records::open(path, options).map_err(|error| match data_error(error) {
            Error::Refused(cause) if flag == "--eval-data" => {
                Error::refused(format!("{flag}: {}", cause.cause.replace("--split", "--eval-split")))
            }
            Error::Refused(cause) if !path.exists() => Error::refused(format!("{flag}: {cause}")),
            other => other,
        })?;
        let Some(Row { place, record }) = rest.next().transpose().map_err(data_error)? else {
            refuse!("{name} holds no records")
        };
        let first = record.or_else(|problem| refuse!("{place} {problem}"))?;
        let chunk = vec![Row { place: place.clone(), record: Ok(first.clone()) }];
        Ok(Self { name, place, first, chunk, rest })
    }

    /// The first records, up to a thousand or so. A pipe cannot be read twice, so no more are at hand.
    pub(super) fn opening(&mut self) -> Result<impl Iterator<Item = &Record>> {
        self.fill_chunk()?;
        Ok(self.chunk.iter().filter_map(|row| row.record.as_ref().ok()))
    }

    fn fill_chunk(&mut self) -> Result<()> {
        let bytes_of = |row: &Row| row.record.iter().flat_map(Record::values).map(text_bytes).sum::<usize>();
        let mut bytes: usize = self.chunk.iter().map(bytes_of).sum();
        while self.chunk.len() < ROWS_PER_CHUNK
            && bytes < BYTES_PER_CHUNK
            && let Some(row) = self.rest.next().transpose().map_err(data_error)?
        {
            bytes += bytes_of(&row);
            self.chunk.push(row);
        }
        for notice in self.rest.take_notices() {
            say(format_args!("Notice: {notice}"));
        }
        Ok(())
    }

    /// Refuses the file for a problem of its first record.
    pub(super) fn fault(&self, problem: &str) -> Error {
        Error::refused(format!("{} {problem}", self.place))
    }

    /// Gives `take` what `encode` makes of each row, in order. It refuses the file if either fails on any.
    pub(super) fn for_each(
        mut self,
        encode: impl Fn(&Place, &Record) -> Result<Encoded, String> + Sync,
        mut take: impl FnMut(&Place, Encoded) -> Result<Result<(), String>>,
    ) -> Result<()> {
        let mut problems = Vec::new();
        while problems.len() <= PROBLEMS_SHOWN {
            self.fill_chunk()?;
            if self.chunk.is_empty() {
                break;
            }
            let encode = |Row { place, record }| {
                let outcome = record.and_then(|record| encode(&place, &record));
                (place, outcome)
            };
            for (place, outcome) in self.chunk.par_drain(..).map(encode).collect::<Vec<_>>() {
                let outcome = match outcome {
                    Ok(encoded) => take(&place, encoded)?,
                    Err(problem) => Err(problem),
                };
                if let Err(problem) = outcome {
                    problems.push(format!("{place} {problem}"));
                }
            }
        }
        if !problems.is_empty() {
            let more = if problems.len() > PROBLEMS_SHOWN { "\nMore rows are bad. " } else { "\n" };
            problems.truncate(PROBLEMS_SHOWN);
            refuse!("{}{more}Fix or remove such rows.", problems.join("\n"));
        }
        Ok(())
    }
}
