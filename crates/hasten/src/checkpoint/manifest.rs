//! A checkpoint's table of contents. Its fields' names are the format, so they never change.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::ops::Range;
use std::path::Path;

use hasten_plan::{Axis, MeshShape, even_range, shard_range};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::Result;
use crate::precision::loss_scale::LossScale;

pub(super) const FILE: &str = "manifest.json";
const FORMAT: &str = "hasten-checkpoint";
const VERSION: u64 = 2;
const LARGEST: u64 = 256 << 20;
/// What stands for the manifest's own checksum while that is computed.
const BLANK: &str = "0000000000000000000000000000000000000000000000000000000000000000";

#[derive(Deserialize, Serialize)]
pub(crate) struct Manifest {
    pub(crate) progress: Progress,
    pub(crate) identity: BTreeMap<String, String>,
    pub(crate) settings: BTreeMap<String, String>,
    pub(crate) notes: BTreeMap<String, String>,
    pub(crate) mesh: SavedMesh,
    pub(crate) parameters: Vec<ParameterEntry>,
    /// One for each rank.
    pub(super) files: Vec<FileEntry>,
}

/// How far a run has come, which is the same on every rank.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Progress {
    pub(crate) batches_drawn: usize,
    pub(crate) steps_done: usize,
    pub(crate) steps_skipped: usize,
    /// The latest steps whose forward pass overflowed, which no loss scale cures.
    pub(crate) bad_losses_in_a_row: usize,
    pub(crate) loss_scale: Option<LossScale>,
}

/// The mesh that saved a checkpoint. Its ranks are in the order of `[stages, replicas, shards, tensor_parts]`.
#[derive(Clone, Copy, Deserialize, PartialEq, Eq, Serialize)]
pub(crate) struct SavedMesh {
    pub(crate) stages: usize,
    /// Only the first stores any weights.
    pub(crate) replicas: usize,
    pub(crate) shards: usize,
    pub(crate) tensor_parts: usize,
    /// It has no bearing on what a rank stores.
    pub(crate) context_parts: usize,
    /// Whether each rank along `shards` has stored its own whole copy, and not its share of the one.
    pub(crate) local_sgd: bool,
}

/// What version 1 has in the mesh's place.
#[derive(Deserialize)]
struct Grid {
    replicas: usize,
    tensor_parts: usize,
    local_sgd: bool,
}

/// A rank that stores a piece of a parameter.
#[derive(Clone, Copy)]
pub(super) struct Holder {
    pub(super) shard: usize,
    pub(super) tp_rank: usize,
}

impl SavedMesh {
    pub(crate) fn of(shape: MeshShape, local_sgd: bool) -> Self {
        Self {
            stages: shape.size(Axis::Pipeline),
            replicas: shape.size(Axis::Replicate),
            shards: shape.size(Axis::Shard),
            tensor_parts: shape.size(Axis::Tensor),
            context_parts: shape.size(Axis::Context),
            local_sgd,
        }
    }

    pub(crate) fn data_parallel(shards: usize, tensor_parts: usize, local_sgd: bool) -> Self {
        Self { stages: 1, replicas: 1, shards, tensor_parts, context_parts: 1, local_sgd }
    }

    pub(crate) fn first_rank_of(self, stage: usize) -> usize {
        stage * self.replicas * self.shards * self.tensor_parts
    }

    pub(super) fn rank_of(self, parameter: &ParameterEntry, holder: Holder) -> usize {
        self.first_rank_of(parameter.stage) + holder.shard * self.tensor_parts + holder.tp_rank
    }

    /// The reverse of [`Self::rank_of`]. `None` for a rank whose values another stores.
    pub(super) fn holder_at(self, parameter: &ParameterEntry, rank: usize) -> Option<Holder> {
        let in_stage = rank.checked_sub(self.first_rank_of(parameter.stage))?;
        let holder = Holder { shard: in_stage / self.tensor_parts, tp_rank: in_stage % self.tensor_parts };
        (holder.shard < self.shards && holder.tp_rank < self.parts_of(parameter)).then_some(holder)
    }

    /// How many tensor-parallel slices of it are stored.
    pub(super) fn parts_of(self, parameter: &ParameterEntry) -> usize {
        if parameter.split_dimension.is_some() { self.tensor_parts } else { 1 }
    }

    pub(super) fn slice_shape(self, parameter: &ParameterEntry, tp_rank: usize) -> Vec<usize> {
        let mut shape = parameter.shape.clone();
        if let Some(dim) = parameter.split_dimension {
            shape[dim] = even_range(shape[dim], tp_rank, self.tensor_parts).len();
        }
        shape
    }

    /// Which elements of its flat slice a rank stores.
    pub(super) fn stored_range(self, parameter: &ParameterEntry, holder: Holder) -> Range<usize> {
        let shape = self.slice_shape(parameter, holder.tp_rank);
        let numel = shape.iter().product();
        match shape[..] {
            _ if self.local_sgd => 0..numel,
            [rows, row_length] if parameter.sharded_by_rows => {
                let rows = even_range(rows, holder.shard, self.shards);
                rows.start * row_length..rows.end * row_length
            }
            _ => shard_range(numel, holder.shard, self.shards),
        }
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct ParameterEntry {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) split_dimension: Option<usize>,
    #[serde(default)]
    pub(crate) stage: usize,
    #[serde(default)]
    pub(crate) sharded_by_rows: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub(super) struct FileEntry {
    pub(super) name: String,
    pub(super) bytes: u64,
    pub(super) sha256: String,
}

#[derive(Serialize)]
struct Envelope<'a> {
    format: &'a str,
    version: u64,
    sha256: &'a str,
    #[serde(flatten)]
    manifest: &'a Manifest,
}

/// Why a checkpoint cannot be read.
#[derive(Clone, Deserialize, Serialize)]
pub(super) enum Fault {
    Damaged(String),
    /// It is whole, so it must not be passed over or removed.
    Newer(u64),
    /// It may well be whole.
    Unreadable(String),
}

impl Fault {
    pub(super) fn describe(&self, folder: &Path) -> String {
        match self {
            Self::Damaged(cause) => format!("the checkpoint {} is damaged: {cause}", folder.display()),
            Self::Unreadable(cause) => {
                format!("cannot read the checkpoint {}: {cause}. Make it readable, or move it away.", folder.display())
            }
            Self::Newer(version) => format!(
                "the checkpoint {} has format version {version}, and this hasten reads up to {VERSION}. Upgrade hasten.",
                folder.display()
            ),
        }
    }
}

pub(super) fn file_name(rank: usize) -> String {
    format!("rank-{rank:05}.safetensors")
}

pub(super) fn is_rank_file(name: &str) -> bool {
    let rank = name.strip_prefix("rank-").and_then(|rest| rest.strip_suffix(".safetensors")?.parse().ok());
    rank.is_some_and(|rank| file_name(rank) == name)
}

impl FileEntry {
    /// From the file as it is now.
    pub(super) fn of(folder: &Path, name: String) -> std::io::Result<Self> {
        let mut digest = Sha256::new();
        let mut file = std::io::BufReader::with_capacity(1 << 20, std::fs::File::open(folder.join(&name))?);
        let bytes = std::io::copy(&mut file, &mut digest)?;
        Ok(Self { name, bytes, sha256: format!("{:x}", digest.finalize()) })
    }

    pub(super) fn of_contents(name: String, contents: &[u8]) -> Self {
        Self { name, bytes: contents.len() as u64, sha256: format!("{:x}", Sha256::digest(contents)) }
    }

    pub(super) fn verify(&self, folder: &Path) -> Result<(), Fault> {
        let Self { name, bytes, .. } = self;
        let found = Self::of(folder, name.clone()).map_err(|error| unreadable(name, &error))?;
        if found.bytes != *bytes {
            return Err(Fault::Damaged(format!("{name} has {} bytes, and should have {bytes}", found.bytes)));
        }
        if found.sha256 != self.sha256 {
            return Err(Fault::Damaged(format!("{name} does not match its checksum")));
        }
        Ok(())
    }
}

fn unreadable(name: &str, error: &std::io::Error) -> Fault {
    match error.kind() {
        ErrorKind::NotFound => Fault::Damaged(format!("{name} is missing")),
        ErrorKind::InvalidData => Fault::Damaged(format!("{name} is not text")),
        _ => Fault::Unreadable(format!("{name}: {error}")),
    }
}

impl Manifest {
    pub(super) fn is_in(folder: &Path) -> bool {
        folder.join(FILE).exists()
    }

    /// Whether the folder's manifest begins as one of hasten's does, in any version.
    pub(super) fn names_the_format(folder: &Path) -> std::io::Result<bool> {
        let mut start = Vec::new();
        fs_err::File::open(folder.join(FILE))?.take(256).read_to_end(&mut start)?;
        Ok(String::from_utf8_lossy(&start).contains(FORMAT))
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let envelope = Envelope { format: FORMAT, version: VERSION, sha256: BLANK, manifest: self };
        let text = serde_json::to_string_pretty(&envelope).map_err(std::io::Error::from)? + "\n";
        let mut file = fs_err::File::create(folder.join(FILE))?;
        file.write_all(text.replacen(BLANK, &format!("{:x}", Sha256::digest(&text)), 1).as_bytes())?;
        Ok(file.sync_all()?)
    }

    /// It checks the manifest, and none of the files.
    pub(super) fn read(folder: &Path) -> Result<Self, Fault> {
        let mut text = String::new();
        let read = std::fs::File::open(folder.join(FILE)).and_then(|file| file.take(LARGEST).read_to_string(&mut text));
        read.map_err(|error| unreadable(FILE, &error))?;
        let damaged = |cause: &dyn std::fmt::Display| Fault::Damaged(format!("{FILE} {cause}"));
        let mut json: Value =
            serde_json::from_str(&text).map_err(|error| damaged(&format_args!("is not JSON ({error})")))?;
        let (Some(FORMAT), Some(checksum), Some(version)) =
            (json["format"].as_str(), json["sha256"].as_str(), json["version"].as_u64())
        else {
            return Err(damaged(&"is not that of a hasten checkpoint"));
        };
        if format!("{:x}", Sha256::digest(text.replacen(checksum, BLANK, 1))) != checksum {
            let claim = if (1..=VERSION).contains(&version) {
                String::new()
            } else {
                format!(", and claims format version {version}")
            };
            return Err(damaged(&format_args!("does not match its checksum{claim}")));
        }
        if version > VERSION {
            return Err(Fault::Newer(version));
        }
        let incomplete = |error: serde_json::Error| damaged(&format_args!("is incomplete ({error})"));
        if version == 1 {
            let Grid { replicas, tensor_parts, local_sgd } = Grid::deserialize(&json["grid"]).map_err(incomplete)?;
            json["mesh"] = serde_json::json!(SavedMesh::data_parallel(replicas, tensor_parts, local_sgd));
        }
        let manifest = Self::deserialize(json).map_err(incomplete)?;
        if manifest.is_consistent() { Ok(manifest) } else { Err(damaged(&"contradicts itself")) }
    }

    /// Tells it from the manifest of any other checkpoint.
    pub(super) fn digest(&self) -> String {
        format!("{:x}", Sha256::digest(serde_json::json!(self).to_string()))
    }

    fn is_consistent(&self) -> bool {
        let SavedMesh { stages, replicas, shards, tensor_parts, .. } = self.mesh;
        let is_possible = |ParameterEntry { shape, split_dimension, stage, .. }: &ParameterEntry| {
            shape.iter().try_fold(8_usize, |bytes, size| bytes.checked_mul(*size)).is_some()
                && split_dimension.is_none_or(|dim| dim < shape.len())
                && *stage < stages
        };
        !self.files.is_empty()
            && [stages, replicas, shards].into_iter().try_fold(tensor_parts, usize::checked_mul)
                == Some(self.files.len())
            && self.files.iter().enumerate().all(|(rank, file)| file.name == file_name(rank))
            && self.parameters.iter().all(is_possible)
            && self.progress.steps_skipped <= self.progress.steps_done
    }
}
