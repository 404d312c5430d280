//! The stream of records over all the files that a path names.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::row::Reader;
use crate::source::{Notices, Source};
use crate::{Error, OutputFilter, Place, Row, files, format, splits};

/// What the user said about the data.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// The split to read from data that holds several.
    pub split: Option<String>,
    /// Whether a table has a header. It is guessed otherwise.
    pub header: Option<bool>,
    /// The columns that the user asked for. They help to find a table's header, and select nothing.
    pub columns: Vec<String>,
    /// Tells a job's own output among the files that a folder or a glob gives. Such files are skipped.
    pub is_output: Option<OutputFilter>,
}

/// The records of a file, a folder, a glob or a pipe. An `Err` ends the stream.
pub struct Records {
    path: PathBuf,
    options: ReadOptions,
    split_by_files: bool,
    waiting: std::vec::IntoIter<PathBuf>,
    current: Option<(Arc<Path>, Reader)>,
    any_row: bool,
    notices: Notices,
}

impl Records {
    /// Finds the files and tells the format of the first.
    pub fn open(path: &Path, options: &ReadOptions) -> Result<Self, Error> {
        let notices = Notices::default();
        let found = files::find(path, &notices)?;
        let (files, split_by_files) = match found {
            files::Found::One(file) => (vec![file], false),
            files::Found::Below(root, mut files) => {
                if let Some(filter) = &options.is_output {
                    files = filter.skip(path, &root, files, &notices)?;
                }
                splits::choose_files(&root, files, options.split.as_deref(), &notices)
                    .map_err(|problem| Error::refusal(path, problem))?
            }
        };
        let mut records = Self {
            path: path.to_owned(),
            options: options.clone(),
            split_by_files,
            waiting: files.into_iter(),
            current: None,
            any_row: false,
            notices,
        };
        records.open_next_file()?;
        Ok(records)
    }

    /// The guesses made since the last call, each a sentence that names its file. Reading can add more.
    pub fn take_notices(&mut self) -> Vec<String> {
        self.notices.take()
    }

    fn open_next_file(&mut self) -> Result<(), Error> {
        self.current = None;
        if let Some(path) = self.waiting.next() {
            let source = Source {
                path: path.into(),
                options: self.options.clone(),
                split_by_files: self.split_by_files,
                notices: self.notices.clone(),
            };
            let reader = format::open(&source).map_err(|error: io::Error| Error::io(&source.path, &error))?;
            self.current = Some((source.path, reader));
        }
        Ok(())
    }

    fn next_row(&mut self) -> Result<Option<Row>, Error> {
        while let Some((file, reader)) = &mut self.current {
            if let Some(entry) = reader.next() {
                let (position, record) = entry.map_err(|error| Error::io(file, &error))?;
                self.any_row = true;
                return Ok(Some(Row { place: Place { file: file.clone(), position }, record }));
            }
            self.open_next_file()?;
            if self.current.is_none() && !self.any_row {
                return Err(Error::refusal(&self.path, "holds no records. Check that it is the right file."));
            }
        }
        Ok(None)
    }
}

impl Iterator for Records {
    type Item = Result<Row, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_row().inspect_err(|_| self.current = None).transpose()
    }
}
