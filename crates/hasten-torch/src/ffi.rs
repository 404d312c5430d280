//! The bridge's C interface, and loading it. The files in `bridge/` define the other side.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use hasten_hardware::DeviceKind;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::device::MemoryStats;
use crate::preload::preload_for;
use crate::setup::{HostPython, Installation, Setup};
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

/// A struct of a library's functions, whose symbols are the fields' names after a prefix.
macro_rules! symbols {
    ($(#[$meta:meta])* $visibility:vis struct $library:ident = $prefix:literal {
        $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*
    }) => {
        $(#[$meta])*
        $visibility struct $library {
            $($visibility $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $library {
            fn bind(library: libloading::os::unix::Library) -> Result<Self, libloading::Error> {
                // Neither libtorch nor Python can be unloaded.
                let library = std::mem::ManuallyDrop::new(library);
                // SAFETY: the declarations are those of the library's source.
                unsafe { Ok(Self { $($name: *library.get(concat!($prefix, stringify!($name)))?,)* }) }
            }
        }
    };
}
pub(crate) use symbols;

symbols! {
    pub(crate) struct Bridge = "hasten_" {
        fn last_error() -> *const c_char;
        fn operator_find(*const c_char, *const c_char, *mut Handle) -> Status;
        fn operator_schema(Handle) -> *const c_char;
        fn operator_has_kernel(Handle, DeviceId, *mut bool) -> Status;
        fn operator_call(Handle, *const crate::dispatch::Value, usize, unsafe extern "C" fn(Handle, Handle), Handle) -> Status;

        fn tensor_clone(Handle) -> Handle;
        fn tensor_share(Handle) -> Handle;
        fn tensor_address(Handle) -> Handle;
        fn tensor_free(Handle);
        fn tensor_info(Handle, *mut TensorInfo);
        fn tensor_host_data(Handle, usize, *mut *mut u8) -> Status;
        fn tensor_swap_memory(Handle, Handle) -> Status;
        fn tensor_forbid_reading(Handle, *const u8, usize) -> Status;
        fn tensor_host_empty(*const usize, usize, i8, *mut Handle) -> Status;
        fn tensor_is_contiguous(Handle) -> bool;
        fn tensor_version(Handle) -> u32;
        fn tensor_host_memory(Handle, bool, *mut *mut u8, *mut usize) -> Status;
        fn tensor_memory(Handle, bool, *mut *mut u8) -> Status;
        fn tensor_strides(Handle) -> *const usize;
        fn on_threads(usize, unsafe extern "C" fn(*const c_void), *const c_void) -> Status;
        fn tensor_over(*const u8, i64, Handle, unsafe extern "C" fn(Handle), *mut Handle) -> Status;
        fn tensor_expect_copy(Handle) -> Status;
        fn tensor_copy_aside(Handle, Handle) -> Status;
        fn visit(*const DeviceId);

        fn grad_enabled() -> bool;
        fn set_grad_enabled(bool);
        fn set_requires_grad(Handle, bool) -> Status;
        fn grad(Handle, *mut Handle) -> Status;
        fn set_grad(Handle, Handle) -> Status;
        fn clear_grad(Handle) -> Status;
        fn backward(*const Tensor, *const Tensor, usize) -> Status;
        fn attach_backward(*const Tensor, usize, *const Tensor, usize, Closure, *mut Handle) -> Status;
        fn on_grad_ready(Handle, Closure) -> Status;

        fn device_start(DeviceId) -> Status;
        fn device_count(DeviceId, *mut i32) -> Status;
        fn device_select(DeviceId) -> Status;
        fn device_synchronize(DeviceId) -> Status;
        fn device_memory(DeviceId, bool, *mut MemoryStats, *mut bool) -> Status;
        fn device_capacity(DeviceId, *mut u64, *mut u64) -> Status;
        fn device_empty_cache(DeviceId) -> Status;
        fn avoid_planned_attention();
        fn graph_capture_begin(*const crate::cuda::GraphMethods, DeviceId, *mut Handle) -> Status;
        fn graph_capture_end(Handle) -> Status;
        fn graph_launch(Handle) -> Status;
        fn graph_free(Handle);
        fn upcast_matmuls(DeviceId, i8);
        fn upcasts_matmuls(DeviceId, i8) -> bool;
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
        fn host_unmap_freed_blocks();
        fn host_keep_freed_blocks();
        fn host_memory(bool, *mut MemoryStats);
        fn host_empty_cache();
    }
}

static INSTALLATION: OnceLock<Installation> = OnceLock::new();
static BRIDGE: OnceLock<Bridge> = OnceLock::new();

/// Sets a cell once, by one thread at a time. A failure is not remembered.
pub(crate) fn get_or_make<'a, T, E>(
    cell: &'a OnceLock<T>,
    maker: &Mutex<()>,
    make: impl FnOnce() -> Result<T, E>,
) -> Result<&'a T, E> {
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let _one_maker = maker.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let value = make()?;
    Ok(cell.get_or_init(|| value))
}

/// The process's one PyTorch, which is the first that anything chose.
pub(crate) fn choose_installation<E>(
    choose: impl FnOnce() -> Result<Installation, E>,
) -> Result<&'static Installation, E> {
    static CHOOSING: Mutex<()> = Mutex::new(());
    get_or_make(&INSTALLATION, &CHOOSING, choose)
}

/// The bridge, set up and loaded on the first call.
pub(crate) fn bridge() -> Result<&'static Bridge> {
    static LOADING: Mutex<()> = Mutex::new(());
    get_or_make(&BRIDGE, &LOADING, || {
        let installation = choose_installation(|| Setup::from_env()?.prepare())?;
        let bridge = load(&installation.bridge, installation, Bridge::bind)?;
        // A sanitizer sees where a tensor ends only if each is an allocation of its own.
        if !HostPython::has_imported_torch() && !Setup::from_env()?.is_sanitized() {
            // SAFETY: the lock keeps other threads out of libtorch, and a tensor that Python made frees itself as before.
            unsafe { (bridge.host_install_allocator)() };
        }
        Ok(bridge)
    })
}

pub(crate) fn chosen_installation() -> Option<&'static Installation> {
    INSTALLATION.get()
}

pub(crate) fn is_loaded() -> bool {
    BRIDGE.get().is_some()
}

/// For code that holds something which only the bridge can have made.
pub(crate) fn loaded() -> &'static Bridge {
    BRIDGE.get().expect("a handle exists only once the bridge is loaded")
}

/// Loads one of the libraries that are compiled from `bridge/`.
pub(crate) fn load<T>(
    path: &Path,
    installation: &Installation,
    bind: fn(Library) -> Result<T, libloading::Error>,
) -> Result<T> {
    // SAFETY: the only initialisers that run are those of libtorch and of our own source.
    let open = || unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
    // Only after a failure, because a build for processors needs no vendor's library, even if one is installed.
    let library = open().or_else(|_| {
        preload_for("libtorch_cpu", installation);
        open()
    });
    library.and_then(bind).map_err(|error| {
        Error::Setup(format!(
            "cannot load PyTorch from {}: {}\nIf a library of PyTorch's is missing, reinstall it or point \
             HASTEN_TORCH at another. To compile the bridge again, delete {}.",
            installation.torch.display(),
            describe(&error),
            path.parent().unwrap_or(path).display()
        ))
    })
}

/// The loader's own words.
pub(crate) fn describe(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

impl Status {
    const OK: i32 = 0;
    const OUT_OF_MEMORY: i32 = 2;

    pub(crate) fn check(self, operation: &str) -> Result<()> {
        if self.0 == Self::OK { Ok(()) } else { self.check_with(loaded().last_error, operation) }
    }

    /// `last_error` is that of the library which gave this status.
    pub(crate) fn check_with(self, last_error: unsafe extern "C" fn() -> *const c_char, operation: &str) -> Result<()> {
        if self.0 == Self::OK {
            return Ok(());
        }
        // SAFETY: the library returns this thread's message, which stays valid until its next failed call.
        let message = unsafe { CStr::from_ptr(last_error()) }.to_string_lossy().into_owned();
        let mut vendors_texts = DeviceKind::ALL.iter().flat_map(|kind| kind.vendor().quirks.out_of_memory_texts);
        let operation = operation.to_owned();
        if self.0 == Self::OUT_OF_MEMORY || vendors_texts.any(|text| message.contains(text)) {
            return Err(Error::OutOfMemory { operation, message, remedy: None });
        }
        Err(Error::Torch { operation, message })
    }
}
