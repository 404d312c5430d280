//! The training step, and what it draws on.

mod conclusion;
mod in_backward;
pub(crate) mod loader;
pub(crate) mod optimizer;
mod passes;
pub(crate) mod run;
pub(crate) mod slot;
pub(crate) mod step;
pub(crate) mod update;
