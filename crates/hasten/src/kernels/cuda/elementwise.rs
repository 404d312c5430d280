//! Rotary positions and dropout.

use hasten_torch::cuda::Argument::{Integer, Read, Written};

use super::launch::{
    contiguous, empty_like, float, grid_over_vectors, launch, rows_and_width, size, strided, takes, type_name,
};
use crate::kernels::{Form, admit};
use crate::model::dropout_mask::Mask;
use crate::ops::graph::with_backward;
use crate::{DType, Result, Tensor};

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
