//! A model as the engine sees it: named parameters, grouped in units whose runs it can wrap.

pub(crate) mod builder;
pub(crate) mod form;
mod mapped;
pub(crate) mod parameter;
pub(crate) mod pass;
pub(crate) mod recompute;
mod stored;
mod torch_file;
pub(crate) mod weight_files;
