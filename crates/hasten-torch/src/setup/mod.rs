//! From a bare machine to a compiled bridge: find PyTorch or install it, then compile against it.

mod cache;
mod compile;
mod host_python;
mod install;
mod inventory;
mod locate;
mod process;
mod python;
mod transformers;

use std::path::PathBuf;

pub(crate) use self::compile::Part;
pub use self::host_python::HostPython;
pub use self::inventory::Inventory;
use self::locate::Environment;
pub use self::locate::Install;
pub(crate) use self::locate::{Need, Torch};
pub(crate) use self::python::Python;
use crate::open::Unusable;
use crate::{Error, Result};

/// The PyTorch in use, and the bridge to it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Installation {
    /// PyTorch's version, such as `2.15.0+cpu`.
    pub version: String,
    /// The folder that holds its `lib` and `include`.
    pub torch: PathBuf,
    /// Why this PyTorch was chosen.
    pub origin: String,
    /// The compiled bridge.
    pub bridge: PathBuf,
    pub(crate) found: Torch,
    pub(crate) python: Option<Python>,
}

impl Installation {
    /// The major and minor numbers of PyTorch's version.
    pub fn release(&self) -> (u32, u32) {
        locate::release_of(&self.version)
    }
}

/// The settings that decide which PyTorch is used and where the bridge is kept.
#[derive(Clone, Debug)]
pub struct Setup {
    named_torch: Option<PathBuf>,
    active_environment: Option<PathBuf>,
    cache: PathBuf,
    compiler: Option<String>,
    offline_by: Option<&'static str>,
    index: Option<String>,
    /// The compiler's sanitizers that a simulated card's kernels run under.
    sanitizers: Option<String>,
}

impl Setup {
    /// Reads `HASTEN_TORCH`, `HASTEN_TORCH_INDEX`, `HASTEN_CACHE`, `HASTEN_OFFLINE`, `HF_HUB_OFFLINE` and `CXX`.
    pub fn from_env() -> Result<Self> {
        let variable = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty());
        let path = |name: &str| variable(name).map(PathBuf::from);
        let is_on = |name: &&str| {
            variable(name)
                .is_some_and(|value| ["1", "on", "yes", "true"].iter().any(|on| value.eq_ignore_ascii_case(on)))
        };
        let user_cache = || path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let cache = path("HASTEN_CACHE").or_else(|| Some(user_cache()?.join("hasten"))).ok_or_else(|| {
            Error::Setup("there is no home folder to keep a cache in; set HASTEN_CACHE to a folder".to_owned())
        })?;
        Ok(Self {
            named_torch: path("HASTEN_TORCH"),
            active_environment: path("VIRTUAL_ENV"),
            cache: std::path::absolute(cache)?,
            compiler: variable("CXX").map(|line| line.to_string_lossy().into_owned()),
            offline_by: ["HASTEN_OFFLINE", "HF_HUB_OFFLINE"].into_iter().find(is_on),
            index: variable("HASTEN_TORCH_INDEX").map(|url| url.to_string_lossy().into_owned()),
            sanitizers: variable("HASTEN_SIMULATE_SANITIZE").map(|list| list.to_string_lossy().into_owned()),
        })
    }

    /// The folder for what hasten keeps on this machine.
    #[doc(hidden)]
    pub fn cache(&self) -> &std::path::Path {
        &self.cache
    }

    /// The Python that the user names or has active, if there is one. It need not have PyTorch.
    #[doc(hidden)]
    pub fn python_executable(&self) -> Result<Option<PathBuf>> {
        Ok(Environment::find(self)?.python.map(|python| python.executable))
    }

    /// Finds or installs PyTorch, and compiles the bridge unless it is cached. Slow work is announced on stderr.
    ///
    /// Any number of processes may do this at once.
    pub fn prepare(&self) -> Result<Installation> {
        let environment = Environment::find(self)?;
        self.with_bridge(environment.any_torch(self)?, environment.python)
    }

    /// As [`Self::prepare`], if that has nothing to install or compile.
    fn prepared(&self) -> Option<Installation> {
        let environment = Environment::find(self).ok()?;
        let torch = environment.present_torch(self).ok()??;
        compile::is_cached(self, Part::Bridge, &torch)
            .ok()?
            .then(|| self.with_bridge(torch, environment.python).ok())?
    }

    /// As [`Self::prepare`], with a PyTorch that drives an accelerator if one is needed.
    pub(crate) fn prepare_for(&self, need: Option<&Need>) -> Result<Installation, Unusable> {
        let Some(need) = need else { return Ok(self.prepare()?) };
        let environment = Environment::find(self)?;
        Ok(self.with_bridge(environment.torch_for(self, need)?, environment.python)?)
    }

    fn with_bridge(&self, found: Torch, python: Option<Python>) -> Result<Installation> {
        let bridge = compile::cached(self, Part::Bridge, &found)?;
        let Torch { version, folder, origin } = found.clone();
        Ok(Installation { version, torch: folder, origin: origin.to_owned(), bridge, found, python })
    }

    pub(crate) fn compile(&self, part: Part, installation: &Installation) -> Result<PathBuf> {
        compile::cached(self, part, &installation.found)
    }

    pub(crate) fn is_sanitized(&self) -> bool {
        self.sanitizers.is_some()
    }

    pub(crate) fn compile_kernel_for_host(&self, source: &str, name: &str) -> Result<PathBuf> {
        compile::kernel_for_host(self, source, name)
    }

    /// Compiles what a job of several processes needs besides the bridge.
    #[doc(hidden)]
    pub fn prepare_groups(&self, installation: &Installation) -> Result<()> {
        self.compile(Part::Groups, installation).map(drop)
    }
}

/// Loads PyTorch if this process has not yet, and says which one it is.
pub fn installation() -> Result<&'static Installation> {
    crate::ffi::bridge()?;
    crate::ffi::choose_installation(|| Setup::from_env()?.prepare())
}

/// Loads PyTorch on another thread, if it is ready to be. Dropping this waits for that. Choose the device first.
#[doc(hidden)]
#[must_use]
pub struct Preloading(Option<std::thread::JoinHandle<()>>);

impl Preloading {
    /// Whatever fails is left for the first use of PyTorch to meet again.
    pub fn start() -> Self {
        let load = || {
            if crate::ffi::choose_installation(|| Setup::from_env().ok().and_then(|it| it.prepared()).ok_or(())).is_ok()
            {
                let _ = crate::ffi::bridge();
            }
        };
        // OpenMP would bind the thread that loads it to a core, in place of the one that uses it.
        let binds =
            ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"].iter().any(|name| std::env::var_os(name).is_some());
        Self((!binds).then(|| std::thread::Builder::new().spawn(load).ok()).flatten())
    }
}

impl Drop for Preloading {
    // A process must not exit while a library is being initialised.
    fn drop(&mut self) {
        let _ = self.0.take().map(std::thread::JoinHandle::join);
    }
}
