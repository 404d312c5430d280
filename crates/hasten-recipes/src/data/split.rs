//! One split of a source, whose rows can be read from the start any number of times.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use hasten::{Error, Result};
use hasten_data::{ErrorKind, Notice, ReadOptions, Records, Row};
use hasten_hub::Dataset;
use hasten_models::hub_error;

use super::advice::{FileFlag, explain_error};

/// The name that `datasets` gives to data that has no splits.
pub(super) const TRAIN: &str = "train";

#[derive(Clone)]
pub(super) struct Split {
    pub(super) origin: Origin,
    pub(super) options: ReadOptions,
    pub(super) flag: FileFlag,
}

#[derive(Clone)]
pub(super) enum Origin {
    Path(PathBuf),
    /// Files of a dataset. Each is downloaded when it is reached, unless the cache has it.
    Hub(Rc<Dataset>, VecDeque<String>),
}

/// The rows of a split, from its start.
pub(super) struct SplitRows {
    /// What has not been opened yet.
    rest: Split,
    current: Option<Records>,
    notices: Vec<Notice>,
}

impl Split {
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        let has_same_files = match (&self.origin, &other.origin) {
            (Origin::Path(path), Origin::Path(other)) => {
                path == other || path.canonicalize().is_ok_and(|path| other.canonicalize().is_ok_and(|it| it == path))
            }
            (Origin::Hub(dataset, files), Origin::Hub(other, other_files)) => {
                dataset.id() == other.id() && dataset.commit() == other.commit() && files == other_files
            }
            _ => false,
        };
        has_same_files && self.options.split == other.options.split
    }

    /// Downloads all of it, after one check that the disk has room.
    pub(super) fn download(&self) -> Result<()> {
        if let Origin::Hub(dataset, files) = &self.origin {
            dataset.download(&Vec::from(files.clone())).map_err(hub_error)?;
        }
        Ok(())
    }

    pub(super) fn rows(&self) -> Result<SplitRows> {
        let current = match &self.origin {
            Origin::Path(path) => Some(self.open(path)?),
            Origin::Hub(..) => None,
        };
        Ok(SplitRows { rest: self.clone(), current, notices: Vec::new() })
    }

    pub(super) fn count(&self) -> Result<usize> {
        let mut rows = self.rows()?;
        let mut count = 0;
        while rows.next()?.is_some() {
            count += 1;
        }
        Ok(count)
    }

    fn open(&self, path: &Path) -> Result<Records> {
        Records::open(path, &self.options).map_err(|error| self.explain(error))
    }

    fn explain(&self, error: hasten_data::Error) -> Error {
        explain_error(error, self.flag)
    }
}

impl SplitRows {
    pub(super) fn next(&mut self) -> Result<Option<Row>> {
        let is_on_hub = matches!(self.rest.origin, Origin::Hub(..));
        loop {
            if let Some(records) = &mut self.current {
                let row = records.next();
                self.notices.extend(records.take_notices());
                match row {
                    Some(Ok(row)) => return Ok(Some(row)),
                    // One of a dataset's shards may be empty.
                    Some(Err(error)) if is_on_hub && matches!(error.kind, ErrorKind::NoRecords) => {}
                    Some(Err(error)) => return Err(self.rest.explain(error)),
                    None => {}
                }
            }
            let Origin::Hub(dataset, files) = &mut self.rest.origin else { return Ok(None) };
            let Some(file) = files.pop_front() else { return Ok(None) };
            let path = dataset.download(&[file]).map_err(hub_error)?.pop().unwrap_or_default();
            self.current = Some(self.rest.open(&path)?);
        }
    }

    pub(super) fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }
}
