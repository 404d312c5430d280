//! Whole jobs, as the `hasten` command runs them.
//!
//! ```no_run
//! let mut options = hasten_recipes::Options::default();
//! for (key, value) in [("model", "google-t5/t5-small"), ("data", "pairs.jsonl"), ("output", "out")] {
//!     options.set(key, [value])?;
//! }
//! println!("{}", hasten_recipes::finetune(&options)?);
//! # Ok::<(), hasten::Error>(())
//! ```

mod data;
#[doc(hidden)]
mod device_flags;
mod finetune;
mod machine;
#[doc(hidden)]
mod merge;
mod self_check;

#[doc(hidden)]
pub use device_flags::DeviceFlags;
pub use finetune::finetune;
pub use finetune::options::Options;
pub use finetune::report::Report;
pub use machine::MachineReport;
#[doc(hidden)]
pub use merge::Merge;
pub use self_check::{SelfCheck, self_check};
