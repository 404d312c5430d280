//! hasten's own kernels for the host's processor, which are in the crate `hasten-kernels`.

mod adamw;
mod adamw_8bit;
mod attention;
mod causal_conv;
mod elementwise;
mod frozen;
mod gated_delta;
mod head_loss;
mod matmul;
mod norm;
mod operand;
mod prepacked;
mod projections;
mod sublayer;

use hasten_kernels::{Matmul, is_vectorised};

pub use self::prepacked::PrepackedWeights;
use super::aten::fused_update;
use super::{Case, Form, Kernels, are_on};
use crate::model::dropout_mask::{Mask, Site};
use crate::ops::frozen::FrozenWeight;
use crate::ops::head_loss::{HeadLoss, LossAndGradients};
use crate::ops::norm::{NormArgs, Normed};
use crate::ops::sublayer::{AttentionArgs, FusedAttention, FusedMlp, MlpArgs, ResidualArgs};
use crate::ops::update_8bit::{CodedParam, NoiseTable};
use crate::ops::{Activation, AttentionOptions, GatedDelta, LowRank, MaskType, Packing, Projection};
use crate::optim::rule::{ParamTensors, UpdateArgs};
use crate::{AdamW8bit, DType, Device, Optimizer, Pass, Result, Tensor};

pub(super) struct Cpu;

impl Kernels for Cpu {
    fn forms(&self) -> Vec<Form> {
        vec![
            Form::RmsNorm,
            Form::Gate,
            Form::Rotary,
            Form::Dropout,
            Form::Matmul,
            Form::FrozenMatmul,
            Form::LowRank,
            Form::Projections,
            Form::HeadLoss,
            Form::VarlenAttention,
            Form::CachedAttention,
            Form::Sublayer,
            Form::CausalConv,
            Form::GatedDelta,
            Form::FusedUpdate,
            Form::CodedUpdate,
        ]
    }

    fn obstacle(&self, case: Case, _: Device) -> Result<Option<&'static str>> {
        Ok(match case.form {
            form if !self.forms().contains(&form) => Some("the CPU has no such kernel"),
            Form::FusedUpdate => None,
            _ if !is_vectorised() => Some("this processor lacks the vector instructions of hasten's kernels"),
            _ => None,
        })
    }

    fn has_sparse_gradients(&self) -> bool {
        are_on() && is_vectorised()
    }

    fn takes_bias_by_distance(&self) -> bool {
        are_on() && is_vectorised()
    }

    fn rms_norm(&self, input: &Tensor, branch: Option<&Tensor>, args: &NormArgs) -> Result<Option<Normed>> {
        norm::rms_norm(input, branch, args)
    }

    fn gate(&self, activation: Activation, gate: &Tensor, value: &Tensor) -> Result<Option<Tensor>> {
        elementwise::gate(activation, gate, value)
    }

    fn rotate(&self, heads: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Option<Tensor>> {
        elementwise::rotate(heads, cos, sin)
    }

    fn dropout(&self, input: &Tensor, mask: &Mask) -> Result<Option<Tensor>> {
        elementwise::dropout(input, mask)
    }

    fn linear(&self, input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Option<Tensor>> {
        matmul::linear(input, weight, bias)
    }

    fn frozen_matmul(&self, input: &Tensor, weight: &FrozenWeight) -> Result<Option<Tensor>> {
        frozen::matmul(input, weight, frozen::Direction::Forward)
    }

    fn frozen_matmul_backward(&self, grad_output: &Tensor, weight: &FrozenWeight) -> Result<Option<Tensor>> {
        frozen::matmul(grad_output, weight, frozen::Direction::Backward)
    }

    fn dequantize(&self, weight: &FrozenWeight, dtype: DType) -> Result<Option<Tensor>> {
        frozen::dequantize(weight, dtype)
    }

    fn add_matmul(&self, sum: Option<&Tensor>, left: &Tensor, right: &Tensor) -> Result<Option<Tensor>> {
        matmul::add_matmul(sum, left, right)
    }

    fn add_low_rank(&self, output: &Tensor, input: &Tensor, low_rank: &LowRank) -> Result<Option<Tensor>> {
        matmul::add_low_rank(output, input, low_rank)
    }

    fn projections(&self, input: &Tensor, projections: &[Projection]) -> Result<Option<Vec<Tensor>>> {
        projections::projections(input, projections)
    }

    fn head_loss(&self, head: &HeadLoss) -> Result<Option<LossAndGradients>> {
        head_loss::head_loss(head)
    }

    fn varlen_attention(
        &self,
        pass: &Pass,
        packing: &Packing,
        inputs: [&Tensor; 3],
        options: &AttentionOptions,
        site: Option<Site>,
    ) -> Result<Option<Tensor>> {
        attention::attend_packed(pass, packing, inputs, options, site)
    }

    fn cached_attention(
        &self,
        inputs: [&Tensor; 3],
        lengths: &[usize],
        mask_type: MaskType,
        options: &AttentionOptions,
    ) -> Result<Option<Tensor>> {
        attention::attend_cached(inputs, lengths, mask_type, options)
    }

    fn store_cached(&self, cache: &Tensor, slots: &[usize], new_states: &Tensor) -> Result<bool> {
        attention::store_cached(cache, slots, new_states)
    }

    fn max_fused_tokens(&self) -> usize {
        Matmul::FEW_ROWS
    }

    fn fuse_mlp(&self, residual: &ResidualArgs, mlp: &MlpArgs) -> Result<Option<FusedMlp>> {
        sublayer::fuse_mlp(residual, mlp)
    }

    fn fuse_attention(&self, residual: &ResidualArgs, attention: &AttentionArgs) -> Result<Option<FusedAttention>> {
        sublayer::fuse_attention(residual, attention)
    }

    fn causal_conv1d(
        &self,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        seq_lens: &[usize],
        activation: Option<Activation>,
    ) -> Result<Option<Tensor>> {
        causal_conv::causal_conv1d(input, weight, bias, seq_lens, activation)
    }

    fn gated_delta_rule(
        &self,
        inputs: &GatedDelta,
        seq_lens: &[usize],
        initial_state: Option<&Tensor>,
        wants_final_state: bool,
    ) -> Result<Option<(Tensor, Option<Tensor>)>> {
        gated_delta::gated_delta_rule(inputs, seq_lens, initial_state, wants_final_state)
    }

    fn update(&self, optimizer: &Optimizer, tensors: &[ParamTensors], args: &UpdateArgs) -> Result<bool> {
        match optimizer {
            Optimizer::AdamW(rule) if is_vectorised() => adamw::update(rule, tensors, args),
            _ => fused_update(optimizer, tensors, args),
        }
    }

    fn update_8bit(
        &self,
        rule: &AdamW8bit,
        params: &[CodedParam],
        args: &UpdateArgs,
        noise: &NoiseTable,
    ) -> Result<bool> {
        adamw_8bit::update(rule, params, args, noise)
    }
}
