//! `hasten env`: what a bug report needs to say about a machine.

use std::collections::BTreeMap;
use std::fmt;

use hasten::internal::{Host, Install, Inventory, format_bytes};
use hasten::torch::Setup;
use hasten::{DeviceHandle, DeviceKind, Result, Settings};
use serde::Serialize;

use crate::describe_with_flags;

/// The variables that are shown with their values, besides each vendor's.
const SHOWN: &[&str] = &[
    "HASTEN_DEVICE",
    "HASTEN_PRECISION",
    "HASTEN_SIMULATE",
    "HASTEN_SIMULATE_CARD",
    "HASTEN_SIMULATE_MEMORY",
    "HASTEN_BACKEND",
    "HASTEN_OFFLINE",
    "HF_HUB_OFFLINE",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
];
/// The variables whose values may hold a password, or the name of a person or a host.
const ONLY_NAMED: &[&str] = &[
    "HASTEN_TORCH",
    "HASTEN_TORCH_INDEX",
    "HASTEN_CACHE",
    "HASTEN_MACHINE",
    "HF_TOKEN",
    "HF_ENDPOINT",
    "HF_HOME",
    "PIP_INDEX_URL",
    "VIRTUAL_ENV",
    "PYTHONPATH",
    "LD_LIBRARY_PATH",
    "MASTER_ADDR",
];

/// This machine's hardware and software, with no secrets. It displays as text, and serialises as JSON.
#[derive(Debug, Serialize)]
pub struct MachineReport {
    hasten_version: &'static str,
    system: String,
    torch_version: Option<String>,
    /// Where PyTorch came from, or why there is none.
    torch: String,
    python: Option<String>,
    embedded_python: String,
    compiler: String,
    packages: Vec<String>,
    devices: Vec<DeviceReport>,
    /// The device that `auto` takes and why, or why it takes none.
    automatic_choice: String,
    variables: BTreeMap<&'static str, String>,
}

#[derive(Debug, Serialize)]
struct DeviceReport {
    kind: String,
    available: bool,
    reason: String,
    #[serde(flatten)]
    details: Option<Details>,
}

#[derive(Debug, Serialize)]
struct Details {
    name: String,
    memory: Option<u64>,
    precisions: Vec<String>,
}

impl MachineReport {
    /// Installs nothing. It loads PyTorch only to try an accelerator that has everything it needs.
    pub fn gather() -> Result<Self> {
        // The user's variables, before opening a device adds to them.
        let host = Host::current();
        // This goes first, because a process can load only one accelerator.
        let automatic_choice = match Settings::default().open_device(Install::Never) {
            Ok(device) => format!("{} ({})", device.kind(), device.reason()),
            Err(error) => describe_with_flags(&error),
        };
        let devices = DeviceKind::ALL.iter().copied().map(DeviceReport::of).collect();
        let Inventory { torch, python, embedding, compiler, packages } = Inventory::take(&Setup::from_env()?);
        let (torch_version, torch_origin) = match torch {
            Ok((version, origin)) => (Some(version), origin.to_owned()),
            Err(cause) => (None, cause),
        };
        let embedded_python = match embedding {
            Ok(()) => "yes".to_owned(),
            Err(cause) => format!("no, because {cause}"),
        };
        let system = rustix::system::uname();
        Ok(Self {
            hasten_version: env!("CARGO_PKG_VERSION"),
            system: [system.sysname(), system.release(), system.machine()].map(|part| part.to_string_lossy()).join(" "),
            torch_version,
            torch: without_home(&torch_origin),
            python,
            embedded_python: without_home(&embedded_python),
            compiler: without_home(&compiler.unwrap_or_else(|cause| cause)),
            packages,
            devices,
            automatic_choice: without_home(&automatic_choice),
            variables: variables(&host),
        })
    }
}

fn variables(host: &Host) -> BTreeMap<&'static str, String> {
    let mut variables = BTreeMap::new();
    let of_vendors = DeviceKind::ALL.iter().flat_map(|kind| kind.vendor().variables);
    for &name in SHOWN.iter().chain(of_vendors) {
        if let Some(value) = host.variable(name) {
            variables.insert(name, value.to_owned());
        }
    }
    for &name in ONLY_NAMED {
        if host.variable(name).is_some() {
            variables.insert(name, "(set)".to_owned());
        }
    }
    variables
}

impl DeviceReport {
    fn of(kind: DeviceKind) -> Self {
        let device = match DeviceHandle::examine(kind) {
            Ok(device) => device,
            Err(reason) => {
                return Self { kind: kind.to_string(), available: false, reason: without_home(&reason), details: None };
            }
        };
        let capabilities = device.capabilities();
        let details = Details {
            name: device.name().to_owned(),
            memory: capabilities.memory,
            precisions: capabilities.precisions.iter().map(ToString::to_string).collect(),
        };
        let reason = match kind {
            DeviceKind::Cpu => "every build of PyTorch drives it".to_owned(),
            _ => format!("PyTorch sees {} and computed a product on the first", device.count().unwrap_or(1)),
        };
        Self { kind: kind.to_string(), available: true, reason, details: Some(details) }
    }
}

/// On one line, and with `~` for the folder that bears the user's name.
fn without_home(text: &str) -> String {
    let home = std::env::home_dir().map(|home| format!("{}/", home.display())).filter(|home| home.len() > 2);
    let text = match home {
        Some(home) => &text.replace(&home, "~/"),
        None => text,
    };
    text.replace('\n', " ")
}

impl fmt::Display for MachineReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "hasten: {}\nSystem: {}", self.hasten_version, self.system)?;
        match &self.torch_version {
            Some(version) => writeln!(formatter, "PyTorch: {version} ({})", self.torch)?,
            None => writeln!(formatter, "PyTorch: {}", self.torch)?,
        }
        writeln!(formatter, "Compiler: {}\nPython: {}", self.compiler, self.python.as_deref().unwrap_or("none"))?;
        writeln!(formatter, "Python can be embedded, for vendors' plug-ins and collectives: {}", self.embedded_python)?;
        let packages = if self.packages.is_empty() { "none".to_owned() } else { self.packages.join(", ") };
        writeln!(formatter, "Vendors' packages: {packages}\nDevices:")?;
        for DeviceReport { kind, reason, details, .. } in &self.devices {
            match details {
                Some(Details { name, memory, precisions }) => {
                    let memory = memory.map_or("unknown memory".to_owned(), format_bytes);
                    writeln!(formatter, "  {kind}: yes. {name}, {memory}, {}; {reason}.", precisions.join(" "))?;
                }
                None => writeln!(formatter, "  {kind}: no, {reason}")?,
            }
        }
        write!(formatter, "Automatic choice: {}\nVariables:", self.automatic_choice)?;
        if self.variables.is_empty() {
            return formatter.write_str(" none");
        }
        for (name, value) in &self.variables {
            write!(formatter, "\n  {name}={value}")?;
        }
        Ok(())
    }
}
