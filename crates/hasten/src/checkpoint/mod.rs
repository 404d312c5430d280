//! Checkpoints that resume on any number of processes. `docs/checkpoints.md` specifies the format.

pub(crate) mod contents;
pub(crate) mod extras;
pub(crate) mod folder;
pub(crate) mod hosted;
mod manifest;
pub(crate) mod read;
mod restore;
mod write;
