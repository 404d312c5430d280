//! The machine that this process runs on.

use std::path::PathBuf;

use crate::pci;
use crate::vendors::DeviceKind;

/// A view of one machine's hardware.
#[derive(Clone, Debug)]
pub struct Host {
    root: PathBuf,
}

impl Host {
    /// This machine.
    pub fn current() -> Self {
        Self::at("/")
    }

    /// The machine whose `sys` and `proc` trees were recorded under `root`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Whether hardware of this kind is plugged in. It may still lack a driver.
    pub fn has(&self, kind: DeviceKind) -> bool {
        (kind.vendor().is_present)(&pci::devices(&self.root))
    }

    /// The processor's model name.
    pub fn processor(&self) -> String {
        self.field("proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.to_owned())
    }

    /// The bytes of memory that this process may use: the machine's, or its control group's if that is less.
    pub fn memory(&self) -> Option<u64> {
        let kibibytes: u64 = self.field("proc/meminfo", "MemTotal")?.strip_suffix(" kB")?.parse().ok()?;
        self.control_group_limits().into_iter().chain([kibibytes * 1024]).min()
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

    fn field(&self, file: &str, key: &str) -> Option<String> {
        let text = self.read(file)?;
        let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(name, _)| name.trim() == key)?;
        Some(value.trim().to_owned())
    }

    fn read(&self, file: &str) -> Option<String> {
        std::fs::read_to_string(self.root.join(file)).ok()
    }
}
