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

#[doc(hidden)]
mod chat;
mod classification;
mod data;
#[doc(hidden)]
mod device_flags;
#[doc(hidden)]
mod estimate_memory;
#[doc(hidden)]
mod evaluate;
mod export;
mod finetune;
mod frozen_model;
#[doc(hidden)]
mod generate;
mod implementation_flags;
mod machine;
#[doc(hidden)]
mod merge;
mod model_flags;
mod objectives;
mod placing;
#[doc(hidden)]
mod push;
mod remedies;
mod rewards;
mod sampling_flags;
mod scoring;
mod self_check;

#[doc(hidden)]
pub use chat::Chat;
#[doc(hidden)]
pub use device_flags::DeviceFlags;
#[doc(hidden)]
pub use estimate_memory::EstimateMemory;
#[doc(hidden)]
pub use evaluate::Evaluate;
#[doc(hidden)]
pub use export::Export;
pub use finetune::finetune;
pub use finetune::options::Options;
#[doc(hidden)]
pub use finetune::options::{Config, adjust};
pub use finetune::report::Report;
#[doc(hidden)]
pub use generate::Generate;
pub use machine::MachineReport;
#[doc(hidden)]
pub use merge::Merge;
#[doc(hidden)]
pub use push::Push;
#[doc(hidden)]
pub use remedies::describe_with_flags;
pub use self_check::{SelfCheck, self_check};
