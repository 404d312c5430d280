//! Device maps: planning how a frozen model is spread over devices, host memory and its own files.

mod planning;

pub use hasten_plan::placement::{Budgets, DeviceMap, Load, Place, Plan, Strategy, parse_budgets};

pub use self::planning::Room;
