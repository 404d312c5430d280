//! The completions that a run keeps as samples. They show the user's prompts, so they lie beside the output folder, which
//! can then be published whole.

use std::io;
use std::path::{Path, PathBuf};

use hasten_report::JsonLines;

use super::Output;

/// After the output folder's name.
const EXTENSION: &str = "completions";
const FILE: &str = "completions.jsonl";

impl Output {
    /// Keeps the lines up to `step`, and also gives the file's path.
    pub(in crate::finetune) fn open_completions(&self, step: usize) -> io::Result<(JsonLines, PathBuf)> {
        let folder = fs_err::canonicalize(&self.named)?.with_added_extension(EXTENSION);
        fs_err::create_dir_all(&folder)?;
        // The output folder may be in a repository.
        fs_err::write(folder.join(".gitignore"), "*\n")?;
        let path = folder.join(FILE);
        Ok((JsonLines::open(&path, step)?, path))
    }
}

pub(super) fn is_completions_file(file: &Path) -> bool {
    file.ends_with(FILE) && file.parent().and_then(Path::extension).is_some_and(|extension| extension == EXTENSION)
}
