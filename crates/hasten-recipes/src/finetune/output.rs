//! The output folder: checked before training, and changed only when there is something whole to put in it.

use std::fs::TryLockError;
use std::io::Write;
use std::path::{Path, PathBuf};

use hasten::{Error, Result, refuse};
use hasten_models::{Model, is_model_file};
use serde::Serialize;

const METRICS: &str = "metrics.jsonl";
const PREVIOUS_METRICS: &str = "metrics.previous.jsonl";
const STAGING: &str = ".saving";

/// A folder that this run has to itself.
pub(super) struct Output {
    folder: PathBuf,
    /// Holds the lock.
    handle: fs_err::File,
}

pub(super) struct Metrics(fs_err::File);

impl Output {
    /// Changes nothing.
    pub(super) fn check(folder: &Path, overwrite: bool) -> Result<()> {
        let name = folder.display();
        if let Some(file) = folder.ancestors().find(|path| path.exists()).filter(|path| !path.is_dir()) {
            refuse!("cannot write to {name}: {} is a file. Choose another --output.", file.display());
        }
        match model_files(folder).map_err(|error| unwritable(folder, &error))?.first() {
            Some(file) if !overwrite => {
                refuse!(
                    "{name} already holds a model ({file}). Choose another --output, or pass --overwrite to replace it."
                )
            }
            _ => Ok(()),
        }
    }

    /// Makes the folder, locks it, and proves that it takes files and has room for `bytes`.
    pub(super) fn claim(folder: &Path, overwrite: bool, bytes: u64) -> Result<Self> {
        let unwritable = |error: std::io::Error| unwritable(folder, &error);
        fs_err::create_dir_all(folder).map_err(unwritable)?;
        let handle = fs_err::File::open(folder).map_err(unwritable)?;
        // Some network file systems cannot lock a folder, which is no reason to refuse them.
        if let Err(TryLockError::WouldBlock) = handle.file().try_lock() {
            refuse!("another run is writing to {}. Wait for it, or choose another --output.", folder.display());
        }
        Self::check(folder, overwrite)?;
        let output = Self { folder: folder.to_owned(), handle };
        output.fresh_staging().and_then(fs_err::remove_dir).map_err(unwritable)?;

        let disk = rustix::fs::fstatvfs(output.handle.file()).map_err(|error| unwritable(error.into()))?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        // A file system that does not count its space reports no blocks at all.
        if disk.f_blocks > 0 && free < bytes {
            let (bytes, free) = (bytes as f64 / 1e6, free as f64 / 1e6);
            refuse!(
                "the model will need {bytes:.1} MB in {}, and {free:.1} MB are free. Make room, or choose another --output.",
                folder.display()
            );
        }
        Ok(output)
    }

    fn fresh_staging(&self) -> std::io::Result<PathBuf> {
        let staging = self.folder.join(STAGING);
        if staging.exists() {
            fs_err::remove_dir_all(&staging)?;
        }
        fs_err::create_dir(&staging)?;
        Ok(staging)
    }

    /// The metrics of a model that is to be replaced are kept for as long as it is.
    pub(super) fn start_metrics(&self) -> Result<Metrics> {
        let (current, previous) = (self.folder.join(METRICS), self.folder.join(PREVIOUS_METRICS));
        if current.is_file() && !previous.exists() && !model_files(&self.folder)?.is_empty() {
            fs_err::rename(&current, previous)?;
        }
        Ok(Metrics(fs_err::File::create(current).map_err(|error| unwritable(&self.folder, &error))?))
    }

    /// Writes the whole model aside first, so that a failure leaves any earlier model as it was.
    pub(super) fn save(&self, model: &Model) -> Result<()> {
        let staging = self.fresh_staging()?;
        if let Err(error) = model.save(&staging) {
            let _ = fs_err::remove_dir_all(staging);
            return Err(error);
        }
        let new = model_files(&staging)?;
        new.iter().try_for_each(|file| fs_err::File::open(staging.join(file))?.sync_all())?;
        new.iter().try_for_each(|file| fs_err::rename(staging.join(file), self.folder.join(file)))?;

        // An old adapter's config, or an old index of shards, would be loaded in place of the new model.
        let stale = model_files(&self.folder)?.into_iter().filter(|file| !new.contains(file));
        let stale = stale.chain([PREVIOUS_METRICS.to_owned()]).map(|file| self.folder.join(file));
        stale.filter(|path| path.symlink_metadata().is_ok()).try_for_each(fs_err::remove_file)?;
        fs_err::remove_dir(staging)?;
        Ok(self.handle.sync_all()?)
    }
}

impl Metrics {
    /// One write for each line, so that a reader never sees half of one.
    pub(super) fn append(&mut self, line: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(line).map_err(std::io::Error::from)? + "\n";
        Ok(self.0.write_all(text.as_bytes())?)
    }
}

fn unwritable(folder: &Path, error: &std::io::Error) -> Error {
    Error::Refused(format!("cannot write to {}: {error}. Choose another --output.", folder.display()))
}

fn model_files(folder: &Path) -> std::io::Result<Vec<String>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let names = fs_err::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<std::io::Result<Vec<_>>>()?;
    names.retain(|name| is_model_file(name));
    names.sort();
    Ok(names)
}
