//! The machine that this process runs on.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rustix::fs::Access;

use crate::obstacle::{Layer, Obstacle};
use crate::pci::{self, PciDevice};
use crate::vendors::DeviceKind;

/// A view of one machine's hardware.
#[derive(Clone)]
pub struct Host {
    /// `None` is the live machine.
    recording: Option<PathBuf>,
    variables: BTreeMap<String, String>,
    marks_steps: bool,
}

impl Host {
    /// This machine and this process's environment. `HASTEN_MACHINE` names a recording to take for the machine.
    pub fn current() -> Self {
        let text = |value: std::ffi::OsString| value.to_string_lossy().into_owned();
        let variables: BTreeMap<_, _> = std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
        Self {
            recording: variables.get("HASTEN_MACHINE").filter(|root| !root.is_empty()).map(PathBuf::from),
            variables,
            marks_steps: false,
        }
    }

    /// The machine whose `sys`, `proc` and `dev` trees were recorded under `root`, and its tools' output in `tools`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { recording: Some(root.into()), variables: BTreeMap::new(), marks_steps: false }
    }

    /// The same machine, as a process with this environment variable sees it.
    #[must_use]
    pub fn with_variable(mut self, name: &str, value: &str) -> Self {
        self.variables.insert(name.to_owned(), value.to_owned());
        self
    }

    /// The same machine, for a program that marks its steps and so may use a device's lazy mode.
    #[doc(hidden)]
    #[must_use]
    pub fn marking_steps(self) -> Self {
        Self { marks_steps: true, ..self }
    }

    #[doc(hidden)]
    pub fn marks_steps(&self) -> bool {
        self.marks_steps
    }

    /// Whether hardware of this kind is plugged in. It may still lack a driver.
    pub fn has(&self, kind: DeviceKind) -> bool {
        !(kind.vendor().find)(self).is_empty()
    }

    /// The processor's model name.
    pub fn processor(&self) -> String {
        self.field("proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.to_owned())
    }

    /// The bytes of memory that this process may use: the machine's, or its control group's if that is less.
    pub fn memory(&self) -> Option<u64> {
        self.control_group_limits().into_iter().chain([self.kibibytes("proc/meminfo", "MemTotal")?]).min()
    }

    /// The bytes that each of so many processes like this one could still take, beyond the most that it has held.
    #[doc(hidden)]
    pub fn spare_memory(&self, processes: usize) -> Option<u64> {
        let share = |bytes: u64| bytes / processes.max(1) as u64;
        let within_limit = share(self.memory()?).saturating_sub(peak_resident_memory()?);
        Some(within_limit.min(share(self.kibibytes("proc/meminfo", "MemAvailable")?)))
    }

    /// The bytes in a field such as `8000 kB`.
    fn kibibytes(&self, file: &str, key: &str) -> Option<u64> {
        self.field(file, key)?.strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024)
    }

    /// A limit may be set on the process's own group or on any above it, under cgroup v2 or v1.
    fn control_group_limits(&self) -> Vec<u64> {
        let memberships = self.read("proc/self/cgroup").unwrap_or_default();
        let mut limits = Vec::new();
        for line in memberships.lines() {
            let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
                [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
                _ => continue,
            };
            for level in std::path::Path::new(group).ancestors() {
                let limit = self.read(&format!("{mount}/{}/{file}", level.display()));
                limits.extend(limit.and_then(|text| text.trim().parse::<u64>().ok()));
            }
        }
        limits
    }

    /// An environment variable, which may be empty.
    #[doc(hidden)]
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    /// The names of all the environment variables.
    #[doc(hidden)]
    pub fn variable_names(&self) -> impl Iterator<Item = &str> {
        self.variables.keys().map(String::as_str)
    }

    #[doc(hidden)]
    pub fn is_recorded(&self) -> bool {
        self.recording.is_some()
    }

    /// The value in the first `key: value` line of a file.
    pub(crate) fn field(&self, file: &str, key: &str) -> Option<String> {
        let text = self.read(file)?;
        let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(name, _)| name.trim() == key)?;
        Some(value.trim().to_owned())
    }

    pub(crate) fn read(&self, file: &str) -> Option<String> {
        std::fs::read_to_string(self.path(file)).ok()
    }

    /// The names in a folder, sorted. A missing folder is empty.
    pub(crate) fn list(&self, folder: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(folder)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
        names.sort();
        names
    }

    pub(crate) fn exists(&self, file: &str) -> bool {
        self.path(file).exists()
    }

    pub(crate) fn pci_devices(&self, vendor: u32) -> Vec<PciDevice> {
        pci::devices(self, vendor)
    }

    /// What a vendor's tool prints, unless it is missing, fails or hangs.
    pub(crate) fn tool(&self, name: &str, arguments: &[&str]) -> Option<String> {
        match self.recording {
            Some(_) => self.read(&format!("tools/{}", name.trim_start_matches('/'))),
            None => crate::tool::output(name, arguments),
        }
    }

    /// Whether this process may open a device file. It is not opened, which on some cards would claim them.
    ///
    /// `container_flags` are those that pass the file into a container.
    pub(crate) fn may_open(&self, file: &str, container_flags: &str) -> Result<(), Obstacle> {
        match rustix::fs::access(self.path(file), Access::READ_OK | Access::WRITE_OK) {
            Ok(()) => Ok(()),
            Err(rustix::io::Errno::NOENT) => Err(Obstacle::new(
                Layer::Permission,
                format!("the driver is loaded, but /{file} is not here"),
                format!("In a container, start it with `docker run {container_flags}`"),
            )),
            Err(_) => Err(Obstacle::new(
                Layer::Permission,
                format!("this user may not open /{file}"),
                format!(
                    "Run `sudo usermod -aG $(stat -c %G /{file}) $USER` and log in again, or ask the scheduler for a card"
                ),
            )),
        }
    }

    fn path(&self, file: &str) -> PathBuf {
        self.recording.as_deref().unwrap_or("/".as_ref()).join(file)
    }
}

/// The most memory that this process has held, where the system says.
pub fn peak_resident_memory() -> Option<u64> {
    Host::at("/").kibibytes("proc/self/status", "VmHWM")
}

/// Leaves out the environment, which may hold secrets.
impl std::fmt::Debug for Host {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Host").field("recording", &self.recording).finish_non_exhaustive()
    }
}
