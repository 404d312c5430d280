//! One file to read, with the user's options and a way to give notices.

use std::path::Path;
use std::sync::Arc;

use crate::ReadOptions;
use crate::error::{ErrorKind, Result};
use crate::notice::{NoticeKind, Notices};

#[derive(Clone)]
pub(crate) struct Source {
    pub(crate) path: Arc<Path>,
    pub(crate) options: ReadOptions,
    /// The split chose this file, so the file need not hold splits itself.
    pub(crate) split_by_files: bool,
    pub(crate) notices: Notices,
}

impl Source {
    pub(crate) fn notice(&self, kind: NoticeKind) {
        self.notices.add(&self.path, kind);
    }

    /// Whether the user's options speak of a table.
    pub(crate) fn is_table_asked_for(&self) -> bool {
        let ReadOptions { header, delimiter, columns, .. } = &self.options;
        header.is_some() || delimiter.is_some() || columns.iter().any(|column| column != "text")
    }

    /// Fails if a split was asked of this file, which turned out to hold none.
    pub(crate) fn refuse_split(&self) -> Result<()> {
        match &self.options.split {
            Some(split) if !self.split_by_files => Err(ErrorKind::NoSplits { wanted: split.clone() }),
            _ => Ok(()),
        }
    }
}

pub(crate) fn is_markdown(path: &Path) -> bool {
    matches!(&*extension(path), "md" | "markdown")
}

/// The file's extension in lower case, looking through `.gz`.
pub(crate) fn extension(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    name.rsplit_once('.').map_or("", |(_, extension)| extension).to_owned()
}
