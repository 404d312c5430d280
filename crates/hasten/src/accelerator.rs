//! The start of every program: settings, resolved once into a device, a precision and a place among the processes.

use std::rc::Rc;

use hasten_plan::derive_seed;
use hasten_torch::internal::Install;
use hasten_torch::{Generator, with_grad};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::dispatch::visit::Visit;
use crate::distributed::mesh::Mesh;
use crate::model::pass::Wrapper;
use crate::model::recompute::Recompute;
use crate::parallel::boundary::Boundary;
use crate::parallel::layout::Layout;
use crate::parallel::residence::Residence;
use crate::precision::Arithmetic;
use crate::{
    Builder, Dataset, DeviceHandle, Group, Loader, Offload, Optimizer, Parameters, Pass, Precision, Result, Run,
    Settings, Sharding, refuse,
};

/// The uses of the seed, each of which gets its own stream.
#[derive(Clone, Copy)]
pub(crate) enum Stream {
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
    pub(crate) arithmetic: Arithmetic,
    pub(crate) layout: Layout,
    settings: Settings,
}

impl Accelerator {
    /// An accelerator with [`Settings::from_env`].
    pub fn from_env() -> Result<Self> {
        Self::new(Settings::from_env()?)
    }

    /// Honours each setting or refuses it. In a job of several processes, it waits for the others.
    pub fn new(settings: Settings) -> Result<Self> {
        Self::on(DeviceHandle::open(&settings, Install::IfThereIsNone)?, settings)
    }

    /// On a device that is already chosen.
    #[doc(hidden)]
    pub fn on(device: DeviceHandle, settings: Settings) -> Result<Self> {
        Self::plan(device, settings)?.join()
    }

    /// One that has checked its settings and met nobody. It must [`Self::join`] before it makes a model.
    #[doc(hidden)]
    pub fn plan(device: DeviceHandle, settings: Settings) -> Result<Self> {
        crate::kernels::check_switch()?;
        let layout = Layout::new(&settings, device.device())?;
        let arithmetic = Arithmetic::new(&device, settings.precision)?;
        if settings.optimizer_in_backward && arithmetic.precision == Precision::Fp16 {
            refuse!(
                "the optimizer in backward cannot be used with fp16's loss scaling, which must see all the gradients \
                 before any update. Use bf16 or pure-bf16."
            );
        }
        Ok(Self { device, arithmetic, layout, settings })
    }

    /// Meets the other processes.
    #[doc(hidden)]
    pub fn join(mut self) -> Result<Self> {
        let Settings { seed, tensor_parallel, debug, ranks, activation_checkpointing, .. } = &self.settings;
        let Layout { sharding, offload, compression, local_steps, .. } = &self.layout;
        let terms = format!(
            "({} processes on {}, {}, seed {seed}, sharding {sharding}, offload {offload}, tensor parallelism \
             {tensor_parallel}, compression {compression}, local steps {}, activation checkpointing \
             {activation_checkpointing}, debug {debug})",
            ranks.size,
            self.device.kind(),
            self.precision(),
            local_steps.unwrap_or(1)
        );
        self.layout.mesh = Mesh::join(&self.device, &self.settings, &terms)?;
        Ok(self)
    }

    /// All the processes of the job.
    pub fn group(&self) -> &Group {
        &self.layout.mesh.world
    }

    /// The sharding in effect. One replica has none, unless it offloads.
    pub fn sharding(&self) -> Sharding {
        self.layout.sharding
    }

    /// The offload in effect. On the CPU there is none.
    pub fn offload(&self) -> Offload {
        self.layout.offload
    }

    /// This process's run of `items`. Runs differ in length by at most one, and the parts of a replica get the same.
    pub fn split_between_processes<'a, T>(&self, items: &'a [T]) -> &'a [T] {
        let replicas = &self.layout.mesh.data;
        &items[hasten_plan::even_run(items.len(), replicas.rank(), replicas.size())]
    }

    /// Each replica's values end to end, which undoes [`Self::split_between_processes`]. None is dropped or repeated.
    #[expect(clippy::needless_pass_by_value, reason = "the result takes the values' place")]
    pub fn gather_for_metrics<T: Serialize + DeserializeOwned>(&self, values: Vec<T>) -> Result<Vec<T>> {
        Ok(self.layout.mesh.data.exchange("gather_for_metrics", &values)?.into_iter().flatten().collect())
    }

    /// The chosen device.
    pub fn device(&self) -> &DeviceHandle {
        &self.device
    }

    /// The chosen precision.
    pub fn precision(&self) -> Precision {
        self.arithmetic.precision
    }

    /// Why that precision was chosen.
    pub fn precision_reason(&self) -> &'static str {
        self.arithmetic.reason
    }

    /// What it was asked to do.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The root of a new model's parameters.
    pub fn builder(&self) -> Builder {
        let largest_allocation = self.device.capabilities().largest_allocation;
        Builder::new(self.arithmetic, self.layout.clone(), largest_allocation, self.seed(Stream::Weights))
    }

    /// Starts training the trainable ones of `parameters`.
    pub fn prepare<D: Dataset>(
        &self,
        parameters: Parameters,
        optimizer: impl Into<Optimizer>,
        loader: Loader<D>,
    ) -> Result<Run<D>> {
        self.device.select()?;
        Run::new(self, parameters, optimizer.into(), loader)
    }

    /// Runs a model without dropout or gradients. If it is fully sharded or split, every process must run it as often.
    pub fn evaluate<T>(&self, body: impl FnOnce(&Pass) -> Result<T>) -> Result<T> {
        let boundary = self.boundary();
        let pass = self.pass(false, self.seed(Stream::Evaluation), &boundary)?;
        let outcome = with_grad(false, || self.arithmetic.forward(|| body(&pass)));
        boundary.clear().and(outcome)
    }

    /// [Evaluates](Self::evaluate) each example once among the processes, in batches, and gives all of them every result.
    ///
    /// The results are in the examples' order. `body` may also be called on an example whose results are dropped.
    pub fn evaluate_all<E, T: Serialize + DeserializeOwned>(
        &self,
        examples: &[E],
        batch_size: usize,
        mut body: impl FnMut(&Pass, &[E]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        if batch_size == 0 {
            refuse!("the batch size must be at least 1");
        }
        let (mut batches, mut results) = (self.split_between_processes(examples).chunks(batch_size), Vec::new());
        for _ in 0..examples.len().div_ceil(self.layout.mesh.data.size()).div_ceil(batch_size) {
            match batches.next() {
                Some(batch) => results.extend(self.evaluate(|pass| body(pass, batch))?),
                // The others need this process's shards.
                None if self.sharding() == Sharding::Full => drop(self.evaluate(|pass| body(pass, &examples[..1]))?),
                None => {}
            }
        }
        self.gather_for_metrics(results)
    }

    pub(crate) fn boundary(&self) -> Boundary {
        Boundary { residence: Rc::new(Residence::new(self.layout.mesh.data.clone())), reducer: None }
    }

    pub(crate) fn seed(&self, stream: Stream) -> u64 {
        derive_seed(self.settings.seed, stream as u64)
    }

    pub(crate) fn pass(&self, training: bool, seed: u64, boundary: &Boundary) -> Result<Pass> {
        let mut wrappers: Vec<Rc<dyn Wrapper>> = Vec::new();
        if training && self.settings.activation_checkpointing {
            wrappers.push(Rc::new(Recompute));
        }
        wrappers.extend([Rc::new(Visit) as Rc<dyn Wrapper>, Rc::new(boundary.clone())]);
        let device = self.device.device();
        let mut pass =
            Pass::new(device, training, Generator::new(device, seed)?, wrappers, self.layout.mesh.tensor.clone());
        if self.sharding() == Sharding::Full {
            pass.sharers = self.layout.mesh.data.clone();
        }
        Ok(pass)
    }
}
