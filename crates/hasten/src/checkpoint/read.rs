//! Reading any stretch of any tensor from a checkpoint, however it was split when it was saved.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use hasten_plan::even_range;
use serde::{Deserialize, Serialize};

use super::folder::{check_no_rank_has_any, path_of, steps_seen_by_main};
use super::manifest::{Fault, Holder, Manifest, ParameterEntry, file_name};
use super::relay::{Query, answer_queries, ask_main, wait_for_other_readers};
use super::write::WEIGHT;
use crate::{DType, Device, Error, Group, Result, Tensor, WeightFiles, bug, refuse};

/// A saved run whose checksums hold. To go on training from one, use [`Checkpoints`](crate::Checkpoints).
pub struct Checkpoint {
    folder: PathBuf,
    pub(crate) manifest: Manifest,
    positions: HashMap<String, usize>,
    files: Vec<OnceCell<WeightFiles>>,
    /// The ranks that opened it together.
    world: Group,
    /// Those of them that do not see its folder, and read through rank 0.
    distant: Vec<usize>,
}

/// The part of a tensor that a rank wants.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct ReadRequest {
    pub(crate) tp_slice: Option<TpSlice>,
    /// The elements of that slice, or of the whole tensor, once it is flattened.
    pub(crate) range: Range<usize>,
    /// If each replica saved its own copy: whose to take, or with `None` their mean.
    pub(crate) replica: Option<usize>,
}

/// One tensor-parallel rank's slice along a dimension.
#[derive(Clone, Copy, Deserialize, Serialize)]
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
        if steps.is_empty() {
            check_no_rank_has_any(folder, group)?;
        }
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
        const STAGE: &str = "checking a checkpoint";
        let own = Manifest::read(folder);
        let has_files = |manifest: &Manifest| manifest.files.iter().all(|file| folder.join(&file.name).exists());
        let seen = own.as_ref().map(|manifest| (manifest.digest(), has_files(manifest))).map_err(Fault::clone);
        let by_rank = group.all_gather_object(STAGE, &seen)?;
        let digest = match &by_rank[0] {
            Ok((digest, _)) => digest,
            Err(fault) => return Ok(Err(fault.clone())),
        };
        let sees_it = |rank: &usize| *rank == 0 || matches!(&by_rank[*rank], Ok((other, true)) if other == digest);
        let (near, distant): (Vec<_>, Vec<_>) = (0..group.size()).partition(sees_it);
        let manifest = if distant.is_empty() { own } else { group.broadcast_value(&own, 0)? };

        let manifest = manifest.and_then(|manifest| {
            let share = manifest.files.iter().zip(near.iter().cycle()).filter(|(_, rank)| **rank == group.rank());
            for (file, _) in share {
                file.verify(folder)?;
            }
            Ok(manifest)
        });
        let faults = group.all_gather_object(STAGE, &manifest.as_ref().err().cloned())?;
        if let Some(fault) = faults.into_iter().flatten().next() {
            return Ok(Err(fault));
        }
        Ok(manifest.map(|manifest| Self {
            folder: folder.to_owned(),
            positions: manifest.parameters.iter().enumerate().map(|(at, entry)| (entry.name.clone(), at)).collect(),
            files: manifest.files.iter().map(|_| OnceCell::new()).collect(),
            manifest,
            world: group.clone(),
            distant,
        }))
    }

    pub(crate) fn distant_ranks(&self) -> &[usize] {
        &self.distant
    }

    fn is_distant(&self) -> bool {
        self.distant.contains(&self.world.rank())
    }

    /// Runs `load` on every rank, and fails on all if it fails on any. Only in there can a distant rank read.
    pub(crate) fn load_together(&self, load: impl FnOnce() -> Result<()>) -> Result<()> {
        let outcome = load();
        if !self.distant.is_empty() {
            if self.world.is_main() {
                answer_queries(self, &self.world)?;
            } else {
                wait_for_other_readers(&self.world)?;
            }
        }
        self.world.agree("loading the checkpoint", outcome)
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

    /// A tensor that a rank saved for itself, if it did.
    pub(crate) fn rank_tensor(&self, rank: usize, key: &str) -> Result<Option<Tensor>> {
        if self.is_distant() {
            return ask_main(&self.world, &Query::RankTensor { rank, key: key.to_owned() });
        }
        let file = self.file(rank)?;
        if file.shape(key).is_some() { file.get(key).map(Some) } else { Ok(None) }
    }

    pub(crate) fn required_rank_tensor(&self, rank: usize, key: &str) -> Result<Tensor> {
        match self.rank_tensor(rank, key)? {
            Some(tensor) => Ok(tensor),
            None => refuse!("{} in the checkpoint {} has no {key}", file_name(rank), self.folder.display()),
        }
    }

    fn file(&self, rank: usize) -> Result<&WeightFiles> {
        if let Some(file) = self.files[rank].get() {
            return Ok(file);
        }
        let file = WeightFiles::open([self.folder.join(file_name(rank))])?;
        Ok(self.files[rank].get_or_init(|| file))
    }

    /// Reads a part of a weight, or of optimizer state of the given kind. The result is flat and on the host.
    pub(crate) fn read(&self, kind: &str, name: &str, request: &ReadRequest) -> Result<Tensor> {
        if self.is_distant() {
            let query = Query::Part { kind: kind.to_owned(), name: name.to_owned(), request: request.clone() };
            let Some(part) = ask_main(&self.world, &query)? else { bug!("rank 0 sent nothing for {name}") };
            return Ok(part);
        }
        let mesh = self.manifest.mesh;
        if !mesh.local_sgd || request.replica.is_some() {
            return self.read_replica(kind, name, request, request.replica.unwrap_or(0));
        }
        let mut sum = self.read_replica(kind, name, request, 0)?.to_dtype(DType::F32)?;
        for replica in 1..mesh.shards {
            sum = sum.add(&self.read_replica(kind, name, request, replica)?.to_dtype(DType::F32)?)?;
        }
        sum.scale((mesh.shards as f64).recip())
    }

    fn read_replica(&self, kind: &str, name: &str, request: &ReadRequest, replica: usize) -> Result<Tensor> {
        let (_, entry) = self.entry(name)?;
        let mesh = self.manifest.mesh;
        let key = format!("{kind}/{name}");
        let read_slice = |tp_rank, range: &Range<usize>| self.read_range(&key, entry, replica, tp_rank, range);

        // If the tensor is sliced as it was saved, only the wanted range is read.
        match (entry.split_dimension, request.tp_slice) {
            (None, None) => return read_slice(0, &request.range),
            (Some(dim), Some(wanted)) if dim == wanted.dim && mesh.tensor_parts == wanted.size => {
                return read_slice(wanted.rank, &request.range);
            }
            _ => {}
        }

        let mut slices = Vec::new();
        for tp_rank in 0..mesh.parts_of(entry) {
            let shape = mesh.slice_shape(entry, tp_rank);
            slices.push(read_slice(tp_rank, &(0..shape.iter().product()))?.reshape(&shape)?);
        }
        let mut tensor = match entry.split_dimension {
            None => slices.remove(0),
            Some(dim) => Tensor::cat(&slices, dim as i64)?,
        };
        if let Some(TpSlice { dim, rank, size }) = request.tp_slice {
            let indices = even_range(entry.shape[dim], rank, size);
            tensor = tensor.narrow(dim as i64, indices.start, indices.len())?;
        }
        tensor.flatten(0, -1)?.narrow(0, request.range.start, request.range.len())
    }

    /// A range of one tensor-parallel slice, from the files that hold some of it.
    fn read_range(
        &self,
        key: &str,
        entry: &ParameterEntry,
        replica: usize,
        tp_rank: usize,
        range: &Range<usize>,
    ) -> Result<Tensor> {
        let mesh = self.manifest.mesh;
        let shards = if mesh.local_sgd { replica..replica + 1 } else { 0..mesh.shards };
        let mut pieces = Vec::new();
        for holder in shards.map(|shard| Holder { shard, tp_rank }) {
            let held = mesh.stored_range(entry, holder);
            let overlap = held.start.max(range.start)..held.end.min(range.end);
            if overlap.is_empty() {
                continue;
            }
            let piece = self.file(mesh.rank_of(entry, holder))?.get(key)?;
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
