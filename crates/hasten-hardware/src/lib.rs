//! What is in this machine, found without loading PyTorch. Each vendor's facts live in that vendor's file.

mod host;
mod pci;
mod vendors;

pub use host::Host;
pub use vendors::DeviceKind;
pub use vendors::cuda::cpu_library_requirement;
