//! Matmuls, by the CPU's kernel where that is faster than PyTorch's.

use hasten_hardware::internal::has_tuned_blas;
use hasten_kernels::{Addend, Matmul};
use hasten_torch::{autocast_dtype, without_autocast};

use super::operand::{Operand, run, takes, torch_has_faster_instructions};
use super::prepacked::packed_copy;
use crate::kernels::{Form, admit, is_forced};
use crate::ops::LowRank;
use crate::ops::graph::with_backward;
use crate::ops::matmul::cast_bias;
use crate::{DType, Device, Result, Tensor};

/// What a matmul's result is added to.
#[derive(Clone, Copy)]
pub(super) enum Base<'a> {
    Zero,
    Bias(&'a Tensor),
    /// What the output already holds.
    Output,
}

/// Writes `base + scale left right`.
pub(super) fn gemm(output: &Tensor, left: &Operand, right: &Operand, scale: f64, base: Base) -> Result<()> {
    let bias = if let Base::Bias(bias) = base { Some(bias) } else { None };
    let accumulates = matches!(base, Base::Output);
    let packed = packed_copy(left, right)?;
    let inputs = [left, packed.as_ref().unwrap_or(right), &Operand::optional(bias)?];
    run(inputs, [&Operand::rows(output)?], |threads, [left, right, bias], [output]| {
        let bias = bias.to_floats();
        let addend = if accumulates {
            Addend::Output
        } else if bias.is_empty() {
            Addend::Zero
        } else {
            Addend::Bias(&bias)
        };
        Matmul { left, right, scale: scale as f32, addend }.write(threads, output);
    })
}

/// `scale left right` as the gradient of `tensor`. The gradient is transposed in memory if `tensor` is.
fn gradient_for(tensor: &Tensor, left: &Operand, right: &Operand, scale: f64, compute_dtype: DType) -> Result<Tensor> {
    // In fp16 a gradient overflows where any other device's would, so that the loss scale takes the same course.
    let dtype = if compute_dtype == DType::F16 { compute_dtype } else { tensor.dtype() };
    if let [rows, columns] = tensor.shape()[..]
        && !tensor.is_contiguous()
    {
        let transposed = Tensor::empty(&[columns, rows], dtype, Device::CPU)?;
        gemm(&transposed, &right.clone().transposed(), &left.clone().transposed(), scale, Base::Zero)?;
        return transposed.transpose(0, 1);
    }
    let gradient = Tensor::empty(&tensor.shape(), dtype, Device::CPU)?;
    gemm(&gradient, left, right, scale, Base::Zero)?;
    Ok(gradient)
}

/// The type of the matmul of `input` with `weight`, if the kernel is to compute it.
fn kernel_dtype(input: &Tensor, weight: &Tensor) -> Result<Option<DType>> {
    let [_, in_features] = weight.shape()[..] else { return Ok(None) };
    if !takes([input, weight]) || input.shape().last() != Some(&in_features) {
        return Ok(None);
    }
    let dtype = match autocast_dtype(Device::CPU)? {
        Some(dtype) => dtype,
        None if [DType::F32, weight.dtype()].contains(&input.dtype()) => input.dtype(),
        None => return Ok(None),
    };
    Ok(is_faster(input.numel() / in_features, dtype, weight.dtype())?.then_some(dtype))
}

/// Whether the kernel beats PyTorch's. The processor and the shapes decide, and never a timing, so that a run can be
/// repeated to the bit.
pub(super) fn is_faster(rows: usize, compute_dtype: DType, stored_dtype: DType) -> Result<bool> {
    if rows <= Matmul::FEW_ROWS || is_forced() {
        return Ok(true);
    }
    if compute_dtype == DType::F32 {
        return Ok(stored_dtype != DType::F32 || !has_tuned_blas());
    }
    Ok(!torch_has_faster_instructions(compute_dtype)?)
}

pub(super) fn linear(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Option<Tensor>> {
    let has_usual_bias = bias.is_none_or(|bias| takes([bias]) && Some(&bias.shape()[..]) == weight.shape().get(..1));
    let Some(dtype) = kernel_dtype(input, weight)? else { return Ok(None) };
    if !has_usual_bias || !admit(Form::Matmul, Device::CPU, dtype)? {
        return Ok(None);
    }
    linear_with_backward(&input.to_dtype(dtype)?, weight, bias).map(Some)
}

/// `input Wᵀ + bias` in the input's type, outside the graph.
pub(super) fn forward(input: &Tensor, weight: Operand, bias: Option<&Tensor>) -> Result<Tensor> {
    let mut shape = input.shape();
    shape.pop();
    shape.push(weight.shape()[0]);
    let output = Tensor::empty(&shape, input.dtype(), Device::CPU)?;
    gemm(&output, &Operand::for_matmul(input)?, &weight.transposed(), 1.0, bias.map_or(Base::Zero, Base::Bias))?;
    Ok(output)
}

fn linear_with_backward(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let dtype = input.dtype();
    let output = forward(input, Operand::for_matmul(weight)?.rounded(dtype), cast_bias(bias, dtype)?.as_ref())?;

    let input_shape = input.shape();
    let needs_grad_input = input.requires_grad();
    let has_bias = bias.is_some();
    let needs_grad_bias = bias.is_some_and(Tensor::requires_grad);
    let inputs: Vec<_> = [input, weight].into_iter().chain(bias).collect();
    // Only the weight's gradient needs the input, so a frozen weight is saved in its place.
    let saved = [weight, if weight.requires_grad() { input } else { weight }];
    with_backward(&inputs, output, saved, move |[weight, input], grad_output| {
        let grad_rows = Operand::for_matmul(&grad_output)?;
        let grad_input = if needs_grad_input {
            let grad_input = Tensor::empty(&input_shape, dtype, Device::CPU)?;
            gemm(&grad_input, &grad_rows, &Operand::for_matmul(&weight)?.rounded(dtype), 1.0, Base::Zero)?;
            Some(grad_input)
        } else {
            None
        };
        let grad_weight = if weight.requires_grad() {
            Some(gradient_for(&weight, &grad_rows.clone().transposed(), &Operand::for_matmul(&input)?, 1.0, dtype)?)
        } else {
            None
        };
        let mut gradients = vec![grad_input, grad_weight];
        if needs_grad_bias {
            gradients.push(Some(grad_output.reshape(&grad_rows.shape())?.sum_over(&[0], false)?));
        } else if has_bias {
            gradients.push(None);
        }
        Ok(gradients)
    })
}

pub(super) fn add_matmul(sum: Option<&Tensor>, left: &Tensor, right: &Tensor) -> Result<Option<Tensor>> {
    let dtype = left.dtype();
    let [rows, _] = left.dims()?;
    let [_, columns] = right.dims()?;
    // In fp16 the product must overflow where any other device's would.
    let fits = dtype != DType::F16 && right.dtype() == dtype && sum.is_none_or(Tensor::is_contiguous);
    if !fits || !takes([left, right]) || !is_faster(rows, dtype, dtype)? || !admit(Form::Matmul, Device::CPU, dtype)? {
        return Ok(None);
    }
    let (output, base) = match sum {
        Some(sum) => (sum.clone(), Base::Output),
        None => (Tensor::empty(&[rows, columns], DType::F32, Device::CPU)?, Base::Zero),
    };
    gemm(&output, &Operand::for_matmul(left)?, &Operand::for_matmul(right)?, 1.0, base)?;
    Ok(Some(output))
}

pub(super) fn add_low_rank(output: &Tensor, input: &Tensor, low_rank: &LowRank) -> Result<Option<Tensor>> {
    let &LowRank { ref lora_a, ref lora_b, scale } = low_rank;
    let dtype = output.dtype();
    let [rows, out_features] = output.dims()?;
    let [input_rows, in_features] = input.dims()?;
    let [rank, lora_in_features] = lora_a.dims()?;
    let fits = rows == input_rows
        && in_features == lora_in_features
        && lora_b.shape() == [out_features, rank]
        && output.is_contiguous();
    if !fits || !takes([output, input, lora_a, lora_b]) {
        return Ok(None);
    }
    let is_slower = rows > Matmul::FEW_ROWS && torch_has_faster_instructions(dtype)? && !is_forced();
    if is_slower || !admit(Form::LowRank, Device::CPU, dtype)? {
        return Ok(None);
    }

    let input = &without_autocast(Device::CPU, || input.to_dtype(dtype))?;
    let operand = move |tensor: &Tensor| Operand::for_matmul(tensor).map(|operand| operand.rounded(dtype));
    let a_output = forward(input, operand(lora_a)?, None)?;
    gemm(output, &operand(&a_output)?, &operand(lora_b)?.transposed(), scale, Base::Output)?;

    let backward = move |[input, lora_a, lora_b, a_output]: [Tensor; 4], grad_output: Tensor| {
        let grad_rows = operand(&grad_output)?;
        let grad_a_output = operand(&gradient_for(&a_output, &grad_rows, &operand(&lora_b)?, scale, dtype)?)?;
        let gradient_if_needed = |tensor: &Tensor, left: &Operand, right: &Operand, scale| {
            if tensor.requires_grad() { gradient_for(tensor, left, right, scale, dtype).map(Some) } else { Ok(None) }
        };
        let grad_input = gradient_if_needed(&input, &grad_a_output, &operand(&lora_a)?, 1.0)?;
        let grad_a = gradient_if_needed(&lora_a, &grad_a_output.transposed(), &operand(&input)?, 1.0)?;
        let grad_b = gradient_if_needed(&lora_b, &grad_rows.transposed(), &operand(&a_output)?, scale)?;
        Ok(vec![Some(grad_output), grad_input, grad_a, grad_b])
    };
    let saved = [input, lora_a, lora_b, &a_output];
    with_backward(&[output, input, lora_a, lora_b], output.clone(), saved, backward).map(Some)
}
