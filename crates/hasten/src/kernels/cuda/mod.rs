//! hasten's own kernels for NVIDIA's cards: the operations that are bound by memory, each in one pass.
//!
//! Each `.cu` file has a Rust file of the same name, which checks the arguments and launches it. Matmuls, attention and
//! whatever these decline go to [`Aten`].

mod adamw;
mod adamw_8bit;
mod causal_conv;
mod cross_entropy;
mod dequantize;
mod elementwise;
mod fp8;
mod gate;
mod gated_delta;
mod launch;
mod norm;

use hasten_plan::Bucket;
use hasten_torch::cuda::Graph;

pub use self::launch::SOURCE as CUDA_SOURCE;
use super::aten::{self, Aten};
use super::{Case, Form, Kernels, Replay, admit};
use crate::model::dropout_mask::{Mask, Site};
use crate::ops::fp8::{Layouts, Quantized};
use crate::ops::frozen::FrozenWeight;
use crate::ops::grouped_matmul::{ExpertWeights, GroupedProduct};
use crate::ops::head_loss::{HeadLoss, LossAndGradients};
use crate::ops::norm::{NormArgs, Normed};
use crate::ops::stochastic_rounding::Noise;
use crate::ops::update_8bit::{CodedParam, NoiseTable};
use crate::ops::{Activation, AttentionOptions, GatedDelta, GatedInput, Packing, Projection, Routing};
use crate::optim::rule::{ParamTensors, UpdateArgs};
use crate::precision::fp8::Fp8Format;
use crate::{AdamW8bit, DType, Device, Optimizer, Pass, Result, Tensor};

pub(super) struct Cuda;

/// Those that [`Aten`] lacks.
const OWN_FORMS: [Form; 14] = [
    Form::RmsNorm,
    Form::Gate,
    Form::GatedProjection,
    Form::Rotary,
    Form::KeyedDropout,
    Form::CausalConv,
    Form::GatedDelta,
    Form::CrossEntropy,
    Form::Dequantize,
    Form::Fp8Scaling,
    Form::AdamWUpdate,
    Form::RoundedUpdate,
    Form::CodedUpdate,
    Form::Graph,
];

impl Kernels for Cuda {
    fn forms(&self) -> Vec<Form> {
        [&OWN_FORMS[..], &Aten.forms()].concat()
    }

    fn obstacle(&self, case: Case, device: Device) -> Result<Option<&'static str>> {
        match case.form {
            Form::Fp8Scaling if case.dtype == DType::F16 => Ok(Some("it is for fp32 and bf16")),
            Form::Fp8Scaling if Tensor::empty(&[1], DType::F8_E4M3, device).is_err() => {
                Ok(Some("this card has no 8-bit floats"))
            }
            form if OWN_FORMS.contains(&form) => Ok(None),
            _ => Aten.obstacle(case, device),
        }
    }

    fn rms_norm(&self, input: &Tensor, branch: Option<&Tensor>, args: &NormArgs) -> Result<Option<Normed>> {
        norm::rms_norm(input, branch, args)
    }

    fn gate(&self, activation: Activation, gate: &Tensor, value: &Tensor) -> Result<Option<Tensor>> {
        gate::gate(GatedInput { activation, gate, value })
    }

    fn gated_projection(&self, input: GatedInput, projection: &Projection) -> Result<Option<Tensor>> {
        gate::gated_projection(input, projection)
    }

    fn rotate(&self, heads: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Option<Tensor>> {
        elementwise::rotate(heads, cos, sin)
    }

    fn dropout(&self, input: &Tensor, mask: &Mask) -> Result<Option<Tensor>> {
        match elementwise::dropout(input, mask)? {
            Some(output) => Ok(Some(output)),
            None => Aten.dropout(input, mask),
        }
    }

    fn dequantize(&self, weight: &FrozenWeight, dtype: DType) -> Result<Option<Tensor>> {
        dequantize::dequantize(weight, dtype)
    }

    fn projections(&self, input: &Tensor, projections: &[Projection]) -> Result<Option<Vec<Tensor>>> {
        aten::projections(input, projections, dequantize::is_worth_upcasting_whole)
    }

    fn quantize_fp8(&self, matrix: &Tensor, format: Fp8Format, layouts: Layouts) -> Result<Option<Quantized>> {
        fp8::quantize(matrix, format, layouts)
    }

    fn head_loss(&self, head: &HeadLoss) -> Result<Option<LossAndGradients>> {
        match cross_entropy::head_loss(head)? {
            Some(computed) => Ok(Some(computed)),
            None => Aten.head_loss(head),
        }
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

    fn update_bf16(
        &self,
        optimizer: &Optimizer,
        tensors: &[ParamTensors],
        args: &UpdateArgs,
        noise: &Noise,
    ) -> Result<bool> {
        adamw::update_bf16(optimizer, tensors, args, noise)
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

    fn capture(&self, device: Device, body: &dyn Fn() -> Result<Tensor>) -> Result<Option<Replay>> {
        if !admit(Form::Graph, device, DType::F32)? {
            return Ok(None);
        }
        let (graph, output) = Graph::capture(device, body)?;
        Ok(Some(Box::new(move || graph.replay().map(|()| output.clone()))))
    }

    fn buckets(&self, lengths: &[(usize, usize)]) -> Option<Vec<Bucket>> {
        Aten.buckets(lengths)
    }

    fn add_matmul(&self, sum: Option<&Tensor>, left: &Tensor, right: &Tensor) -> Result<Option<Tensor>> {
        Aten.add_matmul(sum, left, right)
    }

    fn grouped_matmul(
        &self,
        weights: &ExpertWeights,
        product: GroupedProduct,
        routing: &Routing,
    ) -> Result<Option<Tensor>> {
        Aten.grouped_matmul(weights, product, routing)
    }

    fn varlen_attention(
        &self,
        pass: &Pass,
        packing: &Packing,
        inputs: [&Tensor; 3],
        options: &AttentionOptions,
        site: Option<Site>,
    ) -> Result<Option<Tensor>> {
        Aten.varlen_attention(pass, packing, inputs, options, site)
    }

    fn partial_norms(&self, tensors: &[Tensor]) -> Result<Option<Tensor>> {
        Aten.partial_norms(tensors)
    }

    fn copy_each(&self, destinations: &[Tensor], sources: &[Tensor]) -> Result<bool> {
        Aten.copy_each(destinations, sources)
    }

    fn update(&self, optimizer: &Optimizer, tensors: &[ParamTensors], args: &UpdateArgs) -> Result<bool> {
        Ok(adamw::update(optimizer, tensors, args)? || Aten.update(optimizer, tensors, args)?)
    }
}
