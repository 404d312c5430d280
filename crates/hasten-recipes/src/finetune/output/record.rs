//! `.hasten-record.json`: what hasten wrote in an output folder. Any other file there, or one that differs, is the user's.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::time::SystemTime;

use hasten::torch::note;
use hasten_report::scores::ClassScores;
use serde::{Deserialize, Serialize};

use crate::finetune::report::ScoreChange;

pub(super) const RECORD: &str = ".hasten-record.json";

/// The record may be published with the model, so it holds no path and no row.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct OutputRecord {
    /// Each file's checksum. While a file is being replaced it has two, so that a kill leaves either version known.
    pub(super) files: BTreeMap<String, Vec<String>>,
    /// The run that made the folder's model, until another begins.
    pub(super) run: Option<SavedRun>,
}

/// A run that has trained to its end.
#[derive(Clone, Deserialize, Serialize)]
pub(in crate::finetune) struct SavedRun {
    pub(in crate::finetune) stage: Stage,
    /// As [`hasten::Run::description`] gives them.
    pub(in crate::finetune) settings: BTreeMap<String, String>,
    /// When the run began, because a chat template may write the date.
    pub(in crate::finetune) started: SystemTime,
    /// The step of its newest checkpoint.
    pub(in crate::finetune) checkpoint: Option<usize>,
    /// The last finite loss.
    pub(in crate::finetune) loss: Option<f64>,
    /// The step whose weights were saved, if it was chosen for its score.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::finetune) best_step: Option<usize>,
    /// The last step, if the run stopped early.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::finetune) stopped_at: Option<usize>,
    pub(in crate::finetune) skipped_steps: usize,
    pub(in crate::finetune) seconds: f64,
    /// The digest of the held-out data that `scores` are of.
    pub(in crate::finetune) held_out: Option<String>,
    pub(in crate::finetune) scores: Vec<ScoreChange>,
    /// A classifier's scores for each class, after training.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::finetune) classes: Option<ClassScores>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::finetune) enum Stage {
    /// The model's files are being moved in.
    Saving,
    /// The last scoring, the card and the report are left.
    Saved,
    Finished,
}

impl OutputRecord {
    /// An empty record if there is none, as in a folder of an earlier hasten.
    pub(super) fn read(folder: &Path) -> io::Result<Self> {
        let path = folder.join(RECORD);
        if !path.is_file() {
            return Ok(Self::default());
        }
        Ok(serde_json::from_slice(&fs_err::read(&path)?).unwrap_or_else(|error| {
            note(format_args!("Warning: {} is damaged ({error}), so it is taken as empty", path.display()));
            Self::default()
        }))
    }

    pub(super) fn write(&self, folder: &Path) -> io::Result<()> {
        let path = folder.join(RECORD);
        if self.files.is_empty() && self.run.is_none() && !path.exists() {
            return Ok(());
        }
        write_atomically(&path, &serde_json::to_vec_pretty(self)?)
    }

    /// Reads the folder's record, changes it, and writes it back.
    pub(super) fn update(folder: &Path, change: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        let mut record = Self::read(folder)?;
        change(&mut record)?;
        record.write(folder)
    }

    /// Whether hasten wrote a file of this name with this checksum.
    pub(super) fn lists(&self, name: &str, checksum: &str) -> bool {
        self.files.get(name).is_some_and(|checksums| checksums.iter().any(|listed| listed == checksum))
    }

    /// Whether the file is as hasten wrote it. hasten writes no links.
    pub(super) fn is_unchanged(&self, folder: &Path, name: &str) -> bool {
        let path = folder.join(name);
        self.files.contains_key(name)
            && is_plain_file(&path)
            && checksum(&path).is_ok_and(|checksum| self.lists(name, &checksum))
    }

    /// Writes a small file in place of any of that name, and records it.
    pub(super) fn write_file(&mut self, folder: &Path, name: &str, content: &[u8]) -> io::Result<()> {
        let checksum = checksum_of(content)?;
        self.files.entry(name.to_owned()).or_default().push(checksum.clone());
        self.write(folder)?;
        write_atomically(&folder.join(name), content)?;
        self.files.insert(name.to_owned(), vec![checksum]);
        self.write(folder)
    }
}

pub(super) fn is_plain_file(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_file())
}

/// The length and the CRC-32, which is enough to notice edits and quick on a large model.
pub(super) fn checksum(path: &Path) -> io::Result<String> {
    checksum_of(BufReader::with_capacity(1 << 20, fs_err::File::open(path)?))
}

fn checksum_of(mut content: impl BufRead) -> io::Result<String> {
    let mut hasher = crc32fast::Hasher::new();
    let mut length = 0;
    loop {
        let chunk = content.fill_buf()?;
        let size = chunk.len();
        if size == 0 {
            return Ok(format!("{length}-{:08x}", hasher.finalize()));
        }
        hasher.update(chunk);
        length += size;
        content.consume(size);
    }
}

/// Renaming never writes through a link. What a kill leaves of the temporary file goes at the next write.
fn write_atomically(path: &Path, content: &[u8]) -> io::Result<()> {
    let temporary = path.with_file_name(".hasten-writing");
    if temporary.symlink_metadata().is_ok() {
        fs_err::remove_file(&temporary)?;
    }
    let mut file = fs_err::File::create_new(&temporary)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs_err::rename(temporary, path)
}
