//! What is in this machine, found without loading PyTorch. Each vendor's facts live in that vendor's file.

#[doc(hidden)]
mod card;
mod host;
#[doc(hidden)]
mod obstacle;
mod pci;
#[doc(hidden)]
mod scheduler;
#[doc(hidden)]
mod survey;
mod tool;
#[doc(hidden)]
mod topology;
#[doc(hidden)]
mod vendor;
mod vendors;

pub use host::Host;
pub use vendors::DeviceKind;
pub use vendors::cuda::cpu_library_requirement;

/// What hasten's other crates need to know about vendors. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::card::{Card, Standing, Support};
    pub use crate::host::peak_resident_memory;
    pub use crate::obstacle::{Layer, Obstacle};
    pub use crate::scheduler::{Scheduler, is_under_mpi};
    pub use crate::survey::{
        Candidate, best_usable, candidates, simulated_cards, simulated_kinds, usable_cards, visible_cards,
    };
    pub use crate::topology::{Core, cores};
    pub use crate::vendor::{
        Backend, Build, Flash, FusedAttention, PRIVATE_USE, Package, Quirks, Seat, Vendor, Wheel, WheelLibrary,
    };
    pub use crate::vendors::cpu::{has_matrix_unit, has_tuned_blas};
}
