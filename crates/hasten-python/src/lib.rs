//! `hasten._native`: the engine as Python's functions and classes. `python/hasten/_native.pyi` describes each.

#![cfg(feature = "extension")]
#![allow(clippy::needless_pass_by_value, reason = "PyO3 hands arguments over by value")]

mod boundary;
mod command;
mod config;
mod model;
mod placement;
mod plans;
mod process;
mod storage;
mod trackers;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::command::{announce_python, end_with_parent, run_command};
    #[pymodule_export]
    use crate::config::Config;
    #[pymodule_export]
    use crate::model::{Model, Scaler, forbid_reading};
    #[pymodule_export]
    use crate::placement::{default_budgets, plan_places};
    #[pymodule_export]
    use crate::plans::{Turns, even_run, parse_bytes};
    #[pymodule_export]
    use crate::process::{Process, means_out_of_memory, spawning_batch_threads};
    #[pymodule_export]
    use crate::storage::{SavedState, WeightFiles, save_state, save_tensors};
    #[pymodule_export]
    use crate::trackers::Trackers;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
