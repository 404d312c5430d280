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
mod finetune;

pub use finetune::finetune;
pub use finetune::options::Options;
pub use finetune::report::Report;
