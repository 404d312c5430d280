//! `metrics.jsonl` and `metrics.previous.jsonl`: starting and continuing them, and sparing what the user wrote in them.

use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::Path;

use hasten::internal::set_aside;
use hasten_report::{JsonLines, TensorBoard};
use serde_json::Value;

use super::lock::is_same_file;
use super::model_files::holds_weights;
use super::record::{OutputRecord, checksum, is_plain_file};
use super::{Output, TENSORBOARD, unwritable};

pub(super) const METRICS: &str = "metrics.jsonl";
pub(super) const PREVIOUS_METRICS: &str = "metrics.previous.jsonl";

impl Output {
    /// Continues the metrics after `step`.
    pub(in crate::finetune) fn open_metrics(&mut self, step: usize) -> hasten::Result<JsonLines> {
        self.try_open_metrics(step).map_err(|error| unwritable(&self.folder, &error))
    }

    fn try_open_metrics(&mut self, step: usize) -> io::Result<JsonLines> {
        OutputRecord::update(&self.folder, |record| unseal(&self.folder, record))?;
        let path = self.folder.join(METRICS);
        let lines = JsonLines::open(&path, step)?;
        self.metrics = if path.is_file() { Some(fs_err::File::open(&path)?) } else { None };
        Ok(lines)
    }

    /// Writes the metrics again if their file is no longer in the folder, and says whether it has.
    pub(in crate::finetune) fn restore_metrics(&mut self) -> io::Result<bool> {
        let path = self.folder.join(METRICS);
        let Some(mut lost) = self.metrics.take_if(|file| !is_same_file(file, &path)) else { return Ok(false) };
        set_aside(&path)?;
        lost.rewind()?;
        io::copy(&mut lost, &mut fs_err::File::create_new(path)?)?;
        Ok(true)
    }

    /// The metrics, for a tracker to follow. A device or a pipe cannot be read back.
    pub(in crate::finetune) fn read_metrics(&self) -> io::Result<std::fs::File> {
        let path = self.folder.join(METRICS);
        if !path.is_file() {
            return Err(io::Error::other(format!("{} is not a plain file", path.display())));
        }
        Ok(fs_err::File::open(path)?.into())
    }

    pub(in crate::finetune) fn open_tensorboard(&self, step: usize) -> io::Result<TensorBoard> {
        TensorBoard::open(&self.folder.join(TENSORBOARD), step)
    }
}

/// Frees the name for a run that starts at step 1. A device or a pipe stays, and is written to.
pub(super) fn rotate(folder: &Path, record: &mut OutputRecord) -> io::Result<()> {
    let current = folder.join(METRICS);
    let previous = folder.join(PREVIOUS_METRICS);
    if !current.is_file() {
        return Ok(());
    }
    // The metrics of a model that is to be replaced are kept for as long as the model is.
    if previous.exists() && holds_weights(folder)? && is_written_by_hasten(folder, PREVIOUS_METRICS, record) {
        return discard(folder, METRICS, record);
    }
    discard(folder, PREVIOUS_METRICS, record)?;
    fs_err::rename(current, previous)?;
    if let Some(checksums) = record.files.remove(METRICS) {
        record.files.insert(PREVIOUS_METRICS.to_owned(), checksums);
    }
    Ok(())
}

/// Makes the file safe to cut back and append to. If the user has edited it, theirs is set aside and its steps are copied.
fn unseal(folder: &Path, record: &mut OutputRecord) -> io::Result<()> {
    let path = folder.join(METRICS);
    if path.is_file()
        && !is_written_by_hasten(folder, METRICS, record)
        && let Some(edited) = set_aside(&path)?
    {
        let mut file = io::BufWriter::new(fs_err::File::create_new(&path)?);
        for line in lines(&edited)? {
            let line = line?;
            if step_of(&line).is_some() {
                file.write_all(&line)?;
                file.write_all(b"\n")?;
            }
        }
        file.flush()?;
    }
    record.files.remove(METRICS);
    Ok(())
}

/// Records the file when a run stops writing to it, so that any later edit shows.
pub(super) fn seal(folder: &Path, record: &mut OutputRecord) -> io::Result<()> {
    let path = folder.join(METRICS);
    if is_plain_file(&path) && !record.files.contains_key(METRICS) {
        record.files.insert(METRICS.to_owned(), vec![checksum(&path)?]);
    }
    Ok(())
}

/// Removes the previous metrics, once the model that they describe has been replaced.
pub(super) fn remove_previous(folder: &Path, record: &mut OutputRecord) -> io::Result<()> {
    if is_written_by_hasten(folder, PREVIOUS_METRICS, record) {
        discard(folder, PREVIOUS_METRICS, record)?;
    }
    Ok(())
}

/// Whether a run has logged in the folder, even one that has saved nothing yet.
pub(super) fn has_metrics(folder: &Path) -> bool {
    let path = folder.join(METRICS);
    let first_line = || lines(&path).ok()?.next()?.ok();
    path.is_file() && first_line().is_some_and(|line| step_of(&line).is_some())
}

pub(super) fn last_step(folder: &Path) -> Option<u64> {
    let path = folder.join(METRICS);
    if !path.is_file() {
        return None;
    }
    lines(&path).ok()?.map_while(Result::ok).filter_map(|line| step_of(&line)).max()
}

fn discard(folder: &Path, name: &str, record: &mut OutputRecord) -> io::Result<()> {
    if is_written_by_hasten(folder, name, record) {
        fs_err::remove_file(folder.join(name))?;
    } else {
        set_aside(&folder.join(name))?;
    }
    record.files.remove(name);
    Ok(())
}

/// A run that was killed has recorded no checksum, so its file is known only by its lines.
fn is_written_by_hasten(folder: &Path, name: &str, record: &OutputRecord) -> bool {
    let path = folder.join(name);
    if !is_plain_file(&path) || (record.files.contains_key(name) && !record.is_unchanged(folder, name)) {
        return false;
    }
    let Ok(lines) = lines(&path) else { return false };
    let mut lines = lines.peekable();
    while let Some(line) = lines.next() {
        let Ok(line) = line else { return false };
        let is_last = lines.peek().is_none();
        if step_of(&line).is_none() && !(is_last && is_cut_short(&line)) {
            return false;
        }
    }
    true
}

/// Whether this is the beginning of a line that hasten logs, as a kill leaves it.
fn is_cut_short(line: &[u8]) -> bool {
    line.starts_with(br#"{"step":"#) && serde_json::from_slice::<Value>(line).is_err_and(|error| error.is_eof())
}

fn lines(path: &Path) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>>> {
    Ok(BufReader::new(fs_err::File::open(path)?).split(b'\n'))
}

/// `None` unless it is a line that hasten logs, for a step or for a scoring.
fn step_of(line: &[u8]) -> Option<u64> {
    let entry: Value = serde_json::from_slice(line).ok()?;
    entry.get("trained_tokens").or(entry.get("eval_examples"))?;
    entry["step"].as_u64()
}
