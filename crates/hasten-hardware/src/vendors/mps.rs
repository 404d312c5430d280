//! Apple silicon's GPU.

use super::Vendor;

pub(super) const VENDOR: Vendor = Vendor {
    name: "mps",
    hardware: "Apple GPU",
    torch_code: 13,
    is_present: |_| cfg!(all(target_os = "macos", target_arch = "aarch64")),
};
