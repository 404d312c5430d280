//! A model as the engine sees it: named parameters, grouped in units, and the forward pass that runs them.

pub(crate) mod builder;
pub(crate) mod dropout_mask;
pub(crate) mod offloaded;
pub(crate) mod parameter;
pub(crate) mod pass;
pub(crate) mod sharding;
pub(crate) mod stage;
pub(crate) mod storage;
pub(crate) mod unit;
