//! What a program asks for, and the environment variables that ask on its behalf.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use hasten_hardware::Host;
use hasten_hardware::internal::Scheduler;
use hasten_plan::configs::{Imported, Training, from_deepspeed, from_launcher};
use hasten_plan::{Ranks, parse_bytes};
use hasten_torch::note;

use crate::{Compression, DeviceKind, Error, Offload, Precision, Result, Sharding};

const LARGEST_CONFIG: u64 = 1 << 20;

/// What an [`Accelerator`](crate::Accelerator) is asked to do.
#[derive(Clone, Debug)]
#[non_exhaustive]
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
    /// The type in which gradients travel.
    pub compression: Compression,
    /// Lets each process update its own weights, and takes their mean after this many steps. It changes the result.
    pub local_sgd: Option<usize>,
    /// How long a process waits for the others.
    pub timeout: Duration,
    /// Compares the processes' shapes before each collective.
    pub debug: bool,
}

/// A simulated device. The default is the vendor's usual card, with its real memory.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Simulation {
    /// The model of card. A name that is not known is refused, with those that are.
    pub card: Option<String>,
    /// The bytes of memory on each card.
    pub memory: Option<u64>,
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
            compression: Compression::None,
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
        settings.apply(&imported)?;
        if imported.training != Training::default() {
            imported.notices.push(
                "DeepSpeed's batch sizes, clipping, optimizer and scheduler have no effect: the program chooses its own".to_owned(),
            );
        }
        imported
            .notices
            .iter()
            .filter(|_| settings.ranks.rank == 0)
            .for_each(|notice| note(format_args!("Notice: {notice}")));
        Ok(settings)
    }

    /// Takes what other tools' configs ask for.
    #[doc(hidden)]
    pub fn apply(&mut self, imported: &Imported) -> Result<()> {
        self.sharding = imported.sharding.unwrap_or(self.sharding);
        self.offload = imported.offload.unwrap_or(self.offload);
        self.tensor_parallel = imported.tensor_parallel.unwrap_or(self.tensor_parallel);
        self.compression = imported.compression.unwrap_or(self.compression);
        self.activation_checkpointing = imported.activation_checkpointing.unwrap_or(self.activation_checkpointing);
        self.precision = imported.precision.map(str::parse).transpose().map_err(Error::Refused)?.or(self.precision);
        Ok(())
    }

    /// As [`Self::from_env`], without other tools' configs.
    #[doc(hidden)]
    pub fn from_own_variables() -> Result<Self> {
        let host = Host::current();
        let card = variable(&host, "HASTEN_SIMULATE_CARD", |name| Ok(name.to_owned()))?;
        let memory = variable(&host, "HASTEN_SIMULATE_MEMORY", parse_bytes)?;
        let simulates = variable(&host, "HASTEN_SIMULATE", switch)?.unwrap_or(card.is_some() || memory.is_some());
        Ok(Self {
            device: variable(&host, "HASTEN_DEVICE", str::parse)?,
            simulation: simulates.then_some(Simulation { card, memory }),
            precision: variable(&host, "HASTEN_PRECISION", str::parse)?,
            ranks: ranks(&host)?,
            timeout: variable(&host, "HASTEN_TIMEOUT", parse_seconds)?.unwrap_or(Self::default().timeout),
            debug: variable(&host, "ACCELERATE_DEBUG_MODE", switch)?.unwrap_or(false),
            ..Self::default()
        })
    }
}

/// Whether operations may use their fast forms. It holds for the whole process, so it is no field of [`Settings`].
pub(crate) fn fast_kernels_switch() -> Result<bool> {
    Ok(variable(&Host::current(), "HASTEN_FAST_KERNELS", switch)?.unwrap_or(true))
}

/// The launch config, under the DeepSpeed JSON that is given or that it names.
pub fn import_configs(deepspeed: Option<&Path>) -> Result<Imported> {
    let host = Host::current();
    let (mut imported, named) = from_launcher(|name| host.variable(name)).map_err(Error::Refused)?;
    let Some(path) = deepspeed.or(named.map(Path::new)) else { return Ok(imported) };
    let (name, json) = match path.to_str().filter(|text| text.trim_start().starts_with('{')) {
        Some(json) => ("the DeepSpeed config".to_owned(), Ok(json.to_owned())),
        None => (path.display().to_string(), read_config(path)),
    };
    let earlier = imported.notices.len();
    json.and_then(|json| from_deepspeed(&json, &mut imported))
        .map_err(|problem| Error::Refused(format!("{name}: {problem}")))?;
    imported.notices[earlier..].iter_mut().for_each(|notice| *notice = format!("{name}: {notice}"));
    Ok(imported)
}

fn read_config(path: &Path) -> Result<String, String> {
    let mut text = String::new();
    match std::fs::File::open(path).and_then(|file| file.take(LARGEST_CONFIG + 1).read_to_string(&mut text)) {
        Ok(bytes) if bytes as u64 > LARGEST_CONFIG => {
            Err("a config may hold at most 1 MiB. Is this the right file?".to_owned())
        }
        Ok(_) => Ok(text),
        Err(error) => Err(format!("cannot read the DeepSpeed config: {error}. It must be a JSON file in UTF-8.")),
    }
}

/// A launcher's, or else those of the scheduler that started this process itself.
fn ranks(host: &Host) -> Result<Ranks> {
    let mut ranks = Ranks::read(|name| host.variable(name)).map_err(Error::Refused)?;
    let has_launcher = host.variable("WORLD_SIZE").is_some_and(|size| !size.is_empty());
    if let Some(scheduler) = Scheduler::find(host).filter(|it| !has_launcher && it.task < it.tasks) {
        ranks.size_variable = if ranks.size > 1 { ranks.size_variable } else { "the number of tasks" };
        (ranks.rank, ranks.size, ranks.local_rank) = (scheduler.task, scheduler.tasks, scheduler.neighbour);
        ranks.local_size = scheduler.neighbours.max(scheduler.neighbour + 1);
    }
    Ok(ranks)
}

/// At most a year, which no clock overflows on.
pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse::<f64>().ok().filter(|seconds| *seconds >= 0.001);
    seconds
        .map(|seconds| Duration::from_secs_f64(seconds.min(3.2e7)))
        .ok_or_else(|| "it must be a number of seconds above 0".to_owned())
}

fn variable<T>(host: &Host, name: &str, parse: fn(&str) -> Result<T, String>) -> Result<Option<T>> {
    let parse = |value| parse(value).map_err(|problem| Error::Refused(format!("{name}={value}: {problem}")));
    host.variable(name).filter(|value| !["", "auto"].contains(value)).map(parse).transpose()
}

fn switch(value: &str) -> Result<bool, String> {
    match value.to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Ok(true),
        "0" | "off" | "no" | "false" => Ok(false),
        _ => Err("it must be 1 or 0".to_owned()),
    }
}
