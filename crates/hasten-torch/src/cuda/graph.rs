//! CUDA graphs: a device's work, captured once and then launched as one.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::os::unix::Library;

use super::{bind_once, is_available, is_simulated};
use crate::ffi::{Handle, bridge, loaded};
use crate::{Device, Error, Result, bug, simulator};

/// Only the bridge calls one, as the type that it really has.
type Method = unsafe extern "C" fn();

/// `GraphMethods`, in `bridge/cuda.cpp`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Methods {
    construct: Method,
    destruct: Method,
    capture_begin: Method,
    capture_end: Method,
    replay: Method,
}

impl Methods {
    fn get() -> Result<Self> {
        static METHODS: OnceLock<Methods> = OnceLock::new();
        if !is_simulated() {
            return bind_once(&METHODS, Self::bind).copied();
        }
        let simulator = simulator::loaded()?;
        Ok(Self {
            construct: simulator.graph_construct,
            destruct: simulator.graph_destruct,
            capture_begin: simulator.graph_begin,
            capture_end: simulator.graph_end,
            replay: simulator.graph_replay,
        })
    }

    /// A symbol spells out its parameters, so a release that changes them has no graphs here.
    fn bind(library: Library) -> Result<Self, libloading::Error> {
        let library = ManuallyDrop::new(library);
        // SAFETY: each is a function, and the library is never unloaded.
        let find = |name: &str| unsafe { library.get(format!("_ZN2at4cuda9CUDAGraph{name}")).map(|symbol| *symbol) };
        Ok(Self {
            // PyTorch 2.7's takes no argument, and ignores the one that it is passed.
            construct: find("C1Eb").or_else(|_| find("C1Ev"))?,
            destruct: find("D1Ev")?,
            capture_begin: find("13capture_beginESt4pairIyyE21cudaStreamCaptureMode")?,
            capture_end: find("11capture_endEv")?,
            replay: find("6replayEv")?,
        })
    }
}

/// Work that can be launched again, on the memory that it was captured with.
pub struct Graph(*mut c_void);

impl Graph {
    /// Fails if this PyTorch's graphs are not as hasten knows them. It needs no card.
    pub fn check_library() -> Result<()> {
        Methods::get().map(drop)
    }

    /// Records the work that `body` queues on the device, without doing it. Each replay fills the tensors that it returns.
    ///
    /// `body` must not copy to or from the host. What it reads must live, and stay in place, as long as the graph.
    /// A thread's graphs share their memory, so the replay of one may overwrite the results of another.
    pub fn capture<T>(device: Device, body: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        if !is_available(device) {
            bug!("{device:?} has no graphs");
        }
        let methods = Methods::get()?;
        device.synchronize()?;
        // A capture can neither use the allocator's spare blocks nor free them.
        device.empty_cache()?;
        let mut handle: Handle = null_mut();
        // SAFETY: the methods are those that the bridge expects, and it writes one handle.
        unsafe { (bridge()?.graph_capture_begin)(&raw const methods, device.0, &raw mut handle) }.check("capture")?;
        let graph = Self(handle);
        let outcome = body();
        // SAFETY: the graph is live, and is capturing on this thread.
        let ended = unsafe { (loaded().graph_capture_end)(graph.0) }.check("capture");
        if let Err(error) = ended {
            // PyTorch's allocator and generator may still take the capture to be under way, and point to the graph.
            std::mem::forget(graph);
            let cause = outcome.err().unwrap_or(error);
            let message = format!(
                "the capture of a CUDA graph broke off, and PyTorch cannot go on after that. Set \
                 HASTEN_FAST_KERNELS=0 to run without graphs. The cause was {cause}"
            );
            return Err(Error::Other(message.into()));
        }
        Ok((graph, outcome?))
    }

    /// Queues the work.
    pub fn replay(&self) -> Result<()> {
        // SAFETY: the graph is live, and its capture has ended.
        unsafe { (loaded().graph_launch)(self.0) }.check("replay")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this value owns the graph.
        unsafe { (loaded().graph_free)(self.0) }
    }
}
