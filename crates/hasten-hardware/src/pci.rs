//! The PCI devices that Linux lists in sysfs.

use std::path::Path;

pub(crate) struct PciDevice {
    pub(crate) vendor: u32,
    pub(crate) device: u32,
    class: u32,
}

impl PciDevice {
    pub(crate) fn is_gpu(&self) -> bool {
        self.class >> 16 == 0x03
    }
}

/// Empty where there is no sysfs.
pub(crate) fn devices(root: &Path) -> Vec<PciDevice> {
    let entries = std::fs::read_dir(root.join("sys/bus/pci/devices")).into_iter().flatten().flatten();
    entries.filter_map(|entry| read_device(&entry.path())).collect()
}

fn read_device(folder: &Path) -> Option<PciDevice> {
    let field = |name: &str| {
        let text = std::fs::read_to_string(folder.join(name)).ok()?;
        u32::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
    };
    Some(PciDevice { vendor: field("vendor")?, device: field("device")?, class: field("class")? })
}
