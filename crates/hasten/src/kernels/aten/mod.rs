//! Fast forms for any accelerator, made of operators that PyTorch ships.
//!
//! Several of those are private, so `tests/library/schemas.rs` holds each to the arguments that it is given here.

mod attention;
mod dropout;
mod grouped_matmul;
mod head_loss;
mod optimizer;
mod projections;

use hasten_hardware::internal::Quirks;
use hasten_plan::{Bucket, Rounding, rounded_buckets};
use hasten_torch::{Operator, installation, operator};

pub(super) use self::head_loss::{BYTES_PER_LOGIT, ROWS_PER_CHUNK, max_head_rows};
pub(super) use self::optimizer::fused_update;
pub(super) use self::projections::{AtenMatmuls, matmul_dtype, projections};
use super::{Case, Form, Kernels, admit, are_on};
use crate::model::dropout_mask::{Mask, Site};
use crate::ops::grouped_matmul::{ExpertWeights, GroupedProduct};
use crate::ops::head_loss::{HeadLoss, LossAndGradients};
use crate::ops::{AttentionOptions, Packing, Projection, Routing};
use crate::optim::rule::{ParamTensors, UpdateArgs};
use crate::{DType, Device, Optimizer, Pass, Result, Tensor};

pub(super) struct Aten;

/// Whether this PyTorch has the operators, and the device a kernel of its own for each.
///
/// A trial could not tell: some devices run what they lack on the host, and get the right values slowly.
fn has_kernels(names: &[&str], device: Device) -> Result<bool> {
    for name in names {
        let Ok(operator) = Operator::find(name) else { return Ok(false) };
        if !operator.has_kernel(device)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn quirks(device: Device) -> Option<&'static Quirks> {
    device.kind().map(|kind| &kind.vendor().quirks)
}

fn has_float64(device: Device) -> bool {
    Tensor::full(&[], 1.0, DType::F64, device).is_ok()
}

fn is_float(dtype: DType) -> bool {
    [DType::F32, DType::BF16, DType::F16].contains(&dtype)
}

impl Kernels for Aten {
    fn forms(&self) -> Vec<Form> {
        vec![
            Form::VarlenAttention,
            Form::AttentionDropout,
            Form::Dropout,
            Form::Projections,
            Form::MatmulToFp32,
            Form::GroupedMatmul,
            Form::HeadLoss,
            Form::ForeachNorm,
            Form::ForeachUpdate,
            Form::FusedUpdate,
        ]
    }

    fn obstacle(&self, case: Case, device: Device) -> Result<Option<&'static str>> {
        let needs = |names: &[&str]| {
            Ok((!has_kernels(names, device)?).then_some("this PyTorch has no kernel for it on this device"))
        };
        let Some(quirks) = quirks(device) else { return Ok(Some("the device computes nothing")) };
        if let Some(shape) = case.attention {
            return match case.form {
                Form::AttentionDropout => attention::dropout_obstacle(shape, case.dtype, device),
                _ => attention::varlen_obstacle(shape, case.dtype, device),
            };
        }
        match case.form {
            form if !self.forms().contains(&form) => Ok(Some("this device has no such kernel")),
            // In fp16 a gradient is to overflow where any other device's would, so that the loss scale is the same.
            Form::MatmulToFp32 | Form::GroupedMatmul if case.dtype != DType::BF16 => Ok(Some("it is for bf16")),
            // 2.8 has the operators, but they add to no fp32 matrix and do not run on every vendor's card.
            Form::MatmulToFp32 if installation()?.release() < (2, 10) => Ok(Some("it needs PyTorch 2.10")),
            Form::MatmulToFp32 => needs(&["aten::mm.dtype", "aten::addmm.dtype_out"]),
            // 2.8 has the operator for one generation of cards alone.
            Form::GroupedMatmul if installation()?.release() < (2, 9) => Ok(Some("it needs PyTorch 2.9")),
            Form::GroupedMatmul if quirks.compiles_shapes => Ok(Some("each expert's tokens are padded on this device")),
            Form::GroupedMatmul => needs(&["aten::_grouped_mm"]),
            // Known to fail there, so it is no fault that a user could report.
            Form::FusedUpdate if quirks.fused_optimizer_error.is_some() && !has_float64(device) => {
                Ok(Some("PyTorch's kernel needs 64-bit floats, which this card lacks"))
            }
            Form::FusedUpdate => needs(&["aten::_fused_adamw_", "aten::_fused_sgd_"]),
            _ => Ok(None),
        }
    }

    fn buckets(&self, lengths: &[(usize, usize)]) -> Option<Vec<Bucket>> {
        are_on().then(|| rounded_buckets(lengths, Rounding::Aligned))
    }

    fn dropout(&self, input: &Tensor, mask: &Mask) -> Result<Option<Tensor>> {
        dropout::dropout(input, mask)
    }

    fn add_matmul(&self, sum: Option<&Tensor>, left: &Tensor, right: &Tensor) -> Result<Option<Tensor>> {
        if left.dtype() != DType::BF16 || !admit(Form::MatmulToFp32, left.device(), left.dtype())? {
            return Ok(None);
        }
        let mut results = match sum {
            Some(sum) => operator!("aten::addmm.dtype_out", sum, left, right, DType::F32, sum)?,
            None => operator!("aten::mm.dtype", left, right, DType::F32)?,
        };
        Ok(Some(results.remove(0)))
    }

    fn projections(&self, input: &Tensor, projections: &[Projection]) -> Result<Option<Vec<Tensor>>> {
        // The plain definition upcasts a quantised weight a part at a time, which takes less memory.
        self::projections(input, projections, |_, _| Ok(false))
    }

    fn grouped_matmul(
        &self,
        weights: &ExpertWeights,
        product: GroupedProduct,
        routing: &Routing,
    ) -> Result<Option<Tensor>> {
        grouped_matmul::grouped_matmul(weights, product, routing)
    }

    fn head_loss(&self, head: &HeadLoss) -> Result<Option<LossAndGradients>> {
        head_loss::head_loss(head)
    }

    /// Flash attention takes no mask of ours, and draws its own.
    fn varlen_attention(
        &self,
        pass: &Pass,
        packing: &Packing,
        inputs: [&Tensor; 3],
        options: &AttentionOptions,
        _: Option<Site>,
    ) -> Result<Option<Tensor>> {
        attention::varlen_attention(pass, packing, inputs, options)
    }

    fn partial_norms(&self, tensors: &[Tensor]) -> Result<Option<Tensor>> {
        optimizer::foreach_norm(tensors)
    }

    fn copy_each(&self, destinations: &[Tensor], sources: &[Tensor]) -> Result<bool> {
        optimizer::foreach_copy(destinations, sources)
    }

    fn update(&self, optimizer: &Optimizer, tensors: &[ParamTensors], args: &UpdateArgs) -> Result<bool> {
        Ok(fused_update(optimizer, tensors, args)? || optimizer::foreach_update(optimizer, tensors, args)?)
    }
}
