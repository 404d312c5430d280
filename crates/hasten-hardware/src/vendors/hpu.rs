//! Gaudi accelerators.

use super::Vendor;

const HABANA: u32 = 0x1da3;
/// An inference card from the same maker, which PyTorch does not drive.
const GOYA: u32 = 0x0001;

pub(super) const VENDOR: Vendor = Vendor {
    name: "hpu",
    hardware: "Gaudi card",
    torch_code: 15,
    is_present: |devices| devices.iter().any(|device| device.vendor == HABANA && device.device != GOYA),
};
