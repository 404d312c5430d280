//! Where tensors live, and what libtorch can say about that place.

use std::fmt;
use std::sync::OnceLock;

use hasten_hardware::DeviceKind;
use hasten_hardware::internal::Quirks;

use crate::ffi::{DeviceId, bridge};
use crate::{DType, Result, Tensor};

/// The bytes on this process's accelerator, as they are known without asking it.
pub(crate) static CARD_MEMORY: OnceLock<u64> = OnceLock::new();

/// One device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Device(pub(crate) DeviceId);

/// The memory that an allocator holds for tensors, in bytes. The host's leaves out tensors under 32 KiB.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// In use now.
    pub allocated: usize,
    /// The most in use since the start or the last reset.
    pub peak_allocated: usize,
    /// In use or kept for reuse. On the host this is address space, of which untouched pages cost nothing.
    pub reserved: usize,
}

impl Device {
    /// The host's processor and memory.
    pub const CPU: Self = Self(DeviceId { kind: 0, index: -1 });

    /// No memory at all: its tensors have a shape and a type, and no elements.
    pub const META: Self = Self(DeviceId { kind: 14, index: -1 });

    /// Its kind, unless it is one of libtorch's that hasten has no name for.
    pub fn kind(self) -> Option<DeviceKind> {
        DeviceKind::ALL.iter().copied().find(|kind| kind.torch_code() == self.0.kind)
    }

    pub(crate) fn quirks(self) -> Option<&'static Quirks> {
        self.kind().map(|kind| &kind.vendor().quirks)
    }

    pub(crate) fn start(self) -> Result<()> {
        // SAFETY: the argument is a plain value.
        unsafe { (bridge()?.device_start)(self.0) }.check("start")
    }

    /// How many devices of this kind libtorch sees.
    pub fn count(self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the bridge writes one integer through the pointer.
        unsafe { (bridge()?.device_count)(self.0, &raw mut count) }.check("device count")?;
        Ok(count as usize)
    }

    /// Makes this the calling thread's current device.
    pub fn select(self) -> Result<()> {
        // SAFETY: the argument is a plain value.
        unsafe { (bridge()?.device_select)(self.0) }.check("select device")
    }

    /// Waits for the work queued on this device.
    pub fn synchronize(self) -> Result<()> {
        if self == Self::CPU {
            return Ok(());
        }
        if self.quirks().is_some_and(|quirks| !quirks.synchronizes_streams) {
            // A read waits for all that was queued before it.
            return Tensor::full(&[], 0.0, DType::F32, self)?.item().map(drop);
        }
        // SAFETY: the argument is a plain value.
        unsafe { (bridge()?.device_synchronize)(self.0) }.check("synchronize")
    }

    /// Gives memory that is kept for reuse back to the system.
    pub fn empty_cache(self) -> Result<()> {
        if self == Self::CPU {
            // SAFETY: the allocator takes its own lock.
            unsafe { (bridge()?.host_empty_cache)() };
            return Ok(());
        }
        // SAFETY: the argument is a plain value.
        unsafe { (bridge()?.device_empty_cache)(self.0) }.check("empty cache")
    }

    /// The bytes that are free on an accelerator, and its total. Not every device or PyTorch can say.
    #[doc(hidden)]
    pub fn capacity(self) -> Result<(u64, u64)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the bridge writes one size through each pointer.
        unsafe { (bridge()?.device_capacity)(self.0, &raw mut free, &raw mut total) }.check("free memory")?;
        Ok((free, total))
    }

    /// The bytes that new tensors may take on an accelerator. One that keeps no figures is taken to have an eighth free.
    #[doc(hidden)]
    pub fn spare_memory(self) -> Result<u64> {
        let total = CARD_MEMORY.get().copied().unwrap_or(0);
        let Some(stats) = self.memory_stats()? else { return Ok(total / 8) };
        Ok(match self.capacity() {
            Ok((free, _)) => free + stats.reserved.saturating_sub(stats.allocated) as u64,
            Err(_) => total.saturating_sub(stats.allocated as u64),
        })
    }

    /// From now on, products of this 16-bit type on devices of this kind are computed in 32 bits and then rounded.
    #[doc(hidden)]
    pub fn upcast_matmuls(self, dtype: DType) -> Result<()> {
        // SAFETY: the arguments are plain values, and a device's type is one of libtorch's.
        unsafe { (bridge()?.upcast_matmuls)(self.0, dtype.0) };
        Ok(())
    }

    /// Whether [`Self::upcast_matmuls`] has been called for this type.
    #[doc(hidden)]
    pub fn upcasts_matmuls(self, dtype: DType) -> Result<bool> {
        // SAFETY: the arguments are plain values, and a device's type is one of libtorch's.
        Ok(unsafe { (bridge()?.upcasts_matmuls)(self.0, dtype.0) })
    }

    /// The allocator's figures, if it keeps any.
    pub fn memory_stats(self) -> Result<Option<MemoryStats>> {
        self.read_memory(false)
    }

    /// Starts measuring the peak again from what is in use now.
    pub fn reset_peak_memory(self) -> Result<()> {
        self.read_memory(true).map(drop)
    }

    fn read_memory(self, reset_peak: bool) -> Result<Option<MemoryStats>> {
        let mut stats = MemoryStats::default();
        if self != Self::CPU {
            let mut known = false;
            // SAFETY: the bridge writes at most one value through each pointer.
            unsafe { (bridge()?.device_memory)(self.0, reset_peak, &raw mut stats, &raw mut known) }.check("memory")?;
            return Ok(known.then_some(stats));
        }
        // SAFETY: the bridge writes one `MemoryStats` through the pointer.
        unsafe { (bridge()?.host_memory)(reset_peak, &raw mut stats) };
        Ok(Some(stats))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind() {
            Some(kind) => write!(formatter, "{kind}")?,
            None => write!(formatter, "device type {}", self.0.kind)?,
        }
        if self.0.index >= 0 { write!(formatter, ":{}", self.0.index) } else { Ok(()) }
    }
}

/// How many threads PyTorch spreads a host operator over. `OMP_NUM_THREADS` sets it.
pub fn thread_count() -> Result<usize> {
    let mut count = 0;
    // SAFETY: the bridge writes one integer through the pointer.
    unsafe { (bridge()?.thread_count)(&raw mut count) }.check("thread count")?;
    Ok(count as usize)
}
