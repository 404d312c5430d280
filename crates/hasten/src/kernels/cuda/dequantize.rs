//! int8 and NF4 weights to floats.

use hasten_torch::cuda::Argument::{Read, Written};

use super::launch::{contiguous, grid_over_vectors, launch, size, takes, type_name};
use crate::kernels::{Case, Form, Verdict, admit, verdict};
use crate::ops::frozen::FrozenWeight;
use crate::{DType, Result, Tensor};

/// 128 MiB in 16 bits, which is less than the plain definition needs for one of its chunks.
const MAX_WHOLE_ELEMENTS: usize = 64 << 20;

pub(super) fn dequantize(FrozenWeight { stored, codebook }: &FrozenWeight, dtype: DType) -> Result<Option<Tensor>> {
    let Some(codebook) = codebook else { return Ok(None) };
    let device = stored.device();
    let rows = stored.shape()[0];
    let width = codebook.in_features;
    let output = Tensor::empty(&[rows, width], dtype, device)?;
    let is_whole = stored.dtype() == DType::U8 && stored.shape() == codebook.kind.stored_shape([rows, width]);
    if !is_whole || !takes(device, [&output]) || !admit(Form::Dequantize, device, dtype)? {
        return Ok(None);
    }

    let stored = contiguous(stored)?;
    let template_arguments = [type_name(dtype)?];
    let grid = grid_over_vectors(rows, width);
    if let Some(level_pairs) = &codebook.pairs {
        let level_pairs = level_pairs.to(device, DType::F32)?;
        let arguments = [Read(&stored), Read(&level_pairs), Written(&output), size(rows), size(width)];
        launch(device, ("dequantize_nf4", &template_arguments), grid, &arguments)?;
    } else {
        let arguments = [Read(&stored), Written(&output), size(rows), size(width)];
        launch(device, ("dequantize_int8", &template_arguments), grid, &arguments)?;
    }
    Ok(Some(output))
}

/// Whether a quantised weight is best turned into floats at once, and then used as any other.
pub(super) fn is_worth_upcasting_whole(weight: &FrozenWeight, dtype: DType) -> Result<bool> {
    let [out_features, in_features] = weight.shape();
    let case = Case { form: Form::Dequantize, dtype, attention: None };
    Ok(out_features * in_features <= MAX_WHOLE_ELEMENTS
        && matches!(verdict(case, weight.stored.device())?, Verdict::Passed(_)))
}
