//! Python calling Rust back, through the one function `engine` of `_hasten_boundary.py`.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{null, null_mut};

use super::object::Lock;
use super::{Object, runtime};
use crate::ffi::Handle;
use crate::{Error, Result, bug};

/// Takes the name of a request, and its arguments.
type Handler<'a> = dyn Fn(&str, &[Object]) -> Result<Object> + 'a;

enum Failure {
    Error(Error),
    Panic(Box<dyn Any + Send>),
}

/// One call of [`answering`].
struct Scope<'a> {
    handler: &'a Handler<'a>,
    /// What went wrong in the handler, kept here while Python unwinds.
    failure: RefCell<Option<Failure>>,
}

thread_local! {
    /// The innermost [`Scope`] on this thread's stack, or null.
    static SCOPE: Cell<*const ()> = const { Cell::new(null()) };
}

/// Python's `PyMethodDef`.
#[repr(C)]
struct MethodDefinition {
    name: *const c_char,
    function: unsafe extern "C" fn(Handle, Handle) -> Handle,
    flags: c_int,
    doc: *const c_char,
}

// SAFETY: it points only to constants.
unsafe impl Sync for MethodDefinition {}

const METH_VARARGS: c_int = 1;
static ENGINE: MethodDefinition =
    MethodDefinition { name: c"engine".as_ptr(), function: call_handler, flags: METH_VARARGS, doc: null() };

/// Runs `body`, during which Python's calls of `engine` on this thread go to `handler`.
///
/// An error or a panic in the handler comes out of this call, whatever Python does with its exception.
pub fn answering<T>(handler: &Handler, body: impl FnOnce() -> Result<T>) -> Result<T> {
    struct Restore(*const ());
    impl Drop for Restore {
        fn drop(&mut self) {
            SCOPE.set(self.0);
        }
    }

    let scope = Scope { handler, failure: RefCell::default() };
    let _restore = Restore(SCOPE.replace((&raw const scope).cast()));
    let outcome = body();
    match scope.failure.take() {
        Some(Failure::Error(error)) => Err(error),
        Some(Failure::Panic(payload)) => resume_unwind(payload),
        None => outcome,
    }
}

/// `engine`, as a Python function.
pub(super) fn function() -> Result<Object> {
    let lock = Lock::take(&runtime().api);
    // SAFETY: the lock is held, and the definition lives for ever.
    unsafe { Object::adopt((lock.api.PyCFunction_NewEx)((&raw const ENGINE).cast(), null_mut(), null_mut())) }
}

fn dispatch(handler: &Handler, arguments: &[Object]) -> Result<Object> {
    let [request, arguments @ ..] = arguments else { bug!("Python called hasten with no request") };
    handler(&request.text()?, arguments)
}

unsafe extern "C" fn call_handler(_: Handle, arguments: Handle) -> Handle {
    let api = &runtime().api;
    // SAFETY: Python calls this with its lock held, and lends a live tuple. A scope is unset before it is dropped.
    let (arguments, scope) = unsafe {
        (api.Py_IncRef)(arguments);
        (Object::adopt(arguments).and_then(|tuple| tuple.items()), SCOPE.get().cast::<Scope>().as_ref())
    };
    if let Some(scope) = scope {
        // The handler may wait for a collective, whose thread needs the lock to free a tensor.
        // SAFETY: this thread holds the lock, and takes it back below.
        let thread = unsafe { (api.PyEval_SaveThread)() };
        let outcome = catch_unwind(AssertUnwindSafe(|| dispatch(scope.handler, &arguments?)));
        // SAFETY: `thread` is this thread's own state.
        unsafe { (api.PyEval_RestoreThread)(thread) };
        scope.failure.replace(Some(match outcome {
            Ok(Ok(result)) => return result.into_handle(),
            Ok(Err(error)) => Failure::Error(error),
            Err(payload) => Failure::Panic(payload),
        }));
    }
    if let Ok(class) = runtime().boundary.attribute("EngineError") {
        // SAFETY: the lock is held, the class is live, and the text ends in a zero.
        unsafe { (api.PyErr_SetString)(class.handle(), c"hasten did not answer this call".as_ptr()) };
    }
    null_mut()
}
