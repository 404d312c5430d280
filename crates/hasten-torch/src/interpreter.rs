//! A Python interpreter inside this process, for what only Python can register with libtorch.
//!
//! It starts on first use, and `python/embedded.py` is its side. Only a model of transformers puts it on a step's path.

use std::ffi::{CStr, CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use serde_json::{Value, json};

use crate::ffi::{Handle, describe, symbols};
use crate::setup::{HostPython, Python, Torch};

symbols! {
    /// These are all in Python's stable ABI, so one declaration serves every version.
    #[expect(non_snake_case, reason = "they are Python's names")]
    struct Api = "" {
        fn Py_IsInitialized() -> c_int;
        fn Py_DecodeLocale(*const c_char, *mut usize) -> Handle;
        fn Py_SetProgramName(Handle);
        fn Py_InitializeEx(c_int);
        fn PyEval_SaveThread() -> Handle;
        fn PyGILState_Ensure() -> c_int;
        fn PyGILState_Release(c_int);
        fn Py_CompileString(*const c_char, *const c_char, c_int) -> Handle;
        fn PyImport_ExecCodeModule(*const c_char, Handle) -> Handle;
        fn PyObject_GetAttrString(Handle, *const c_char) -> Handle;
        fn Py_DecRef(Handle);
        fn PyUnicode_FromString(*const c_char) -> Handle;
        fn PyUnicode_AsUTF8AndSize(Handle, *mut isize) -> *const c_char;
        fn PyTuple_New(isize) -> Handle;
        fn PyTuple_SetItem(Handle, isize, Handle) -> c_int;
        fn PyObject_CallObject(Handle, Handle) -> Handle;
        fn PyErr_Print();
    }
}

const FILE_INPUT: c_int = 257;
const LIBRARY_REMEDY: &str = "Install it (apt install libpython3-dev, dnf install python3-libs), or use a Python that was built with --enable-shared";

/// Why a request failed.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) words: String,
    /// It failed because it imported torch, and that was forbidden.
    pub(crate) needed_torch: bool,
}

impl From<String> for Failure {
    fn from(words: String) -> Self {
        Self { words, needed_torch: false }
    }
}

pub(crate) struct Interpreter {
    api: Api,
    /// The Python function that answers requests.
    answer: Handle,
}

// SAFETY: the object is never freed, and is touched only under Python's own lock.
unsafe impl Sync for Interpreter {}

static RUNNING: Mutex<Option<&Interpreter>> = Mutex::new(None);

/// What keeps an interpreter from starting, if anything that can be seen without trying.
pub(crate) fn obstacle(python: Option<&Python>) -> Result<(&Python, &PathBuf), String> {
    let python = python.ok_or("there is no python3 on PATH")?;
    let missing = || format!("{} has no shared libpython. {LIBRARY_REMEDY}", python.executable.display());
    Ok((python, python.library.as_ref().ok_or_else(missing)?))
}

impl Interpreter {
    /// The process's interpreter, which imports the same PyTorch as the bridge. With `torch_refusal`, it imports none.
    pub(crate) fn get(
        python: Option<&Python>,
        torch: &Torch,
        torch_refusal: Option<&str>,
    ) -> Result<&'static Self, Failure> {
        let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(interpreter) = *running {
            return Ok(interpreter);
        }
        let (python, library) = match python {
            Some(python) if HostPython::get().is_some() => (python, Library::this()),
            _ => obstacle(python).and_then(|(python, path)| Ok((python, load(path)?)))?,
        };
        let interpreter = Box::leak(Box::new(Self::start(python, library)?));
        if HostPython::has_imported_torch() {
            return Ok(*running.insert(interpreter));
        }
        let is_its_own = python.torch.as_ref().and_then(|own| own.canonicalize().ok()).as_ref() == Some(&torch.folder);
        let torch_paths =
            if is_its_own || torch.import_obstacle().is_some() { Vec::new() } else { torch.site_folders() };
        let paths: Vec<_> = torch_paths.iter().chain(&python.paths).map(|path| path.to_string_lossy()).collect();
        interpreter
            .ask("start", &json!({ "paths": paths, "torch_refusal": torch_refusal.or(torch.import_obstacle()) }))?;
        Ok(*running.insert(interpreter))
    }

    fn start(python: &Python, library: Library) -> Result<Self, String> {
        let api = Api::bind(library).map_err(|error| format!("cannot use libpython: {}", describe(&error)))?;
        let text = |bytes: &[u8]| CString::new(bytes).map_err(|error| error.to_string());
        let (program, source) =
            (text(python.executable.as_os_str().as_bytes())?, text(include_bytes!("../python/embedded.py"))?);
        // SAFETY: the strings end in a zero, each object is checked before use, and the lock is held while any is used.
        let answer = unsafe {
            if (api.Py_IsInitialized)() == 0 {
                // From this path Python finds its standard library and its virtual environment.
                (api.Py_SetProgramName)((api.Py_DecodeLocale)(program.as_ptr(), null_mut()));
                let installs_signal_handlers = 0;
                (api.Py_InitializeEx)(installs_signal_handlers);
                (api.PyEval_SaveThread)();
            }
            let lock = (api.PyGILState_Ensure)();
            let answer = present((api.Py_CompileString)(source.as_ptr(), c"embedded.py".as_ptr(), FILE_INPUT))
                .and_then(|code| present((api.PyImport_ExecCodeModule)(c"_hasten_embedded".as_ptr(), code)))
                .and_then(|module| present((api.PyObject_GetAttrString)(module, c"answer".as_ptr())));
            if answer.is_none() {
                (api.PyErr_Print)();
            }
            (api.PyGILState_Release)(lock);
            answer
        };
        let answer =
            answer.ok_or_else(|| format!("Python {} did not start; it must be 3.9 or later", python.version))?;
        Ok(Self { api, answer })
    }

    /// Has the process's exit do what Python's would, if hasten started the interpreter: it is never finalised.
    ///
    /// The latest handler runs first, so call this after making whatever the clean-up needs. It may be called again.
    pub(crate) fn clean_up_at_exit() {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        {
            unsafe extern "C" {
                /// `atexit`, with the exit status.
                fn on_exit(handler: extern "C" fn(c_int, Handle), argument: Handle) -> c_int;
            }

            extern "C" fn clean_up(status: c_int, interpreter: Handle) {
                if status == 0 {
                    crate::group::destroy_dropped_groups();
                }
                // SAFETY: the argument is the interpreter, which is never freed.
                let interpreter = unsafe { &*interpreter.cast::<Interpreter>() };
                // A plug-in releases its device there. Python prints what fails, and runs no function twice.
                drop(interpreter.ask("run_exit_functions", &json!({})));
            }

            let running = *RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some(interpreter) = running
                && HostPython::get().is_none()
            {
                // SAFETY: the handler is part of the program, and its argument lives until the end.
                unsafe { on_exit(clean_up, std::ptr::from_ref(interpreter).cast_mut().cast()) };
            }
        }
    }

    /// Calls a function of `embedded.py` with keyword arguments.
    pub(crate) fn ask(&self, function: &str, arguments: &Value) -> Result<Value, Failure> {
        let request = CString::new(json!([function, arguments]).to_string()).map_err(|error| error.to_string())?;
        let api = &self.api;
        // SAFETY: the lock is held throughout. The tuple takes the request over, and the text is copied before its
        // object is freed. Freeing null does nothing.
        let reply = unsafe {
            let lock = (api.PyGILState_Ensure)();
            let tuple = (api.PyTuple_New)(1);
            let reply = present(tuple).and(present((api.PyUnicode_FromString)(request.as_ptr()))).and_then(|request| {
                (api.PyTuple_SetItem)(tuple, 0, request);
                present((api.PyObject_CallObject)(self.answer, tuple))
            });
            let text =
                reply.map(|reply| (api.PyUnicode_AsUTF8AndSize)(reply, null_mut())).filter(|text| !text.is_null());
            let text = text.map(|text| CStr::from_ptr(text).to_string_lossy().into_owned());
            if text.is_none() {
                (api.PyErr_Print)();
            }
            (api.Py_DecRef)(reply.unwrap_or(null_mut()));
            (api.Py_DecRef)(tuple);
            (api.PyGILState_Release)(lock);
            text
        };
        let reply = reply.and_then(|text| serde_json::from_str::<Value>(&text).ok());
        let mut reply = reply.ok_or_else(|| "the embedded Python gave no answer".to_owned())?;
        match reply["error"].as_str() {
            Some(words) => Err(Failure { words: words.to_owned(), needed_torch: reply["needed_torch"] == true }),
            None => Ok(reply["value"].take()),
        }
    }

    /// Sets environment variables, through Python because it keeps its own copy of them.
    pub(crate) fn set_variables(&self, variables: &[(&str, String)]) -> Result<(), Failure> {
        let variables: serde_json::Map<_, _> =
            variables.iter().map(|(name, value)| ((*name).to_owned(), json!(value))).collect();
        self.ask("set_variables", &json!({ "variables": variables })).map(drop)
    }

    pub(crate) fn import(&self, module: &str) -> Result<(), Failure> {
        self.ask("import_module", &json!({ "module": module })).map(drop)
    }
}

fn load(library: &PathBuf) -> Result<Library, String> {
    // SAFETY: this is the library of a Python that has just run. Extension modules need its symbols to be global.
    unsafe { Library::open(Some(library), RTLD_NOW | RTLD_GLOBAL) }
        .map_err(|error| format!("cannot load {}: {}", library.display(), describe(&error)))
}

fn present(object: Handle) -> Option<Handle> {
    (!object.is_null()).then_some(object)
}
