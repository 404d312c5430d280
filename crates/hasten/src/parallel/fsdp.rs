//! FSDP and offload: a unit's weights are unsharded on its device only while it runs, forward or backward.
//!
//! This is ZeRO 3 (Rajbhandari et al., 2020), with the next unit prefetched. Each parameter keeps its tensor for life,
//! and only the memory under it comes and goes. So the views that the graph saved in forward are good again in backward.

use std::cell::RefCell;

use crate::distributed::shards::{GatherTarget, ShardAllGather};
use crate::model::storage::empty_storage;
use crate::parallel_config::ParallelConfig;
use crate::{Device, Group, Parameter, Result, Tensor, Unit};

pub(crate) struct Fsdp {
    parallel: ParallelConfig,
    /// The unsharded units. A unit is here once for each of its runs that is under way.
    running: RefCell<Vec<Unit>>,
    prefetched: RefCell<Option<Unshard>>,
    /// The last unit whose forward pass backward will visit.
    last_forward: RefCell<Option<Unit>>,
}

impl Fsdp {
    pub(crate) fn new(parallel: &ParallelConfig) -> Self {
        Self {
            parallel: parallel.clone(),
            running: RefCell::default(),
            prefetched: RefCell::default(),
            last_forward: RefCell::default(),
        }
    }

    /// Makes `unit`'s weights whole on its device, and prefetches those of the unit that will probably run next.
    pub(crate) fn unshard(&self, unit: &Unit, next: Option<&Unit>) -> Result<()> {
        if self.is_unsharded(unit) {
            self.running.borrow_mut().push(unit.clone());
            return Ok(());
        }
        // A prefetch of another unit is dropped before the right one begins.
        let prefetched = self.prefetched.take().filter(|prefetched| prefetched.unit.id() == unit.id());
        let unshard = match prefetched {
            Some(unshard) => unshard,
            None => Unshard::start(unit, &self.parallel.mesh.shard)?,
        };
        self.running.borrow_mut().push(unit.clone());
        unshard.wait()?;

        if let Some(next) = next
            && !self.is_unsharded(next)
        {
            self.prefetched.replace(Some(Unshard::start(next, &self.parallel.mesh.shard)?));
        }
        Ok(())
    }

    /// Frees `unit`'s whole weights, unless another of its runs is under way.
    pub(crate) fn reshard(&self, unit: &Unit) -> Result<()> {
        let position = self.running.borrow().iter().rposition(|running| running.id() == unit.id());
        if let Some(position) = position {
            self.running.borrow_mut().remove(position);
        }
        if self.is_unsharded(unit) {
            return Ok(());
        }
        let mut swaps = Vec::new();
        for parameter in unit.parameters() {
            if !parameter.is_resident() {
                swaps.push((parameter.tensor(), empty_storage(&parameter.tensor())?));
            }
        }
        Tensor::swap_each(&swaps)
    }

    /// Notes that backward will visit `unit`. Gives the unit that backward will visit after it, to prefetch then.
    pub(crate) fn record_forward(&self, unit: &Unit) -> Option<Unit> {
        self.last_forward.replace(Some(unit.clone()))
    }

    /// Ends a pass, also one that failed. What was prefetched would be out of date after an update.
    pub(crate) fn reshard_all(&self) -> Result<()> {
        self.prefetched.take();
        self.last_forward.take();
        for unit in self.running.take() {
            self.reshard(&unit)?;
        }
        Ok(())
    }

    fn is_unsharded(&self, unit: &Unit) -> bool {
        self.running.borrow().iter().any(|running| running.id() == unit.id())
    }
}

/// One unit's weights on their way to its device.
struct Unshard {
    unit: Unit,
    /// The sharded parameters, in the order of the all-gather's results.
    sharded: Vec<Parameter>,
    all_gather: ShardAllGather,
    onloads: Vec<Onload>,
}

impl Unshard {
    fn start(unit: &Unit, group: &Group) -> Result<Self> {
        let mut gathered = Vec::new();
        let mut onloads = Vec::new();
        for parameter in unit.parameters() {
            if let Some(shard) = parameter.shard().cloned() {
                let full = empty_like(&parameter.tensor())?;
                let target = GatherTarget { name: parameter.name().to_owned(), shard, full };
                gathered.push((parameter, target));
            } else if let Some(offloaded) = parameter.offloaded() {
                let source = offloaded.open(parameter.name(), true)?;
                onloads.push(Onload::start(parameter, source)?);
            }
        }
        // Parameters of one type then share buckets.
        gathered.sort_by_key(|(_, target)| target.full.dtype().size());
        let (sharded, targets) = gathered.into_iter().unzip();
        Ok(Self { unit: unit.clone(), sharded, all_gather: ShardAllGather::prefetch(group, targets)?, onloads })
    }

    fn wait(self) -> Result<()> {
        for onload in self.onloads {
            onload.finish()?;
        }
        let full_values = self.all_gather.wait()?;
        let swaps: Vec<_> = self.sharded.iter().map(Parameter::tensor).zip(full_values).collect();
        Tensor::swap_each(&swaps)
    }
}

/// An offloaded weight on its way to its device.
struct Onload {
    parameter: Parameter,
    source: Tensor,
    /// On an accelerator, the memory that the weight will fill. The CPU reads the source where it lies.
    destination: Option<Tensor>,
}

impl Onload {
    fn start(parameter: Parameter, source: Tensor) -> Result<Self> {
        let tensor = parameter.tensor();
        if tensor.device() == Device::CPU {
            return Ok(Self { parameter, source, destination: None });
        }
        let destination = empty_like(&tensor)?;
        destination.expect_copy()?;
        Ok(Self { parameter, source, destination: Some(destination) })
    }

    /// An accelerator still has the unit before in its queue, and the copy runs beside that.
    fn finish(self) -> Result<()> {
        let Some(offloaded) = self.parameter.offloaded() else { return Ok(()) };
        let value = offloaded.convert(self.source)?;
        let Some(destination) = self.destination else { return self.parameter.tensor().swap_memory(&value) };
        destination.copy_aside(&value)?;
        self.parameter.tensor().swap_memory(&destination)
    }
}

fn empty_like(tensor: &Tensor) -> Result<Tensor> {
    Tensor::empty(&tensor.shape(), tensor.dtype(), tensor.device())
}
