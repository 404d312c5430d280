//! The bridge's C interface, and loading it. The files in `bridge/` define the other side.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::device::MemoryStats;
use crate::setup::{Installation, Setup};
use crate::{Error, Result, Tensor};

pub(crate) type Handle = *mut c_void;

#[repr(transparent)]
#[derive(Clone, Copy)]
#[must_use]
pub(crate) struct Status(i32);

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct DeviceId {
    pub(crate) kind: i8,
    pub(crate) index: i8,
}

#[repr(C)]
pub(crate) struct TensorInfo {
    pub(crate) sizes: *const usize,
    pub(crate) dimensions: usize,
    pub(crate) dtype: i8,
    pub(crate) device: DeviceId,
    pub(crate) requires_grad: bool,
}

#[repr(C)]
pub(crate) struct Closure {
    pub(crate) state: Handle,
    pub(crate) call: unsafe extern "C" fn(Handle, *const Handle, usize, *mut Handle, usize) -> bool,
    pub(crate) drop: unsafe extern "C" fn(Handle),
}

// Shapes cross the boundary as `usize` on this side and `int64_t` on the other.
const _: () = assert!(size_of::<usize>() == size_of::<i64>(), "hasten needs a 64-bit target");

macro_rules! bridge {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct Bridge {
            pub(crate) installation: Installation,
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Bridge {
            fn bind(library: &Library, installation: Installation) -> Result<Self, libloading::Error> {
                // SAFETY: the library was compiled from the sources in this crate, which define these signatures.
                unsafe { Ok(Self { installation, $($name: *library.get(concat!("hasten_", stringify!($name)))?,)* }) }
            }
        }
    };
}

bridge! {
    fn last_error() -> *const c_char;
    fn operator_find(*const c_char, *const c_char, *mut Handle) -> Status;
    fn operator_call(Handle, *const crate::dispatch::Value, usize, unsafe extern "C" fn(Handle, Handle), Handle) -> Status;

    fn tensor_clone(Handle) -> Handle;
    fn tensor_free(Handle);
    fn tensor_info(Handle, *mut TensorInfo);
    fn tensor_host_data(Handle, usize, *mut *mut u8) -> Status;

    fn grad_enabled() -> bool;
    fn set_grad_enabled(bool);
    fn set_requires_grad(Handle, bool) -> Status;
    fn grad(Handle, *mut Handle) -> Status;
    fn clear_grad(Handle) -> Status;
    fn backward(*const Tensor, *const Tensor, usize) -> Status;
    fn attach_backward(*const Tensor, usize, *const Tensor, usize, Closure, *mut Handle) -> Status;
    fn on_grad_ready(Handle, Closure) -> Status;

    fn device_count(DeviceId, *mut i32) -> Status;
    fn device_select(DeviceId) -> Status;
    fn device_synchronize(DeviceId) -> Status;
    fn thread_count(*mut i32) -> Status;
    fn generator_default(DeviceId, *mut Handle) -> Status;
    fn generator_clone(Handle, *mut Handle) -> Status;
    fn generator_free(Handle);
    fn generator_seed(Handle, u64) -> Status;
    fn generator_state(Handle, *mut Handle) -> Status;
    fn generator_set_state(Handle, Handle) -> Status;
    fn autocast(DeviceId, *mut i8) -> Status;
    fn set_autocast(DeviceId, i8) -> Status;

    fn host_install_allocator();
    fn host_memory(bool, *mut MemoryStats);
    fn host_empty_cache();
}

static BRIDGE: OnceLock<Bridge> = OnceLock::new();

/// The bridge, set up and loaded on the first call. A failure is not remembered.
pub(crate) fn bridge() -> Result<&'static Bridge> {
    static LOADING: Mutex<()> = Mutex::new(());
    if let Some(bridge) = BRIDGE.get() {
        return Ok(bridge);
    }
    let _one_loader = LOADING.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(bridge) = BRIDGE.get() {
        return Ok(bridge);
    }
    let installation = Setup::from_env()?.prepare()?;
    let bridge = load(&installation.bridge, installation.clone())?;
    Ok(BRIDGE.get_or_init(|| bridge))
}

/// For code that holds something which only the bridge can have made.
pub(crate) fn loaded() -> &'static Bridge {
    BRIDGE.get().expect("a handle exists only once the bridge is loaded")
}

fn load(path: &Path, installation: Installation) -> Result<Bridge> {
    let torch = installation.torch.clone();
    let failure = |error: libloading::Error| {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        Error::Setup(format!(
            "cannot load PyTorch from {}: {cause}\nIf a library of PyTorch's is missing, reinstall it or point \
             HASTEN_TORCH at another. To compile the bridge again, delete {}.",
            torch.display(),
            path.display()
        ))
    };
    // SAFETY: the only initialisers that run are those of libtorch and of our own bridge.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map_err(failure)?;
    // libtorch cannot be unloaded.
    let bridge = Bridge::bind(&std::mem::ManuallyDrop::new(library), installation).map_err(failure)?;
    // SAFETY: no tensor exists yet, and the lock in `bridge` keeps other threads out of libtorch.
    unsafe { (bridge.host_install_allocator)() };
    Ok(bridge)
}

impl Status {
    const OK: i32 = 0;
    const OUT_OF_MEMORY: i32 = 2;

    pub(crate) fn check(self, operation: &str) -> Result<()> {
        if self.0 == Self::OK {
            return Ok(());
        }
        // SAFETY: the bridge returns this thread's message, which stays valid until its next failed call.
        let message = unsafe { CStr::from_ptr((loaded().last_error)()) }.to_string_lossy().into_owned();
        let operation = operation.to_owned();
        Err(match self.0 {
            Self::OUT_OF_MEMORY => Error::OutOfMemory { operation, message },
            _ => Error::Torch { operation, message },
        })
    }
}
