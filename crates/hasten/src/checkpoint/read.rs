//! Reading any stretch of any tensor from a checkpoint, however it was split when it was saved.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use hasten_plan::shard_range;

use super::folder::steps_in;
use super::manifest::{Fault, Manifest, ParameterEntry, file_name};
use super::write::WEIGHT;
use crate::{DType, Device, Error, Group, Result, Tensor, WeightFiles, refuse};

/// A saved run whose checksums hold. To go on training from one, use [`Checkpoints`](crate::Checkpoints).
pub struct Checkpoint {
    folder: PathBuf,
    pub(super) manifest: Manifest,
    positions: HashMap<String, usize>,
    files: Vec<OnceCell<WeightFiles>>,
}

/// The part of a tensor that a process wants.
pub(super) struct Want {
    /// The dimension that is split, the part, and the number of parts.
    pub(super) split: Option<(usize, usize, usize)>,
    /// Of that part, flattened.
    pub(super) range: Range<usize>,
    /// If each replica saved its own copy: whose to take, or with `None` their mean.
    pub(super) replica: Option<usize>,
}

impl Checkpoint {
    /// Opens a folder such as `step-100`, or in a folder of those the newest that is whole.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let (folder, alone) = (folder.as_ref(), Group::default());
        if Manifest::is_in(folder) || folder.join(file_name(0)).exists() {
            return Self::open_together(folder, &alone)?.map_err(|fault| Error::Refused(fault.describe(folder)));
        }
        match Self::newest(folder, &alone, &mut Vec::new())? {
            Some(checkpoint) => Ok(checkpoint),
            None => refuse!(
                "{} is no checkpoint, and holds none. Name a folder such as OUT/checkpoints/step-100.",
                folder.display()
            ),
        }
    }

    /// It warns of each damaged one that it passes over, and adds its step to `damaged`. If all are, it refuses.
    pub(super) fn newest(folder: &Path, group: &Group, damaged: &mut Vec<usize>) -> Result<Option<Self>> {
        let own = if group.is_main() { steps_in(folder) } else { Ok(Vec::new()) };
        let steps = group.broadcast_value(&group.agree("listing the checkpoints", own)?, 0)?;
        for step in steps.iter().rev() {
            let candidate = super::folder::path_of(folder, *step);
            match Self::open_together(&candidate, group)? {
                Ok(checkpoint) => return Ok(Some(checkpoint)),
                Err(fault @ (Fault::Newer(_) | Fault::Unreadable(_))) => refuse!("{}", fault.describe(&candidate)),
                Err(fault) if group.is_main() => {
                    hasten_torch::note(format_args!("Warning: {}", fault.describe(&candidate)));
                }
                Err(_) => {}
            }
            damaged.push(*step);
        }
        if !steps.is_empty() {
            refuse!(
                "every checkpoint in {} is damaged. Restore one from a copy, or remove them to start again.",
                folder.display()
            );
        }
        Ok(None)
    }

    /// The processes share the work of checking the files.
    pub(super) fn open_together(folder: &Path, group: &Group) -> Result<Result<Self, Fault>> {
        let manifest = Manifest::read(folder).and_then(|manifest| {
            let mut own = manifest.files.iter().skip(group.rank()).step_by(group.size());
            own.try_for_each(|file| file.verify(folder)).map(|()| manifest)
        });
        if let Some(fault) =
            group.exchange("checking a checkpoint", &manifest.as_ref().err().cloned())?.into_iter().flatten().next()
        {
            return Ok(Err(fault));
        }
        Ok(manifest.map(|manifest| Self {
            folder: folder.to_owned(),
            positions: manifest.parameters.iter().enumerate().map(|(at, entry)| (entry.name.clone(), at)).collect(),
            files: manifest.files.iter().map(|_| OnceCell::new()).collect(),
            manifest,
        }))
    }

    /// Its folder.
    pub fn path(&self) -> &Path {
        &self.folder
    }

    /// The steps that the run had done.
    pub fn step(&self) -> usize {
        self.manifest.progress.steps_done
    }

    /// What the run said with [`Run::annotate`](crate::Run::annotate) or [`Run::identify`](crate::Run::identify).
    pub fn note(&self, name: &str) -> Option<&str> {
        self.manifest.notes.get(name).or(self.manifest.identity.get(name)).map(String::as_str)
    }

    /// The names and whole shapes of its parameters, which are the trained ones.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.manifest.parameters.iter().map(|entry| (entry.name.as_str(), &entry.shape[..]))
    }

    /// A parameter's whole value, on the host.
    pub fn weight(&self, name: &str) -> Result<Tensor> {
        let (_, ParameterEntry { shape, .. }) = self.entry(name)?;
        self.read(WEIGHT, name, &Want { split: None, range: 0..shape.iter().product(), replica: None })?.reshape(shape)
    }

    pub(super) fn entry(&self, name: &str) -> Result<(usize, &ParameterEntry)> {
        match self.positions.get(name) {
            Some(position) => Ok((*position, &self.manifest.parameters[*position])),
            None => refuse!("the checkpoint {} has no parameter {name}", self.folder.display()),
        }
    }

    pub(super) fn file(&self, rank: usize) -> Result<&WeightFiles> {
        if let Some(file) = self.files[rank].get() {
            return Ok(file);
        }
        let file = WeightFiles::open([self.folder.join(file_name(rank))])?;
        Ok(self.files[rank].get_or_init(|| file))
    }

    /// Flat, on the host.
    pub(super) fn read(&self, kind: &str, name: &str, want: &Want) -> Result<Tensor> {
        let grid = self.manifest.grid;
        if !grid.local_sgd || want.replica.is_some() {
            return self.read_replica(kind, name, want, want.replica.unwrap_or(0));
        }
        let copy = |replica| self.read_replica(kind, name, want, replica)?.to_dtype(DType::F32);
        (1..grid.replicas)
            .try_fold(copy(0)?, |sum, replica| sum.add(&copy(replica)?))?
            .scale((grid.replicas as f64).recip())
    }

    fn read_replica(&self, kind: &str, name: &str, want: &Want, replica: usize) -> Result<Tensor> {
        let (_, ParameterEntry { shape, split_dimension, .. }) = self.entry(name)?;
        let parts = if split_dimension.is_some() { self.manifest.grid.tensor_parts } else { 1 };
        let (key, length) = (format!("{kind}/{name}"), shape.iter().product::<usize>() / parts);
        let stretch = |part: usize, range: &Range<usize>| self.stretch(&key, length, (replica, part), range);
        let whole = match (*split_dimension, want.split) {
            (None, None) => return stretch(0, &want.range),
            (Some(saved), Some((dimension, part, count))) if (saved, parts) == (dimension, count) => {
                return stretch(part, &want.range);
            }
            (None, Some(_)) => stretch(0, &(0..length))?.reshape(shape)?,
            (Some(saved), _) => {
                let mut part_shape = shape.clone();
                part_shape[saved] /= parts;
                let pieces = (0..parts).map(|part| stretch(part, &(0..length))?.reshape(&part_shape));
                Tensor::cat(&pieces.collect::<Result<Vec<_>>>()?, saved as i64)?
            }
        };
        let own = match want.split {
            Some((dimension, part, count)) => {
                whole.narrow(dimension as i64, part * shape[dimension] / count, shape[dimension] / count)?
            }
            None => whole,
        };
        own.flatten(0, -1)?.narrow(0, want.range.start, want.range.len())
    }

    /// A range of one part, which has `length` elements, from the files that hold some of it.
    fn stretch(
        &self,
        key: &str,
        length: usize,
        (replica, part): (usize, usize),
        range: &Range<usize>,
    ) -> Result<Tensor> {
        let grid = self.manifest.grid;
        let mut pieces = Vec::new();
        for holder in if grid.local_sgd { replica..replica + 1 } else { 0..grid.replicas } {
            let held = if grid.local_sgd { 0..length } else { shard_range(length, holder, grid.replicas) };
            let overlap = held.start.max(range.start)..held.end.min(range.end);
            if !overlap.is_empty() {
                let piece = self.file(holder * grid.tensor_parts + part)?.get(key)?;
                if piece.shape() != [held.len()] {
                    refuse!("{key} in {} does not have the size that the manifest gives", self.folder.display());
                }
                pieces.push(piece.narrow(0, overlap.start - held.start, overlap.len())?);
            }
        }
        match &pieces[..] {
            [] => Tensor::empty(&[0], DType::F32, Device::CPU),
            [only] => Ok(only.clone()),
            _ => Tensor::cat(&pieces, 0),
        }
    }
}
