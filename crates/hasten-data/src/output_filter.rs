//! Leaving a job's own output out of the files that a folder or a glob gives.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::Error;
use crate::error::listed;
use crate::source::Notices;

type IsOutput = dyn Fn(&Path, &Path) -> bool + Send + Sync;

/// Says whether a file is output, and no data.
#[derive(Clone)]
pub struct OutputFilter(Arc<IsOutput>);

impl OutputFilter {
    /// `is_output` is given the folder where the search began, and a file below it.
    pub fn new(is_output: impl Fn(&Path, &Path) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(is_output))
    }

    /// The other files. `path` is the folder or the glob as the user named it.
    pub(crate) fn skip(
        &self,
        path: &Path,
        root: &Path,
        files: Vec<PathBuf>,
        notices: &Notices,
    ) -> Result<Vec<PathBuf>, Error> {
        let (output, data): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| self.0(root, file));
        let names = listed(output.iter().map(|file| file.strip_prefix(root).unwrap_or(file).display()));
        if data.is_empty() {
            let problem = format!("holds only a model's or a run's output: {names}. Name a data file.");
            return Err(Error::refusal(path, problem));
        }
        if !output.is_empty() {
            notices.add(path, format!("also holds a model's or a run's output, which is skipped: {names}."));
        }
        Ok(data)
    }
}

impl fmt::Debug for OutputFilter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("OutputFilter")
    }
}
