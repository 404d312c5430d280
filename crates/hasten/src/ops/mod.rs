//! Operations on packed batches, where the examples' tokens lie end to end with no padding.
//!
//! Each has a plain definition in ordinary operators, which runs on any device. Most also have fast forms, which a
//! device uses once they have passed a trial against that definition.

mod activation;
mod attention;
mod attention_choice;
mod bucket_attention;
mod causal_conv;
pub(crate) mod dropout;
mod eager_attention;
pub(crate) mod fp8;
pub(crate) mod frozen;
pub(crate) mod gated_delta;
mod gather;
pub(crate) mod graph;
pub(crate) mod grouped_matmul;
mod head_distillation;
pub(crate) mod head_log_probs;
pub(crate) mod head_loss;
pub(crate) mod head_loss_value;
pub(crate) mod matmul;
pub(crate) mod norm;
pub(crate) mod partial_norms;
mod replay;
mod rotary;
mod routing;
pub(crate) mod sdpa;
pub(crate) mod stochastic_rounding;
#[doc(hidden)]
pub mod sublayer;
pub(crate) mod update;
pub(crate) mod update_8bit;

pub use activation::Activation;
#[doc(hidden)]
pub use activation::GatedInput;
pub use attention::{AttentionOptions, MaskType, Packing};
#[doc(hidden)]
pub use attention::{AttentionShape, attend_cached, store_cached};
#[doc(hidden)]
pub use attention_choice::AttentionChoice;
#[doc(hidden)]
pub use bucket_attention::scores_per_token;
pub use causal_conv::causal_conv1d;
pub use frozen::frozen_linear;
pub use gated_delta::{GatedDelta, gated_delta_rule};
pub use grouped_matmul::{ExpertInput, grouped_linear};
pub use head_distillation::{Distillation, DistillationLoss};
pub use head_log_probs::head_log_probs;
pub use head_loss::{
    HeadOptions, IGNORED, LogitOffsets, biased_linear_cross_entropy, head_cross_entropy, linear_cross_entropy,
};
pub use head_loss_value::linear_cross_entropy_value;
#[doc(hidden)]
pub use matmul::Projection;
pub use matmul::{LowRank, add_low_rank, linear};
#[doc(hidden)]
pub use norm::NormArgs;
pub use norm::{Normed, rms_norm};
#[doc(hidden)]
pub use replay::Repeated;
pub use rotary::Rotation;
pub use routing::Routing;

pub(crate) use crate::device::compiles_shapes;
pub use crate::device::padded_size;
