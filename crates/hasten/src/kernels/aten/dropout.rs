//! Dropout whose mask is computed on the device, from keys that all the sites of a micro-batch share.

use hasten_torch::{operator, without_autocast};

use super::{has_kernels, is_float};
use crate::kernels::{Form, admit};
use crate::model::dropout_mask::Mask;
use crate::ops::graph::with_backward;
use crate::{Result, Tensor};

/// Backward keeps the mask, at a byte for each element.
pub(super) fn dropout(input: &Tensor, mask: &Mask) -> Result<Option<Tensor>> {
    let device = input.device();
    let fits = is_float(input.dtype()) && !input.shape().is_empty();
    if !fits || !admit(Form::Dropout, device, input.dtype())? {
        return Ok(None);
    }
    // Each multiplication adds a dimension, so only the last is as large as the input. The trial shows that they wrap.
    let first_keys = mask.dimensions[0].tensor(device)?;
    let mut hashes = operator!("aten::mul.Scalar", first_keys, i64::from(mask.site_key))?.remove(0);
    for keys in &mask.dimensions[1..] {
        hashes = hashes.unsqueeze(-1)?.mul(&keys.tensor(device)?)?;
    }
    let is_kept = operator!("aten::ge.Scalar", hashes, i64::from(mask.threshold))?.remove(0);
    drop(hashes);

    let factor = mask.factor;
    let is_fused = has_kernels(&["aten::native_dropout_backward"], device)?;
    let masked_scale = move |values: &Tensor, is_kept: &Tensor| {
        if is_fused {
            // Despite its name, it is `values * is_kept * factor`.
            return Ok(operator!("aten::native_dropout_backward", values, is_kept, factor)?.remove(0));
        }
        without_autocast(device, || values.mul(is_kept)?.scale(factor))
    };
    let output = masked_scale(&input.detach()?, &is_kept)?;
    with_backward(&[input], output, [&is_kept], move |[is_kept], grad_output| {
        Ok(vec![Some(masked_scale(&grad_output, &is_kept)?)])
    })
    .map(Some)
}
