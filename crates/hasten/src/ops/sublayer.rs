//! A decoder's whole sublayer as one operation, for the few tokens of a decode step.
//!
//! Each of the operators between the matmuls is then so small that calling it costs more than its work. A sublayer is
//! checked and bound to its weights once, and serves the steps of one generation. It has no plain definition of its
//! own: if the device declines, the model runs the operators one by one.

use hasten_torch::grad_enabled;

use super::norm::NormArgs;
use super::{Activation, AttentionOptions, Projection, Rotation};
use crate::{Pass, Result, Tensor, kernels};

/// From the residual stream, of `[tokens, hidden_size]`, to the stream after the MLP.
pub type FusedMlp = Box<dyn Fn(&Tensor) -> Result<Tensor>>;

/// As [`FusedMlp`], for attention. It also writes the new keys and values to the cache.
pub type FusedAttention = Box<dyn Fn(&Tensor, &AttentionStep) -> Result<Tensor>>;

/// `input + multiplier * post_norm(sublayer(pre_norm(input)))`
pub struct ResidualArgs {
    /// The norm of the sublayer's input.
    pub pre_norm: NormArgs,
    /// The norm of its output.
    pub post_norm: Option<NormArgs>,
    /// Multiplies what is added to the input.
    pub multiplier: f64,
}

/// `down_proj(activation(gate) * value)`
pub struct MlpArgs {
    /// The layers whose outputs, side by side, are the gates and then the values.
    pub gate_up_proj: Vec<Projection>,
    /// The gate's function.
    pub activation: Activation,
    /// The last layer.
    pub down_proj: Projection,
}

/// Self-attention of each sequence's newest token.
pub struct AttentionArgs {
    /// The layers whose outputs, side by side, are the queries, the keys and the values.
    pub qkv_proj: Vec<Projection>,
    /// The features of a head.
    pub head_dim: usize,
    /// The norms of each head's query and key.
    pub qk_norms: Option<[NormArgs; 2]>,
    /// The terms of the scores.
    pub options: AttentionOptions,
    /// The last layer.
    pub o_proj: Projection,
}

/// What attention needs to know of one decode step.
pub struct AttentionStep<'a> {
    /// The tokens' positions.
    pub rotation: Option<&'a Rotation>,
    /// The layer's keys and values, each `[sequences or more, capacity, num_kv_heads, head_dim]`.
    pub kv_cache: [Tensor; 2],
    /// Where each sequence's new token goes, as `row * capacity + place`.
    pub slots: &'a [usize],
    /// The keys that each sequence has with that token. It sees them all.
    pub key_lens: &'a [usize],
}

/// Whether fused sublayers suit a decode step of this many sequences.
pub fn suits_fusing(pass: &Pass, sequences: usize) -> Result<bool> {
    let has_few_sequences = sequences <= kernels::of(pass.device()).max_fused_tokens();
    Ok(has_few_sequences && !pass.is_training() && pass.mesh.tp.size() == 1 && !grad_enabled()?)
}

/// `None` if the device has no kernel for all of it.
pub fn fuse_mlp(residual: &ResidualArgs, mlp: &MlpArgs) -> Result<Option<FusedMlp>> {
    kernels::of(residual.pre_norm.weight.device()).fuse_mlp(residual, mlp)
}

/// `None` if the device has no kernel for all of it.
pub fn fuse_attention(residual: &ResidualArgs, attention: &AttentionArgs) -> Result<Option<FusedAttention>> {
    kernels::of(residual.pre_norm.weight.device()).fuse_attention(residual, attention)
}
