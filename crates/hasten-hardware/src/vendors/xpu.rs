//! Intel GPUs.

use super::Vendor;

const INTEL: u32 = 0x8086;

pub(super) const VENDOR: Vendor = Vendor {
    name: "xpu",
    hardware: "Intel GPU",
    torch_code: 12,
    is_present: |devices| devices.iter().any(|device| device.is_gpu() && device.vendor == INTEL),
};
