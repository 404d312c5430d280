//! The kinds of device, each described by its own file.

mod cpu;
pub(crate) mod cuda;
mod hpu;
mod mps;
mod xpu;

use std::fmt;
use std::str::FromStr;

use crate::pci::PciDevice;

pub(crate) struct Vendor {
    name: &'static str,
    hardware: &'static str,
    torch_code: i8,
    pub(crate) is_present: fn(&[PciDevice]) -> bool,
}

/// A family of devices that PyTorch drives through one backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// `cpu`
    Cpu,
    /// `cuda`
    Cuda,
    /// `mps`
    Mps,
    /// `xpu`
    Xpu,
    /// `hpu`
    Hpu,
}

impl DeviceKind {
    /// Every kind.
    pub const ALL: &[Self] = &[Self::Cpu, Self::Cuda, Self::Mps, Self::Xpu, Self::Hpu];

    pub(crate) fn vendor(self) -> &'static Vendor {
        match self {
            Self::Cpu => &cpu::VENDOR,
            Self::Cuda => &cuda::VENDOR,
            Self::Mps => &mps::VENDOR,
            Self::Xpu => &xpu::VENDOR,
            Self::Hpu => &hpu::VENDOR,
        }
    }

    /// What people call this hardware.
    pub fn hardware(self) -> &'static str {
        self.vendor().hardware
    }

    /// The value of libtorch's `c10::DeviceType`.
    pub fn torch_code(self) -> i8 {
        self.vendor().torch_code
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.vendor().name)
    }
}

impl FromStr for DeviceKind {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.iter().copied().find(|kind| kind.vendor().name == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(ToString::to_string).collect();
            format!("`{name}` is not a kind of device; the kinds are {}", names.join(", "))
        })
    }
}
