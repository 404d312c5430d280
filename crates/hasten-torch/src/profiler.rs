//! Chrome traces of operators and kernels, from libtorch's Kineto profiler.

use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::ffi::{self, DeviceId, Status, symbols};
use crate::setup::{Part, Setup};
use crate::{Device, Error, Result, refuse};

symbols! {
    struct Kineto = "hasten_" {
        fn last_error() -> *const c_char;
        fn profiler_start(DeviceId) -> Status;
        fn profiler_stop(*const c_char) -> Status;
    }
}

/// Records the operators that one thread calls, and the kernels that a device runs for them.
pub struct Profiler {
    library: Kineto,
    device: Device,
}

impl Profiler {
    /// Compiles its library unless that is cached. With [`Device::CPU`] it records only the operators.
    pub fn load(device: Device) -> Result<Self> {
        let installation = crate::installation()?;
        let path = Setup::from_env()?.compile(Part::Profiler, installation)?;
        Ok(Self { library: ffi::load(&path, installation, Kineto::bind)?, device })
    }

    /// Starts to record, once the device has finished its earlier work.
    pub fn start(&self) -> Result<()> {
        self.device.synchronize()?;
        // SAFETY: the argument is a plain value.
        unsafe { (self.library.profiler_start)(self.device.0) }.check_with(self.library.last_error, "start profiling")
    }

    /// Waits for the device, stops and writes the trace. Call it on the thread that started.
    pub fn stop(&self, path: &Path) -> Result<()> {
        let Ok(name) = CString::new(path.as_os_str().as_bytes()) else { refuse!("{} has a zero byte", path.display()) };
        // The profiler must stop even if the device has failed.
        let synchronized = self.device.synchronize();
        // SAFETY: the name ends in a zero, and outlives the call.
        unsafe { (self.library.profiler_stop)(name.as_ptr()) }.check_with(self.library.last_error, "stop profiling")?;
        // Kineto only logs a file that it cannot write.
        if fs_err::metadata(path)?.len() == 0 {
            return Err(Error::Other(format!("the profiler wrote nothing to {}", path.display()).into()));
        }
        synchronized
    }
}
