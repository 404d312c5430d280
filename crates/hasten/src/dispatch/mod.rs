//! A frozen model that is spread over devices, host memory and its own files.

pub(crate) mod offloaded;
mod planning;
pub(crate) mod visit;

pub use hasten_plan::placement::{Budgets, DeviceMap, Load, Place, Plan, Strategy, parse_budgets};

pub use self::planning::Room;
