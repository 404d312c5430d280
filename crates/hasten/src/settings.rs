//! What a program asks for, and the environment variables that ask on its behalf.

use std::time::Duration;

use hasten_hardware::Host;
use hasten_hardware::internal::Scheduler;
use hasten_plan::configs::{Imported, Training};
use hasten_plan::{Degrees, Ranks, parse_bytes};
use hasten_torch::internal::Install;
use hasten_torch::note;

use crate::device::DeviceRequest;
use crate::env::{parse_seconds, parse_switch, variable};
use crate::launch_config::import_configs;
use crate::{Compression, DeviceHandle, DeviceKind, Error, Offload, Precision, Result, Sharding, Simulation};

/// What an [`Accelerator`](crate::Accelerator) is asked to do.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(clippy::struct_excessive_bools, reason = "switches are independent of each other")]
pub struct Settings {
    /// `None` takes the best device.
    pub device: Option<DeviceKind>,
    /// Lets the CPU stand in for the device, which must then be named.
    pub simulation: Option<Simulation>,
    /// `None` takes the device's best precision.
    pub precision: Option<Precision>,
    /// Decides initial weights, the order of examples and dropout masks.
    pub seed: u64,
    /// Keeps only each unit's inputs in the forward pass, and runs the unit again in backward.
    pub activation_checkpointing: bool,
    /// Updates each weight as soon as it has its gradient, and frees that. It rules out clipping, accumulation and fp16.
    pub optimizer_in_backward: bool,
    /// This process's place in its job.
    pub ranks: Ranks,
    /// What the processes divide among them.
    pub sharding: Sharding,
    /// What is kept in host memory.
    pub offload: Offload,
    /// How many processes share each replica's [split](crate::Split) layers.
    pub tensor_parallel: usize,
    /// How many processes share each example's tokens. It is for the decoders of `hasten-models`.
    pub context_parallel: usize,
    /// How many processes each take a run of the layers. It is for those decoders too.
    pub pipeline_parallel: usize,
    /// For hybrid sharding, how many neighbouring processes share one set of shards. `None` is all that can.
    pub shard_group_size: Option<usize>,
    /// The form in which gradients travel.
    pub compression: Compression,
    /// The rank of [PowerSGD](Compression::PowerSgd)'s factors.
    pub powersgd_rank: usize,
    /// Lets each process update its own weights, and takes their mean after this many steps. It changes the result.
    pub local_sgd: Option<usize>,
    /// How long a process waits for the others.
    pub timeout: Duration,
    /// Compares the processes' shapes before each collective.
    pub debug: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            device: None,
            simulation: None,
            precision: None,
            seed: 42,
            activation_checkpointing: false,
            optimizer_in_backward: false,
            ranks: Ranks::default(),
            sharding: Sharding::None,
            offload: Offload::None,
            tensor_parallel: 1,
            context_parallel: 1,
            pipeline_parallel: 1,
            shard_group_size: None,
            compression: Compression::None,
            powersgd_rank: 4,
            local_sgd: None,
            timeout: Duration::from_mins(10),
            debug: false,
        }
    }
}

impl Settings {
    /// The defaults, with what a launcher says: the ranks, the timeout, and the sharding that its config asks for.
    ///
    /// `HASTEN_DEVICE`, `HASTEN_PRECISION`, `HASTEN_SIMULATE`, `HASTEN_SIMULATE_CARD` and `HASTEN_SIMULATE_MEMORY` apply too.
    pub fn from_env() -> Result<Self> {
        let mut settings = Self::from_own_variables()?;
        let mut imported = import_configs(None)?;
        settings.apply(&imported);
        if imported.training != Training::default() {
            imported.notices.push(
                "DeepSpeed's batch sizes, clipping, optimizer and scheduler have no effect: the program chooses its own".to_owned(),
            );
        }
        if settings.ranks.rank == 0 {
            for notice in &imported.notices {
                note(format_args!("Notice: {notice}"));
            }
        }
        Ok(settings)
    }

    /// Takes what other tools' configs ask for.
    pub(crate) fn apply(&mut self, imported: &Imported) {
        self.sharding = imported.sharding.unwrap_or(self.sharding);
        self.offload = imported.offload.unwrap_or(self.offload);
        self.tensor_parallel = imported.tensor_parallel.unwrap_or(self.tensor_parallel);
        self.context_parallel = imported.context_parallel.unwrap_or(self.context_parallel);
        self.pipeline_parallel = imported.pipeline_parallel.unwrap_or(self.pipeline_parallel);
        self.shard_group_size = imported.shard_group_size(&self.ranks, self.degrees()).or(self.shard_group_size);
        self.compression = imported.compression.unwrap_or(self.compression);
        self.activation_checkpointing = imported.activation_checkpointing.unwrap_or(self.activation_checkpointing);
        self.precision = imported.precision.map(Precision::from).or(self.precision);
    }

    /// How it asks for the processes to be divided.
    pub fn degrees(&self) -> Degrees {
        Degrees {
            pipeline: self.pipeline_parallel,
            context: self.context_parallel,
            tensor: self.tensor_parallel,
            shard_group: self.shard_group_size,
        }
    }

    /// As [`Self::from_env`], without other tools' configs.
    #[doc(hidden)]
    pub fn from_own_variables() -> Result<Self> {
        let host = Host::current();
        let defaults = Self::default();
        let card = variable(&host, "HASTEN_SIMULATE_CARD", |name| Ok(name.to_owned()))?;
        let memory = variable(&host, "HASTEN_SIMULATE_MEMORY", parse_bytes)?;
        let simulates = variable(&host, "HASTEN_SIMULATE", parse_switch)?.unwrap_or(card.is_some() || memory.is_some());
        Ok(Self {
            device: variable(&host, "HASTEN_DEVICE", str::parse)?,
            simulation: if simulates { Some(Simulation { card, memory }) } else { None },
            precision: variable(&host, "HASTEN_PRECISION", str::parse)?,
            ranks: read_ranks(&host)?,
            timeout: variable(&host, "HASTEN_TIMEOUT", parse_seconds)?.unwrap_or(defaults.timeout),
            debug: variable(&host, "ACCELERATE_DEBUG_MODE", parse_switch)?.unwrap_or(defaults.debug),
            ..defaults
        })
    }

    /// Opens the device that these settings ask for.
    #[doc(hidden)]
    pub fn open_device(&self, install: Install) -> Result<DeviceHandle> {
        self.open_device_on(&Host::current(), install)
    }

    pub(crate) fn open_device_on(&self, host: &Host, install: Install) -> Result<DeviceHandle> {
        let simulation = self.simulation.as_ref();
        DeviceRequest { host, kind: self.device, simulation, ranks: &self.ranks, install }.open()
    }

    /// The settings that all the ranks of a job must share, as phrases for a message.
    pub(crate) fn shared_facts(&self) -> Vec<String> {
        // Every field is named, so that the compiler asks whether ranks must agree on a new one.
        let Self {
            // What `None` comes to is compared, once the device is open.
            device: _,
            precision: _,
            // Each rank may have its own.
            simulation: _,
            timeout: _,
            ranks,
            seed,
            activation_checkpointing,
            optimizer_in_backward,
            sharding,
            offload,
            tensor_parallel,
            context_parallel,
            pipeline_parallel,
            shard_group_size,
            compression,
            powersgd_rank,
            local_sgd,
            debug,
        } = self;
        vec![
            format!("{} processes", ranks.size),
            format!("seed {seed}"),
            format!("activation checkpointing {activation_checkpointing}"),
            format!("the optimizer in backward {optimizer_in_backward}"),
            format!("sharding {sharding}"),
            format!("offload {offload}"),
            format!("tensor parallelism {tensor_parallel}"),
            format!("context parallelism {context_parallel}"),
            format!("pipeline parallelism {pipeline_parallel}"),
            shard_group_size.map_or_else(|| "one shard group".to_owned(), |size| format!("shard groups of {size}")),
            format!("compression {compression}"),
            format!("PowerSGD's rank {powersgd_rank}"),
            local_sgd.map_or_else(|| "no Local SGD".to_owned(), |steps| format!("Local SGD every {steps} steps")),
            format!("debug {debug}"),
        ]
    }
}

/// A launcher's ranks, or else those of the scheduler that started this process itself.
fn read_ranks(host: &Host) -> Result<Ranks> {
    let mut ranks = Ranks::read(|name| host.variable(name)).map_err(Error::refused)?;
    let has_launcher = host.variable("WORLD_SIZE").is_some_and(|size| !size.is_empty());
    if !has_launcher
        && let Some(scheduler) = Scheduler::find(host)
        && scheduler.task < scheduler.tasks
    {
        if ranks.size == 1 {
            ranks.size_variable = "the number of tasks";
        }
        ranks.rank = scheduler.task;
        ranks.size = scheduler.tasks;
        ranks.local_rank = scheduler.neighbour;
        ranks.local_size = scheduler.neighbours.max(scheduler.neighbour + 1);
    }
    Ok(ranks)
}
