//! The state of a program that runs its own model, in the engine's format.

use std::collections::BTreeMap;
use std::path::Path;

use hasten_plan::shard_range;

use crate::checkpoint::folder::steps_seen_by_main;
use crate::checkpoint::manifest::{ParameterEntry, Progress, SavedMesh};
use crate::checkpoint::read::ReadRequest;
use crate::checkpoint::write::{ShardedTensor, StateDict, WEIGHT};
use crate::{Checkpoint, Checkpoints, Device, Group, Result, Tensor, refuse};

const PROGRAM_STATE: &str = "user/program";

/// A weight, or something that an optimizer remembers about each of a weight's elements.
pub struct Piece {
    /// `weight`, or the name of the optimizer's state.
    pub kind: String,
    /// The weight's name.
    pub name: String,
    /// Its whole shape.
    pub shape: Vec<usize>,
    /// All of it, or this process's shard.
    pub tensor: Tensor,
}

/// A saved state whose checksums hold.
pub struct SavedState {
    checkpoint: Checkpoint,
    rank: usize,
    size: usize,
}

impl SavedState {
    /// Replaces any state in `folder` at one stroke. `own` is this process's, and `diverged` says that the pieces are too.
    pub fn save(world: &Group, folder: &Path, pieces: &[Piece], own: &[u8], diverged: bool) -> Result<()> {
        let number = steps_seen_by_main(folder, world)?.last().map_or(1, |last| last + 1);
        let entry = |piece: &Piece| ParameterEntry {
            name: piece.name.clone(),
            shape: piece.shape.clone(),
            ..ParameterEntry::default()
        };
        let sharded = pieces.iter().map(|piece| ShardedTensor {
            kind: piece.kind.clone(),
            parameter: entry(piece),
            local: piece.tensor.clone(),
        });
        let contents = Tensor::from_slice(own, &[own.len()], Device::CPU).map(|own| StateDict {
            progress: Progress { steps_done: number, ..Progress::default() },
            identity: BTreeMap::new(),
            settings: BTreeMap::new(),
            notes: BTreeMap::new(),
            mesh: SavedMesh::data_parallel(world.size(), 1, diverged),
            parameters: pieces.iter().filter(|piece| piece.kind == WEIGHT).map(entry).collect(),
            sharded: sharded.collect(),
            per_rank: vec![(PROGRAM_STATE.to_owned(), own)],
        });
        Checkpoints::new(folder).keep(1).write(world, number, contents)?;
        Ok(())
    }

    /// Checks the state in `folder`. Every process of the group must call it.
    pub fn open(world: &Group, folder: &Path) -> Result<Self> {
        match Checkpoint::newest(folder, world, &mut Vec::new())? {
            Some(checkpoint) if !checkpoint.distant_ranks().is_empty() => refuse!(
                "rank {} does not see the state that rank 0 has in {}. Copy the folder to every machine.",
                checkpoint.distant_ranks()[0],
                folder.display()
            ),
            Some(checkpoint) => Ok(Self { checkpoint, rank: world.rank(), size: world.size() }),
            None => refuse!(
                "{} holds no state that save_state has finished writing. Name a folder that it has saved to.",
                folder.display()
            ),
        }
    }

    /// Whether each process of the group wrote a part of it.
    pub fn has_same_processes(&self) -> bool {
        self.checkpoint.manifest.mesh.shards == self.size
    }

    /// The names and whole shapes of its weights.
    pub fn weights(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.checkpoint.parameters()
    }

    /// What this process saved as its own, or else what rank 0 did.
    pub fn own(&self) -> Result<Vec<u8>> {
        self.checkpoint
            .required_rank_tensor(if self.has_same_processes() { self.rank } else { 0 }, PROGRAM_STATE)?
            .to_vec()
    }

    /// All of a piece or this process's shard of it, flat and on the host.
    pub fn read(&self, kind: &str, name: &str, is_sharded: bool) -> Result<Tensor> {
        let length = self.checkpoint.entry(name)?.1.shape.iter().product();
        let range = if is_sharded { shard_range(length, self.rank, self.size) } else { 0..length };
        let replica = if self.has_same_processes() && !is_sharded { Some(self.rank) } else { None };
        self.checkpoint.read(kind, name, &ReadRequest { tp_slice: None, range, replica })
    }
}
