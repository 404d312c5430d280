//! The output folder: checked before training, and changed only when there is something whole to put in it.

mod metrics;
mod model_files;
mod not_data;
mod pages;
mod record;

use std::ffi::OsString;
use std::fs::TryLockError;
use std::io::Seek;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use hasten::internal::{format_bytes, set_aside};
use hasten::torch::note;
use hasten::{Checkpoints, Error, Group, Result, refuse};
use hasten_models::Model;
use hasten_report::{JsonLines, Summary, TensorBoard};
use tempfile::TempDir;

use self::metrics::METRICS;
use self::model_files::{holds_weights, model_files};
pub(super) use self::not_data::check_is_not_output;
pub(crate) use self::not_data::output_filter;
use self::record::Record;
pub(super) use self::record::{SavedRun, Stage};

pub(crate) const CHECKPOINTS: &str = "checkpoints";
const PREVIOUS_CHECKPOINTS: &str = "checkpoints/previous";
/// The workers of a launcher that was killed may still be saving.
const WAIT_FOR_LOCK: Duration = Duration::from_secs(10);
const TENSORBOARD: &str = "tensorboard";
const STAGING: &str = ".saving";

/// A folder that this run has to itself. Only rank 0 changes it.
pub(crate) struct Output {
    /// The one that the user named.
    named: PathBuf,
    /// The same, unless that was lost during the run.
    folder: PathBuf,
    group: Group,
    /// Rank 0's, which holds the lock.
    handle: Option<fs_err::File>,
    /// Rank 0's. It can still be read when the file has been removed.
    metrics: Option<fs_err::File>,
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
        let checkpoints = folder.join(CHECKPOINTS);
        if let Some(file) = checkpoints.ancestors().find(|path| path.exists()).filter(|path| !path.is_dir()) {
            refuse!("cannot write to {name}: {} is a file. Choose another --output.", file.display());
        }
        let files = model_files(folder).map_err(|error| unwritable(folder, &error))?;
        match Checkpoints::new(&checkpoints).steps()?.last() {
            _ if leave.to_overwrite => Ok(()),
            Some(_) if leave.to_resume => Ok(()),
            Some(step) => refuse!(
                "{name} already holds a run's checkpoints, up to step {step}. Pass --resume to go on from there, or \
                 --overwrite to start again, or choose another --output."
            ),
            None if !Checkpoints::new(folder.join(PREVIOUS_CHECKPOINTS)).steps()?.is_empty() => refuse!(
                "{name}/{PREVIOUS_CHECKPOINTS} holds the checkpoints of a run that --overwrite set aside. Move them up one \
                 folder to resume that run, or pass --overwrite to give them up."
            ),
            None if files.is_empty() => Ok(()),
            None if leave.to_resume && Record::read(folder)?.run.is_some() => Ok(()),
            None if leave.to_resume => refuse!(
                "{name} already holds a model's files, and no checkpoint or record of the run that made them. Choose \
                 another --output, or pass --overwrite to train again."
            ),
            None => refuse!(
                "{name} already holds a model's files: {}. Choose another --output, or pass --overwrite to replace them.",
                files.join(", ")
            ),
        }
    }

    /// When the run began that trained the folder's model to its end.
    pub(super) fn start_of_saved_run(folder: &Path) -> Option<SystemTime> {
        Some(Record::read(folder).ok()?.run?.started)
    }

    /// A resume may replace a model, but not with one that has trained less.
    pub(super) fn check_is_no_step_back(folder: &Path, steps: usize) -> Result<()> {
        match metrics::last_step(folder) {
            Some(last) if last > steps as u64 && holds_weights(folder)? => refuse!(
                "the run in {} has reached step {last}, and this one ends after {steps} steps. Give it more steps, or pass \
                 --overwrite to go back.",
                folder.display()
            ),
            _ => Ok(()),
        }
    }

    /// Makes the folder, locks it, and proves that it takes files and has room for `bytes`.
    pub(crate) fn claim(folder: &Path, leave: Leave, bytes: u64, group: &Group) -> Result<Self> {
        let mut output = Self {
            named: folder.to_owned(),
            folder: folder.to_owned(),
            group: group.clone(),
            handle: None,
            metrics: None,
        };
        let lock = group.is_main().then(|| output.lock(leave, bytes)).transpose();
        output.handle = group.agree("claiming the output folder", lock)?;
        Ok(output)
    }

    /// Where the run saves now.
    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether that is not the folder that the user named.
    pub(super) fn is_aside(&self) -> bool {
        self.folder != self.named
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
        Ok(!self.group.all_gather_object(NAME, &self.folder.join(name).exists())?.contains(&false))
    }

    fn fresh_staging(&self) -> std::io::Result<PathBuf> {
        let staging = self.folder.join(STAGING);
        if staging.exists() {
            fs_err::remove_dir_all(&staging)?;
        }
        fs_err::create_dir(&staging)?;
        Ok(staging)
    }

    /// Takes a new folder if this one has been removed or moved, and says whether it has. Every process calls it before
    /// a save, because the name may be another job's by now.
    pub(super) fn replace_if_lost(&mut self) -> Result<bool> {
        let new = if self.group.is_main() && !self.is_held() { self.take_new_folder().map(Some) } else { Ok(None) };
        let new: Option<OsString> = self.group.agree("looking for the output folder", new)?;
        let Some(folder) = self.group.broadcast_value(&new, 0)? else { return Ok(false) };
        self.folder = folder.into();
        Ok(true)
    }

    fn is_held(&self) -> bool {
        self.handle.as_ref().is_some_and(|handle| is_same_file(handle, &self.folder))
    }

    fn take_new_folder(&mut self) -> Result<OsString> {
        let name = self.folder.display();
        if let Some(handle) = lock_if_empty(&self.folder) {
            note(format_args!(
                "Warning: {name} was removed or moved during the run, with any checkpoints. It is made again."
            ));
            self.handle = Some(handle);
            return Ok(self.folder.clone().into());
        }
        let beside = self.folder.parent().unwrap_or(Path::new("."));
        let folder = rescue_folder(beside).or_else(|_| rescue_folder(&std::env::temp_dir()))?.keep();
        note(format_args!(
            "Warning: {name} is no longer the folder that this run began in, so the run saves to {} instead",
            folder.display()
        ));
        self.handle = lock_if_empty(&folder);
        Ok(folder.into())
    }

    /// The run that made the folder's model, if the model is still there.
    pub(super) fn saved_run(&self) -> Result<Option<SavedRun>> {
        let read = || Ok(if holds_weights(&self.folder)? { Record::read(&self.folder)?.run } else { None });
        let run = self.on_main("reading the output folder's record", read)?;
        self.group.broadcast_value(&run.flatten(), 0)
    }

    /// The name of a file of that model which is no longer as the run saved it.
    pub(super) fn damaged_file(&self) -> Result<Option<String>> {
        let find = || Ok(model_files::first_damaged(&self.folder, &Record::read(&self.folder)?));
        let name = self.on_main("checking the saved model", find)?;
        self.group.broadcast_value(&name.flatten(), 0)
    }

    /// For when training begins after `step`. At step 0, an earlier run's metrics and checkpoints are set aside.
    pub(super) fn begin_training(&self, step: usize) -> Result<()> {
        let begin = || {
            let mut record = Record::read(&self.folder)?;
            record.run = None;
            if step == 0 {
                metrics::rotate(&self.folder, &mut record)?;
                self.set_checkpoints_aside()?;
            }
            Ok(record.write(&self.folder)?)
        };
        self.on_main("preparing the output folder", begin).map(drop)
    }

    /// They stay inside, because the folder may be a link to another disk.
    fn set_checkpoints_aside(&self) -> Result<()> {
        let checkpoints = Checkpoints::new(self.folder.join(CHECKPOINTS));
        if checkpoints.steps()?.is_empty() {
            return Ok(());
        }
        self.forget_previous_checkpoints();
        let previous = self.folder.join(PREVIOUS_CHECKPOINTS);
        if previous.is_symlink() || previous.is_file() {
            set_aside(&previous)?;
        }
        checkpoints.move_to(&previous)
    }

    /// For when this run has something of its own to show.
    pub(super) fn forget_previous_checkpoints(&self) {
        let previous = self.folder.join(PREVIOUS_CHECKPOINTS);
        if !self.group.is_main() || previous.is_symlink() {
            return;
        }
        if let Err(error) = Checkpoints::new(&previous).remove_all() {
            note(format_args!("Warning: an old checkpoint is left: {error}"));
        }
        // It fails if the user has files there.
        let _ = fs_err::remove_dir(previous);
    }

    /// Takes up the metrics after `step`.
    pub(super) fn open_metrics(&mut self, step: usize) -> Result<JsonLines> {
        let path = self.folder.join(METRICS);
        let mut open = || {
            let mut record = Record::read(&self.folder)?;
            metrics::take_up(&self.folder, &mut record)?;
            record.write(&self.folder)?;
            let lines = JsonLines::open(&path, step)?;
            self.metrics = if path.is_file() { Some(fs_err::File::open(&path)?) } else { None };
            Ok(lines)
        };
        open().map_err(|error| unwritable(&self.folder, &error))
    }

    /// Writes the metrics again if their file is no longer in the folder, and says whether it has.
    pub(super) fn restore_metrics(&mut self) -> Result<bool> {
        let path = self.folder.join(METRICS);
        let Some(mut lost) = self.metrics.take_if(|file| !is_same_file(file, &path)) else { return Ok(false) };
        set_aside(&path)?;
        lost.rewind()?;
        std::io::copy(&mut lost, &mut fs_err::File::create_new(path)?)?;
        Ok(true)
    }

    pub(super) fn tensorboard(&self, step: usize) -> std::io::Result<TensorBoard> {
        TensorBoard::open(&self.folder.join(TENSORBOARD), step)
    }

    /// For a run that stops at a signal.
    pub(super) fn pause(&self) {
        self.update_record(|record| metrics::seal(&self.folder, record));
    }

    /// Writes the report and the model card, and records how far the run has come.
    pub(super) fn describe(&self, summary: &Summary, run: &SavedRun) {
        self.update_record(|record| {
            pages::write(&self.folder, summary, record)?;
            record.run = Some(run.clone());
            metrics::seal(&self.folder, record)
        });
    }

    /// The weights are safe by then, so a failure is only a warning.
    fn update_record(&self, change: impl FnOnce(&mut Record) -> std::io::Result<()>) {
        let update = || {
            let mut record = Record::read(&self.folder)?;
            change(&mut record)?;
            record.write(&self.folder)
        };
        if self.is_held()
            && let Err(error) = update()
        {
            note(format_args!("Warning: {error}"));
        }
    }

    /// If the folder fails, the model goes wherever it can and the error says where, so that the training is not lost.
    pub(super) fn save(&mut self, model: &Model, run: &SavedRun) -> Result<()> {
        let saved = self.replace_if_lost().and_then(|_| self.replace(|staging| model.save(staging), Some(run)));
        let cause = match saved {
            Ok(()) => {
                self.forget_previous_checkpoints();
                return Ok(());
            }
            Err(error @ Error::Collective(_)) => return Err(error),
            Err(cause) => cause,
        };
        let rescue = |place: PathBuf| {
            let folder = self.on_main("saving the model", || Ok(rescue_folder(&place)?)).ok()?;
            model.save(folder.as_ref().map_or(Path::new(""), |folder| folder.path())).ok()?;
            Some(folder.map(TempDir::keep).unwrap_or_default())
        };
        let outcome = match [PathBuf::from("."), std::env::temp_dir()].into_iter().find_map(rescue) {
            Some(folder) => format!("The trained model is in {} instead.", folder.display()),
            None => "The working folder and the temporary folder failed too, so the model is lost.".to_owned(),
        };
        let outcome = self.group.broadcast_value(&outcome, 0)?;
        Err(Error::Other(format!("cannot save to {}: {cause}\n{outcome}", self.folder.display()).into()))
    }

    fn on_main<T>(&self, what: &str, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        self.group.agree(what, self.group.is_main().then(work).transpose())
    }

    /// Replaces the folder's model with one that no run here has made.
    pub(crate) fn replace_model(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        self.replace(write, None)
    }

    /// Writes the whole model aside first, so that a failure to write leaves any earlier model as it was.
    fn replace(&self, write: impl FnOnce(&Path) -> Result<()>, run: Option<&SavedRun>) -> Result<()> {
        const NAME: &str = "saving the model";
        let staging = self.folder.join(STAGING);
        let prepare = || {
            self.check_is_held()?;
            Ok(self.fresh_staging()?)
        };
        let outcome = (self.on_main(NAME, prepare))
            .and_then(|_| write(&staging))
            .and_then(|()| self.on_main(NAME, || self.move_in(&staging, run)));
        if outcome.is_err() && self.is_held() {
            let _ = fs_err::remove_dir_all(staging);
        }
        outcome.map(drop)
    }

    fn move_in(&self, staging: &Path, run: Option<&SavedRun>) -> Result<()> {
        self.check_is_held()?;
        let mut record = Record::read(&self.folder)?;
        let had_weights = holds_weights(&self.folder)?;
        record.run = run.map(|run| SavedRun { stage: Stage::Saving, ..run.clone() });
        model_files::move_in(staging, &self.folder, &mut record)?;
        record.run = run.cloned();
        if run.is_none() {
            pages::remove(&self.folder, &mut record)?;
        }
        if had_weights {
            metrics::remove_previous(&self.folder, &mut record)?;
        }
        Ok(record.write(&self.folder)?)
    }

    fn check_is_held(&self) -> Result<()> {
        if self.is_held() {
            return Ok(());
        }
        Err(Error::Other(
            format!("{} was removed or moved while the model was being saved", self.folder.display()).into(),
        ))
    }
}

/// While a file is open, no other gets its inode.
fn is_same_file(open: &fs_err::File, path: &Path) -> bool {
    match (open.metadata(), path.metadata()) {
        (Ok(open), Ok(named)) => open.dev() == named.dev() && open.ino() == named.ino(),
        _ => false,
    }
}

/// Makes the folder if need be, and locks it, unless it has files or another job has it.
fn lock_if_empty(folder: &Path) -> Option<fs_err::File> {
    fs_err::create_dir_all(folder).ok()?;
    let handle = fs_err::File::open(folder).ok()?;
    let is_taken = matches!(handle.file().try_lock(), Err(TryLockError::WouldBlock));
    (!is_taken && fs_err::read_dir(folder).ok()?.next().is_none()).then_some(handle)
}

fn rescue_folder(place: &Path) -> std::io::Result<TempDir> {
    tempfile::Builder::new().prefix("hasten-rescued-").tempdir_in(place)
}

/// A file system that does not count its space reports no blocks at all.
fn free_space(folder: &fs_err::File) -> Option<u64> {
    let disk = rustix::fs::fstatvfs(folder.file()).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}

fn unwritable(folder: &Path, error: &std::io::Error) -> Error {
    Error::refused(format!("cannot write to {}: {error}. Choose another --output.", folder.display()))
}
