//! Spreading a model over ranks and devices, from outside the model.
//!
//! Gradients are reduced in `reducer.rs`, and a step's reduction is brought to its end in `grad_sync.rs`.

pub(crate) mod activation_checkpointing;
pub(crate) mod context;
pub(crate) mod device_hook;
mod differentiable;
pub(crate) mod fsdp;
pub(crate) mod grad_sync;
mod gradient_buckets;
mod pipeline;
pub(crate) mod powersgd;
pub(crate) mod reducer;
mod replica_sum;
pub(crate) mod replicas;
pub(crate) mod split_table;
pub(crate) mod tensor_parallel;
pub(crate) mod unit_hooks;
