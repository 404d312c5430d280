//! `metrics.jsonl` and `metrics.previous.jsonl`: starting them, taking them up, and sparing what the user wrote in them.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;

use hasten::internal::set_aside;
use serde_json::Value;

use super::model_files::holds_weights;
use super::record::{Record, checksum, is_plain_file};

pub(super) const METRICS: &str = "metrics.jsonl";
pub(super) const PREVIOUS_METRICS: &str = "metrics.previous.jsonl";

/// Frees the name for a run that starts at step 1. A device or a pipe stays, and is written to.
pub(super) fn rotate(folder: &Path, record: &mut Record) -> io::Result<()> {
    let current = folder.join(METRICS);
    let previous = folder.join(PREVIOUS_METRICS);
    if !current.is_file() {
        return Ok(());
    }
    // Those of a model that is to be replaced are kept for as long as it is.
    if previous.exists() && holds_weights(folder)? && is_own(folder, PREVIOUS_METRICS, record) {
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
pub(super) fn take_up(folder: &Path, record: &mut Record) -> io::Result<()> {
    let path = folder.join(METRICS);
    if path.is_file()
        && !is_own(folder, METRICS, record)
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
pub(super) fn seal(folder: &Path, record: &mut Record) -> io::Result<()> {
    let path = folder.join(METRICS);
    if is_plain_file(&path) && !record.files.contains_key(METRICS) {
        record.files.insert(METRICS.to_owned(), vec![checksum(&path)?]);
    }
    Ok(())
}

/// For when the model that they describe has been replaced.
pub(super) fn remove_previous(folder: &Path, record: &mut Record) -> io::Result<()> {
    if is_own(folder, PREVIOUS_METRICS, record) {
        discard(folder, PREVIOUS_METRICS, record)?;
    }
    Ok(())
}

/// Whether a run has logged in the folder, even one that has saved nothing yet.
pub(super) fn are_in(folder: &Path) -> bool {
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

fn discard(folder: &Path, name: &str, record: &mut Record) -> io::Result<()> {
    if is_own(folder, name, record) {
        fs_err::remove_file(folder.join(name))?;
    } else {
        set_aside(&folder.join(name))?;
    }
    record.files.remove(name);
    Ok(())
}

/// A run that was killed has recorded no checksum, so its file is known only by its lines.
fn is_own(folder: &Path, name: &str, record: &Record) -> bool {
    let path = folder.join(name);
    if !is_plain_file(&path) || (record.files.contains_key(name) && !record.is_unchanged(folder, name)) {
        return false;
    }
    let Ok(lines) = lines(&path) else { return false };
    let mut lines = lines.peekable();
    while let Some(line) = lines.next() {
        let Ok(line) = line else { return false };
        let is_cut = || {
            line.starts_with(br#"{"step":"#)
                && serde_json::from_slice::<Value>(&line).is_err_and(|error| error.is_eof())
        };
        if step_of(&line).is_none() && !(lines.peek().is_none() && is_cut()) {
            return false;
        }
    }
    true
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
