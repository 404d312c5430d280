//! Matrix products, by the CPU's kernel where that is faster than PyTorch's.

use hasten_hardware::internal::has_tuned_blas;
use hasten_kernels::{Onto, Product};
use hasten_torch::{autocast_dtype, without_autocast};

use super::operand::{Operand, has_native_matmul, run, takes};
use crate::kernels::{Form, admit, is_forced};
use crate::ops::LowRank;
use crate::ops::graph::node;
use crate::{DType, Device, Result, Tensor};

/// What a product is added to.
#[derive(Clone, Copy)]
pub(super) enum Base<'a> {
    Bias(Option<&'a Tensor>),
    Output,
}

/// Writes `base + scale left right`.
pub(super) fn multiply(output: &Tensor, [left, right]: [&Operand; 2], scale: f64, base: Base) -> Result<()> {
    let (bias, adds) = if let Base::Bias(bias) = base { (bias, false) } else { (None, true) };
    let inputs = [left, right, &Operand::optional(bias)?];
    run(inputs, [&Operand::rows(output)?], |threads, [left, right, bias], [output]| {
        let bias = bias.to_floats();
        let onto = match &*bias {
            _ if adds => Onto::Output,
            [] => Onto::Nothing,
            bias => Onto::Bias(bias),
        };
        Product { left, right, scale: scale as f32, onto }.write(threads, output);
    })
}

/// `scale left right` as the gradient of `like`, which it follows in being transposed in memory.
fn gradient_for(like: &Tensor, [left, right]: [&Operand; 2], scale: f64, compute_dtype: DType) -> Result<Tensor> {
    // In fp16 it overflows where any other device's would, so that the loss scale takes the same course.
    let dtype = if compute_dtype == DType::F16 { compute_dtype } else { like.dtype() };
    if let (&[rows, columns], false) = (&like.shape()[..], like.is_contiguous()) {
        let turned = Tensor::empty(&[columns, rows], dtype, Device::CPU)?;
        multiply(&turned, [&right.clone().transposed(), &left.clone().transposed()], scale, Base::Bias(None))?;
        return turned.transpose(0, 1);
    }
    let output = Tensor::empty(&like.shape(), dtype, Device::CPU)?;
    multiply(&output, [left, right], scale, Base::Bias(None))?;
    Ok(output)
}

/// The type of a product of `input` with `weight`, if the kernel is to compute it.
pub(super) fn kernel_type(input: &Tensor, weight: &Tensor) -> Result<Option<DType>> {
    let &[_, inputs] = &weight.shape()[..] else { return Ok(None) };
    if !takes([input, weight]) || input.shape().last() != Some(&inputs) {
        return Ok(None);
    }
    let is_consistent = [DType::F32, weight.dtype()].contains(&input.dtype());
    let Some(dtype) = autocast_dtype(Device::CPU)?.or(is_consistent.then(|| input.dtype())) else { return Ok(None) };
    Ok(is_faster(input.numel() / inputs, dtype, weight.dtype())?.then_some(dtype))
}

/// It goes by the processor and the shapes, and never by a timing, so that a run can be repeated to the bit.
pub(super) fn is_faster(rows: usize, compute_dtype: DType, stored_type: DType) -> Result<bool> {
    Ok(match compute_dtype {
        _ if rows <= Product::FEW_ROWS || is_forced() => true,
        DType::F32 => stored_type != DType::F32 || !has_tuned_blas(),
        narrow => !has_native_matmul(narrow)?,
    })
}

pub(super) fn linear(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Option<Tensor>> {
    let has_usual_bias = bias.is_none_or(|bias| takes([bias]) && Some(&bias.shape()[..]) == weight.shape().get(..1));
    let Some(dtype) = kernel_type(input, weight)? else { return Ok(None) };
    if !has_usual_bias || !admit(Form::Matmul, Device::CPU, dtype)? {
        return Ok(None);
    }
    on_host(&input.to_dtype(dtype)?, weight, bias).map(Some)
}

/// `input Wᵀ + bias` in the input's type, outside the graph.
pub(super) fn forward(input: &Tensor, weight: Operand, bias: Option<&Tensor>) -> Result<Tensor> {
    let mut shape = input.shape();
    shape.pop();
    shape.push(weight.shape()[0]);
    let output = Tensor::empty(&shape, input.dtype(), Device::CPU)?;
    multiply(&output, [&Operand::factor(input)?, &weight.transposed()], 1.0, Base::Bias(bias))?;
    Ok(output)
}

fn on_host(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let dtype = input.dtype();
    let output = forward(
        input,
        Operand::factor(weight)?.rounded(dtype),
        bias.map(|it| it.to_dtype(dtype)).transpose()?.as_ref(),
    )?;
    let (input_shape, wants_input, wants_bias) =
        (input.shape(), input.requires_grad(), bias.map(Tensor::requires_grad));
    let inputs: Vec<_> = [input, weight].into_iter().chain(bias).collect();
    // Only the weight's gradient needs the input.
    let kept = [weight, if weight.requires_grad() { input } else { weight }];
    node(&inputs, output, kept, move |[weight, input], upstream| {
        let slopes = Operand::factor(&upstream)?;
        let of_input = || {
            let gradient = Tensor::empty(&input_shape, dtype, Device::CPU)?;
            multiply(&gradient, [&slopes, &Operand::factor(&weight)?.rounded(dtype)], 1.0, Base::Bias(None))?;
            Ok::<_, crate::Error>(gradient)
        };
        let of_weight = || gradient_for(&weight, [&slopes.clone().transposed(), &Operand::factor(&input)?], 1.0, dtype);
        let of_bias = || upstream.reshape(&slopes.shape())?.sum_over(&[0], false);
        let mut gradients =
            vec![wants_input.then(of_input).transpose()?, weight.requires_grad().then(of_weight).transpose()?];
        gradients.extend(wants_bias.map(|wants| wants.then(of_bias).transpose()).transpose()?);
        Ok(gradients)
    })
}

pub(super) fn add_low_rank(output: &Tensor, input: &Tensor, low_rank: &LowRank) -> Result<Option<Tensor>> {
    let LowRank { a: first, b: second, scale } = low_rank;
    let (dtype, scale) = (output.dtype(), *scale);
    let ([rows, outputs], [input_rows, inputs], [rank, width]) = (output.dims()?, input.dims()?, first.dims()?);
    let fits = rows == input_rows && inputs == width && second.shape() == [outputs, rank] && output.is_contiguous();
    if !fits || !takes([output, input, first, second]) {
        return Ok(None);
    }
    let is_slower = rows > Product::FEW_ROWS && has_native_matmul(dtype)? && !is_forced();
    if is_slower || !admit(Form::LowRank, Device::CPU, dtype)? {
        return Ok(None);
    }
    let input = &without_autocast(Device::CPU, || input.to_dtype(dtype))?;
    let read = move |tensor: &Tensor| Operand::factor(tensor).map(|operand| operand.rounded(dtype));
    let thin = forward(input, read(first)?, None)?;
    multiply(output, [&read(&thin)?, &read(second)?.transposed()], scale, Base::Output)?;
    node(&[output, input, first, second], output.clone(), [input, first, second, &thin], move |kept, upstream| {
        let ([input, first, second, thin], slopes) = (kept, read(&upstream)?);
        let of_thin = read(&gradient_for(&thin, [&slopes, &read(&second)?], scale, dtype)?)?;
        let gradient = |of: &Tensor, factors: [&Operand; 2], scale| {
            of.requires_grad().then(|| gradient_for(of, factors, scale, dtype)).transpose()
        };
        Ok(vec![
            Some(upstream),
            gradient(&input, [&of_thin, &read(&first)?], 1.0)?,
            gradient(&first, [&of_thin.transposed(), &read(&input)?], 1.0)?,
            gradient(&second, [&slopes.transposed(), &read(&thin)?], scale)?,
        ])
    })
    .map(Some)
}
