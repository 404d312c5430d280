//! Sources of random numbers.

use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use crate::ffi::{Handle, bridge, loaded};
use crate::{Device, Result, Tensor};

/// A random stream on one device.
#[derive(Debug)]
pub struct Generator(pub(crate) Handle);

impl Generator {
    /// A stream that nothing else draws from.
    pub fn new(device: Device, seed: u64) -> Result<Self> {
        let is_hosts = device.kind().is_some_and(|kind| kind.vendor().quirks.host_generators);
        let global = Self::global(if is_hosts { Device::CPU } else { device })?;
        let mut handle = null_mut();
        // SAFETY: `global` is live, and the bridge writes one new handle through the pointer.
        unsafe { (loaded().generator_clone)(global.0, &raw mut handle) }.check("clone generator")?;
        let generator = Self(handle);
        generator.seed(seed)?;
        Ok(generator)
    }

    /// The stream that operators use when they are given none. The whole process shares it.
    pub fn global(device: Device) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the bridge writes one new handle through the pointer.
        unsafe { (bridge()?.generator_default)(device.0, &raw mut handle) }.check("default generator")?;
        Ok(Self(handle))
    }

    /// Runs `body` with the device's global generator drawing this stream, for an operator that takes no generator.
    ///
    /// The global one is left as it was.
    pub fn lend<T>(&self, device: Device, body: impl FnOnce() -> Result<T>) -> Result<T> {
        static LENDING: Mutex<()> = Mutex::new(());
        let _one_lender = LENDING.lock().unwrap_or_else(PoisonError::into_inner);
        let global = Self::global(device)?;
        let own_state = global.state()?;
        global.set_state(&self.state()?)?;
        let outcome = body();
        self.set_state(&global.state()?)?;
        global.set_state(&own_state)?;
        outcome
    }

    /// Restarts the stream.
    pub fn seed(&self, seed: u64) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { (loaded().generator_seed)(self.0, seed) }.check("seed generator")
    }

    /// The stream's position, for [`Self::set_state`].
    pub fn state(&self) -> Result<Vec<u8>> {
        let mut state = null_mut();
        // SAFETY: the handle is live, and the bridge writes one new tensor handle through the pointer.
        let state = unsafe {
            (loaded().generator_state)(self.0, &raw mut state).check("generator state")?;
            Tensor::adopt(state)
        };
        state.map_or(Ok(Vec::new()), |state| state.to_vec())
    }

    /// Returns to a position that [`Self::state`] gave.
    pub fn set_state(&self, state: &[u8]) -> Result<()> {
        let state = Tensor::from_slice(state, &[state.len()], Device::CPU)?;
        // SAFETY: both handles are live.
        unsafe { (loaded().generator_set_state)(self.0, state.handle()) }.check("set generator state")
    }
}

impl Drop for Generator {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle.
        unsafe { (loaded().generator_free)(self.0) }
    }
}
