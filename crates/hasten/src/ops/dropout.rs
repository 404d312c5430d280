//! Dropout. [`dropout_mask`](crate::model::dropout_mask) says which elements it drops, and they are the same on every device.

use hasten_torch::without_autocast;

use crate::model::dropout_mask::{Mask, MatrixMask};
use crate::{DType, Pass, Result, Tensor, kernels, refuse};

impl Pass {
    /// In training, zeroes each element with probability `rate` and scales up the rest.
    ///
    /// The mask depends on the seed, the step, the uses of dropout before this one in the pass, the example and the
    /// element's place in it. So it is the same for any micro-batches and processes, if the first dimension of `input`
    /// is the micro-batch's examples or their [packed](Self::packed) tokens. Other tensors' masks change with the split.
    pub fn dropout(&self, input: &Tensor, rate: f64) -> Result<Tensor> {
        dropout(self, input, rate, 0)
    }

    /// As [`Self::dropout`] inside [`Self::in_parallel`], for an input of which each process has some of the features.
    pub fn split_dropout(&self, input: &Tensor, rate: f64) -> Result<Tensor> {
        dropout(self, input, rate, self.mesh.tp.rank())
    }
}

/// Whether dropout at this rate drops anything in this pass.
pub(crate) fn drops(pass: &Pass, rate: f64) -> Result<bool> {
    if !(0.0..1.0).contains(&rate) {
        refuse!("a dropout rate must be at least 0 and below 1, not {rate}");
    }
    Ok(pass.is_training() && rate != 0.0)
}

/// The last dimension of `input` is part `shard` of a wider one.
fn dropout(pass: &Pass, input: &Tensor, rate: f64, shard: usize) -> Result<Tensor> {
    if !drops(pass, rate)? {
        return Ok(input.clone());
    }
    let mask = pass.masks.next_site(rate).mask(input, pass.lengths.as_deref(), pass.own_rows.as_ref(), shard)?;
    apply_mask(input, &mask)
}

pub(crate) fn apply_mask(input: &Tensor, mask: &Mask) -> Result<Tensor> {
    if let Some(output) = kernels::of(input.device()).dropout(input, mask)? {
        return Ok(output);
    }
    // On the host, because PyTorch does not promise that a device's integers wrap.
    let MatrixMask { row_keys, column_keys, threshold, factor } = mask.to_matrix();
    let mut is_kept = Vec::with_capacity(input.numel());
    for row_key in row_keys {
        is_kept.extend(column_keys.iter().map(|column_key| u8::from(row_key.wrapping_mul(*column_key) >= threshold)));
    }
    let mask = Tensor::from_slice(&is_kept, &input.shape(), input.device())?.to_dtype(input.dtype())?;
    if input.dtype() != DType::F32 {
        // In 16 bits the factor would be rounded, and so bias every element alike.
        return input.mul(&mask)?.scale(factor);
    }
    mask.scale_(factor)?;
    without_autocast(input.device(), || input.mul(&mask))
}
