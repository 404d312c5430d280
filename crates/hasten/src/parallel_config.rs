//! The parallelism that the settings come to, on this job's processes and device.

use std::ops::Range;

use hasten_plan::{Axis, MeshShape, shard_range};

use crate::distributed::mesh::Mesh;
use crate::{Compression, Device, Offload, Remedy, Result, Settings, Sharding, refuse};

#[derive(Clone, Debug)]
pub(crate) struct ParallelConfig {
    pub(crate) mesh: Mesh,
    pub(crate) device: Device,
    pub(crate) sharding: Sharding,
    pub(crate) offload: Offload,
    pub(crate) compression: Compression,
    pub(crate) powersgd_rank: usize,
    /// With Local SGD, the steps between averages of the weights.
    pub(crate) local_sgd_steps: Option<usize>,
}

impl Settings {
    /// The mesh that these settings come to. It refuses settings that conflict on any device.
    pub fn mesh(&self) -> Result<MeshShape> {
        let shape = match MeshShape::new(self.ranks.size, self.degrees()) {
            Ok(shape) => shape,
            Err(misfit) => refuse!(remedy: Remedy::ChangeTopology, "{misfit}"),
        };
        if shape.size(Axis::Replicate) > 1 && self.sharding == Sharding::None {
            refuse!(remedy: Remedy::ShardFully, "a shard group's size is given, and the sharding is `none`.");
        }
        let shards_over_all =
            self.sharding != Sharding::None && shape.size(Axis::Shard) > 1 && shape.size(Axis::Replicate) == 1;
        if self.compression == Compression::PowerSgd && shards_over_all {
            refuse!(
                remedy: Remedy::ShardInGroups,
                "PowerSGD compresses the sum between replicas, and with one shard group of {} there is no such sum.",
                shape.size(Axis::Shard)
            );
        }
        if self.offload == Offload::All && !self.sharding.shards_parameters() {
            refuse!(
                remedy: Remedy::ShardFully,
                "offloading everything needs full sharding, and the sharding is `{}`.",
                self.sharding
            );
        }
        if self.local_sgd == Some(0) || self.powersgd_rank == 0 || self.timeout.as_millis() == 0 {
            refuse!("the steps of Local SGD, PowerSGD's rank and the timeout must be above 0");
        }
        if self.local_sgd.is_some() && (self.sharding != Sharding::None || self.compression != Compression::None) {
            refuse!(
                "Local SGD gives each process its own weights and sends no gradients, so it cannot be combined with \
                 sharding or compression"
            );
        }
        if self.local_sgd.is_some() && self.context_parallel * self.pipeline_parallel > 1 {
            refuse!("Local SGD cannot be combined with context or pipeline parallelism. Leave one of them out.");
        }
        Ok(shape)
    }
}

impl ParallelConfig {
    /// Refuses settings that conflict, and turns off those that would do nothing here. The mesh is not yet joined.
    pub(crate) fn new(settings: &Settings, device: Device) -> Result<Self> {
        let shape = settings.mesh()?;
        let has_replicas = shape.size(Axis::Reduce) > 1;
        let has_shards = shape.size(Axis::Shard) > 1;
        let offload = if device == Device::CPU { Offload::None } else { settings.offload };
        if settings.optimizer_in_backward && (settings.ranks.size > 1 || offload != Offload::None) {
            refuse!(remedy: Remedy::ShardGradients, "the optimizer in backward is for one process without offload.");
        }
        Ok(Self {
            mesh: Mesh { shape, ..Mesh::default() },
            device,
            sharding: if has_shards || offload != Offload::None { settings.sharding } else { Sharding::None },
            offload,
            compression: if has_replicas { settings.compression } else { Compression::None },
            powersgd_rank: settings.powersgd_rank,
            local_sgd_steps: if has_replicas { settings.local_sgd } else { None },
        })
    }

    pub(crate) fn one_process() -> Self {
        Self {
            mesh: Mesh::default(),
            device: Device::CPU,
            sharding: Sharding::None,
            offload: Offload::None,
            compression: Compression::None,
            powersgd_rank: 1,
            local_sgd_steps: None,
        }
    }

    pub(crate) fn uses_local_sgd(&self) -> bool {
        self.local_sgd_steps.is_some()
    }

    /// Whether gradients go through the [`Reducer`](crate::parallel::reducer::Reducer).
    pub(crate) fn reduces_gradients(&self) -> bool {
        (self.mesh.reduce.size() > 1 && !self.uses_local_sgd()) || self.sharding.shards_gradients()
    }

    /// Whether every backward pass makes collectives, so that all replicas must run the same number of them.
    pub(crate) fn runs_in_lockstep(&self) -> bool {
        self.mesh.reduce.size() > 1 && self.sharding.shards_gradients()
    }

    /// The elements of a flat tensor that this rank owns: those of its shard, and those that it counts in a norm.
    pub(crate) fn owned_range(&self, numel: usize) -> Range<usize> {
        if self.uses_local_sgd() {
            0..numel
        } else {
            shard_range(numel, self.mesh.shard.rank(), self.mesh.shard.size())
        }
    }

    /// The elements of a flat tensor that this rank's optimizer updates.
    pub(crate) fn updated_range(&self, numel: usize) -> Range<usize> {
        if self.sharding.shards_optimizer() { self.owned_range(numel) } else { 0..numel }
    }

    /// Where the optimizer works.
    pub(crate) fn optimizer_device(&self) -> Device {
        if self.offload == Offload::None { self.device } else { Device::CPU }
    }

    /// Where the shards of fully sharded weights are kept.
    pub(crate) fn shard_device(&self) -> Device {
        if self.offload == Offload::All { Device::CPU } else { self.device }
    }
}
