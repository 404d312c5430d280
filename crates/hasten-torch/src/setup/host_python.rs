//! The Python that this process is, when hasten runs as its extension module.

use std::path::PathBuf;
use std::sync::OnceLock;

static HOST: OnceLock<HostPython> = OnceLock::new();

/// The running interpreter.
#[derive(Clone, Debug)]
pub struct HostPython {
    /// Its `sys.executable`.
    pub executable: PathBuf,
    /// Its `sys.path`.
    pub paths: Vec<PathBuf>,
    /// The folder of the torch that the program has imported, which is then the only one that can be used.
    pub imported_torch: Option<PathBuf>,
}

impl HostPython {
    /// Call it before anything loads PyTorch. Only the first call counts.
    pub fn announce(self) {
        HOST.get_or_init(|| self);
    }

    pub(crate) fn get() -> Option<&'static Self> {
        HOST.get()
    }

    /// Whether the process is a user's program, whose interpreter and allocator hasten must leave as they are.
    pub(crate) fn has_imported_torch() -> bool {
        Self::get().is_some_and(|host| host.imported_torch.is_some())
    }
}
