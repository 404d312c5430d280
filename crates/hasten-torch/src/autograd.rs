//! Gradients, and Rust closures that run inside the backward pass.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;

use crate::ffi::{Closure, Handle, bridge, loaded};
use crate::python::pending_exception;
use crate::{Error, Result, Tensor, bug};

type Gradients = Vec<Option<Tensor>>;
type Callback = Box<dyn Fn(Gradients) -> Result<Gradients>>;

enum Failure {
    Error(Error),
    Panic(Box<dyn Any + Send>),
}

thread_local! {
    /// What went wrong in a callback, kept here while C++ unwinds to the `backward` that ran it.
    static FAILURE: Cell<Option<Failure>> = const { Cell::new(None) };
}

/// Adds to the gradient of every leaf that `outputs` depend on, given the gradient of each output.
///
/// Callbacks run on this thread. An error or panic in one comes out of this call.
pub fn backward(outputs: &[Tensor], gradients: &[Tensor]) -> Result<()> {
    if outputs.len() != gradients.len() {
        bug!("backward got {} outputs and {} gradients", outputs.len(), gradients.len());
    }
    // SAFETY: both slices hold that many live handles.
    let status = unsafe { (bridge()?.backward)(outputs.as_ptr(), gradients.as_ptr(), outputs.len()) };
    match FAILURE.take() {
        Some(Failure::Error(error)) => Err(error),
        Some(Failure::Panic(payload)) => resume_unwind(payload),
        None => status.check("backward").map_err(|error| pending_exception().unwrap_or(error)),
    }
}

/// Joins `outputs`, which were computed from `inputs` without a graph, to the graph as one node.
///
/// `backward` runs at most once, with the recording of graphs off. It maps a gradient for each output to one for
/// each input, where `None` stands for zero. What it captured is freed as soon as it returns.
pub fn attach_backward(
    inputs: &[Tensor],
    outputs: &[Tensor],
    backward: impl FnOnce(Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> + 'static,
) -> Result<Vec<Tensor>> {
    let attach = bridge()?.attach_backward;
    let backward = RefCell::new(Some(backward));
    let closure = into_closure(Box::new(move |gradients| match backward.take() {
        Some(backward) => backward(gradients),
        None => bug!("backward ran twice through the same graph"),
    }));
    let mut attached = vec![null_mut(); outputs.len()];
    // SAFETY: the slices hold live handles, the bridge takes the closure over, and it writes a new handle for each output.
    unsafe {
        attach(inputs.as_ptr(), inputs.len(), outputs.as_ptr(), outputs.len(), closure, attached.as_mut_ptr())
            .check("attach_backward")?;
        Ok(attached.into_iter().filter_map(|handle| Tensor::adopt(handle)).collect())
    }
}

impl Tensor {
    /// Runs [`backward`] from this scalar.
    pub fn backward(&self) -> Result<()> {
        if self.numel() != 1 {
            bug!("backward starts from a scalar, and this tensor has shape {:?}", self.shape());
        }
        backward(std::slice::from_ref(self), &[self.ones_like()?])
    }

    /// Says whether backward computes a gradient for this leaf.
    pub fn set_requires_grad(&self, required: bool) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { (loaded().set_requires_grad)(self.handle(), required) }.check("set_requires_grad")
    }

    /// The gradient that backward passes have added up for this leaf.
    pub fn grad(&self) -> Result<Option<Self>> {
        let mut gradient = null_mut();
        // SAFETY: the handle is live, and the bridge writes a new handle or null.
        unsafe {
            (loaded().grad)(self.handle(), &raw mut gradient).check("grad")?;
            Ok(Self::adopt(gradient))
        }
    }

    /// Replaces the gradient.
    #[doc(hidden)]
    pub fn set_grad(&self, gradient: &Self) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { (loaded().set_grad)(self.handle(), gradient.handle()) }.check("set_grad")
    }

    /// Frees the gradient.
    pub fn clear_grad(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { (loaded().clear_grad)(self.handle()) }.check("clear_grad")
    }

    /// Calls `hook` with this leaf's gradient each time that a backward pass has added to it. A leaf takes one hook.
    pub fn on_grad_ready(&self, hook: impl Fn(&Self) -> Result<()> + 'static) -> Result<()> {
        let closure = into_closure(Box::new(move |gradients| {
            for gradient in gradients.iter().flatten() {
                hook(gradient)?;
            }
            Ok(Vec::new())
        }));
        // SAFETY: the handle is live, and the bridge takes the closure over.
        unsafe { (loaded().on_grad_ready)(self.handle(), closure) }.check("on_grad_ready")
    }
}

fn into_closure(callback: Callback) -> Closure {
    Closure { state: Box::into_raw(Box::new(callback)).cast(), call: call_closure, drop: drop_closure }
}

unsafe extern "C" fn call_closure(
    state: Handle,
    inputs: *const Handle,
    input_count: usize,
    outputs: *mut Handle,
    output_count: usize,
) -> bool {
    // SAFETY: `state` came from `into_closure`, and the bridge gives up `input_count` handles.
    let (callback, inputs) =
        unsafe { (&*state.cast::<Callback>(), (0..input_count).map(|at| Tensor::adopt(*inputs.add(at))).collect()) };
    let failure = match catch_unwind(AssertUnwindSafe(|| callback(inputs))) {
        Ok(Ok(results)) if results.len() == output_count => {
            for (at, result) in results.into_iter().enumerate() {
                // SAFETY: the bridge has room for `output_count` handles, and takes them over.
                unsafe { outputs.add(at).write(result.map_or(null_mut(), Tensor::into_handle)) };
            }
            return true;
        }
        Ok(Ok(results)) => Failure::Error(Error::Bug(format!(
            "a custom backward returned {} gradients for {output_count} inputs",
            results.len()
        ))),
        Ok(Err(error)) => Failure::Error(error),
        Err(payload) => Failure::Panic(payload),
    };
    FAILURE.set(Some(failure));
    false
}

unsafe extern "C" fn drop_closure(state: Handle) {
    // SAFETY: `state` came from `into_closure`, and the bridge drops it once.
    drop(unsafe { Box::from_raw(state.cast::<Callback>()) });
}
