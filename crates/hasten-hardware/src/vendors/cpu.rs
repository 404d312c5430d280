//! The host's processor.

use super::Vendor;

pub(super) const VENDOR: Vendor = Vendor { name: "cpu", hardware: "CPU", torch_code: 0, is_present: |_| true };
