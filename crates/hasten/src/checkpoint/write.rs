//! From a rank's tensors to those of its file, and the manifest. `read.rs` is the reverse.

use std::collections::BTreeMap;

use super::manifest::{Manifest, ParameterEntry, Progress, SavedMesh};
use crate::{Result, Tensor};

/// The [kind](ShardedTensor::kind) of a parameter's own value.
pub(crate) const WEIGHT: &str = "weight";

/// All that one rank has to save.
pub(crate) struct StateDict {
    pub(crate) progress: Progress,
    /// What must not change between a save and a resume.
    pub(crate) identity: BTreeMap<String, String>,
    /// What may change, with a notice.
    pub(crate) settings: BTreeMap<String, String>,
    pub(crate) notes: BTreeMap<String, String>,
    pub(crate) mesh: SavedMesh,
    /// Those of every stage.
    pub(crate) parameters: Vec<ParameterEntry>,
    pub(crate) sharded: Vec<ShardedTensor>,
    /// Tensors that each rank saves whole and for itself, such as its generators' states, by their names in the file.
    pub(crate) per_rank: Vec<(String, Tensor)>,
}

/// A weight, or optimizer state of a weight's shape. The ranks divide it among their files.
pub(crate) struct ShardedTensor {
    /// [`WEIGHT`], or the name of the optimizer's state.
    pub(crate) kind: String,
    pub(crate) parameter: ParameterEntry,
    /// What this rank holds: all of its tensor-parallel slice, or only its flat shard of that.
    pub(crate) local: Tensor,
}

impl ShardedTensor {
    /// The flat elements that go into this rank's file, if any do.
    fn stored_part(&self, mesh: SavedMesh, rank: usize) -> Result<Option<Tensor>> {
        let Some(holder) = mesh.holder_at(&self.parameter, rank) else { return Ok(None) };
        let numel: usize = mesh.slice_shape(&self.parameter, holder.tp_rank).iter().product();
        let range = mesh.stored_range(&self.parameter, holder);
        if range.is_empty() {
            return Ok(None);
        }
        let flat = self.local.detach()?.flatten(0, -1)?;
        let is_already_a_shard = flat.numel() < numel;
        Ok(Some(if is_already_a_shard { flat } else { flat.narrow(0, range.start, range.len())? }))
    }
}

impl StateDict {
    /// The tensors of this rank's file.
    pub(super) fn rank_tensors(&self, rank: usize) -> Result<Vec<(String, Tensor)>> {
        let mut tensors = self.per_rank.clone();
        for tensor in &self.sharded {
            if let Some(part) = tensor.stored_part(self.mesh, rank)? {
                tensors.push((format!("{}/{}", tensor.kind, tensor.parameter.name), part));
            }
        }
        Ok(tensors)
    }

    /// It lists no files yet.
    pub(super) fn into_manifest(self) -> Manifest {
        let Self { progress, identity, settings, notes, mesh, parameters, .. } = self;
        Manifest { progress, identity, settings, notes, mesh, parameters, files: Vec::new() }
    }
}
