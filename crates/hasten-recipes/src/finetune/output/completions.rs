//! The completions that a run keeps as samples. They show the user's prompts, so they lie where no upload looks.

use std::io;
use std::path::PathBuf;

use hasten_report::JsonLines;

use super::Output;

/// `huggingface_hub` leaves `.cache/huggingface` out of every upload, and the folder's own `.gitignore` does so for git.
const FOLDER: &str = ".cache/huggingface/hasten";
const FILE: &str = "completions.jsonl";

impl Output {
    pub(in crate::finetune) fn completions_path(&self) -> PathBuf {
        self.folder.join(FOLDER).join(FILE)
    }

    /// Keeps the lines up to `step`.
    pub(in crate::finetune) fn open_completions(&self, step: usize) -> io::Result<JsonLines> {
        let folder = self.folder.join(FOLDER);
        fs_err::create_dir_all(&folder)?;
        fs_err::write(folder.join(".gitignore"), "*\n")?;
        JsonLines::open(&self.completions_path(), step)
    }
}
