//! Bringing an accelerator up: its Python packages, then its library or the simulator, then the device itself.

use std::sync::{Mutex, PoisonError};

use hasten_hardware::internal::{Card, Layer, Obstacle, Package, Seat};
use hasten_hardware::{DeviceKind, Host};
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use crate::device::CARD_MEMORY;
use crate::ffi::{self, DeviceId, describe};
use crate::interpreter::{Failure, Interpreter};
use crate::note;
use crate::preload::preload_for;
use crate::setup::{HostPython, Install, Installation, Need, Setup};
use crate::upload::Queue;
use crate::{DType, Device, Error, Tensor, simulator};

const TORCH_BESIDE_SIMULATOR: &str = "torch cannot be imported beside a simulated device";

/// Why a device was not opened.
#[derive(Debug)]
pub enum Unusable {
    /// Something that this device needs is missing. Another may do.
    Obstacle(Obstacle),
    /// Something failed that every device needs, such as the compiler.
    Error(Error),
}

impl From<Obstacle> for Unusable {
    fn from(obstacle: Obstacle) -> Self {
        Self::Obstacle(obstacle)
    }
}

impl From<Error> for Unusable {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// The accelerator to open.
pub struct Request<'a> {
    pub host: &'a Host,
    pub kind: DeviceKind,
    /// The visible cards, of which there is at least one.
    pub cards: &'a [Card],
    pub local_rank: usize,
    pub local_size: usize,
    pub simulate: bool,
    pub install: Install,
}

/// An accelerator that has computed a product.
#[derive(Clone, Debug)]
pub struct Opened {
    pub device: Device,
    /// The vendor's Python packages that were imported.
    pub packages: Vec<String>,
    /// The variables that the vendor's Python packages need.
    pub variables: Vec<(&'static str, String)>,
}

impl Request<'_> {
    /// This process's card. Where PyTorch counts more than were found, they are taken to be like the last.
    pub fn card(&self) -> &Card {
        &self.cards[self.local_rank.min(self.cards.len() - 1)]
    }

    /// What a process can be only one of.
    fn identity(&self) -> String {
        if !self.simulate {
            return self.kind.to_string();
        }
        format!("a simulated {} of {} bytes", self.card().name, self.card().memory.unwrap_or_default())
    }

    fn check_rank(&self, count: usize) -> Result<(), Obstacle> {
        if self.local_rank < count {
            return Ok(());
        }
        let cause = format!("the local rank is {}, and only {count} of these devices can be seen", self.local_rank);
        Err(Obstacle::new(Layer::Setting, cause, format!("Start at most {count} processes on this machine")))
    }
}

/// Loads what the device needs, once in a process, and proves that it computes.
pub fn open(request: &Request) -> Result<Opened, Unusable> {
    /// The accelerator whose library is loaded, and its packages.
    static LOADED: Mutex<Option<(String, Vec<String>)>> = Mutex::new(None);
    let vendor = request.kind.vendor();
    if vendor.quirks.one_device_per_process || request.simulate {
        request.check_rank(request.cards.len())?;
    }
    let (card_name, card_id) = (request.card().name.as_str(), request.card().id.as_deref());
    let seat = Seat { card_name, card_id, local_rank: request.local_rank, local_size: request.local_size };
    let mut variables = (vendor.environment)(request.host, &seat);
    if (vendor.step_marker)(request.host).is_none() {
        variables.extend(vendor.own_environment.iter().map(|&(name, value)| (name, value.to_owned())));
    }

    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    let was_late = loaded.is_none() && ffi::is_loaded();
    let packages = match &*loaded {
        Some((identity, packages)) if *identity == request.identity() => packages.clone(),
        Some((identity, _)) => {
            let cause = format!("this process has loaded {identity}, and PyTorch drives one accelerator in a process");
            return Err(Obstacle::new(
                Layer::Build,
                cause,
                format!("Run another process with {} as its device", request.kind),
            )
            .into());
        }
        None => loaded.insert((request.identity(), load(request, &variables)?)).1.clone(),
    };
    drop(loaded);

    let index = if vendor.quirks.one_device_per_process { 0 } else { request.local_rank };
    let device = Device(DeviceId { kind: vendor.torch_code, index: i8::try_from(index).unwrap_or(i8::MAX) });
    let dead = |words: String| {
        if was_late {
            let remedy = "Make the Accelerator before the first tensor";
            return Obstacle::new(
                Layer::Build,
                format!("PyTorch was used before the device was chosen ({words})"),
                remedy,
            );
        }
        Obstacle::new(Layer::Driver, words, request.card().build.driver_remedy)
    };
    let failed = |error: Error| dead(error.to_string().lines().next().unwrap_or_default().to_owned());
    Interpreter::clean_up_at_exit();
    device.start().map_err(failed)?;
    match device.count().map_err(failed)? {
        0 => return Err(dead(format!("PyTorch sees no {}", vendor.hardware)).into()),
        _ if vendor.quirks.one_device_per_process => {}
        count => request.check_rank(count)?,
    }
    let product = device.select().and_then(|()| {
        let threes = Tensor::full(&[2, 2], 3.0, DType::F32, device)?;
        threes.matmul(&threes)?.to_vec::<f32>()
    });
    // Again, so that it comes before the destructors of what the device has made since.
    Interpreter::clean_up_at_exit();
    match product.map_err(failed)? {
        product if product == [18.0; 4] => {
            if vendor.quirks.queues_uploads {
                Queue::open(device, request.simulate);
            }
            // A Python program's attention is its own to choose.
            if vendor.quirks.plans_attention && !HostPython::has_imported_torch() {
                // SAFETY: this clears a flag of libtorch's.
                unsafe { (ffi::bridge()?.avoid_planned_attention)() };
            }
            crate::cuda::note_opened(request);
            if let Some(memory) = request.card().memory {
                CARD_MEMORY.get_or_init(|| memory);
            }
            Ok(Opened { device, packages, variables })
        }
        product => Err(dead(format!("a product that should be 18 was {product:?}")).into()),
    }
}

/// Gives the packages that were imported.
fn load(request: &Request, variables: &[(&str, String)]) -> Result<Vec<String>, Unusable> {
    let build = request.card().build;
    let need = Need { host: request.host, kind: request.kind, card: request.card(), install: request.install };
    let installation =
        ffi::choose_installation(|| Setup::from_env()?.prepare_for((!request.simulate).then_some(&need)))?;
    if !request.simulate && !HostPython::has_imported_torch() {
        set_defaults(request);
    }
    let mut packages = Vec::new();
    for package in request.kind.vendor().packages {
        packages.extend(import(package, installation, variables, request.simulate)?);
    }
    if request.simulate {
        simulator::start(request, installation)?;
    } else if let Some(library) = build.library {
        let path = installation.found.library(library);
        if !HostPython::has_imported_torch() {
            preload_for(library, installation);
        }
        // SAFETY: the initialisers that run are those of PyTorch's own library and of the vendor's runtime.
        let library = unsafe { Library::open(Some(&path), RTLD_LAZY | RTLD_LOCAL) }.map_err(|error| {
            let cause = format!("cannot load {}: {}", path.display(), describe(&error));
            let remedy = format!(
                "Choose the device before the first tensor. Reinstall PyTorch with its dependencies, or leave that \
                 environment and run `hasten setup --device {}`",
                request.kind
            );
            Obstacle::new(Layer::Build, cause, remedy)
        })?;
        // It has registered itself with libtorch, so it must stay.
        std::mem::forget(library);
    }
    ffi::bridge()?;
    Ok(packages)
}

/// PyTorch's libraries read these once, as they load or on first use.
fn set_defaults(request: &Request) {
    for (name, value) in (request.kind.vendor().default_environment)(request.host, request.card()) {
        // SAFETY: Rust's own readers take a lock, and the device's library has not started its threads. C code on
        // another thread of the program must not read the environment while a device is being chosen.
        unsafe { std::env::set_var(name, value) };
        if request.local_rank == 0 {
            note(format_args!("Notice: using {name}={value}. Set it yourself to choose otherwise."));
        }
    }
}

/// Gives the package's title and version, if it is installed and has loaded.
fn import(
    package: &Package,
    installation: &Installation,
    variables: &[(&str, String)],
    simulate: bool,
) -> Result<Option<String>, Obstacle> {
    let (title, python) = (package.title, installation.python.as_ref());
    let Some(version) = python
        .filter(|python| python.find_module(package.module).is_some())
        .map(|python| python.module_version(package.module))
    else {
        return Ok(None);
    };
    let outcome = match version.as_ref().and_then(|version| (package.mismatch)(version, &installation.version)) {
        Some(mismatch) => Err(Failure::from(mismatch)),
        None => Interpreter::get(python, &installation.found, simulate.then_some(TORCH_BESIDE_SIMULATOR)).and_then(
            |interpreter| {
                interpreter.set_variables(variables)?;
                interpreter.import(package.module)
            },
        ),
    };
    match (outcome, package.required) {
        (Ok(()), _) => {
            let name = version.map_or_else(|| title.to_owned(), |version| format!("{title} {version}"));
            package.notice.iter().for_each(|notice| note(format_args!("Notice: using {name}. {notice}.")));
            return Ok(Some(name));
        }
        (Err(Failure { needed_torch: true, .. }), _) if simulate => {
            note(format_args!("Notice: {title} is not loaded, because {TORCH_BESIDE_SIMULATOR}"));
        }
        (Err(Failure { words, .. }), Some(remedy)) => {
            return Err(Obstacle::new(Layer::Plugin, format!("{title} did not load: {words}"), remedy));
        }
        (Err(Failure { words, .. }), None) => {
            note(format_args!("Warning: {title} is installed but is not used ({words}). Going on with stock PyTorch."));
        }
    }
    Ok(None)
}
