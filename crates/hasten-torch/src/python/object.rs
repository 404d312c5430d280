//! A handle to a Python object.
//!
//! Each operation takes Python's lock and gives it back. It is never held between them, because PyTorch's backward pass
//! refuses to start under it, and other threads need it to free a tensor that Python has seen.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{NonNull, null, null_mut};

use libloading::os::unix::Library;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{RUNTIME, Runtime, runtime};
use crate::ffi::{Handle, describe, symbols};
use crate::{Error, Result, Tensor, bug};

symbols! {
    /// These are all in Python's stable ABI.
    #[expect(non_snake_case, reason = "they are Python's names")]
    pub(super) struct Api = "" {
        fn PyGILState_Ensure() -> c_int;
        fn PyGILState_Release(c_int);
        fn PyEval_SaveThread() -> Handle;
        fn PyEval_RestoreThread(Handle);
        fn Py_IncRef(Handle);
        fn Py_DecRef(Handle);
        fn PyImport_ImportModule(*const c_char) -> Handle;
        fn PyObject_GetAttrString(Handle, *const c_char) -> Handle;
        fn PyObject_CallObject(Handle, Handle) -> Handle;
        fn PyTuple_New(isize) -> Handle;
        fn PyTuple_SetItem(Handle, isize, Handle) -> c_int;
        fn PySequence_Size(Handle) -> isize;
        fn PySequence_GetItem(Handle, isize) -> Handle;
        fn PyUnicode_FromString(*const c_char) -> Handle;
        fn PyUnicode_AsUTF8AndSize(Handle, *mut isize) -> *const c_char;
        fn PyLong_AsSize_t(Handle) -> usize;
        fn PyCapsule_New(Handle, *const c_char, *const c_void) -> Handle;
        fn PyCFunction_NewEx(*const c_void, Handle, Handle) -> Handle;
        fn PyErr_Occurred() -> Handle;
        fn PyErr_Fetch(*mut Handle, *mut Handle, *mut Handle);
        fn PyErr_NormalizeException(*mut Handle, *mut Handle, *mut Handle);
        fn PyErr_SetString(Handle, *const c_char);
    }
}

/// `PyGILState_UNLOCKED`.
const WAS_UNLOCKED: c_int = 1;

/// A reference to a Python object. A clone is the same object.
pub struct Object(NonNull<c_void>);

/// What a Python function is given.
pub enum Argument<'a> {
    /// As `json.loads` reads it.
    Json(Value),
    /// A `torch.Tensor` that shares the data, the gradient and the graph.
    Tensor(&'a Tensor),
    /// A list of such.
    Tensors(&'a [Tensor]),
    /// That very object.
    Object(&'a Object),
}

/// Python's lock, until this is dropped. A thread may take it again while it holds it.
pub(super) struct Lock<'a> {
    pub(super) api: &'a Api,
    state: c_int,
}

impl<'a> Lock<'a> {
    pub(super) fn take(api: &'a Api) -> Self {
        thread_local!(static HAS_STATE: Cell<bool> = const { Cell::new(false) });
        // Python would forget a thread that it did not start each time that it lets go of the lock, and with it any
        // exception that a backward pass has left there.
        if !HAS_STATE.replace(true) {
            // SAFETY: the interpreter is running. The lock is given back unless this thread held it before.
            unsafe {
                if (api.PyGILState_Ensure)() == WAS_UNLOCKED {
                    (api.PyEval_SaveThread)();
                }
            }
        }
        // SAFETY: the interpreter is running, and is never finalised under hasten.
        Self { api, state: unsafe { (api.PyGILState_Ensure)() } }
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        // SAFETY: this undoes the `PyGILState_Ensure` that made this value, on its thread.
        unsafe { (self.api.PyGILState_Release)(self.state) }
    }
}

/// What `describe_failure` says of an exception.
#[derive(Deserialize)]
#[serde(tag = "kind", content = "words", rename_all = "snake_case")]
enum Exception {
    Refused(String),
    OutOfMemory(String),
    Other(String),
}

impl Runtime {
    /// Call it once an interpreter runs, and has the boundary's module.
    pub(super) fn bind() -> Result<Self> {
        let api = Api::bind(Library::this())
            .map_err(|error| Error::Setup(format!("cannot use libpython: {}", describe(&error))))?;
        let lock = Lock::take(&api);
        // SAFETY: the lock is held, the names end in a zero, and the module is checked before it is used.
        let handles = unsafe {
            NonNull::new((api.PyImport_ImportModule)(c"_hasten_boundary".as_ptr())).and_then(|module| {
                let function = |name: &CStr| NonNull::new((api.PyObject_GetAttrString)(module.as_ptr(), name.as_ptr()));
                Some([module, function(c"with_address")?, function(c"tensor_at")?])
            })
        };
        drop(lock);
        let Some(handles) = handles else { bug!("the embedded Python lacks hasten's own module") };
        let [boundary, with_address, tensor_at] = handles.map(Object);
        Ok(Self { api, boundary, with_address, tensor_at })
    }
}

fn lock() -> Lock<'static> {
    Lock::take(&runtime().api)
}

impl Object {
    /// Takes over the new reference that a function of Python's gave, or its exception if it gave null.
    ///
    /// # Safety
    /// The lock has been held since that call.
    pub(super) unsafe fn adopt(handle: Handle) -> Result<Self> {
        NonNull::new(handle).map(Self).ok_or_else(take_exception)
    }

    pub(super) fn handle(&self) -> Handle {
        self.0.as_ptr()
    }

    pub(super) fn into_handle(self) -> Handle {
        std::mem::ManuallyDrop::new(self).handle()
    }

    /// The Python value of an argument.
    pub fn new(argument: &Argument) -> Result<Self> {
        let runtime = runtime();
        let lock = lock();
        match argument {
            Argument::Json(value) => {
                runtime.boundary.attribute("from_json")?.call(&[Self::of_text(&value.to_string())?])
            }
            Argument::Tensor(tensor) => {
                // SAFETY: the lock is held. The capsule lasts for one call, in which torch becomes another owner of
                // what `tensor` keeps alive.
                let capsule = unsafe {
                    Self::adopt((lock.api.PyCapsule_New)(tensor.address().as_ptr(), c"TensorImpl".as_ptr(), null()))?
                };
                runtime.tensor_at.call(&[capsule])
            }
            Argument::Tensors(tensors) => {
                let items: Vec<_> = tensors.iter().map(Argument::Tensor).collect();
                runtime.boundary.call_method("as_list", &items)
            }
            Argument::Object(object) => Ok((*object).clone()),
        }
    }

    fn of_text(text: &str) -> Result<Self> {
        let text = c_string(text)?;
        let lock = lock();
        // SAFETY: the lock is held, and the text ends in a zero.
        unsafe { Self::adopt((lock.api.PyUnicode_FromString)(text.as_ptr())) }
    }

    /// `self.name`
    pub fn attribute(&self, name: &str) -> Result<Self> {
        let name = c_string(name)?;
        let lock = lock();
        // SAFETY: the lock is held, the object is live, and the name ends in a zero.
        unsafe { Self::adopt((lock.api.PyObject_GetAttrString)(self.handle(), name.as_ptr())) }
    }

    /// `self.name(*arguments)`
    pub fn call_method(&self, name: &str, arguments: &[Argument]) -> Result<Self> {
        let _lock = lock();
        let arguments = arguments.iter().map(Self::new).collect::<Result<Vec<_>>>()?;
        self.attribute(name)?.call(&arguments)
    }

    fn call(&self, arguments: &[Self]) -> Result<Self> {
        let lock = lock();
        // SAFETY: the lock is held. The new tuple has a place for each argument, and takes over a reference to it.
        unsafe {
            let tuple = Self::adopt((lock.api.PyTuple_New)(arguments.len() as isize))?;
            for (index, argument) in arguments.iter().enumerate() {
                (lock.api.PyTuple_SetItem)(tuple.handle(), index as isize, argument.clone().into_handle());
            }
            Self::adopt((lock.api.PyObject_CallObject)(self.handle(), tuple.handle()))
        }
    }

    /// The members of a list or a tuple.
    pub fn items(&self) -> Result<Vec<Self>> {
        let lock = lock();
        // SAFETY: the lock is held and the object is live. Python checks its type and each index.
        unsafe {
            let count = (lock.api.PySequence_Size)(self.handle());
            if count < 0 {
                return Err(take_exception());
            }
            (0..count).map(|index| Self::adopt((lock.api.PySequence_GetItem)(self.handle(), index))).collect()
        }
    }

    /// The value of a `str`.
    pub fn text(&self) -> Result<String> {
        let lock = lock();
        // SAFETY: the lock is held and Python checks the type. The text ends in a zero, and lives as long as the object.
        unsafe {
            let text = (lock.api.PyUnicode_AsUTF8AndSize)(self.handle(), null_mut());
            if text.is_null() { Err(take_exception()) } else { Ok(CStr::from_ptr(text).to_string_lossy().into_owned()) }
        }
    }

    /// The value of an `int` that is not negative.
    pub fn index(&self) -> Result<usize> {
        let lock = lock();
        // SAFETY: the lock is held, and Python checks the type.
        let value = unsafe { (lock.api.PyLong_AsSize_t)(self.handle()) };
        if value == usize::MAX { Err(take_exception()) } else { Ok(value) }
    }

    /// The value of anything that `json.dumps` writes.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let text = runtime().boundary.call_method("to_json", &[Argument::Object(self)])?.text()?;
        serde_json::from_str(&text).or_else(|error| bug!("Python gave a value of another form: {error}"))
    }

    /// Another handle to a `torch.Tensor`.
    pub fn tensor(&self) -> Result<Tensor> {
        let pair = runtime().with_address.call(std::slice::from_ref(self))?.items()?;
        let [_tensor, address] = &pair[..] else { bug!("Python gave no tensor and address") };
        let Some(address) = NonNull::new(std::ptr::with_exposed_provenance_mut(address.index()?)) else {
            bug!("Python gave a tensor with no implementation");
        };
        // SAFETY: `with_address` gives that of a tensor's implementation, which `pair` keeps alive. The interpreter has
        // imported the PyTorch that the bridge was compiled against.
        unsafe { Tensor::share(address) }
    }

    /// As [`Self::tensor`], for a list.
    pub fn tensors(&self) -> Result<Vec<Tensor>> {
        self.items()?.iter().map(Self::tensor).collect()
    }
}

/// The exception of a backward function that is written in Python. PyTorch leaves it raised, and tells C++ nothing of it.
pub(crate) fn pending_exception() -> Option<Error> {
    let lock = Lock::take(&RUNTIME.get()?.api);
    // SAFETY: the lock is held.
    let is_raised = !unsafe { (lock.api.PyErr_Occurred)() }.is_null();
    is_raised.then(take_exception)
}

/// The exception that has just been raised on this thread.
fn take_exception() -> Error {
    let lock = lock();
    let [mut class, mut value, mut trace] = [null_mut(); 3];
    // SAFETY: the lock is held, and Python writes a new reference or null through each pointer.
    unsafe {
        (lock.api.PyErr_Fetch)(&raw mut class, &raw mut value, &raw mut trace);
        (lock.api.PyErr_NormalizeException)(&raw mut class, &raw mut value, &raw mut trace);
    }
    let [_class, value, trace] = [class, value, trace].map(|handle| NonNull::new(handle).map(Object));
    let arguments: Vec<_> = value.iter().chain(&trace).map(Argument::Object).collect();
    let description = runtime().boundary.call_method("describe_failure", &arguments).and_then(|text| text.text());
    match description.ok().and_then(|text| serde_json::from_str(&text).ok()) {
        Some(Exception::Refused(words)) => Error::refused(words),
        Some(Exception::OutOfMemory(message)) => {
            Error::OutOfMemory { operation: "Python".to_owned(), message, remedy: None }
        }
        Some(Exception::Other(message)) => Error::Torch { operation: "Python".to_owned(), message },
        None => Error::Bug("Python failed, and did not say why".to_owned()),
    }
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).or_else(|_| bug!("a text for Python holds a zero byte"))
}

impl Clone for Object {
    fn clone(&self) -> Self {
        let lock = lock();
        // SAFETY: the lock is held, and the object is live.
        unsafe { (lock.api.Py_IncRef)(self.handle()) };
        Self(self.0)
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let lock = lock();
        // SAFETY: the lock is held, and this value owns a reference.
        unsafe { (lock.api.Py_DecRef)(self.handle()) }
    }
}
