//! Reading any stretch of any tensor from a checkpoint, however it was split when it was saved.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::folder::{path_of, steps_seen_by_main};
use super::manifest::{Fault, Manifest, ParameterEntry, file_name};
use super::write::WEIGHT;
use crate::{DType, Device, Error, Group, Result, Tensor, WeightFiles, refuse};

/// A saved run whose checksums hold. To go on training from one, use [`Checkpoints`](crate::Checkpoints).
pub struct Checkpoint {
    folder: PathBuf,
    pub(crate) manifest: Manifest,
    positions: HashMap<String, usize>,
    files: Vec<OnceCell<WeightFiles>>,
}

/// The part of a tensor that a rank wants.
pub(crate) struct ReadRequest {
    pub(crate) tp_slice: Option<TpSlice>,
    /// The elements of that slice, or of the whole tensor, once it is flattened.
    pub(crate) range: Range<usize>,
    /// If each replica saved its own copy: whose to take, or with `None` their mean.
    pub(crate) replica: Option<usize>,
}

/// One tensor-parallel rank's equal slice along a dimension.
#[derive(Clone, Copy)]
pub(crate) struct TpSlice {
    pub(crate) dim: usize,
    pub(crate) rank: usize,
    pub(crate) size: usize,
}

impl Checkpoint {
    /// Opens a folder such as `step-100`, or in a folder of those the newest that is whole.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let alone = Group::default();
        if Manifest::is_in(folder) || folder.join(file_name(0)).exists() {
            return Self::open_together(folder, &alone)?.map_err(|fault| Error::refused(fault.describe(folder)));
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
    pub(crate) fn newest(folder: &Path, group: &Group, damaged: &mut Vec<usize>) -> Result<Option<Self>> {
        let steps = steps_seen_by_main(folder, group)?;
        for step in steps.iter().rev() {
            let candidate = path_of(folder, *step);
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

    /// The ranks share the work of checking the files. The outer error is a failure to communicate.
    pub(super) fn open_together(folder: &Path, group: &Group) -> Result<Result<Self, Fault>> {
        let manifest = Manifest::read(folder).and_then(|manifest| {
            for file in manifest.files.iter().skip(group.rank()).step_by(group.size()) {
                file.verify(folder)?;
            }
            Ok(manifest)
        });
        let faults = group.all_gather_object("checking a checkpoint", &manifest.as_ref().err().cloned())?;
        if let Some(fault) = faults.into_iter().flatten().next() {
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
        let request = ReadRequest { tp_slice: None, range: 0..shape.iter().product(), replica: None };
        self.read(WEIGHT, name, &request)?.reshape(shape)
    }

    pub(crate) fn entry(&self, name: &str) -> Result<(usize, &ParameterEntry)> {
        match self.positions.get(name) {
            Some(position) => Ok((*position, &self.manifest.parameters[*position])),
            None => refuse!("the checkpoint {} has no parameter {name}", self.folder.display()),
        }
    }

    pub(crate) fn file(&self, rank: usize) -> Result<&WeightFiles> {
        if let Some(file) = self.files[rank].get() {
            return Ok(file);
        }
        let file = WeightFiles::open([self.folder.join(file_name(rank))])?;
        Ok(self.files[rank].get_or_init(|| file))
    }

    /// Reads a part of a weight, or of optimizer state of the given kind. The result is flat and on the host.
    pub(crate) fn read(&self, kind: &str, name: &str, request: &ReadRequest) -> Result<Tensor> {
        let grid = self.manifest.grid;
        if !grid.local_sgd || request.replica.is_some() {
            return self.read_replica(kind, name, request, request.replica.unwrap_or(0));
        }
        let mut sum = self.read_replica(kind, name, request, 0)?.to_dtype(DType::F32)?;
        for replica in 1..grid.replicas {
            sum = sum.add(&self.read_replica(kind, name, request, replica)?.to_dtype(DType::F32)?)?;
        }
        sum.scale((grid.replicas as f64).recip())
    }

    fn read_replica(&self, kind: &str, name: &str, request: &ReadRequest, replica: usize) -> Result<Tensor> {
        let (_, ParameterEntry { shape, split_dimension: saved_dim, .. }) = self.entry(name)?;
        let saved_tp_size = if saved_dim.is_some() { self.manifest.grid.tensor_parts } else { 1 };
        let key = format!("{kind}/{name}");
        let slice_numel = shape.iter().product::<usize>() / saved_tp_size;
        let read_slice = |tp_rank, range: &Range<usize>| self.read_range(&key, slice_numel, replica, tp_rank, range);

        // If the tensor is sliced as it was saved, only the wanted range is read.
        match (*saved_dim, request.tp_slice) {
            (None, None) => return read_slice(0, &request.range),
            (Some(dim), Some(wanted)) if dim == wanted.dim && saved_tp_size == wanted.size => {
                return read_slice(wanted.rank, &request.range);
            }
            _ => {}
        }

        let mut tensor = match *saved_dim {
            None => read_slice(0, &(0..slice_numel))?.reshape(shape)?,
            Some(dim) => {
                let mut slice_shape = shape.clone();
                slice_shape[dim] /= saved_tp_size;
                let slices =
                    (0..saved_tp_size).map(|tp_rank| read_slice(tp_rank, &(0..slice_numel))?.reshape(&slice_shape));
                Tensor::cat(&slices.collect::<Result<Vec<_>>>()?, dim as i64)?
            }
        };
        if let Some(TpSlice { dim, rank, size }) = request.tp_slice {
            tensor = tensor.narrow(dim as i64, rank * shape[dim] / size, shape[dim] / size)?;
        }
        tensor.flatten(0, -1)?.narrow(0, request.range.start, request.range.len())
    }

    /// A range of one tensor-parallel slice, which has `numel` elements, from the files that hold some of it.
    fn read_range(
        &self,
        key: &str,
        numel: usize,
        replica: usize,
        tp_rank: usize,
        range: &Range<usize>,
    ) -> Result<Tensor> {
        let grid = self.manifest.grid;
        let holders = if grid.local_sgd { replica..replica + 1 } else { 0..grid.replicas };
        let mut pieces = Vec::new();
        for holder in holders {
            let held = grid.stored_range(numel, holder);
            let overlap = held.start.max(range.start)..held.end.min(range.end);
            if overlap.is_empty() {
                continue;
            }
            let piece = self.file(holder * grid.tensor_parts + tp_rank)?.get(key)?;
            if piece.shape() != [held.len()] {
                refuse!("{key} in {} does not have the size that the manifest gives", self.folder.display());
            }
            pieces.push(piece.narrow(0, overlap.start - held.start, overlap.len())?);
        }
        match &pieces[..] {
            [] => Tensor::empty(&[0], DType::F32, Device::CPU),
            [only] => Ok(only.clone()),
            _ => Tensor::cat(&pieces, 0),
        }
    }
}
