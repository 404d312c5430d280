//! All experts' matmuls in one call, with no wait for how many tokens each expert got.

use hasten_torch::operator;

use crate::kernels::{Form, admit};
use crate::ops::Routing;
use crate::ops::grouped_matmul::{ExpertWeights, GroupedProduct};
use crate::{DType, Result, Tensor};

/// The kernel's rows start at multiples of 16 bytes.
const ALIGNMENT: usize = 8;
/// One block of threads prepares all the groups.
const MAX_GROUPS: usize = 1023;

pub(super) fn grouped_matmul(
    weights: &ExpertWeights,
    product: GroupedProduct,
    routing: &Routing,
) -> Result<Option<Tensor>> {
    let rows = product.slot_rows();
    let [num_slots, _] = rows.dims()?;
    let dtype = rows.dtype();
    let fits = dtype == DType::BF16
        && weights.in_features().is_multiple_of(ALIGNMENT)
        && weights.out_features().is_multiple_of(ALIGNMENT)
        && weights.num_experts() <= MAX_GROUPS;
    // In decoding most experts are idle, and converting them all would cost more than a loop over the rest.
    let converts_idle_experts = !weights.is_like(rows) && num_slots < weights.num_experts();
    if !fits || converts_idle_experts || !admit(Form::GroupedMatmul, rows.device(), dtype)? {
        return Ok(None);
    }

    let multiply =
        |left: &Tensor, right: &Tensor| Ok(operator!("aten::_grouped_mm", left, right, routing.ends())?.remove(0));
    let output: Result<Tensor> = match product {
        GroupedProduct::Output { input } => multiply(&input.contiguous()?, &weights.upcast(dtype)?.transpose(1, 2)?),
        GroupedProduct::InputGradient { grad_output } => multiply(grad_output, &weights.upcast(dtype)?),
        GroupedProduct::WeightGradient { grad_output, input } => {
            let gradient = if weights.stored.is_contiguous() {
                multiply(&grad_output.transpose(0, 1)?, &input.contiguous()?)?
            } else {
                multiply(&input.contiguous()?.transpose(0, 1)?, grad_output)?.transpose(1, 2)?
            };
            gradient.to_dtype(weights.stored.dtype())
        }
    };
    output.map(Some)
}
