//! Scaling a matrix into 8-bit floats.

use hasten_torch::cuda::Argument::{Read, Written};

use super::launch::{
    FULL_GRID, LANES, THREADS, contiguous, float, grid, launch, size, takes, type_name, written_if_present,
};
use crate::kernels::{Form, admit};
use crate::ops::fp8::{Layouts, Quantized};
use crate::precision::fp8::{ALIGNMENT, Fp8Format, Fp8Matrix};
use crate::{DType, Result, Tensor};

/// `kTileSide`.
const TILE_SIDE: usize = 128;

pub(super) fn quantize(matrix: &Tensor, format: Fp8Format, layouts: Layouts) -> Result<Option<Quantized>> {
    let device = matrix.device();
    let fits = takes(device, [matrix]) && [Fp8Format::E4M3, Fp8Format::E5M2].contains(&format);
    if !fits || !admit(Form::Fp8Scaling, device, matrix.dtype())? {
        return Ok(None);
    }
    let [rows, width] = matrix.dims()?;
    let input = contiguous(matrix)?;
    let input_type = type_name(matrix.dtype())?;

    let maxima_count = matrix.numel().div_ceil(LANES * THREADS).min(FULL_GRID);
    let maxima = Tensor::empty(&[maxima_count], DType::F32, device)?;
    let arguments = [Read(&input), Written(&maxima), size(matrix.numel())];
    launch(device, ("absolute_maxima", &[input_type]), grid(maxima_count, THREADS), &arguments)?;

    let [padded_rows, padded_width] = [rows, width].map(|length| length.next_multiple_of(ALIGNMENT));
    let room = |is_wanted: bool, shape: [usize; 2]| {
        if is_wanted { Tensor::empty(&shape, format.dtype, device).map(Some) } else { Ok(None) }
    };
    let data = room(layouts.as_it_is, [padded_rows, padded_width])?;
    let transposed = room(layouts.transposed, [padded_width, padded_rows])?;
    let scale = Tensor::empty(&[], DType::F32, device)?;
    let arguments = [
        Read(&input),
        Read(&maxima),
        size(maxima_count),
        Written(&scale),
        written_if_present(data.as_ref()),
        written_if_present(transposed.as_ref()),
        size(rows),
        size(width),
        size(padded_rows),
        size(padded_width),
        float(format.largest.recip()),
    ];
    let tiles = padded_rows.div_ceil(TILE_SIDE) * padded_width.div_ceil(TILE_SIDE);
    let kernel = ("scale_to_fp8", &[input_type, type_name(format.dtype)?][..]);
    launch(device, kernel, grid(tiles.min(FULL_GRID), THREADS), &arguments)?;

    let with_scale = |data| Fp8Matrix { data, scale: scale.clone() };
    Ok(Some(Quantized { as_it_is: data.map(with_scale), transposed: transposed.map(with_scale) }))
}
