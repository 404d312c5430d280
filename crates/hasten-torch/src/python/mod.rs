//! Running Python code that shares this process's tensors, which is how a model of transformers is trained.

mod callback;
mod object;

use std::sync::{Mutex, OnceLock, PoisonError};

use serde_json::json;

pub use self::callback::answering;
use self::object::Api;
pub(crate) use self::object::pending_exception;
pub use self::object::{Argument, Object};
use crate::ffi::get_or_make;
use crate::interpreter::{Failure, Interpreter, obstacle};
use crate::setup::{HostPython, Setup};
use crate::{Error, Result, installation, simulator};

/// Python's C interface, and the functions of `_hasten_boundary.py`.
struct Runtime {
    api: Api,
    boundary: Object,
    /// These two are on the path of every tensor.
    with_address: Object,
    tensor_at: Object,
}

// SAFETY: the objects are never freed, and are touched only under Python's own lock.
unsafe impl Send for Runtime {}
// SAFETY: as above.
unsafe impl Sync for Runtime {}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// Finds transformers, or installs it if PyTorch is hasten's own, and starts an interpreter that can import it.
///
/// Whatever stands in the way is a refusal, since a model that hasten implements would need none of it.
pub fn start_with_transformers() -> Result<()> {
    static STARTING: Mutex<()> = Mutex::new(());
    get_or_make(&RUNTIME, &STARTING, start).map(drop)
}

fn start() -> Result<Runtime> {
    let installation = installation()?;
    if simulator::simulation_counts().is_some() {
        let problem = "Python cannot import torch beside a simulated device. Leave out the simulation.";
        return Err(Error::refused(problem));
    }
    let python = installation.python.as_ref();
    if HostPython::get().is_none() {
        obstacle(python).map_err(|cause| Error::refused(format!("{cause}.")))?;
    }
    let folders = Setup::from_env()?.find_transformers(installation)?;

    let failed = |failure: Failure| Error::Setup(failure.words);
    let interpreter = Interpreter::get(python, &installation.found, None).map_err(failed)?;
    let folders: Vec<_> = folders.iter().map(|folder| folder.to_string_lossy()).collect();
    let source = include_str!("../../python/_hasten_boundary.py");
    interpreter.ask("allow_torch", &json!({ "paths": folders })).map_err(failed)?;
    interpreter.ask("add_module", &json!({ "name": "_hasten_boundary", "source": source })).map_err(|failure| {
        Error::Setup(format!("Python cannot import PyTorch from {}: {}", installation.torch.display(), failure.words))
    })?;
    Interpreter::clean_up_at_exit();
    Runtime::bind()
}

/// Makes a package from the sources of its modules, each of which imports only those before it.
///
/// From then on, the `hidden` modules seem not to be installed. A package that has been made is not made again.
pub fn load_package(name: &str, sources: &[(&str, &str)], hidden: &[&str]) -> Result<Object> {
    static LOADING: Mutex<()> = Mutex::new(());
    let _one_loader = LOADING.lock().unwrap_or_else(PoisonError::into_inner);
    start_with_transformers()?;
    let runtime = runtime();
    runtime.boundary.call_method("start", &[Argument::Object(&callback::function()?)])?;
    let arguments = [json!(name), json!(sources), json!(hidden)];
    runtime.boundary.call_method("load_package", &arguments.map(Argument::Json))
}

/// For code that holds something which only a running interpreter can have made.
fn runtime() -> &'static Runtime {
    RUNTIME.get().expect("an object exists only once Python runs")
}
