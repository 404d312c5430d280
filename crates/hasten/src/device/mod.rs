//! The device that a process trains on, and controlling it.

mod choice;
pub(crate) mod precision;

use hasten_hardware::internal::Card;
use hasten_hardware::{DeviceKind, Host};
use hasten_plan::Ranks;
use hasten_torch::internal::{Install, Unusable, simulation_counts};
use hasten_torch::{Device, Generator, MemoryStats, SimulationCounts};

pub(crate) use self::choice::DeviceRequest;
pub use self::choice::Simulation;
use self::precision::Precision;
use crate::Result;

/// The device that this process trains on. Choosing an accelerator loads PyTorch, to see that it works; choosing the
/// CPU does not. Choose before making the first tensor.
#[derive(Clone, Debug)]
pub struct DeviceHandle {
    kind: DeviceKind,
    device: Device,
    name: String,
    reason: String,
    capabilities: Capabilities,
    card: Card,
    is_simulated: bool,
    packages: Vec<String>,
    variables: Vec<(&'static str, String)>,
}

/// What a device can do. Ask this, not which device it is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Capabilities {
    /// The precisions that hasten can train in on it, best first.
    pub precisions: Vec<Precision>,
    /// Whether it computes in 64-bit floats.
    pub float64: bool,
    /// The bytes of memory that this process may use, if known.
    pub memory: Option<u64>,
    /// The bytes of the largest tensor, if it has a limit.
    pub largest_allocation: Option<u64>,
    /// Whether running out of memory is an error. On the host, the system kills the process instead.
    pub reports_out_of_memory: bool,
    /// Whether it compiles each new shape. See [`ops::padded_size`](crate::ops::padded_size).
    pub compiles_shapes: bool,
}

impl Capabilities {
    fn of(kind: DeviceKind, card: &Card) -> Self {
        Self {
            precisions: Precision::of_card(kind, card),
            float64: card.float64,
            memory: card.memory,
            largest_allocation: card.largest_allocation,
            reports_out_of_memory: kind != DeviceKind::Cpu,
            compiles_shapes: kind.vendor().quirks.compiles_shapes,
        }
    }
}

impl DeviceHandle {
    /// The device of the kind asked for, or with `None` the best one. A kind that cannot be used is refused.
    pub fn choose(wanted: Option<DeviceKind>) -> Result<Self> {
        let host = &Host::current();
        DeviceRequest {
            host,
            kind: wanted,
            simulation: None,
            ranks: &Ranks::default(),
            install: Install::IfThereIsNone,
        }
        .open()
    }

    /// A real device of one kind, or why there is none. It installs nothing.
    #[doc(hidden)]
    pub fn examine(kind: DeviceKind) -> Result<Self, String> {
        let host = &Host::current();
        let ranks = &Ranks::default();
        let request = DeviceRequest { host, kind: Some(kind), simulation: None, ranks, install: Install::Never };
        request.open_kind(kind).map_err(|unusable| match unusable {
            Unusable::Obstacle(obstacle) => obstacle.to_string(),
            Unusable::Error(error) => error.to_string(),
        })
    }

    /// Its kind.
    pub fn kind(&self) -> DeviceKind {
        self.kind
    }

    /// What to pass when making a tensor on it.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The hardware's model name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Why it was chosen.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// What it can do.
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// Whether the CPU stands in for it.
    pub fn is_simulated(&self) -> bool {
        self.is_simulated
    }

    /// What it has been asked to do, if it is simulated.
    pub fn simulation_counts(&self) -> Option<SimulationCounts> {
        if self.is_simulated { simulation_counts() } else { None }
    }

    /// The vendor's Python packages that were loaded for it.
    pub fn packages(&self) -> &[String] {
        &self.packages
    }

    pub(crate) fn card(&self) -> &Card {
        &self.card
    }

    /// What the vendor's Python packages need in the environment.
    pub(crate) fn variables(&self) -> &[(&'static str, String)] {
        &self.variables
    }

    /// How many devices of its kind this process sees.
    pub fn count(&self) -> Result<usize> {
        self.device.count()
    }

    /// The accelerators that this process may use, by number.
    pub fn all(&self) -> Result<Vec<Device>> {
        let count = match self.kind {
            DeviceKind::Cpu => 0,
            kind if kind.vendor().quirks.one_device_per_process => 1,
            _ => self.count()?,
        };
        Ok((0..count).map(|number| self.device.numbered(number)).collect())
    }

    /// Makes it the calling thread's current device.
    pub fn select(&self) -> Result<()> {
        self.device.select()
    }

    /// Waits for the work queued on it.
    pub fn synchronize(&self) -> Result<()> {
        self.device.synchronize()
    }

    /// Gives memory that is kept for reuse back to the system.
    pub fn empty_cache(&self) -> Result<()> {
        self.device.empty_cache()
    }

    /// The memory that tensors hold on it, if its allocator keeps figures.
    pub fn memory_stats(&self) -> Result<Option<MemoryStats>> {
        self.device.memory_stats()
    }

    /// The bytes that are free on an accelerator. Where it cannot say, they are those that this process does not hold.
    pub fn free_memory(&self) -> Result<Option<u64>> {
        if self.kind == DeviceKind::Cpu { Ok(None) } else { self.free_memory_of(self.device) }
    }

    pub(crate) fn free_memory_of(&self, device: Device) -> Result<Option<u64>> {
        if let Ok((free, _)) = device.capacity() {
            return Ok(Some(free));
        }
        let held = device.memory_stats()?.map(|stats| stats.reserved as u64);
        Ok(self.capabilities.memory.zip(held).map(|(total, held)| total.saturating_sub(held)))
    }

    /// The most bytes in use so far: by tensors on an accelerator that counts them, and on the CPU by the whole process.
    pub fn peak_memory(&self) -> Result<Option<u64>> {
        if self.kind == DeviceKind::Cpu {
            return Ok(hasten_hardware::internal::peak_resident_memory());
        }
        Ok(self.memory_stats()?.map(|stats| stats.peak_allocated as u64))
    }

    /// Starts measuring peak memory again from what is in use now.
    pub fn reset_peak_memory(&self) -> Result<()> {
        self.device.reset_peak_memory()
    }

    /// Seeds its global generator, which operators use when they are given none. hasten itself never draws from it.
    pub fn seed(&self, seed: u64) -> Result<()> {
        Generator::global(self.device)?.seed(seed)
    }

    /// The position of its global generator.
    pub fn random_state(&self) -> Result<Vec<u8>> {
        Generator::global(self.device)?.state()
    }

    /// Returns its global generator to a position that [`Self::random_state`] gave.
    pub fn set_random_state(&self, state: &[u8]) -> Result<()> {
        Generator::global(self.device)?.set_state(state)
    }
}

/// The size to give a dimension that varies from batch to batch: `size` itself, or on a device that compiles each new
/// shape, the next of a few sizes. [`Packing`](crate::ops::Packing) takes tokens that are padded so,
/// and a target may be [`IGNORED`](crate::ops::IGNORED).
pub fn padded_size(size: usize, device: Device) -> usize {
    if compiles_shapes(device) { hasten_plan::round_size(size) } else { size }
}

pub(crate) fn compiles_shapes(device: Device) -> bool {
    device.kind().is_some_and(|kind| kind.vendor().quirks.compiles_shapes)
}
