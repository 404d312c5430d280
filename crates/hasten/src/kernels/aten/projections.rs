//! The [linear layers of one input](crate::kernels::projections_node), on PyTorch's matmuls.

use hasten_torch::autocast_dtype;

use super::is_float;
use crate::kernels::projections_node::{self, LowRankTerm, Matmuls};
use crate::kernels::{Form, admit};
use crate::ops::Projection;
use crate::ops::frozen::FrozenWeight;
use crate::ops::matmul::{add_matmul, cast_bias};
use crate::{DType, Result, Tensor};

/// `upcasts_whole` says whether a quantised weight may be turned into floats of a type at once.
pub(in crate::kernels) fn projections(
    input: &Tensor,
    projections: &[Projection],
    upcasts_whole: fn(&FrozenWeight, DType) -> Result<bool>,
) -> Result<Option<Vec<Tensor>>> {
    let Some(dtype) = matmul_dtype(input, projections, upcasts_whole)? else { return Ok(None) };
    if !admit(Form::Projections, input.device(), dtype)? {
        return Ok(None);
    }
    projections_node::projections(&AtenMatmuls, input, projections, dtype).map(Some)
}

/// The type that [`AtenMatmuls`] would compute these layers in, if it can take them.
pub(in crate::kernels) fn matmul_dtype(
    input: &Tensor,
    projections: &[Projection],
    upcasts_whole: fn(&FrozenWeight, DType) -> Result<bool>,
) -> Result<Option<DType>> {
    let autocast = autocast_dtype(input.device())?;
    let dtype = autocast.unwrap_or(input.dtype());
    if !is_float(dtype) || !projections_node::fits(input, projections) {
        return Ok(None);
    }
    for projection in projections {
        let is_usable = match projection.codebook {
            Some(_) => upcasts_whole(&projection.stored_weight(), dtype)?,
            None => autocast.is_some() || projection.weight.dtype() == dtype,
        };
        if !is_usable {
            return Ok(None);
        }
    }
    Ok(Some(dtype))
}

/// `input matrixᵀ`, plus the layer's bias.
fn with_bias(input: &Tensor, matrix: &Tensor, layer: &Projection) -> Result<Tensor> {
    input.linear(matrix, cast_bias(layer.bias.as_ref(), input.dtype())?.as_ref())
}

/// Each weight is upcast for one matmul, and dropped.
pub(in crate::kernels) struct AtenMatmuls;

impl Matmuls for AtenMatmuls {
    fn linears(&self, input: &Tensor, layers: &[Projection]) -> Result<Vec<Tensor>> {
        layers.iter().map(|layer| with_bias(input, &layer.stored_weight().upcast(input.dtype())?, layer)).collect()
    }

    /// LoRA's thin matmul is bound by memory, so it only writes the output. The layer's own reads that while it computes.
    fn adapted_linears(
        &self,
        input: &Tensor,
        layers: &[Projection],
        terms: &[Option<LowRankTerm>],
    ) -> Result<Vec<Tensor>> {
        let mut outputs = Vec::new();
        for (layer, term) in layers.iter().zip(terms) {
            let weight = layer.stored_weight().upcast(input.dtype())?;
            outputs.push(match term {
                Some(LowRankTerm { a_output, lora_b }) => {
                    let output = with_bias(a_output, lora_b, layer)?;
                    output.addmm_(input, &weight.transpose(0, 1)?, 1.0)?;
                    output
                }
                None => with_bias(input, &weight, layer)?,
            });
        }
        Ok(outputs)
    }

    fn accumulate(&self, sum: Option<Tensor>, left: &Tensor, weight: &FrozenWeight) -> Result<Tensor> {
        let right = weight.upcast(left.dtype())?;
        let Some(sum) = sum else { return left.matmul(&right) };
        sum.addmm_(left, &right, 1.0)?;
        Ok(sum)
    }

    fn transposed_matmul(&self, left: &Tensor, right: &Tensor, dtype: DType) -> Result<Tensor> {
        let left = left.transpose(0, 1)?;
        if dtype == DType::F32 { add_matmul(None, &left, right) } else { left.matmul(right) }
    }
}
