//! Checkpoints on disk, which resume on any number of processes. `docs/checkpoints.md` specifies the format.
//!
//! What goes into one is said in `training/save.rs`, and for a Python script in `hosted/saved_state.rs`.

pub(crate) mod contents;
pub(crate) mod folder;
pub(crate) mod manifest;
pub(crate) mod read;
mod relay;
pub(crate) mod saving;
pub(crate) mod write;
