//! The [linear layers of one input](crate::kernels::projections_node), on PyTorch's matmuls.

use hasten_torch::autocast_dtype;

use super::is_float;
use crate::kernels::projections_node::{self, Matmuls};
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
    let device = input.device();
    let autocast = autocast_dtype(device)?;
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
    if !admit(Form::Projections, device, dtype)? {
        return Ok(None);
    }
    projections_node::projections(&AtenMatmuls, input, projections, dtype).map(Some)
}

/// Each weight is upcast for one matmul, and dropped.
pub(in crate::kernels) struct AtenMatmuls;

impl Matmuls for AtenMatmuls {
    fn linears(&self, input: &Tensor, layers: &[Projection]) -> Result<Vec<Tensor>> {
        let dtype = input.dtype();
        let linear = |layer: &Projection| {
            let bias = cast_bias(layer.bias.as_ref(), dtype)?;
            input.linear(&layer.stored_weight().upcast(dtype)?, bias.as_ref())
        };
        layers.iter().map(linear).collect()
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
