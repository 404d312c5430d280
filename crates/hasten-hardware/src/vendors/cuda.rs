//! NVIDIA GPUs, and AMD GPUs, which PyTorch's ROCm build also calls `cuda`.

use super::Vendor;

const NVIDIA: u32 = 0x10de;
const AMD: u32 = 0x1002;

pub(super) const VENDOR: Vendor = Vendor {
    name: "cuda",
    hardware: "NVIDIA or AMD GPU",
    torch_code: 1,
    is_present: |devices| devices.iter().any(|device| device.is_gpu() && [NVIDIA, AMD].contains(&device.vendor)),
};

/// The part of one of the torch wheel's pip requirements that its CPU library cannot load without, if any.
///
/// The default Linux wheel links even that library against the CUDA runtime and profiler, but none of the rest.
pub fn cpu_library_requirement(requirement: &str) -> Option<String> {
    let (_, version_and_marker) = requirement.strip_prefix("cuda-toolkit[")?.split_once(']')?;
    Some(format!("cuda-toolkit[cudart,cupti]{version_and_marker}"))
}
