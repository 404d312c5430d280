//! Loading the simulated device, as strict as the vendor's file says that the real one is.

use std::ffi::{CString, c_char};
use std::ptr::null;
use std::sync::OnceLock;

use hasten_hardware::internal::{Flash, Layer, Obstacle, Support};

use crate::cuda::{Entry, Parameter};
use crate::ffi::{self, Status, symbols};
use crate::open::{Request, Unusable};
use crate::setup::{HostPython, Installation, Part, Setup};
use crate::{DType, Tensor, bug};

/// `bridge/simulator/profile.h` is the other side.
#[repr(C)]
pub(crate) struct Profile {
    name: *const c_char,
    kind: i8,
    devices: i8,
    capacity: u64,
    largest_allocation: u64,
    missing_types: u64,
    fp8_limit: f64,
    float64_error: *const c_char,
    out_of_memory_text: *const c_char,
    free_memory_error: *const c_char,
    fused_optimizer_error: *const c_char,
    autocast_rules: [*const c_char; 2],
    optional_operators: *const c_char,
    broken_operator: *const c_char,
    flash: Flash,
    efficient_attention: bool,
    plans_attention: bool,
    host_generators: bool,
    averages: bool,
    synchronizes_streams: bool,
    launches_late: bool,
    falls_back_to_host: bool,
    ignores_grad_scale: bool,
    narrows_results: bool,
}

/// What a simulated device has been asked to do since the process began.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SimulationCounts {
    /// Operator calls, apart from views, and launches of kernels and graphs.
    pub calls: u64,
    /// Distinct pairs of an operator and its inputs' shapes, each of which some devices must compile.
    pub shapes: u64,
    /// Reads by the host, each of which would wait for the device.
    pub waits: u64,
    /// The most bytes that tensors have held on it.
    pub peak_memory: u64,
    /// Copies from the host that are not queued, each of which would wait for the device too.
    pub blocking_uploads: u64,
    /// The bytes of each call's operands and results, added up: what the device would read and write.
    pub bytes: u64,
}

symbols! {
    pub(crate) struct Simulator = "hasten_" {
        fn last_error() -> *const c_char;
        fn simulate(*const Profile) -> Status;
        fn counters(*mut SimulationCounts);
        fn launch(*const c_char, Entry, u32, u32, *const Parameter, u32, *const Tensor, usize, usize) -> Status;
        // Only the bridge calls these, with their arguments.
        fn graph_construct();
        fn graph_destruct();
        fn graph_begin();
        fn graph_end();
        fn graph_replay();
    }
}

static SIMULATOR: OnceLock<Simulator> = OnceLock::new();

pub(crate) fn loaded() -> crate::Result<&'static Simulator> {
    let Some(simulator) = SIMULATOR.get() else { bug!("no device is simulated") };
    Ok(simulator)
}

pub(crate) fn start(request: &Request, installation: &Installation) -> Result<(), Unusable> {
    let library = Setup::from_env()?.compile(Part::Simulator, installation)?;
    // The host allocator must be in place before the simulator draws on it.
    ffi::bridge()?;
    let simulator = ffi::load(&library, installation, Simulator::bind)?;
    // `import torch` loads the accelerator's library that it was built with, and libtorch drives only one.
    let remedy = if HostPython::has_imported_torch() {
        "Use a PyTorch that was built for the CPU alone, or launch without the simulation"
    } else {
        "Make the Accelerator before the first tensor, in a new process"
    };
    // SAFETY: the profile's texts are never freed, and the lock in `open` makes this the only call.
    unsafe { (simulator.simulate)(&profile(request)) }
        .check_with(simulator.last_error, "simulate")
        .map_err(|error| Obstacle::new(Layer::Setting, error.to_string(), remedy))?;
    SIMULATOR.get_or_init(|| simulator);
    Ok(())
}

fn profile(request: &Request) -> Profile {
    let (vendor, card) = (request.kind.vendor(), request.card());
    let quirks = &vendor.quirks;
    let text = |text: Option<&str>| {
        text.and_then(|text| CString::new(text).ok()).map_or(null(), |text| text.into_raw().cast_const())
    };
    let fp8 = [DType::F8_E4M3, DType::F8_E5M2];
    let lacks: [(bool, &[DType]); 5] = [
        (!card.float64, &[DType::F64, DType::COMPLEX128]),
        (card.bf16 == Support::Absent, &[DType::BF16]),
        (card.fp16 == Support::Absent, &[DType::F16]),
        (card.fp8 == Support::Absent, &fp8),
        (true, &[DType::F8_E4M3_FNUZ, DType::F8_E5M2_FNUZ]),
    ];
    let missing = lacks.into_iter().filter(|(is_missing, _)| *is_missing).flat_map(|(_, types)| types);
    let attention = (quirks.fused_attention)(card);
    Profile {
        name: text(Some(vendor.name)),
        kind: vendor.torch_code,
        devices: if quirks.one_device_per_process { 1 } else { i8::try_from(request.cards.len()).unwrap_or(i8::MAX) },
        capacity: card.memory.unwrap_or(u64::MAX),
        largest_allocation: card.largest_allocation.unwrap_or(u64::MAX),
        missing_types: missing.fold(0, |bits, dtype| bits | 1 << dtype.0),
        fp8_limit: card.fp8_limit.unwrap_or(0.0),
        float64_error: text(Some(quirks.float64_error)),
        out_of_memory_text: text(if quirks.standard_allocator {
            None
        } else {
            quirks.out_of_memory_texts.first().copied()
        }),
        free_memory_error: text(quirks.free_memory_error),
        fused_optimizer_error: text(if card.float64 { None } else { quirks.fused_optimizer_error }),
        autocast_rules: quirks.autocast_rules.map(|names| text(Some(names))),
        optional_operators: text(Some(quirks.optional_operators)),
        broken_operator: text(request.host.variable("HASTEN_SIMULATE_BROKEN")),
        flash: attention.flash,
        efficient_attention: attention.efficient,
        plans_attention: quirks.plans_attention,
        synchronizes_streams: quirks.synchronizes_streams,
        launches_late: quirks.launches_late,
        falls_back_to_host: quirks.falls_back_to_host,
        ignores_grad_scale: quirks.ignores_grad_scale,
        narrows_results: quirks.narrows_results,
        host_generators: quirks.host_generators,
        averages: vendor.backends.first().is_none_or(|backend| backend.averages),
    }
}

/// The simulated device's counts, if this process has one.
pub fn simulation_counts() -> Option<SimulationCounts> {
    let mut counts = SimulationCounts::default();
    // SAFETY: the simulator writes one `SimulationCounts` through the pointer.
    unsafe { (SIMULATOR.get()?.counters)(&raw mut counts) };
    Some(counts)
}
