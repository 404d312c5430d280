//! The training step, and what it draws on.

pub(crate) mod loader;
pub(crate) mod optimizer;
pub(crate) mod run;
