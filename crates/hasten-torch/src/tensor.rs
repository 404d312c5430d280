//! A handle to a libtorch tensor, and copies to and from Rust's memory. `operators.rs` holds the arithmetic.

use std::cell::Cell;
use std::ffi::c_void;
use std::fmt;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};

use crate::ffi::{Handle, TensorInfo, bridge, loaded};
use crate::upload::Queue;
use crate::{DType, Device, Element, Result, bug};

thread_local! {
    static TRANSFERS: Cell<u64> = const { Cell::new(0) };
}

/// How often this thread has moved a tensor to another device or other memory. Such work cannot be captured in a graph.
pub fn host_transfers() -> u64 {
    TRANSFERS.get()
}

pub(crate) fn count_transfer() {
    TRANSFERS.set(TRANSFERS.get() + 1);
}

/// An array on a device. A clone shares the data, as assignment does in Python.
#[repr(transparent)]
pub struct Tensor(NonNull<c_void>);

impl Tensor {
    /// # Safety
    /// `handle` is null, or a tensor handle from the bridge that nothing else owns.
    pub(crate) unsafe fn adopt(handle: Handle) -> Option<Self> {
        NonNull::new(handle).map(Self)
    }

    /// Another handle to a tensor that Python holds.
    ///
    /// # Safety
    /// `address` is that of a live `TensorImpl` of this process's PyTorch.
    #[doc(hidden)]
    pub unsafe fn share(address: NonNull<c_void>) -> Result<Self> {
        // SAFETY: the bridge counts one more owner, and returns a new handle that is never null.
        Ok(Self(unsafe { NonNull::new_unchecked((bridge()?.tensor_share)(address.as_ptr())) }))
    }

    /// That of its `TensorImpl`, which lives at least as long as this handle.
    #[doc(hidden)]
    pub fn address(&self) -> NonNull<c_void> {
        // SAFETY: the handle is live, and a defined tensor has an implementation.
        unsafe { NonNull::new_unchecked((loaded().tensor_address)(self.handle())) }
    }

    pub(crate) fn handle(&self) -> Handle {
        self.0.as_ptr()
    }

    pub(crate) fn into_handle(self) -> Handle {
        std::mem::ManuallyDrop::new(self).handle()
    }

    /// A copy of `values`, in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize], device: Device) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), shape, T::DTYPE, device)
    }

    /// A copy of elements in row-major order and the host's byte order. They need not be aligned.
    pub fn from_bytes(bytes: &[u8], shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        let queue = Queue::to(device, bytes.len());
        let tensor = queue.map_or_else(|| Self::empty(shape, dtype, Device::CPU), |queue| queue.room(shape, dtype))?;
        if let Some(data) = tensor.host_data(bytes.len())? {
            // SAFETY: `host_data` checked that the new tensor holds exactly this many bytes.
            unsafe { data.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        if queue.is_some() { Queue::send(&tensor, device) } else { tensor.to(device, dtype) }
    }

    /// A copy of the elements in row-major order, converted to `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.numel()];
        self.copy_out(T::DTYPE, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// A copy of the elements in row-major order and the host's byte order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.detach()?
            .to(Device::CPU, self.dtype())?
            .reshape(&[self.numel()])?
            .contiguous()?
            .reinterpret(DType::U8)?
            .to_vec()
    }

    /// The value of a tensor with one element. This waits for the device.
    pub fn item(&self) -> Result<f64> {
        if self.numel() != 1 {
            bug!("item needs a tensor with one element, and this has shape {:?}", self.shape());
        }
        Ok(self.to_vec()?[0])
    }

    /// Exchanges the memory under two tensors, of which one may be empty. Operators refuse one that is left with none.
    #[doc(hidden)]
    pub fn swap_memory(&self, other: &Self) -> Result<()> {
        Self::swap_each(&[(self.clone(), other.clone())])
    }

    /// As [`Self::swap_memory`], for pairs on one device.
    #[doc(hidden)]
    pub fn swap_each(pairs: &[(Self, Self)]) -> Result<()> {
        let Some(device) = pairs.first().map(|(first, _)| first.device()) else { return Ok(()) };
        count_transfer();
        // An operator that is yet to be launched would find the other memory.
        if device.quirks().is_some_and(|quirks| quirks.launches_late) {
            device.synchronize()?;
        }
        for (first, second) in pairs {
            // SAFETY: both handles are live, and the bridge checks that no view can then reach past its memory's end.
            unsafe { (loaded().tensor_swap_memory)(first.handle(), second.handle()) }.check("swap memory")?;
        }
        Ok(())
    }

    /// From now on, any use of the memory under it fails with `error`. It is for a tensor that only stands for another.
    #[doc(hidden)]
    pub fn forbid_reading(&self, error: &str) -> Result<()> {
        // SAFETY: the handle is live, and the bridge copies that many bytes.
        unsafe { (loaded().tensor_forbid_reading)(self.handle(), error.as_ptr(), error.len()) }.check("forbid reading")
    }

    fn copy_out(&self, dtype: DType, bytes: &mut [u8]) -> Result<()> {
        // The device may lack the other type.
        let host = self.detach()?.to(Device::CPU, self.dtype())?.to_dtype(dtype)?.contiguous()?;
        if let Some(data) = host.host_data(bytes.len())? {
            // SAFETY: `host_data` checked that `host` holds exactly this many bytes.
            unsafe { data.as_ptr().copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        }
        Ok(())
    }

    /// Fails unless the tensor is `bytes` contiguous bytes of host memory. An empty one has no address.
    fn host_data(&self, bytes: usize) -> Result<Option<NonNull<u8>>> {
        let mut data = null_mut();
        // SAFETY: the handle is live, and the bridge writes one pointer.
        unsafe { (loaded().tensor_host_data)(self.handle(), bytes, &raw mut data) }.check("copy")?;
        Ok(NonNull::new(data))
    }

    fn info(&self) -> TensorInfo {
        let mut info = MaybeUninit::uninit();
        // SAFETY: the handle is live, and the bridge writes every field.
        unsafe {
            (loaded().tensor_info)(self.handle(), info.as_mut_ptr());
            info.assume_init()
        }
    }

    /// The length of each dimension.
    pub fn shape(&self) -> Vec<usize> {
        self.with_shape(<[usize]>::to_vec)
    }

    /// `read` cannot hold a tensor, so the sizes stay as they are while it runs.
    fn with_shape<T>(&self, read: impl FnOnce(&[usize]) -> T + Send) -> T {
        let info = self.info();
        // SAFETY: the sizes are stored in the tensor, which nothing can change meanwhile.
        read(unsafe { std::slice::from_raw_parts(info.sizes, info.dimensions) })
    }

    /// The elements from one index to the next, along each dimension. `None` for a sparse tensor.
    #[doc(hidden)]
    pub fn strides(&self) -> Option<Vec<usize>> {
        // SAFETY: the handle is live.
        let strides = unsafe { (loaded().tensor_strides)(self.handle()) };
        // SAFETY: the tensor stores a stride for each dimension.
        (!strides.is_null()).then(|| unsafe { std::slice::from_raw_parts(strides, self.info().dimensions) }.to_vec())
    }

    /// The shape, which must have `N` dimensions.
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        self.with_shape(|shape| shape.try_into().ok())
            .map_or_else(|| bug!("expected a tensor of {N} dimensions, not of shape {:?}", self.shape()), Ok)
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.with_shape(|shape| shape.iter().product())
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        DType(self.info().dtype)
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        Device(self.info().device)
    }

    /// Whether backward computes a gradient for it.
    pub fn requires_grad(&self) -> bool {
        self.info().requires_grad
    }
}

impl Clone for Tensor {
    fn clone(&self) -> Self {
        // SAFETY: the handle is live, and the bridge returns a new one that is never null.
        Self(unsafe { NonNull::new_unchecked((loaded().tensor_clone)(self.handle())) })
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle.
        unsafe { (loaded().tensor_free)(self.handle()) }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Tensor({:?}, {:?}, {:?})", self.shape(), self.dtype(), self.device())
    }
}
