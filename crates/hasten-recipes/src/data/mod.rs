//! From a user's file to examples. Every row is checked before training starts.

mod columns;
mod encode;
mod json_lines;

use std::path::Path;

use hasten::{Result, refuse};
use hasten_models::{Example, Pretrained};
use rayon::prelude::*;
use serde::Serialize;

pub(crate) use self::columns::Columns;
use self::encode::{Encoded, Encoder};
use self::json_lines::{JsonLines, Row};

const ROWS_PER_CHUNK: usize = 1024;
const PROBLEMS_SHOWN: usize = 5;

/// How rows become examples.
pub(crate) struct Reading<'a> {
    pub(crate) source: Option<&'a str>,
    pub(crate) target: Option<&'a str>,
    pub(crate) prefix: &'a str,
    pub(crate) max_length: usize,
}

/// Counts over one pass of the file.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Counts {
    pub(crate) records: usize,
    pub(crate) tokens: usize,
    pub(crate) trained_tokens: usize,
    pub(crate) truncated: usize,
    pub(crate) skipped: usize,
    pub(crate) unknown_tokens: usize,
}

pub(crate) struct Data {
    pub(crate) examples: Vec<Example>,
    pub(crate) counts: Counts,
    pub(crate) columns: Columns,
    pub(crate) uses_chat_template: bool,
    pub(crate) first_skipped_line: Option<usize>,
}

/// A file that is open and has a first record.
pub(crate) struct DataFile {
    name: String,
    first: Row,
    rest: JsonLines<std::io::BufReader<fs_err::File>>,
}

impl DataFile {
    /// Quick, so that a wrong path or format is found before any download.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        if path.is_dir() {
            refuse!("the data {name} is a folder. Pass a JSON Lines file.");
        }
        let file = fs_err::File::open(path).or_else(|error| refuse!("{error}. Check the path after --data."))?;
        let mut rest = JsonLines::new(std::io::BufReader::new(file));
        let Some(first) = rest.next().transpose()? else {
            refuse!("{name} holds no records. Each line must be a JSON object.");
        };
        if let Err(problem) = &first.record {
            refuse!("{}", locate(&name, first.line, problem));
        }
        Ok(Self { name, first, rest })
    }

    pub(crate) fn read(self, model: &Pretrained, reading: &Reading) -> Result<Data> {
        let Self { name, first, rest } = self;
        let columns = (first.record.as_ref().map_err(Clone::clone))
            .and_then(|record| Columns::choose(record, reading, model.is_encoder_decoder()))
            .or_else(|problem| refuse!("{}", locate(&name, first.line, &problem)))?;
        let encoder = Encoder::new(model, &columns, reading)?;
        let uses_chat_template = encoder.uses_chat_template();
        let mut data = Data {
            examples: Vec::new(),
            counts: Counts::default(),
            columns: columns.clone(),
            uses_chat_template,
            first_skipped_line: None,
        };

        let mut rows = std::iter::once(Ok(first)).chain(rest);
        let mut problems = Vec::new();
        while problems.len() <= PROBLEMS_SHOWN {
            let chunk = rows.by_ref().take(ROWS_PER_CHUNK).collect::<std::io::Result<Vec<Row>>>()?;
            if chunk.is_empty() {
                break;
            }
            let encode = |Row { line, record }| (line, record.and_then(|record| encoder.encode(&record)));
            for (line, outcome) in chunk.into_par_iter().map(encode).collect::<Vec<_>>() {
                match outcome {
                    Ok(row) => data.add(line, row),
                    Err(problem) => problems.push(locate(&name, line, &problem)),
                }
            }
        }

        if !problems.is_empty() {
            let more = if problems.len() > PROBLEMS_SHOWN { "\nMore rows are bad. " } else { "\n" };
            problems.truncate(PROBLEMS_SHOWN);
            refuse!("{}{more}Fix or remove such rows; nothing was trained.", problems.join("\n"));
        }
        if data.examples.is_empty() {
            refuse!(
                "no row of {name} has anything to train on: each is blank, or its source fills the {} tokens that \
                 --max-length allows.",
                reading.max_length
            );
        }
        Ok(data)
    }
}

fn locate(file: &str, line: usize, problem: &str) -> String {
    format!("{file}:{line}: line {line} {problem}")
}

impl Data {
    fn add(&mut self, line: usize, encoded: Encoded) {
        self.counts.records += 1;
        self.counts.truncated += usize::from(encoded.was_truncated);
        let Some(example) = encoded.example else {
            self.counts.skipped += 1;
            self.first_skipped_line.get_or_insert(line);
            return;
        };
        self.counts.tokens += example.tokens();
        self.counts.trained_tokens += example.target.len();
        self.counts.unknown_tokens += encoded.unknown_tokens;
        self.examples.push(example);
    }
}
