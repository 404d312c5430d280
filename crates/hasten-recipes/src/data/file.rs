//! Going through a file's records on all cores, and refusing it for its bad ones.

use std::collections::BTreeMap;

use hasten::{Error, Result, refuse};
use hasten_data::{Place, ReadOptions, Record, Row};
use rayon::prelude::*;
use serde_json::Value;

use super::advice::FileFlag;
use super::class_names::ClassNames;
use super::encode::Encoded;
use super::rows::{Overlap, Rows};
use super::source::Source;
use super::token_cache::TokenCache;

const ROWS_PER_CHUNK: usize = 1024;
const BYTES_PER_CHUNK: usize = 8 << 20;
const PROBLEMS_SHOWN: usize = 5;

/// A file that is open and has a first record.
pub(crate) struct DataFile {
    pub(super) name: String,
    place: Place,
    pub(crate) first: Record,
    /// The rows that have been read and not yet given out, starting with the first.
    chunk: Vec<Row>,
    rest: Rows,
    /// If it is set, records are given out with these names for their class numbers.
    pub(super) named_classes: Option<ClassNames>,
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
    /// Reads only the first record, so that a wrong path or format is found before any download.
    /// The split is the source's, and not that of the options.
    pub(crate) fn open(source: &Source, flag: FileFlag, options: &ReadOptions) -> Result<Self> {
        let name = source.name();
        let mut options = options.clone();
        if !source.columns.is_empty() {
            options.columns = source.columns.names().cloned().collect();
        }
        let mut rest = Rows::open(source, flag, &options)?;
        let Some(Row { place, record }) = rest.next()? else {
            match &source.split {
                Some(split) => refuse!("`{split}` of {name} holds no records. Choose a larger part."),
                None => refuse!("{name} holds no records"),
            }
        };
        let first = record.or_else(|problem| refuse!("{place} {problem}"))?;
        let chunk = vec![Row { place: place.clone(), record: Ok(first.clone()) }];
        Ok(Self { name, place, first, chunk, rest, named_classes: None })
    }

    /// For each column of class numbers, the names that its dataset gives them.
    pub(super) fn class_names(&self) -> &BTreeMap<String, Vec<String>> {
        &self.rest.class_names
    }

    pub(super) fn overlap_with(&self, other: &Self) -> Overlap {
        self.rest.overlap_with(&other.rest)
    }

    /// The first records, up to a thousand or so. A pipe cannot be read twice, so no more are at hand.
    pub(super) fn opening(&mut self) -> Result<impl Iterator<Item = &Record>> {
        self.fill_chunk()?;
        Ok(self.chunk.iter().filter_map(|row| row.record.as_ref().ok()))
    }

    /// Gives whether the chunk is full.
    fn fill_chunk(&mut self) -> Result<bool> {
        let bytes_of = |row: &Row| row.record.iter().flat_map(Record::values).map(text_bytes).sum::<usize>();
        let mut bytes: usize = self.chunk.iter().map(bytes_of).sum();
        while self.chunk.len() < ROWS_PER_CHUNK
            && bytes < BYTES_PER_CHUNK
            && let Some(row) = self.rest.next()?
        {
            bytes += bytes_of(&row);
            self.chunk.push(row);
        }
        Ok(self.chunk.len() >= ROWS_PER_CHUNK || bytes >= BYTES_PER_CHUNK)
    }

    /// Refuses the file for a problem of its first record.
    pub(super) fn fault(&self, problem: &str) -> Error {
        match &self.rest.assumed_header {
            Some(header) => Error::refused(format!("{} {problem}\n{header}", self.place)),
            None => Error::refused(format!("{} {problem}", self.place)),
        }
    }

    /// Gives `take` what `encode` makes of each row, in order. The file is refused if either fails on any row.
    pub(super) fn for_each(
        mut self,
        mut cache: Option<&mut TokenCache>,
        encode: impl Fn(&Place, &Record) -> Result<Encoded, String> + Sync,
        mut take: impl FnMut(&Place, Encoded) -> Result<Result<(), String>>,
    ) -> Result<()> {
        let mut problems = Vec::new();
        while problems.len() <= PROBLEMS_SHOWN {
            let is_full = self.fill_chunk()?;
            let mut rows = std::mem::take(&mut self.chunk);
            if rows.is_empty() {
                break;
            }
            if let Some(names) = &self.named_classes {
                for record in rows.iter_mut().filter_map(|row| row.record.as_mut().ok()) {
                    names.apply(record);
                }
            }
            let encode_row = |Row { place, record }: &Row| match record {
                Ok(record) => encode(place, record),
                Err(error) => Err(error.to_string()),
            };
            let outcomes = match &mut cache {
                // Less than a chunk takes no time, so a small file leaves nothing behind.
                Some(cache) if is_full => cache.encode(&rows, encode_row),
                _ => rows.par_iter().map(encode_row).collect(),
            };
            for (Row { place, .. }, outcome) in rows.into_iter().zip(outcomes) {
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
