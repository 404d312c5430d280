//! Loading and launching a kernel through NVIDIA's driver, in PyTorch's context and on its current stream.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{from_ref, null, null_mut};
use std::sync::{Mutex, OnceLock};

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use super::launch::Parameter;
use super::{Grid, Kernel, Nvrtc, bind_once, unusable};
use crate::ffi::{Handle, get_or_make, symbols};
use crate::{Device, Error, Result};

const DRIVER: &str = "libcuda.so.1";
const OUT_OF_MEMORY: c_int = 2;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;

symbols! {
    #[expect(non_snake_case, reason = "they are the library's names")]
    struct Driver = "cu" {
        fn GetErrorString(c_int, *mut *const c_char) -> c_int;
        fn DeviceGet(*mut c_int, c_int) -> c_int;
        fn DeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
        fn DevicePrimaryCtxRetain(*mut Handle, c_int) -> c_int;
        fn CtxPushCurrent_v2(Handle) -> c_int;
        fn CtxPopCurrent_v2(*mut Handle) -> c_int;
        fn ModuleLoadData(*mut Handle, *const u8) -> c_int;
        fn ModuleGetFunction(*mut Handle, Handle, *const c_char) -> c_int;
        fn LaunchKernel(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *const *const c_void, *const *const c_void) -> c_int;
    }
}

symbols! {
    struct Streams = "aoti_torch_" {
        fn get_current_cuda_stream(i32, *mut Handle) -> i32;
    }
}

/// A kernel that is loaded on one card, for the life of the process.
#[derive(Clone, Copy)]
pub(super) struct Function {
    driver: &'static Driver,
    streams: &'static Streams,
    device_index: i32,
    context: Handle,
    handle: Handle,
}

impl Driver {
    fn get() -> Result<&'static Self> {
        static FUNCTIONS: OnceLock<Driver> = OnceLock::new();
        static LOADING: Mutex<()> = Mutex::new(());
        get_or_make(&FUNCTIONS, &LOADING, || {
            // SAFETY: PyTorch has already loaded it, so no initialiser runs.
            let library = unsafe { Library::open(Some(DRIVER), RTLD_LAZY | RTLD_LOCAL) };
            library.and_then(Self::bind).map_err(|error| unusable(DRIVER, &error))
        })
    }

    fn check(&self, status: c_int, operation: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = null();
        // SAFETY: it writes a pointer to a static text, or null for a number that it does not know.
        let message = unsafe {
            (self.GetErrorString)(status, &raw mut text);
            if text.is_null() { format!("error {status}") } else { CStr::from_ptr(text).to_string_lossy().into_owned() }
        };
        let operation = operation.to_owned();
        if status == OUT_OF_MEMORY {
            return Err(Error::OutOfMemory { operation, message, remedy: None });
        }
        Err(Error::Torch { operation, message })
    }

    /// The thread may have another card's context, or none yet.
    fn in_context(&self, context: Handle, operation: &str, call: impl FnOnce() -> c_int) -> Result<()> {
        // SAFETY: the context is retained, and never released.
        self.check(unsafe { (self.CtxPushCurrent_v2)(context) }, operation)?;
        let status = call();
        let mut popped = null_mut();
        // SAFETY: it writes one handle.
        self.check(unsafe { (self.CtxPopCurrent_v2)(&raw mut popped) }, operation)?;
        self.check(status, operation)
    }

    fn attribute(&self, card: c_int, attribute: c_int) -> Result<c_int> {
        let mut value = 0;
        // SAFETY: it writes one integer.
        self.check(unsafe { (self.DeviceGetAttribute)(&raw mut value, attribute, card) }, "cuDeviceGetAttribute")?;
        Ok(value)
    }
}

impl Function {
    pub(super) fn load(kernel: &Kernel, device: Device) -> Result<Self> {
        static STREAMS: OnceLock<Streams> = OnceLock::new();
        let streams = bind_once(&STREAMS, Streams::bind)?;
        let driver = Driver::get()?;
        let device_index = i32::from(device.0.index);

        let mut card = 0;
        // SAFETY: it writes one integer.
        driver.check(unsafe { (driver.DeviceGet)(&raw mut card, device_index) }, "cuDeviceGet")?;
        let mut context = null_mut();
        // SAFETY: it writes one handle, to the context that PyTorch uses too.
        driver.check(unsafe { (driver.DevicePrimaryCtxRetain)(&raw mut context, card) }, "cuDevicePrimaryCtxRetain")?;

        let major = driver.attribute(card, COMPUTE_CAPABILITY_MAJOR)?;
        let minor = driver.attribute(card, COMPUTE_CAPABILITY_MINOR)?;
        let compiled = Nvrtc::get()?.cached(kernel, 10 * major + minor)?;
        // The driver may put off reading the code until the first launch, and the module is never unloaded.
        let cubin = compiled.cubin.leak();
        let mut module = null_mut();
        // SAFETY: the bytes are a whole cubin that stays in memory, and it writes one handle.
        driver.in_context(context, &kernel.name, || unsafe {
            (driver.ModuleLoadData)(&raw mut module, cubin.as_ptr())
        })?;
        let mut handle = null_mut();
        // SAFETY: the module is loaded, the name ends in a zero, and it writes one handle.
        let find = || unsafe { (driver.ModuleGetFunction)(&raw mut handle, module, compiled.symbol.as_ptr()) };
        driver.in_context(context, &kernel.name, find)?;
        Ok(Self { driver, streams, device_index, context, handle })
    }

    /// # Safety
    /// The parameters are the kernel's, and their addresses are on its card.
    pub(super) unsafe fn launch(&self, name: &str, grid: Grid, parameters: &[Parameter]) -> Result<()> {
        let mut stream = null_mut();
        // SAFETY: it writes one handle.
        if unsafe { (self.streams.get_current_cuda_stream)(self.device_index, &raw mut stream) } != 0 {
            return Err(Error::Torch { operation: name.to_owned(), message: "PyTorch gave no stream".to_owned() });
        }
        // Each parameter starts with its value.
        let values: Vec<*const c_void> = parameters.iter().map(|parameter| from_ref(parameter).cast()).collect();
        let Grid { blocks, threads } = grid;
        let dynamic_shared_bytes = 0;
        // SAFETY: the caller promises that these are the kernel's parameters. The driver copies them.
        self.driver.in_context(self.context, name, || unsafe {
            let launch = self.driver.LaunchKernel;
            launch(self.handle, blocks, 1, 1, threads, 1, 1, dynamic_shared_bytes, stream, values.as_ptr(), null())
        })
    }
}
