//! The operations that are bound by memory, each in one pass where PyTorch makes several.

use hasten_kernels::{self as kernels, Dropout, Gate};

use super::operand::{Operand, empty_like, run, takes};
use crate::kernels::{Form, admit};
use crate::model::dropout_mask::{Mask, MatrixMask};
use crate::ops::Activation;
use crate::ops::graph::with_backward;
use crate::{Device, Result, Tensor};

pub(super) fn gate_kernel(activation: Activation) -> Gate {
    match activation {
        Activation::Relu => Gate::Relu,
        Activation::Silu => Gate::Silu,
        Activation::Gelu => Gate::Gelu,
        Activation::GeluTanh => Gate::GeluTanh,
    }
}

/// Backward recomputes `f(gate)`, so that it is not saved.
pub(super) fn gate(activation: Activation, gate: &Tensor, value: &Tensor) -> Result<Option<Tensor>> {
    let fits = takes([gate, value]) && gate.shape() == value.shape() && gate.dtype() == value.dtype();
    if !fits || !admit(Form::Gate, Device::CPU, gate.dtype())? {
        return Ok(None);
    }
    let kernel = gate_kernel(activation);
    let output = empty_like(gate)?;
    run([&Operand::rows(gate)?, &Operand::rows(value)?], [&Operand::rows(&output)?], |threads, inputs, [output]| {
        kernel.forward(threads, inputs, output);
    })?;
    with_backward(&[gate, value], output, [gate, value], move |[gate, value], grad_output| {
        let grad_gate = empty_like(&gate)?;
        let grad_value = empty_like(&value)?;
        run(
            [&Operand::rows(&gate)?, &Operand::rows(&value)?, &Operand::rows(&grad_output)?],
            [&Operand::rows(&grad_gate)?, &Operand::rows(&grad_value)?],
            |threads, inputs, gradients| kernel.backward(threads, inputs, gradients),
        )?;
        Ok(vec![Some(grad_gate), Some(grad_value)])
    })
    .map(Some)
}

pub(super) fn rotate(heads: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Option<Tensor>> {
    let [tokens, _, pairs] = cos.dims()?;
    let [rows, _, head_dim] = heads.dims()?;
    let fits = takes([heads, cos, sin]) && rows == tokens && head_dim >= 2 * pairs;
    if !fits || !admit(Form::Rotary, Device::CPU, heads.dtype())? {
        return Ok(None);
    }
    let backward =
        |tables: [Tensor; 2], grad_output| Ok(vec![Some(apply_rotation(&grad_output, tables.each_ref(), -1.0)?)]);
    with_backward(&[heads], apply_rotation(heads, [cos, sin], 1.0)?, [cos, sin], backward).map(Some)
}

fn apply_rotation(heads: &Tensor, [cos, sin]: [&Tensor; 2], direction: f32) -> Result<Tensor> {
    let [_, _, head_dim] = heads.dims()?;
    let output = empty_like(heads)?;
    let inputs = [&Operand::rows_of(heads, 2)?, &Operand::rows(cos)?, &Operand::rows(sin)?];
    run(inputs, [&Operand::rows_of(&output, 2)?], |threads, [heads, cos, sin], [output]| {
        kernels::rotate(threads, heads, head_dim, [&cos.to_floats(), &sin.to_floats()], direction, output);
    })?;
    Ok(output)
}

/// Backward recomputes the mask, from a key for each row and column.
pub(super) fn dropout(input: &Tensor, mask: &Mask) -> Result<Option<Tensor>> {
    if !takes([input]) || !admit(Form::Dropout, Device::CPU, input.dtype())? {
        return Ok(None);
    }
    let mask = mask.to_matrix();
    let output = apply_mask(input, &mask)?;
    with_backward(&[input], output, [], move |[], grad_output| Ok(vec![Some(apply_mask(&grad_output, &mask)?)]))
        .map(Some)
}

pub(super) fn dropout_kernel(mask: &MatrixMask) -> Dropout<'_> {
    let MatrixMask { row_keys, column_keys, threshold, factor } = mask;
    Dropout { row_keys, column_keys, threshold: *threshold, factor: *factor as f32 }
}

fn apply_mask(input: &Tensor, mask: &MatrixMask) -> Result<Tensor> {
    let output = empty_like(input)?;
    run([&Operand::rows(input)?], [&Operand::rows(&output)?], |threads, [input], [output]| {
        dropout_kernel(mask).apply(threads, input, output);
    })?;
    Ok(output)
}
