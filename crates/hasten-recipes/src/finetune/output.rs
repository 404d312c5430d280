//! The output folder: checked before training, and changed only when there is something whole to put in it.

use std::fs::TryLockError;
use std::io::Write;
use std::path::{Path, PathBuf};

use hasten::torch::note;
use hasten::{Error, Result, refuse};
use hasten_models::{Model, is_model_file};
use serde_json::Value;

const METRICS: &str = "metrics.jsonl";
const PREVIOUS_METRICS: &str = "metrics.previous.jsonl";
const STAGING: &str = ".saving";

/// A folder that this run has to itself.
pub(super) struct Output {
    folder: PathBuf,
    /// Holds the lock.
    handle: fs_err::File,
}

/// Empty once a write has failed.
pub(super) struct Metrics(Option<fs_err::File>);

impl Output {
    /// Changes nothing.
    pub(super) fn check(folder: &Path, overwrite: bool) -> Result<()> {
        let name = folder.display();
        if let Some(file) = folder.ancestors().find(|path| path.exists()).filter(|path| !path.is_dir()) {
            refuse!("cannot write to {name}: {} is a file. Choose another --output.", file.display());
        }
        let files = model_files(folder).map_err(|error| unwritable(folder, &error))?;
        if !files.is_empty() && !overwrite {
            refuse!(
                "{name} already holds a model's files: {}. Choose another --output, or pass --overwrite to replace them.",
                files.join(", ")
            );
        }
        Ok(())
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
        // The folder itself may have been moved or removed during a long run.
        fs_err::create_dir_all(&staging)?;
        Ok(staging)
    }

    /// Sets earlier metrics aside. Those of a model that is to be replaced are kept for as long as it is.
    pub(super) fn start_metrics(&self) -> Result<Metrics> {
        let (current, previous) = (self.folder.join(METRICS), self.folder.join(PREVIOUS_METRICS));
        if current.is_file() && !(previous.exists() && holds_weights(&model_files(&self.folder)?)) {
            fs_err::rename(&current, previous)?;
        }
        Ok(Metrics(Some(fs_err::File::create(current).map_err(|error| unwritable(&self.folder, &error))?)))
    }

    /// If the folder fails, the model goes wherever it can and the error says where, so that the training is not lost.
    pub(super) fn save(&self, model: &Model) -> Result<()> {
        let Err(cause) = self.replace_model(model) else { return Ok(()) };
        let _ = fs_err::remove_dir_all(self.folder.join(STAGING));
        let rescue = |place: PathBuf| {
            let folder = tempfile::Builder::new().prefix("hasten-rescued-").tempdir_in(place).ok()?;
            model.save(folder.path()).ok().map(|()| folder.keep())
        };
        let outcome = match [PathBuf::from("."), std::env::temp_dir()].into_iter().find_map(rescue) {
            Some(folder) => format!("The trained model is in {} instead.", folder.display()),
            None => "The working folder and the temporary folder failed too, so the model is lost.".to_owned(),
        };
        Err(Error::Other(format!("cannot save to {}: {cause}\n{outcome}", self.folder.display()).into()))
    }

    /// Writes the whole model aside first, so that a failure to write leaves any earlier model as it was.
    fn replace_model(&self, model: &Model) -> Result<()> {
        let staging = self.fresh_staging()?;
        model.save(&staging)?;
        let (old, new) = (model_files(&self.folder)?, model_files(&staging)?);
        new.iter().try_for_each(|file| fs_err::File::open(staging.join(file))?.sync_all())?;
        new.iter().try_for_each(|file| fs_err::rename(staging.join(file), self.folder.join(file)))?;

        // An old adapter's config, or an old index of shards, would be loaded in place of the new model. Without
        // weights there was no model, and a `config.json` is the user's own.
        if holds_weights(&old) {
            let stale = old.iter().filter(|file| !new.contains(file)).map(String::as_str).chain([PREVIOUS_METRICS]);
            let mut stale = stale.map(|file| self.folder.join(file)).filter(|path| path.symlink_metadata().is_ok());
            stale.try_for_each(fs_err::remove_file)?;
        }
        fs_err::remove_dir(staging)?;
        Ok(fs_err::File::open(&self.folder)?.sync_all()?)
    }
}

impl Metrics {
    /// One write for each line, so that a reader never sees half of one. A log that fails is no reason to lose a run.
    pub(super) fn append(&mut self, line: &Value) {
        if let Some(Err(error)) = self.0.as_mut().map(|file| file.write_all(format!("{line}\n").as_bytes())) {
            note(format_args!("Warning: {error}. Training goes on without metrics; make room for the model."));
            self.0 = None;
        }
    }
}

fn holds_weights(model_files: &[String]) -> bool {
    model_files.iter().any(|file| file.contains(".safetensors") || file.contains(".bin"))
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
