//! Leaving a job's own output out of the files that a folder or a glob gives.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::files::names_below;
use crate::notice::{NoticeKind, Notices};
use crate::{Error, ErrorKind};

type IsOutput = dyn Fn(&Path, &Path) -> bool + Send + Sync;

/// Says whether a file is output, and no data.
#[derive(Clone)]
pub struct OutputFilter(Arc<IsOutput>);

impl OutputFilter {
    /// `is_output` is given the folder where the search began, and a file below it.
    pub fn new(is_output: impl Fn(&Path, &Path) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(is_output))
    }

    /// The files that are not output. `path` is the folder or the glob as the user named it.
    pub(crate) fn skip(
        &self,
        path: &Path,
        root: &Path,
        files: Vec<PathBuf>,
        notices: &Notices,
    ) -> Result<Vec<PathBuf>, Error> {
        let (output, data): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| self.0(root, file));
        let files = names_below(root, &output);
        if data.is_empty() {
            return Err(ErrorKind::OnlyOutput { files }.at(path));
        }
        if !files.is_empty() {
            notices.add(path, NoticeKind::SkippedOutput { files });
        }
        Ok(data)
    }
}

impl fmt::Debug for OutputFilter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("OutputFilter")
    }
}
