//! What kernels written in Rust need: host tensors' memory, and libtorch's threads.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{NonNull, null_mut};
use std::sync::{Mutex, PoisonError};

use crate::ffi::{bridge, loaded};
use crate::{DType, Result, Tensor, bug};

impl Tensor {
    pub(crate) fn empty_on_host(shape: &[usize], dtype: DType) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the slice holds that many sizes, and the bridge writes one new handle.
        let tensor = unsafe {
            (bridge()?.tensor_host_empty)(shape.as_ptr(), shape.len(), dtype.0, &raw mut handle)
                .check("aten::empty.memory_format")?;
            Self::adopt(handle)
        };
        tensor.map_or_else(|| bug!("an operator returned no tensor"), Ok)
    }

    /// Whether its elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        // SAFETY: the handle is live.
        unsafe { (loaded().tensor_is_contiguous)(self.handle()) }
    }

    /// A count that each operator raises when it changes this tensor, or a view of it, in place.
    #[doc(hidden)]
    pub fn version(&self) -> u32 {
        // SAFETY: the handle is live.
        unsafe { (loaded().tensor_version)(self.handle()) }
    }
}

/// From now on malloc gives each large block back to the system when it is freed, at the cost of faulting in the next.
pub fn unmap_freed_blocks() -> Result<()> {
    // SAFETY: malloc takes its own lock.
    unsafe { (bridge()?.host_unmap_freed_blocks)() };
    Ok(())
}

/// From now on malloc keeps up to 64 MiB that have been freed, so that buffers which come and go are not faulted in anew.
pub fn keep_freed_blocks() -> Result<()> {
    // SAFETY: malloc takes its own lock.
    unsafe { (bridge()?.host_keep_freed_blocks)() };
    Ok(())
}

fn memory_of(tensor: Option<&Tensor>, writes: bool) -> Result<Range<*mut u8>> {
    let (mut start, mut length) = (null_mut(), 0);
    if let Some(tensor) = tensor {
        // SAFETY: the handle is live, and the bridge writes one pointer and one length.
        unsafe { (loaded().tensor_host_memory)(tensor.handle(), writes, &raw mut start, &raw mut length) }
            .check("a CPU kernel")?;
    }
    let start = if length == 0 { NonNull::<u64>::dangling().as_ptr().cast() } else { start };
    Ok(start..start.wrapping_add(length))
}

/// Lends `body` the bytes of contiguous host tensors, to read and to write. An absent tensor has none.
///
/// Autograd does not see the writes. `body` is `Send` so that it cannot hold a tensor, and change one meanwhile.
pub fn with_memory<const N: usize, const M: usize, T>(
    read: [Option<&Tensor>; N],
    written: [Option<&Tensor>; M],
    body: impl FnOnce([&[u8]; N], [&mut [u8]; M]) -> T + Send,
) -> Result<T> {
    let (mut sources, mut targets) = ([const { null_mut()..null_mut() }; N], [const { null_mut()..null_mut() }; M]);
    // Asking to write may move a tensor that shares its memory lazily, so that comes first.
    for (memory, tensor) in targets.iter_mut().zip(written) {
        *memory = memory_of(tensor, true)?;
    }
    for (memory, tensor) in sources.iter_mut().zip(read) {
        *memory = memory_of(tensor, false)?;
    }
    for (index, target) in targets.iter().enumerate() {
        if sources.iter().chain(&targets[..index]).any(|other| other.start < target.end && target.start < other.end) {
            bug!("a CPU kernel cannot write a tensor that shares memory with another of its operands");
        }
    }
    let length = |memory: &Range<*mut u8>| memory.end.addr() - memory.start.addr();
    // SAFETY: the borrowed tensors keep their memory alive, and what is written overlaps nothing else.
    let (sources, targets) = unsafe {
        (
            sources.map(|memory| std::slice::from_raw_parts(memory.start, length(&memory))),
            targets.map(|memory| std::slice::from_raw_parts_mut(memory.start, length(&memory))),
        )
    };
    Ok(body(sources, targets))
}

/// Calls `work` once on each of at most `count` of PyTorch's threads, and on at least one, and waits for them.
pub fn on_threads(count: usize, work: &(dyn Fn() + Sync)) {
    type Shared<'a> = (&'a (dyn Fn() + Sync), Mutex<Option<Box<dyn Any + Send>>>);
    unsafe extern "C" fn call(shared: *const c_void) {
        // SAFETY: it is the pair below, which outlives the threads' work.
        let (work, panic) = unsafe { &*shared.cast::<Shared>() };
        if let Err(payload) = catch_unwind(AssertUnwindSafe(work)) {
            *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    }
    let shared: Shared = (work, Mutex::default());
    // SAFETY: the bridge only passes the pointer to `call`, and returns when every call has.
    let spread = || unsafe { (bridge()?.on_threads)(count, call, (&raw const shared).cast()) }.check("threads");
    // The bridge can fail only before it has called anything.
    if count < 2 || spread().is_err() {
        work();
    }
    if let Some(payload) = shared.1.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(payload);
    }
}
