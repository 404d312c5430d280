//! The stream of records over all the files that a path names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::notice::Notices;
use crate::row::Reader;
use crate::source::Source;
use crate::{Delimiter, Encoding, Error, ErrorKind, Notice, OutputFilter, Place, Row, files, format, splits};

/// What the user said about the data.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// The split to read from data that holds several: a group of files, a list in a JSON object, or a sheet.
    pub split: Option<String>,
    /// The encoding of text files that have no byte-order mark.
    pub encoding: Encoding,
    /// What separates a table's cells. By default the table's first rows tell.
    pub delimiter: Option<Delimiter>,
    /// Whether a table has a header. By default it has one, unless `columns` are numbers.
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
                splits::choose_files(&root, files, options.split.as_deref(), &notices).map_err(|kind| kind.at(path))?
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

    /// The notices since the last call. Reading can add more.
    pub fn take_notices(&mut self) -> Vec<Notice> {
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
            let reader = format::open(&source).map_err(|kind| kind.at(&source.path))?;
            self.current = Some((source.path, reader));
        }
        Ok(())
    }

    fn next_row(&mut self) -> Result<Option<Row>, Error> {
        while let Some((file, reader)) = &mut self.current {
            if let Some(entry) = reader.next() {
                let (position, record) = entry.map_err(|kind| kind.at(file))?;
                self.any_row = true;
                return Ok(Some(Row { place: Place { file: file.clone(), position }, record }));
            }
            self.open_next_file()?;
            if self.current.is_none() && !self.any_row {
                return Err(ErrorKind::NoRecords.at(&self.path));
            }
        }
        Ok(None)
    }
}

impl Iterator for Records {
    type Item = Result<Row, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let row = self.next_row();
        if row.is_err() {
            self.current = None;
        }
        row.transpose()
    }
}
