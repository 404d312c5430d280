//! What a model that is spread over devices and files needs of the bridge.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use crate::ffi::{DeviceId, Handle, bridge, loaded};
use crate::{Device, Result, Tensor, bug};

type Owner = Arc<dyn AsRef<[u8]> + Send + Sync>;

unsafe extern "C" fn release(owner: Handle) {
    // SAFETY: `Tensor::over` made this box, and the bridge hands it back once.
    drop(unsafe { Box::from_raw(owner.cast::<Owner>()) });
}

impl Tensor {
    /// The owner's bytes as a host tensor, with no copy. It is dropped with the last view of them.
    ///
    /// # Safety
    /// The owner's bytes never move, and a write to them changes nothing that Rust reads, as in a read-only mapping.
    pub unsafe fn over(owner: Owner) -> Result<Self> {
        let (over, bytes, mut handle) = (bridge()?.tensor_over, (*owner).as_ref(), null_mut());
        let (start, length) = (bytes.as_ptr(), bytes.len() as i64);
        // SAFETY: the bridge keeps the owner for as long as it uses the bytes, and writes a new handle.
        unsafe {
            over(start, length, Box::into_raw(Box::new(owner)).cast(), release, &raw mut handle).check("map")?;
            Self::adopt(handle).map_or_else(|| bug!("the bridge gave no tensor"), Ok)
        }
    }

    /// Marks the point in an accelerator's queue after which [`Self::copy_aside`] may write this new tensor.
    pub fn expect_copy(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { (loaded().tensor_expect_copy)(self.handle()) }.check("copy")
    }

    /// Fills it from the host, beside whatever was queued since [`Self::expect_copy`].
    pub fn copy_aside(&self, source: &Self) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { (loaded().tensor_copy_aside)(self.handle(), source.handle()) }.check("copy")
    }
}

impl Device {
    /// The accelerator of the same kind that has this number.
    #[must_use]
    pub fn numbered(self, number: usize) -> Self {
        Self(DeviceId { kind: self.0.kind, index: i8::try_from(number).unwrap_or(i8::MAX) })
    }

    /// Runs `body` with each operator's inputs copied to this accelerator, if they are on another. It does not nest.
    pub fn visit<T>(self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        struct Leave;
        impl Drop for Leave {
            fn drop(&mut self) {
                // SAFETY: this clears a thread-local value.
                unsafe { (loaded().visit)(null()) };
            }
        }
        // SAFETY: the bridge copies the value.
        unsafe { (bridge()?.visit)(&raw const self.0) };
        let _leave = Leave;
        body()
    }
}
