//! The output folder: checked before training, and changed only when there is something whole to put in it.

use std::fs::TryLockError;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use hasten::internal::format_bytes;
use hasten::torch::note;
use hasten::{Checkpoints, Error, Group, Result, refuse};
use hasten_models::{Model, is_model_file};
use hasten_report::{JsonLines, Summary, TensorBoard};
use serde_json::Value;

pub(crate) const CHECKPOINTS: &str = "checkpoints";
const PREVIOUS_CHECKPOINTS: &str = "checkpoints/previous";
/// The workers of a launcher that was killed may still be saving.
const WAIT_FOR_LOCK: Duration = Duration::from_secs(10);
const METRICS: &str = "metrics.jsonl";
const PREVIOUS_METRICS: &str = "metrics.previous.jsonl";
const TENSORBOARD: &str = "tensorboard";
const REPORT: &str = "report.html";
const CARD: &str = "README.md";
const STAGING: &str = ".saving";

/// A folder that this run has to itself. Only rank 0 changes it.
pub(crate) struct Output {
    folder: PathBuf,
    group: Group,
    /// Rank 0's, which holds the lock.
    handle: Option<fs_err::File>,
}

/// What may become of an earlier run in the folder.
#[derive(Clone, Copy)]
pub(crate) struct Leave {
    pub(crate) to_overwrite: bool,
    pub(crate) to_resume: bool,
}

impl Output {
    /// Changes nothing.
    pub(crate) fn check(folder: &Path, leave: Leave) -> Result<()> {
        let name = folder.display();
        if let Some(file) = folder.ancestors().find(|path| path.exists()).filter(|path| !path.is_dir()) {
            refuse!("cannot write to {name}: {} is a file. Choose another --output.", file.display());
        }
        let files = model_files(folder).map_err(|error| unwritable(folder, &error))?;
        match Checkpoints::new(folder.join(CHECKPOINTS)).steps()?.last() {
            _ if leave.to_overwrite => Ok(()),
            Some(_) if leave.to_resume => Ok(()),
            Some(step) => refuse!(
                "{name} already holds a run's checkpoints, up to step {step}. Pass --resume to go on from there, or \
                 --overwrite to start again, or choose another --output."
            ),
            None if folder.join(PREVIOUS_CHECKPOINTS).exists() => refuse!(
                "{name}/{PREVIOUS_CHECKPOINTS} holds the checkpoints of a run that --overwrite set aside. Move them up one \
                 folder to resume that run, or pass --overwrite to give them up."
            ),
            None if files.is_empty() => Ok(()),
            None => refuse!(
                "{name} already holds a model's files: {}. Choose another --output, or pass --overwrite to replace them.",
                files.join(", ")
            ),
        }
    }

    /// A resume may replace a model, but not with one that has trained less.
    pub(super) fn check_is_no_step_back(folder: &Path, steps: usize) -> Result<()> {
        let lines = fs_err::File::open(folder.join(METRICS)).into_iter().flat_map(|file| BufReader::new(file).lines());
        let numbers =
            lines.map_while(Result::ok).filter_map(|line| serde_json::from_str::<Value>(&line).ok()?["step"].as_u64());
        match numbers.max().filter(|last| *last > steps as u64) {
            Some(last) if holds_weights(&model_files(folder)?) => refuse!(
                "the run in {} has reached step {last}, and this one ends after {steps} steps. Give it more steps, or pass \
                 --overwrite to go back.",
                folder.display()
            ),
            _ => Ok(()),
        }
    }

    /// Makes the folder, locks it, and proves that it takes files and has room for `bytes`.
    pub(crate) fn claim(folder: &Path, leave: Leave, bytes: u64, group: &Group) -> Result<Self> {
        let mut output = Self { folder: folder.to_owned(), group: group.clone(), handle: None };
        let lock = group.is_main().then(|| output.lock(leave, bytes)).transpose();
        output.handle = group.agree("claiming the output folder", lock)?;
        Ok(output)
    }

    fn lock(&self, leave: Leave, bytes: u64) -> Result<fs_err::File> {
        let folder = &self.folder;
        let unwritable = |error: std::io::Error| unwritable(folder, &error);
        fs_err::create_dir_all(folder).map_err(unwritable)?;
        let (handle, started) = (fs_err::File::open(folder).map_err(unwritable)?, Instant::now());
        // Some network file systems cannot lock a folder, which is no reason to refuse them.
        while let Err(TryLockError::WouldBlock) = handle.file().try_lock() {
            if !leave.to_resume || started.elapsed() > WAIT_FOR_LOCK {
                refuse!("another run is writing to {}. Wait for it, or choose another --output.", folder.display());
            }
            std::thread::sleep(WAIT_FOR_LOCK / 200);
        }
        Self::check(folder, leave)?;
        self.fresh_staging().and_then(fs_err::remove_dir).map_err(unwritable)?;
        if let Some(free) = free_space(&handle).filter(|free| *free < bytes) {
            let (bytes, free) = (bytes as f64 / 1e6, free as f64 / 1e6);
            refuse!(
                "the model will need {bytes:.1} MB in {}, and {free:.1} MB are free. Make room, or choose another --output.",
                folder.display()
            );
        }
        Ok(handle)
    }

    /// The run's checkpoints, each of about `bytes`, unless a process sees another folder under this name.
    pub(super) fn checkpoints(&self, keep: usize, bytes: u64) -> Result<Option<Checkpoints>> {
        let checkpoints = Checkpoints::new(self.folder.join(CHECKPOINTS)).keep(keep);
        // A new one is whole before an old one goes.
        let needed = bytes
            .saturating_mul((keep as u64).saturating_add(1).saturating_sub(checkpoints.steps()?.len() as u64).max(1));
        if let Some(free) = self.handle.as_ref().and_then(free_space).filter(|free| *free < needed) {
            note(format_args!(
                "Warning: checkpoints may need {} in {}, and {} are free. Make room, or lower --keep-checkpoints.",
                format_bytes(needed),
                self.folder.display(),
                format_bytes(free)
            ));
        }
        Ok((self.group.size() == 1 || self.is_shared()?).then_some(checkpoints))
    }

    fn is_shared(&self) -> Result<bool> {
        const NAME: &str = "looking for the output folder";
        let make = || Ok(tempfile::Builder::new().prefix(".shared-").tempfile_in(&self.folder)?);
        let token = self.group.agree(NAME, self.group.is_main().then(make).transpose())?;
        let name = token.as_ref().and_then(|token| token.path().file_name()?.to_str()).unwrap_or_default();
        let name = self.group.broadcast_value(&name.to_owned(), 0)?;
        Ok(!self.group.exchange(NAME, &self.folder.join(name).exists())?.contains(&false))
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

    /// Takes up the metrics after `step`. At step 0, an earlier run's metrics and checkpoints are set aside instead.
    pub(super) fn start(&self, step: usize) -> Result<JsonLines> {
        let (current, previous) = (self.folder.join(METRICS), self.folder.join(PREVIOUS_METRICS));
        // Those of a model that is to be replaced are kept for as long as it is.
        if step == 0 && current.is_file() && !(previous.exists() && holds_weights(&model_files(&self.folder)?)) {
            fs_err::rename(&current, previous)?;
        }
        let (checkpoints, aside) = (self.folder.join(CHECKPOINTS), self.folder.join(PREVIOUS_CHECKPOINTS));
        let earlier = if step == 0 { Checkpoints::new(&checkpoints).steps()? } else { Vec::new() };
        if !earlier.is_empty() {
            self.forget_previous_checkpoints();
            // They stay inside, because the folder may be a link to another disk, and may hold files of the user's.
            fs_err::create_dir_all(&aside)?;
            let mut names = earlier.iter().map(|step| format!("step-{step}"));
            names.try_for_each(|name| fs_err::rename(checkpoints.join(&name), aside.join(name)))?;
        }
        JsonLines::open(&current, step).map_err(|error| unwritable(&self.folder, &error))
    }

    pub(super) fn tensorboard(&self, step: usize) -> std::io::Result<TensorBoard> {
        TensorBoard::open(&self.folder.join(TENSORBOARD), step)
    }

    /// Writes the report and the model card. The model is safe by then, so a failure is only a warning.
    pub(super) fn describe(&self, summary: &Summary) {
        let metrics = self.folder.join(METRICS);
        let lines = metrics.is_file().then(|| fs_err::File::open(metrics).ok()).flatten();
        let report = lines.map_or_else(|| summary.html(std::io::empty()), |file| summary.html(BufReader::new(file)));
        let card = self.folder.join(CARD);
        let is_users = card.exists()
            && !fs_err::read_to_string(&card).is_ok_and(|text| text.lines().any(|line| line == "- hasten"));
        if is_users {
            note(format_args!("Notice: no model card is written, because {} is not one of hasten's", card.display()));
        }
        let outcomes = [
            fs_err::write(self.folder.join(REPORT), report),
            if is_users { Ok(()) } else { fs_err::write(card, summary.model_card()) },
        ];
        outcomes.into_iter().filter_map(Result::err).for_each(|error| note(format_args!("Warning: {error}")));
    }

    /// For when this run has something of its own to show.
    pub(super) fn forget_previous_checkpoints(&self) {
        if self.group.is_main() {
            let _ = fs_err::remove_dir_all(self.folder.join(PREVIOUS_CHECKPOINTS));
        }
    }

    /// If the folder fails, the model goes wherever it can and the error says where, so that the training is not lost.
    pub(super) fn save(&self, model: &Model) -> Result<()> {
        let cause = match self.replace_model(|staging| model.save(staging)) {
            Ok(()) => {
                self.forget_previous_checkpoints();
                return Ok(());
            }
            Err(error @ Error::Collective(_)) => return Err(error),
            Err(cause) => cause,
        };
        let rescue = |place: PathBuf| {
            let make = || Ok(tempfile::Builder::new().prefix("hasten-rescued-").tempdir_in(place)?);
            let folder = self.on_main(make).ok()?;
            model.save(folder.as_ref().map_or(Path::new(""), |folder| folder.path())).ok()?;
            Some(folder.map(tempfile::TempDir::keep).unwrap_or_default())
        };
        let outcome = match [PathBuf::from("."), std::env::temp_dir()].into_iter().find_map(rescue) {
            Some(folder) => format!("The trained model is in {} instead.", folder.display()),
            None => "The working folder and the temporary folder failed too, so the model is lost.".to_owned(),
        };
        let outcome = self.group.broadcast_value(&outcome, 0)?;
        Err(Error::Other(format!("cannot save to {}: {cause}\n{outcome}", self.folder.display()).into()))
    }

    fn on_main<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        self.group.agree("saving the model", self.group.is_main().then(work).transpose())
    }

    /// Writes the whole model aside first, so that a failure to write leaves any earlier model as it was.
    pub(crate) fn replace_model(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let staging = self.folder.join(STAGING);
        let outcome = (self.on_main(|| Ok(self.fresh_staging()?)))
            .and_then(|_| write(&staging))
            .and_then(|()| self.on_main(|| self.move_in(&staging)));
        if outcome.is_err() && self.group.is_main() {
            let _ = fs_err::remove_dir_all(staging);
        }
        outcome.map(drop)
    }

    fn move_in(&self, staging: &Path) -> Result<()> {
        let (old, new) = (model_files(&self.folder)?, model_files(staging)?);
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

/// A file system that does not count its space reports no blocks at all.
fn free_space(folder: &fs_err::File) -> Option<u64> {
    let disk = rustix::fs::fstatvfs(folder.file()).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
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
