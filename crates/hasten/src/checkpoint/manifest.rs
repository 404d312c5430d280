//! A checkpoint's table of contents. Its fields' names are the format, so they never change.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::ops::Range;
use std::path::Path;

use hasten_plan::shard_range;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::Result;
use crate::precision::loss_scale::LossScale;

pub(super) const FILE: &str = "manifest.json";
const FORMAT: &str = "hasten-checkpoint";
const VERSION: u64 = 1;
const LARGEST: u64 = 256 << 20;
/// What stands for the manifest's own checksum while that is computed.
const BLANK: &str = "0000000000000000000000000000000000000000000000000000000000000000";

#[derive(Deserialize, Serialize)]
pub(crate) struct Manifest {
    pub(crate) progress: Progress,
    pub(crate) identity: BTreeMap<String, String>,
    pub(crate) settings: BTreeMap<String, String>,
    pub(crate) notes: BTreeMap<String, String>,
    pub(crate) grid: Grid,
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

/// The mesh that saved a checkpoint. Rank `r` held part `r % tensor_parts` of replica `r / tensor_parts`.
#[derive(Clone, Copy, Deserialize, PartialEq, Eq, Serialize)]
pub(crate) struct Grid {
    pub(crate) replicas: usize,
    pub(crate) tensor_parts: usize,
    /// Whether each replica has stored its own whole copy, and not its share of the one.
    pub(crate) local_sgd: bool,
}

impl Grid {
    /// Which of a flat tensor's elements a replica stores.
    pub(super) fn stored_range(self, numel: usize, replica: usize) -> Range<usize> {
        if self.local_sgd { 0..numel } else { shard_range(numel, replica, self.replicas) }
    }
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct ParameterEntry {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) split_dimension: Option<usize>,
}

#[derive(Debug, Deserialize, PartialEq, Eq, Serialize)]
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
        let json: Value =
            serde_json::from_str(&text).map_err(|error| damaged(&format_args!("is not JSON ({error})")))?;
        let (Some(FORMAT), Some(checksum), Some(version)) =
            (json["format"].as_str(), json["sha256"].as_str(), json["version"].as_u64())
        else {
            return Err(damaged(&"is not that of a hasten checkpoint"));
        };
        if format!("{:x}", Sha256::digest(text.replacen(checksum, BLANK, 1))) != checksum {
            let claim =
                if version == VERSION { String::new() } else { format!(", and claims format version {version}") };
            return Err(damaged(&format_args!("does not match its checksum{claim}")));
        }
        if version > VERSION {
            return Err(Fault::Newer(version));
        }
        let manifest = Self::deserialize(json).map_err(|error| damaged(&format_args!("is incomplete ({error})")))?;
        if manifest.is_consistent() { Ok(manifest) } else { Err(damaged(&"contradicts itself")) }
    }

    fn is_consistent(&self) -> bool {
        let Grid { replicas, tensor_parts, .. } = self.grid;
        let is_possible = |ParameterEntry { shape, split_dimension, .. }: &ParameterEntry| {
            shape.iter().try_fold(8_usize, |bytes, size| bytes.checked_mul(*size)).is_some()
                && split_dimension.is_none_or(|at| shape.get(at).is_some_and(|size| size.is_multiple_of(tensor_parts)))
        };
        !self.files.is_empty()
            && replicas.checked_mul(tensor_parts) == Some(self.files.len())
            && self.files.iter().enumerate().all(|(rank, file)| file.name == file_name(rank))
            && self.parameters.iter().all(is_possible)
            && self.progress.steps_skipped <= self.progress.steps_done
    }
}
