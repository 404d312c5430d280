//! The operations that are bound by memory, each in one pass where PyTorch makes several.

use hasten_kernels::{self as kernels, Dropout, Gate, RmsNorm};

use super::operand::{Operand, empty_like, run, takes};
use crate::kernels::{Form, admit};
use crate::model::dropout_mask::{Mask, MatrixMask};
use crate::ops::Activation;
use crate::ops::graph::node;
use crate::{Device, Result, Tensor};

pub(super) fn rms_norm(input: &Tensor, weight: &Tensor, epsilon: f64) -> Result<Option<Tensor>> {
    let fits = takes([input, weight]) && input.shape().ends_with(&weight.shape()) && weight.shape().len() == 1;
    if !fits || !admit(Form::RmsNorm, Device::CPU, input.dtype())? {
        return Ok(None);
    }
    let (output, epsilon) = (empty_like(input)?, epsilon as f32);
    let operands = [&Operand::rows(input)?, &Operand::rows(weight)?];
    run(operands, [&Operand::rows(&output)?], |threads, [input, weight], [output]| {
        RmsNorm { weight, epsilon }.forward(threads, input, output);
    })?;
    node(&[input, weight], output, [input, weight], move |[input, weight], upstream| {
        let gradient = empty_like(&input)?;
        let operands = [&Operand::rows(&input)?, &Operand::rows(&weight)?, &Operand::rows(&upstream)?];
        let sums = run(operands, [&Operand::rows(&gradient)?], |threads, [input, weight, upstream], [gradient]| {
            RmsNorm { weight, epsilon }.backward(threads, [input, upstream], gradient)
        })?;
        let of_weight = weight.requires_grad().then(|| Tensor::from_slice(&sums, &[sums.len()], Device::CPU));
        Ok(vec![Some(gradient), of_weight.transpose()?])
    })
    .map(Some)
}

/// It keeps no `f(gate)` for backward.
pub(super) fn gate(activation: Activation, gate: &Tensor, value: &Tensor) -> Result<Option<Tensor>> {
    let fits = takes([gate, value]) && gate.shape() == value.shape() && gate.dtype() == value.dtype();
    if !fits || !admit(Form::Gate, Device::CPU, gate.dtype())? {
        return Ok(None);
    }
    let kernel = match activation {
        Activation::Relu => Gate::Relu,
        Activation::Silu => Gate::Silu,
        Activation::Gelu => Gate::Gelu,
        Activation::GeluTanh => Gate::GeluTanh,
    };
    let output = empty_like(gate)?;
    run([&Operand::rows(gate)?, &Operand::rows(value)?], [&Operand::rows(&output)?], |threads, inputs, [output]| {
        kernel.forward(threads, inputs, output);
    })?;
    node(&[gate, value], output, [gate, value], move |[gate, value], upstream| {
        let (of_gate, of_value) = (empty_like(&gate)?, empty_like(&value)?);
        run(
            [&Operand::rows(&gate)?, &Operand::rows(&value)?, &Operand::rows(&upstream)?],
            [&Operand::rows(&of_gate)?, &Operand::rows(&of_value)?],
            |threads, inputs, gradients| kernel.backward(threads, inputs, gradients),
        )?;
        Ok(vec![Some(of_gate), Some(of_value)])
    })
    .map(Some)
}

pub(super) fn rotate(heads: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Option<Tensor>> {
    let [tokens, _, pairs] = cos.dims()?;
    let [rows, _, head_dim] = heads.dims()?;
    let fits = takes([heads, cos, sin]) && [rows, head_dim] == [tokens, 2 * pairs];
    if !fits || !admit(Form::Rotary, Device::CPU, heads.dtype())? {
        return Ok(None);
    }
    let backward = |tables: [Tensor; 2], upstream| Ok(vec![Some(turn(&upstream, tables.each_ref(), -1.0)?)]);
    node(&[heads], turn(heads, [cos, sin], 1.0)?, [cos, sin], backward).map(Some)
}

fn turn(heads: &Tensor, [cos, sin]: [&Tensor; 2], direction: f32) -> Result<Tensor> {
    let output = empty_like(heads)?;
    let inputs = [&Operand::rows_of(heads, 2)?, &Operand::rows(cos)?, &Operand::rows(sin)?];
    run(inputs, [&Operand::rows_of(&output, 2)?], |threads, [heads, cos, sin], [output]| {
        kernels::rotate(threads, heads, [&cos.to_floats(), &sin.to_floats()], direction, output);
    })?;
    Ok(output)
}

/// It keeps a key for each row and column for backward, and no mask.
pub(super) fn dropout(input: &Tensor, mask: &Mask) -> Result<Option<Tensor>> {
    if !takes([input]) || !admit(Form::Dropout, Device::CPU, input.dtype())? {
        return Ok(None);
    }
    let mask = mask.to_matrix();
    let output = masked(input, &mask)?;
    node(&[input], output, [], move |[], upstream| Ok(vec![Some(masked(&upstream, &mask)?)])).map(Some)
}

pub(super) fn dropout_kernel(mask: &MatrixMask) -> Dropout<'_> {
    let MatrixMask { row_keys, column_keys, threshold, factor } = mask;
    Dropout { row_keys, column_keys, threshold: *threshold, factor: *factor as f32 }
}

fn masked(input: &Tensor, mask: &MatrixMask) -> Result<Tensor> {
    let output = empty_like(input)?;
    run([&Operand::rows(input)?], [&Operand::rows(&output)?], |threads, [input], [output]| {
        dropout_kernel(mask).apply(threads, input, output);
    })?;
    Ok(output)
}
