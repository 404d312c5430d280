//! Spreading a model over processes, from outside it: gradient reduction, sharded weights and split layers.

pub(crate) mod boundary;
pub(crate) mod layout;
pub(crate) mod messages;
pub(crate) mod reducer;
pub(crate) mod residence;
pub(crate) mod split;
