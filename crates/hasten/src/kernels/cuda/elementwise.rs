//! The gate, rotary positions and dropout.

use hasten_torch::cuda::Argument::{Integer, Read, Written};

use super::launch::{contiguous, empty_like, float, grid_over_vectors, launch, rows_and_width, size, takes, type_name};
use crate::kernels::{Form, admit};
use crate::model::dropout_mask::Mask;
use crate::ops::Activation;
use crate::ops::graph::with_backward;
use crate::{DType, Result, Tensor};

/// A tensor whose slices along the first dimension are each contiguous, and the elements from one to the next.
///
/// So a part of a fused projection's output is read where it lies.
fn strided(tensor: &Tensor) -> Result<(Tensor, usize)> {
    let shape = tensor.shape();
    if !tensor.is_contiguous()
        && let Some(strides) = tensor.strides()
        && tensor.detach()?.narrow(0, 0, 1)?.is_contiguous()
    {
        return Ok((tensor.clone(), strides[0]));
    }
    Ok((contiguous(tensor)?, shape[1..].iter().product()))
}

fn activation_name(activation: Activation) -> &'static str {
    match activation {
        Activation::Relu => "Relu",
        Activation::Silu => "Silu",
        Activation::Gelu => "Gelu",
        Activation::GeluTanh => "GeluTanh",
    }
}

/// Backward recomputes `f(gate)`, so that it is not saved.
pub(super) fn gate(activation: Activation, gate: &Tensor, value: &Tensor) -> Result<Option<Tensor>> {
    let device = gate.device();
    let fits = takes(device, [gate, value]) && gate.shape() == value.shape() && gate.dtype() == value.dtype();
    if !fits || !admit(Form::Gate, device, gate.dtype())? {
        return Ok(None);
    }
    let template_arguments = [type_name(gate.dtype())?, activation_name(activation)];
    let rows = gate.shape()[0];
    let width = gate.numel() / rows;
    let grid = grid_over_vectors(rows, width);

    let (gates, gate_stride) = strided(gate)?;
    let (values, value_stride) = strided(value)?;
    let output = empty_like(gate)?;
    let arguments =
        [Read(&gates), size(gate_stride), Read(&values), size(value_stride), Written(&output), size(rows), size(width)];
    launch(device, ("gate_forward", &template_arguments), grid, &arguments)?;

    let backward = move |[gates, values]: [Tensor; 2], grad_output: Tensor| {
        let grad_gates = empty_like(&gates)?;
        let grad_values = empty_like(&values)?;
        let arguments = [
            Read(&gates),
            size(gate_stride),
            Read(&values),
            size(value_stride),
            Read(&contiguous(&grad_output)?),
            Written(&grad_gates),
            Written(&grad_values),
            size(rows),
            size(width),
        ];
        launch(device, ("gate_backward", &template_arguments), grid, &arguments)?;
        Ok(vec![Some(grad_gates), Some(grad_values)])
    };
    with_backward(&[gate, value], output, [&gates, &values], backward).map(Some)
}

/// The result keeps the heads' type.
pub(super) fn rotate(heads: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Option<Tensor>> {
    let device = heads.device();
    let [tokens, _, pairs] = cos.dims()?;
    let [rows, _, head_dim] = heads.dims()?;
    let has_fp32_tables = cos.dtype() == DType::F32 && sin.dtype() == DType::F32;
    let fits = takes(device, [heads, cos, sin]) && has_fp32_tables && rows == tokens && head_dim >= 2 * pairs;
    if !fits || !admit(Form::Rotary, device, heads.dtype())? {
        return Ok(None);
    }
    let backward =
        |tables: [Tensor; 2], grad_output| Ok(vec![Some(apply_rotation(&grad_output, tables.each_ref(), -1.0)?)]);
    with_backward(&[heads], apply_rotation(heads, [cos, sin], 1.0)?, [cos, sin], backward).map(Some)
}

fn apply_rotation(input: &Tensor, [cos, sin]: [&Tensor; 2], direction: f64) -> Result<Tensor> {
    let [tokens, heads, head_dim] = input.dims()?;
    let [_, _, pairs] = cos.dims()?;
    let (input, token_stride) = strided(input)?;
    let output = empty_like(&input)?;
    let arguments = [
        Read(&input),
        size(token_stride),
        Read(&contiguous(cos)?),
        Read(&contiguous(sin)?),
        Written(&output),
        size(tokens),
        size(heads),
        size(head_dim),
        size(pairs),
        float(direction),
    ];
    let grid = grid_over_vectors(tokens * heads, pairs);
    launch(input.device(), ("rotate", &[type_name(input.dtype())?]), grid, &arguments)?;
    Ok(output)
}

/// Backward recomputes the mask, from a key for each row and column.
pub(super) fn dropout(input: &Tensor, mask: &Mask) -> Result<Option<Tensor>> {
    let device = input.device();
    let [first_keys, inner_keys @ .., column_keys] = &mask.dimensions[..] else { return Ok(None) };
    if !takes(device, [input]) || !admit(Form::KeyedDropout, device, input.dtype())? {
        return Ok(None);
    }
    let mut row_keys = first_keys.tensor(device)?;
    for keys in inner_keys {
        row_keys = row_keys.unsqueeze(-1)?.mul(&keys.tensor(device)?)?;
    }
    let column_keys = column_keys.tensor(device)?;
    let &Mask { site_key, threshold, factor, .. } = mask;

    let apply_mask = move |values: &Tensor| -> Result<Tensor> {
        let (rows, width) = rows_and_width(values);
        let output = empty_like(values)?;
        let arguments = [
            Read(&contiguous(values)?),
            Read(&row_keys),
            Read(&column_keys),
            Written(&output),
            size(rows),
            size(width),
            Integer(site_key.into()),
            Integer(threshold.into()),
            float(factor),
        ];
        launch(device, ("dropout", &[type_name(values.dtype())?]), grid_over_vectors(rows, width), &arguments)?;
        Ok(output)
    };
    let output = apply_mask(input)?;
    with_backward(&[input], output, [], move |[], grad_output| Ok(vec![Some(apply_mask(&grad_output)?)])).map(Some)
}
