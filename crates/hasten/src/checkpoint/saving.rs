//! The one way that a checkpoint is written: each rank writes its file in a staging folder, and then the whole appears
//! at once. A file is written from the tensors themselves, or from a copy by another thread while training goes on.

use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use super::folder::Checkpoints;
use super::manifest::{FileEntry, Manifest, file_name};
use super::relay::{ranks_without, write_through_main};
use super::write::StateDict;
use crate::weights::write::{serialize_tensors, write_serialized};
use crate::{Group, Result, Tensor, bug, save_tensors};

const STAGE: &str = "saving a checkpoint";

/// A checkpoint on its way to the disk, from [`Checkpoints::start_save`]. Give it to [`Checkpoints::finish_save`].
#[must_use]
pub struct PendingSave {
    world: Group,
    step: usize,
    work: Work,
}

enum Work {
    Done(Written),
    InBackground(Writer),
    /// The checkpoint has appeared.
    Finished,
}

/// How far a rank gets without the others.
enum Written {
    Staged(Box<Manifest>, FileEntry),
    /// One process needs nobody, so its checkpoint appears as soon as it is written.
    Committed,
}

/// A thread that is waited for, whatever ends the run, so that no process exits in the middle of a file.
struct Writer(Option<JoinHandle<Result<Written>>>);

impl PendingSave {
    /// The step that it is of.
    pub fn step(&self) -> usize {
        self.step
    }

    /// Whether this process has nothing more to write. Once that is so for all, finishing takes no time.
    pub fn is_written(&self) -> bool {
        match &self.work {
            Work::Done(_) | Work::Finished => true,
            Work::InBackground(writer) => writer.0.as_ref().is_none_or(JoinHandle::is_finished),
        }
    }
}

impl Writer {
    fn join(&mut self) -> Result<Written> {
        let Some(Ok(outcome)) = self.0.take().map(JoinHandle::join) else { bug!("the checkpoint's writer has failed") };
        outcome
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

impl Checkpoints {
    /// Writes a checkpoint from the tensors themselves, and gives its folder. `contents` may fail on some ranks alone.
    pub(crate) fn write(&mut self, world: &Group, step: usize, contents: Result<StateDict>) -> Result<PathBuf> {
        let pending = self.start_writing(world, step, contents, 0)?;
        self.finish_save(pending)
    }

    /// A rank whose file has at most `copy_limit` bytes writes it in the background. Any other writes it now.
    pub(crate) fn start_writing(
        &mut self,
        world: &Group,
        step: usize,
        contents: Result<StateDict>,
        copy_limit: u64,
    ) -> Result<PendingSave> {
        let started = world
            .run_on_main(STAGE, || self.prepare(step))
            .and_then(|()| self.start_files(world, step, contents, copy_limit));
        if started.is_err() && world.is_main() {
            self.tidy(None);
        }
        let work = started?;
        let are_done = world.all_gather_object(STAGE, &matches!(work, Work::Done(_)))?;
        let pending = PendingSave { world: world.clone(), step, work };
        if are_done.contains(&false) {
            return Ok(pending);
        }
        // There is nothing to wait for, and a kill during the next step must not lose it.
        self.finish_save(pending)?;
        Ok(PendingSave { world: world.clone(), step, work: Work::Finished })
    }

    /// Waits until every process has written its part, makes the checkpoint appear, and gives its folder.
    pub fn finish_save(&mut self, pending: PendingSave) -> Result<PathBuf> {
        let PendingSave { world, step, work } = pending;
        let written = match work {
            Work::Done(written) => Ok(written),
            Work::InBackground(mut writer) => writer.join(),
            Work::Finished => return Ok(self.place_of(step)),
        };
        let outcome = world.agree(STAGE, written).and_then(|written| {
            let Written::Staged(manifest, own_file) = written else { return Ok(()) };
            let files = world.all_gather_object(STAGE, &own_file)?;
            world.run_on_main(STAGE, || self.commit(&Manifest { files, ..*manifest }, step))
        });
        if outcome.is_ok() {
            self.forget_damage(step);
        }
        if world.is_main() {
            self.tidy(outcome.is_ok().then_some(step));
        }
        outcome?;
        Ok(self.place_of(step))
    }

    /// The ranks that do not see the folder send their files to rank 0 now. Each of the others starts its own.
    fn start_files(&self, world: &Group, step: usize, contents: Result<StateDict>, copy_limit: u64) -> Result<Work> {
        let staging = self.staging();
        let own_part =
            contents.and_then(|contents| Ok((contents.rank_tensors(world.rank())?, contents.into_manifest())));
        let (tensors, manifest) = world.agree(STAGE, own_part)?;
        let manifest = Box::new(manifest);
        let distant = ranks_without(&staging, world)?;
        let work = match write_through_main(&staging, world, &distant, &tensors)? {
            Some(file) => Ok(Work::Done(Written::Staged(manifest, file))),
            None => self.start_rank_file(world, step, tensors, manifest, copy_limit),
        };
        world.agree(STAGE, work)
    }

    fn start_rank_file(
        &self,
        world: &Group,
        step: usize,
        tensors: Vec<(String, Tensor)>,
        manifest: Box<Manifest>,
        copy_limit: u64,
    ) -> Result<Work> {
        let staging = self.staging();
        let name = file_name(world.rank());
        let bytes: usize = tensors.iter().map(|(_, tensor)| tensor.numel() * tensor.dtype().size()).sum();
        if bytes as u64 > copy_limit {
            return Ok(Work::Done(Written::Staged(manifest, write_now(&staging, name, tensors)?)));
        }

        let copy = serialize_tensors(tensors)?;
        let alone = (world.size() == 1).then(|| self.clone());
        let write = move || {
            write_serialized(&staging.join(&name), &copy)?;
            let file = FileEntry::of_contents(name, &copy);
            drop(copy);
            let Some(checkpoints) = alone else { return Ok(Written::Staged(manifest, file)) };
            checkpoints.commit(&Manifest { files: vec![file], ..*manifest }, step)?;
            Ok(Written::Committed)
        };
        let thread = std::thread::Builder::new().name("checkpoint".to_owned()).spawn(write)?;
        Ok(Work::InBackground(Writer(Some(thread))))
    }
}

/// It reads the file back for its checksum.
fn write_now(folder: &Path, name: String, tensors: Vec<(String, Tensor)>) -> Result<FileEntry> {
    save_tensors(folder.join(&name), tensors)?;
    Ok(FileEntry::of(folder, name)?)
}
