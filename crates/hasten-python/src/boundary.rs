//! What crosses between Python and the engine: tensors, errors, and the turn to run. All the crate's `unsafe` is here.

#![allow(unsafe_code, reason = "tensors cross by address, and the engine's values are not `Send`")]

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use hasten::{Error, Result, Tensor, refuse};
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyType};

/// A `torch.Tensor` and the engine's handle to it, which share the data, the gradient and the graph.
pub(crate) struct Shared(pub(crate) Tensor);

// SAFETY: a handle is an owner of libtorch's tensor, which counts its owners atomically. `Tensor` is kept to one thread
// for the sake of Rust closures in its graph, and this crate attaches none.
unsafe impl Send for Shared {}

pub(crate) fn tensors(shared: Vec<Shared>) -> Vec<Tensor> {
    shared.into_iter().map(|Shared(tensor)| tensor).collect()
}

impl FromPyObject<'_, '_> for Shared {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        static TENSOR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = object.py();
        let refusal = || PyTypeError::new_err(format!("expected a torch.Tensor, not {}", object.get_type()));
        if !object.get_type().is_subclass(TENSOR.import(py, "torch", "Tensor")?)? {
            return Err(refusal());
        }
        let address: usize = object.getattr(pyo3::intern!(py, "_cdata"))?.extract()?;
        let address = NonNull::new(std::ptr::with_exposed_provenance_mut::<c_void>(address)).ok_or_else(refusal)?;
        // SAFETY: `_cdata` is the address of the tensor's implementation, which `object` keeps alive. The bridge is
        // compiled against the torch that Python has imported.
        unsafe { Tensor::share(address) }.map(Self).map_err(|error| exception(py, error))
    }
}

impl<'py> IntoPyObject<'py> for Shared {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        static WRAP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        // SAFETY: the capsule lasts for this one call, in which torch becomes another owner of what `self` keeps alive.
        let capsule = unsafe { PyCapsule::new_with_pointer(py, self.0.address(), c"TensorImpl") }?;
        WRAP.import(py, "torch._C", "_wrap_tensor_impl")?.call1((capsule,))
    }
}

fn exception(py: Python<'_>, error: Error) -> PyErr {
    match error {
        Error::Refused(problem) => PyValueError::new_err(problem.to_string()),
        Error::Io(error) => error.into(),
        Error::OutOfMemory { .. } => py
            .import("torch")
            .and_then(|torch| torch.call_method1("OutOfMemoryError", (error.to_string(),)))
            .map_or_else(std::convert::identity, PyErr::from_value),
        other => PyRuntimeError::new_err(other.to_string()),
    }
}

/// Runs the engine while Python's other threads go on.
pub(crate) fn released<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(|error| exception(py, error))
}

/// One of the engine's values, for one thread at a time, until it is closed.
pub(crate) struct Guarded<T>(Mutex<Option<T>>);

// SAFETY: what keeps such a value from being `Send` is its `Rc`s. Whatever made it was `Send`, and so is all that enters
// or leaves through `with`, so every owner of those is inside, and the lock orders their use.
unsafe impl<T> Send for Guarded<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    pub(crate) fn make(py: Python<'_>, make: impl FnOnce() -> Result<T> + Send) -> PyResult<Self> {
        released(py, || Ok(Self(Mutex::new(Some(make()?)))))
    }

    /// The lock is taken only once Python's own is released, because the engine may need that one to free a tensor.
    pub(crate) fn with<R: Send>(&self, py: Python<'_>, work: impl FnOnce(&mut T) -> Result<R> + Send) -> PyResult<R> {
        released(py, || match &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(value) => work(value),
            None => refuse!("this was closed when training or the program ended"),
        })
    }

    pub(crate) fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.lock().unwrap_or_else(PoisonError::into_inner).take()));
    }
}
