//! What the settings come to on this job's processes and device.

use std::ops::Range;

use hasten_plan::shard_range;

use crate::distributed::mesh::Mesh;
use crate::{Compression, Device, Offload, Result, Settings, Sharding, refuse};

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(crate) mesh: Mesh,
    pub(crate) device: Device,
    pub(crate) sharding: Sharding,
    pub(crate) offload: Offload,
    pub(crate) compression: Compression,
    /// With Local SGD, the steps between means of the weights.
    pub(crate) local_steps: Option<usize>,
}

impl Settings {
    /// Refuses settings that conflict on any device.
    #[doc(hidden)]
    pub fn check_topology(&self) -> Result<()> {
        let (size, parts) = (self.ranks.size, self.tensor_parallel);
        if parts == 0 || !size.is_multiple_of(parts) {
            refuse!(
                "tensor parallelism of {parts} needs a multiple of {parts} processes, and the job has {size}. Change \
                 --num-processes or --tensor-parallel."
            );
        }
        if self.offload == Offload::All && self.sharding != Sharding::Full {
            refuse!(
                "offloading everything needs full sharding, and the sharding is `{}`. Pass --shard full.",
                self.sharding
            );
        }
        if self.local_sgd == Some(0) || self.timeout.as_millis() == 0 {
            refuse!("the steps of Local SGD and the timeout must be above 0");
        }
        if self.local_sgd.is_some() && (self.sharding, self.compression) != Default::default() {
            refuse!(
                "Local SGD gives each process its own weights and sends no gradients, so it cannot be combined with sharding or compression"
            );
        }
        Ok(())
    }
}

impl Layout {
    /// Refuses settings that conflict. Those that would do nothing here are turned off. The mesh is not yet joined.
    pub(crate) fn new(settings: &Settings, device: Device) -> Result<Self> {
        settings.check_topology()?;
        let (size, parts) = (settings.ranks.size, settings.tensor_parallel);
        let (has_replicas, offload) =
            (size > parts, if device == Device::CPU { Offload::None } else { settings.offload });
        if settings.optimizer_in_backward && (size > 1 || offload != Offload::None) {
            refuse!(
                "the optimizer in backward is for one process without offload. To save as much, pass --shard gradients."
            );
        }
        Ok(Self {
            mesh: Mesh::default(),
            device,
            sharding: if has_replicas || offload != Offload::None { settings.sharding } else { Sharding::None },
            offload,
            compression: if has_replicas { settings.compression } else { Compression::None },
            local_steps: settings.local_sgd.filter(|_| has_replicas),
        })
    }

    /// Whether gradients go through the [`Reducer`](super::reducer::Reducer).
    pub(crate) fn reduces(&self) -> bool {
        (self.mesh.data.size() > 1 && self.local_steps.is_none()) || self.sharding >= Sharding::Gradients
    }

    /// Whether every process must make the same number of backward passes.
    pub(crate) fn is_in_lockstep(&self) -> bool {
        self.mesh.data.size() > 1 && self.sharding >= Sharding::Gradients
    }

    /// The elements of a flat tensor that this process answers for, in norms and in checkpoints.
    pub(crate) fn own_range(&self, length: usize) -> Range<usize> {
        if self.local_steps.is_some() {
            0..length
        } else {
            shard_range(length, self.mesh.data.rank(), self.mesh.data.size())
        }
    }

    /// The elements that this process's optimizer updates.
    pub(crate) fn updated_range(&self, length: usize) -> Range<usize> {
        if self.sharding == Sharding::None { 0..length } else { self.own_range(length) }
    }

    /// Where the optimizer works.
    pub(crate) fn optimizer_device(&self) -> Device {
        if self.offload == Offload::None { self.device } else { Device::CPU }
    }
}
