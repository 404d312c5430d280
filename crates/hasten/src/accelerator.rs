//! The start of every program: settings, resolved once into a device and a precision.

use std::rc::Rc;
use std::str::FromStr;

use hasten_plan::derive_seed;
use hasten_torch::{Generator, with_grad};

use crate::model::pass::Wrapper;
use crate::model::recompute::Recompute;
use crate::{
    Builder, Dataset, DeviceHandle, DeviceKind, Loader, Optimizer, Parameters, Pass, Precision, Result, Run, refuse,
};

/// What an [`Accelerator`] is asked to do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// `None` takes the best device.
    pub device: Option<DeviceKind>,
    /// `None` takes the device's best precision.
    pub precision: Option<Precision>,
    /// Decides initial weights, the order of examples and dropout masks.
    pub seed: u64,
    /// Keeps only each unit's inputs in the forward pass, and runs the unit again in backward.
    pub activation_checkpointing: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { device: None, precision: None, seed: 42, activation_checkpointing: false }
    }
}

impl Settings {
    /// The defaults, with `HASTEN_DEVICE` and `HASTEN_PRECISION` applied.
    pub fn from_env() -> Result<Self> {
        // Several copies that know nothing of each other would repeat the work and fight over the output.
        for launcher in ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"] {
            if let Some(processes) = variable::<usize>(launcher)?.filter(|&processes| processes > 1) {
                refuse!("{launcher} is {processes}, but this version of hasten trains in one process. Start one.");
            }
        }
        Ok(Self { device: variable("HASTEN_DEVICE")?, precision: variable("HASTEN_PRECISION")?, ..Self::default() })
    }
}

fn variable<T: FromStr<Err: std::fmt::Display>>(name: &str) -> Result<Option<T>> {
    match std::env::var_os(name).as_ref().map(|value| value.to_string_lossy()).as_deref() {
        None | Some("" | "auto") => Ok(None),
        Some(value) => value.parse().map(Some).or_else(|error| refuse!("{name}={value}: {error}")),
    }
}

/// The uses of the seed, each of which gets its own stream.
#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Weights,
    Order,
    Dropout,
    Evaluation,
}

/// Makes models and runs on the chosen device.
#[derive(Clone, Debug)]
pub struct Accelerator {
    device: DeviceHandle,
    precision: Precision,
    settings: Settings,
}

impl Accelerator {
    /// An accelerator with [`Settings::from_env`].
    pub fn from_env() -> Result<Self> {
        Self::new(Settings::from_env()?)
    }

    /// Honours each setting or refuses it.
    pub fn new(settings: Settings) -> Result<Self> {
        let device = DeviceHandle::choose(settings.device)?;
        let precision = settings.precision.unwrap_or(device.capabilities().precisions[0]);
        Ok(Self { device, precision, settings })
    }

    /// The chosen device.
    pub fn device(&self) -> &DeviceHandle {
        &self.device
    }

    /// The chosen precision.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Why that precision was chosen.
    pub fn precision_reason(&self) -> &'static str {
        if self.settings.precision.is_some() { "as asked" } else { "the only one that this version trains in" }
    }

    /// What it was asked to do.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The root of a new model's parameters.
    pub fn builder(&self) -> Builder {
        Builder::new(self.device.device(), self.seed(Stream::Weights))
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

    /// Runs a model without dropout or gradients.
    pub fn evaluate<T>(&self, body: impl FnOnce(&Pass) -> Result<T>) -> Result<T> {
        let pass = self.pass(false, self.seed(Stream::Evaluation))?;
        with_grad(false, || body(&pass))
    }

    pub(crate) fn seed(&self, stream: Stream) -> u64 {
        derive_seed(self.settings.seed, stream as u64)
    }

    pub(crate) fn pass(&self, training: bool, seed: u64) -> Result<Pass> {
        let mut wrappers: Vec<Rc<dyn Wrapper>> = Vec::new();
        if training && self.settings.activation_checkpointing {
            wrappers.push(Rc::new(Recompute));
        }
        let device = self.device.device();
        Ok(Pass::new(device, training, Generator::new(device, seed)?, wrappers))
    }
}
