//! The start of every program: settings, resolved once into a device, a precision and a place among the processes.

use std::ops::Range;
use std::rc::Rc;

use hasten_plan::{MeshShape, derive_seed};
use hasten_torch::internal::Install;
use hasten_torch::{Generator, with_grad};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::distributed::mesh::{JobRequest, Mesh};
use crate::model::pass::{Readers, Wrapper};
use crate::parallel::activation_checkpointing::ActivationCheckpointing;
use crate::parallel::device_hook::DeviceHook;
use crate::parallel::unit_hooks::UnitHooks;
use crate::parallel_config::ParallelConfig;
use crate::precision::PrecisionPolicy;
use crate::{
    Builder, Device, DeviceHandle, Group, Offload, Pass, Precision, Result, Settings, Sharding, kernels, refuse,
};

/// The uses of the seed, each of which gets its own stream.
#[derive(Clone, Copy)]
pub(crate) enum RngStream {
    Weights,
    Order,
    Dropout,
    Evaluation,
    Rounding,
}

/// Makes models and runs on the chosen device.
#[derive(Clone, Debug)]
pub struct Accelerator {
    device: DeviceHandle,
    pub(crate) policy: PrecisionPolicy,
    pub(crate) parallel: ParallelConfig,
    has_fused_optimizers: bool,
    settings: Settings,
}

impl Accelerator {
    /// An accelerator with [`Settings::from_env`].
    pub fn from_env() -> Result<Self> {
        Self::new(Settings::from_env()?)
    }

    /// Honours each setting or refuses it. In a job of several processes, it waits for the others.
    pub fn new(settings: Settings) -> Result<Self> {
        Self::on(settings.open_device(Install::IfThereIsNone)?, settings)
    }

    /// On a device that is already chosen.
    #[doc(hidden)]
    pub fn on(device: DeviceHandle, settings: Settings) -> Result<Self> {
        Self::plan(device, settings)?.join()
    }

    /// One that has checked its settings and met nobody. It must [`Self::join`] before it makes a model.
    #[doc(hidden)]
    pub fn plan(device: DeviceHandle, settings: Settings) -> Result<Self> {
        kernels::check_switch()?;
        let parallel = ParallelConfig::new(&settings, device.device())?;
        let policy = PrecisionPolicy::new(&device, settings.precision)?;
        if settings.optimizer_in_backward && policy.precision == Precision::Fp16 {
            refuse!(
                "the optimizer in backward cannot be used with fp16's loss scaling, which must see all the gradients \
                 before any update. Use bf16 or pure-bf16."
            );
        }
        // The CPU's are taken on trust, so that planning a run there does not load PyTorch.
        let has_fused_optimizers = device.device() == Device::CPU || kernels::has_fused_optimizers(device.device())?;
        Ok(Self { device, policy, parallel, has_fused_optimizers, settings })
    }

    /// Meets the other processes, unless it has already.
    #[doc(hidden)]
    pub fn join(mut self) -> Result<Self> {
        if self.group().size() > 1 {
            return Ok(self);
        }
        let mut facts = self.settings.shared_facts();
        facts.push(format!("device {}", self.device.kind()));
        facts.push(format!("precision {}", self.precision()));
        let request = JobRequest {
            ranks: &self.settings.ranks,
            shape: self.mesh(),
            timeout: self.settings.timeout,
            compares_shapes: self.settings.debug,
            facts,
        };
        self.parallel.mesh = Mesh::join(&self.device, &request)?;
        Ok(self)
    }

    /// All the processes of the job.
    pub fn group(&self) -> &Group {
        &self.parallel.mesh.world
    }

    /// How the processes are divided.
    pub fn mesh(&self) -> MeshShape {
        self.parallel.mesh.shape
    }

    /// The sharding in effect. One replica has none, unless it offloads.
    pub fn sharding(&self) -> Sharding {
        self.parallel.sharding
    }

    /// The offload in effect. On the CPU there is none.
    pub fn offload(&self) -> Offload {
        self.parallel.offload
    }

    /// This process's run of `items`. Runs differ in length by at most one, and the parts of a replica get the same.
    pub fn split_between_processes<'a, T>(&self, items: &'a [T]) -> &'a [T] {
        let replicas = &self.parallel.mesh.data;
        &items[hasten_plan::even_range(items.len(), replicas.rank(), replicas.size())]
    }

    /// Each replica's values end to end, which undoes [`Self::split_between_processes`]. None is dropped or repeated.
    #[expect(clippy::needless_pass_by_value, reason = "the result takes the values' place")]
    pub fn gather_for_metrics<T: Serialize + DeserializeOwned>(&self, values: Vec<T>) -> Result<Vec<T>> {
        Ok(self.parallel.mesh.data.all_gather_object("gather_for_metrics", &values)?.into_iter().flatten().collect())
    }

    /// The chosen device.
    pub fn device(&self) -> &DeviceHandle {
        &self.device
    }

    /// The chosen precision.
    pub fn precision(&self) -> Precision {
        self.policy.precision
    }

    /// Why that precision was chosen.
    pub fn precision_reason(&self) -> &'static str {
        self.policy.reason
    }

    /// Whether PyTorch's fused optimizers work on the device. If not, ordinary operators do the same.
    pub fn has_fused_optimizers(&self) -> bool {
        self.has_fused_optimizers
    }

    /// What it was asked to do.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The root of a new model's parameters.
    pub fn builder(&self) -> Builder {
        let largest_allocation = self.device.capabilities().largest_allocation;
        Builder::new(self.policy, self.parallel.clone(), largest_allocation, self.seed(RngStream::Weights))
    }

    /// Runs a model without dropout or gradients. If it is fully sharded or split, every process must run it as often.
    pub fn evaluate<T>(&self, body: impl FnOnce(&Pass) -> Result<T>) -> Result<T> {
        self.evaluate_for(Readers::EveryStage, body)
    }

    fn evaluate_for<T>(&self, readers: Readers, body: impl FnOnce(&Pass) -> Result<T>) -> Result<T> {
        let hooks = UnitHooks::new(&self.parallel, None);
        let pass = self.pass(false, readers, self.seed(RngStream::Evaluation), &hooks)?;
        let outcome = with_grad(false, || self.policy.autocast(|| body(&pass)));
        hooks.end_pass()?;
        let value = outcome?;
        pass.wait_for_sends()?;
        Ok(value)
    }

    /// [Evaluates](Self::evaluate) each example once among the processes, in batches, and gives all of them every result.
    ///
    /// The results are in the examples' order. `body` may also be called on an example whose results are dropped.
    pub fn evaluate_all<E, T: Serialize + DeserializeOwned>(
        &self,
        examples: &[E],
        batch_size: usize,
        body: impl FnMut(&Pass, &[E]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        if batch_size == 0 {
            refuse!("the batch size must be at least 1");
        }
        let cut = |share: &[E]| {
            let starts = (0..share.len()).step_by(batch_size);
            starts.map(|start| start..share.len().min(start.saturating_add(batch_size))).collect()
        };
        self.evaluate_in_parts(examples, cut, body)
    }

    /// As [`Self::evaluate_all`], in the batches that `cut` makes of a replica's share. It must cut alike in every process.
    pub fn evaluate_in_parts<E, T: Serialize + DeserializeOwned>(
        &self,
        examples: &[E],
        cut: impl Fn(&[E]) -> Vec<Range<usize>>,
        mut body: impl FnMut(&Pass, &[E]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let replicas = self.parallel.mesh.data.size();
        let shares = (0..replicas).map(|replica| &examples[hasten_plan::even_range(examples.len(), replica, replicas)]);
        let most_batches = shares.map(|share| cut(share).len()).max().unwrap_or(0);
        let own_share = self.split_between_processes(examples);
        let mut own_batches = cut(own_share).into_iter().map(|range| &own_share[range]);
        let mut results = Vec::new();
        for _ in 0..most_batches {
            if let Some(batch) = own_batches.next() {
                results.extend(self.evaluate_for(Readers::LastStage, |pass| body(pass, batch))?);
            } else if self.sharding().shards_parameters() {
                // The other ranks need this rank's shards.
                self.evaluate_for(Readers::LastStage, |pass| body(pass, &examples[..1]))?;
            }
        }
        let mut results = self.gather_for_metrics(results)?;
        let stages = &self.parallel.mesh.pipeline;
        if stages.size() > 1 {
            results = stages.broadcast_value(&results, stages.size() - 1)?;
        }
        Ok(results)
    }

    pub(crate) fn seed(&self, stream: RngStream) -> u64 {
        derive_seed(self.settings.seed, stream as u64)
    }

    pub(crate) fn pass(&self, training: bool, readers: Readers, seed: u64, hooks: &UnitHooks) -> Result<Pass> {
        // From the innermost out, so that a unit's weights are there when it is recomputed.
        let mut wrappers: Vec<Rc<dyn Wrapper>> = Vec::new();
        if training && self.settings.activation_checkpointing {
            wrappers.push(Rc::new(ActivationCheckpointing));
        }
        wrappers.push(Rc::new(DeviceHook));
        wrappers.push(Rc::new(hooks.clone()));

        let generator = Generator::new(self.device.device(), seed)?;
        Ok(Pass::new(&self.parallel, self.precision(), training, readers, generator, wrappers))
    }
}
