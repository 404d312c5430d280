//! What NVIDIA's cards offer beside PyTorch's operators: kernels that are compiled at run time, and graphs.
//!
//! A simulated card has both too. It compiles the same kernels for the host.

mod driver;
mod graph;
mod launch;
mod nvrtc;
mod on_host;

use std::sync::{Mutex, OnceLock};

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

pub use self::graph::Graph;
pub(crate) use self::graph::Methods as GraphMethods;
pub(crate) use self::launch::Parameter;
pub use self::launch::{Argument, Grid, Kernel, launched_kernels};
pub use self::nvrtc::{Compiled, Nvrtc};
pub(crate) use self::on_host::Entry;
use crate::ffi::{describe, get_or_make};
use crate::open::Request;
use crate::preload::preload_for;
use crate::{Device, Error, Result, installation};

const LIBRARY: &str = "libtorch_cuda";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Card {
    Real,
    Simulated,
}

/// Set if this process's accelerator is NVIDIA's.
static CARD: OnceLock<Card> = OnceLock::new();

pub(crate) fn note_opened(request: &Request) {
    if request.card().build.library == Some(LIBRARY) {
        CARD.get_or_init(|| if request.simulate { Card::Simulated } else { Card::Real });
    }
}

/// Whether the device can launch a [`Kernel`] and capture a [`Graph`].
pub fn is_available(device: Device) -> bool {
    CARD.get().is_some() && device != Device::CPU && device != Device::META
}

fn is_simulated() -> bool {
    CARD.get() == Some(&Card::Simulated)
}

/// Finds functions in PyTorch's CUDA library, or in one that it links to. So they are of the release that it uses.
fn bind_once<T>(cell: &'static OnceLock<T>, bind: fn(Library) -> Result<T, libloading::Error>) -> Result<&'static T> {
    static BINDING: Mutex<()> = Mutex::new(());
    get_or_make(cell, &BINDING, || {
        let installation = installation()?;
        let path = installation.found.library(LIBRARY);
        if CARD.get().is_none() {
            preload_for(LIBRARY, installation);
        }
        // SAFETY: the initialisers that run, if they have not yet, are those of PyTorch and of the vendor's runtime.
        let library = unsafe { Library::open(Some(&path), RTLD_LAZY | RTLD_LOCAL) };
        library.and_then(bind).map_err(|error| unusable(&path.display().to_string(), &error))
    })
}

fn unusable(library: &str, error: &libloading::Error) -> Error {
    Error::Setup(format!("cannot use {library}: {}", describe(error)))
}
