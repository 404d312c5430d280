//! A run's checkpoints on disk. Whenever the run is killed, each `step-N` is whole, and the newest is still there.
//! Files that hasten did not write are never removed.

use std::path::{Path, PathBuf};

use hasten_torch::note;

use super::contents::{Contents, has_only_checkpoint_files, is_checkpoint, move_checkpoint};
use super::manifest::Manifest;
use super::read::Checkpoint;
use crate::{Group, Result, refuse};

const STAGING: &str = ".saving";
const TRASH: &str = ".removing";

/// A folder of checkpoints, as rank 0 sees it. Each process makes the same calls on it, and need not see it.
#[derive(Clone, Debug)]
pub struct Checkpoints {
    folder: PathBuf,
    keep: usize,
    /// A step that is kept beside the newest.
    pinned: Option<usize>,
    /// The steps of the damaged checkpoints that a resume passed over.
    damaged: Vec<usize>,
}

pub(super) fn path_of(folder: &Path, step: usize) -> PathBuf {
    folder.join(format!("step-{step}"))
}

/// The steps that have a checkpoint in `folder`, in order.
fn steps_in(folder: &Path) -> Result<Vec<usize>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let mut steps = Vec::new();
    for entry in fs_err::read_dir(folder)? {
        let path = entry?.path();
        let step = path.file_name().and_then(|name| name.to_str()?.strip_prefix("step-")?.parse().ok());
        if let Some(step) = step
            && path_of(folder, step) == path
            && is_checkpoint(&path)
        {
            steps.push(step);
        }
    }
    steps.sort_unstable();
    Ok(steps)
}

/// [`steps_in`] as rank 0 finds them, on every rank.
pub(crate) fn steps_seen_by_main(folder: &Path, world: &Group) -> Result<Vec<usize>> {
    let own = if world.is_main() { steps_in(folder) } else { Ok(Vec::new()) };
    let own = world.agree("listing the checkpoints", own)?;
    world.broadcast_value(&own, 0)
}

/// For a folder in which rank 0 finds no checkpoint. The machine that has them may have been given another number.
pub(super) fn check_no_rank_has_any(folder: &Path, world: &Group) -> Result<()> {
    let has_any = steps_in(folder).is_ok_and(|steps| !steps.is_empty());
    if let Some(rank) = world.all_gather_object("listing the checkpoints", &has_any)?.iter().position(|has| *has) {
        refuse!(
            "rank {rank} sees checkpoints in its folder, and rank 0 sees none. Make that machine the first, or copy them to \
             the first one."
        );
    }
    Ok(())
}

fn sync(folder: &Path) -> std::io::Result<()> {
    fs_err::File::open(folder)?.sync_all()
}

impl Checkpoints {
    /// One that keeps the newest two. The folder is made at the first save.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), keep: 2, pinned: None, damaged: Vec::new() }
    }

    /// Keeps this many, and always the newest.
    #[must_use]
    pub fn keep(self, count: usize) -> Self {
        Self { keep: count.max(1), ..self }
    }

    /// Keeps this step's checkpoint too, however old it gets, in place of any that was pinned before.
    pub fn pin(&mut self, step: Option<usize>) {
        self.pinned = step;
    }

    /// The steps that have a checkpoint, in order. None is checked.
    pub fn steps(&self) -> Result<Vec<usize>> {
        steps_in(&self.folder)
    }

    /// The newest checkpoint whose manifest is whole, with all that this says of its run by name. No weights are read.
    #[doc(hidden)]
    pub fn newest_description(&self) -> Option<(PathBuf, std::collections::BTreeMap<String, String>)> {
        self.steps().ok()?.into_iter().rev().find_map(|step| {
            let folder = path_of(&self.folder, step);
            let Manifest { identity, settings, notes, .. } = Manifest::read(&folder).ok()?;
            Some((folder, identity.into_iter().chain(settings).chain(notes).collect()))
        })
    }

    /// Whether the checksums of a step's checkpoint hold. The processes share the work.
    #[doc(hidden)]
    pub fn is_whole(&self, step: usize, group: &Group) -> Result<bool> {
        Ok(self.open_step(step, group)?.is_some())
    }

    /// Moves all of them into another folder. Only one process calls it.
    #[doc(hidden)]
    pub fn move_to(&self, folder: &Path) -> Result<()> {
        fs_err::create_dir_all(folder)?;
        for step in self.steps()? {
            move_checkpoint(&path_of(&self.folder, step), &path_of(folder, step))?;
        }
        Ok(())
    }

    /// Removes all of them. Only one process calls it.
    #[doc(hidden)]
    pub fn remove_all(&self) -> Result<()> {
        for step in self.steps()? {
            self.remove_step(step)?;
        }
        Ok(())
    }

    /// Opens the newest whole checkpoint, and remembers the damaged ones that it passed over.
    pub(crate) fn open_newest(&mut self, world: &Group) -> Result<Option<Checkpoint>> {
        Checkpoint::newest(&self.folder, world, &mut self.damaged)
    }

    /// `None` if the step has no whole checkpoint.
    pub(crate) fn open_step(&self, step: usize, world: &Group) -> Result<Option<Checkpoint>> {
        Ok(Checkpoint::open_together(&path_of(&self.folder, step), world)?.ok())
    }

    pub(super) fn staging(&self) -> PathBuf {
        self.folder.join(STAGING)
    }

    pub(super) fn place_of(&self, step: usize) -> PathBuf {
        path_of(&self.folder, step)
    }

    /// A new checkpoint of this step has taken the place of any damaged one.
    pub(super) fn forget_damage(&mut self, step: usize) {
        self.damaged.retain(|damaged| *damaged != step);
    }

    /// Removes what a save has left, and after a success the checkpoints that are no longer kept. Only rank 0 calls it.
    pub(super) fn tidy(&self, saved_step: Option<usize>) {
        let mut tidied = self.remove(&self.staging());
        if tidied.is_ok()
            && let Some(step) = saved_step
        {
            tidied = self.prune(step);
        }
        if let Err(error) = tidied {
            note(format_args!("Warning: an old checkpoint is left: {error}"));
        }
    }

    pub(super) fn prepare(&self, step: usize) -> Result<()> {
        if let Some(later) = self.steps()?.into_iter().rfind(|other| *other > step && !self.damaged.contains(other)) {
            refuse!(
                "{} is further on than this run, which is at step {step}. Resume from it, or save to another folder.",
                path_of(&self.folder, later).display()
            );
        }
        self.remove(&self.folder.join(STAGING))?;
        fs_err::create_dir_all(self.folder.join(STAGING))?;
        Ok(sync(&self.folder.join(".."))?)
    }

    pub(super) fn commit(&self, manifest: &Manifest, step: usize) -> Result<()> {
        let staging = self.folder.join(STAGING);
        let place = path_of(&self.folder, step);
        if let Some(file) = manifest.files.iter().find(|file| !staging.join(&file.name).exists()) {
            refuse!(
                "{} was written, but rank 0 does not see it in {}. Was the folder moved?",
                file.name,
                staging.display()
            );
        }
        manifest.write(&staging)?;
        sync(&staging)?;
        if !has_only_checkpoint_files(&place) {
            move_checkpoint(&staging, &place)?;
        } else if !exchange(&staging, &place) {
            self.remove(&place)?;
            fs_err::rename(&staging, &place)?;
        }
        Ok(sync(&self.folder)?)
    }

    /// A damaged one stays until the run has passed it, in case it can be mended.
    fn prune(&self, newest: usize) -> Result<()> {
        let (damaged, whole): (Vec<_>, Vec<_>) =
            self.steps()?.into_iter().partition(|step| self.damaged.contains(step));
        for step in whole.into_iter().rev().skip(self.keep) {
            if self.pinned != Some(step) {
                self.remove_step(step)?;
            }
        }
        for step in damaged {
            if step < newest {
                self.remove_step(step)?;
            }
        }
        Ok(())
    }

    /// A link is the user's, and so is the checkpoint that it leads to.
    fn remove_step(&self, step: usize) -> Result<()> {
        let path = path_of(&self.folder, step);
        if path.is_symlink() {
            return Ok(());
        }
        let contents = Contents::of(&path)?;
        if contents.has_user_files { Ok(contents.remove_checkpoint_files(&path)?) } else { self.remove(&path) }
    }

    /// It is renamed first, so that half of a checkpoint never has a checkpoint's name.
    fn remove(&self, path: &Path) -> Result<()> {
        let trash = self.folder.join(TRASH);
        let empty = || if trash.symlink_metadata().is_ok() { fs_err::remove_dir_all(&trash) } else { Ok(()) };
        empty()?;
        if path.is_dir() {
            fs_err::rename(path, &trash)?;
        }
        Ok(empty()?)
    }
}

/// Replaces a step's earlier checkpoint with no moment between the two, if there is one and the file system can.
fn exchange(new: &Path, old: &Path) -> bool {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    old.is_dir() && renameat_with(CWD, new, CWD, old, RenameFlags::EXCHANGE).is_ok()
}
