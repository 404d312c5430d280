//! Token ids and other indices, as tensors on a device.

use hasten::ops::padded_size;
use hasten::{Device, Result, Tensor};

/// A one-dimensional tensor of exactly these values.
pub(crate) fn index_tensor(values: &[i64], device: Device) -> Result<Tensor> {
    Tensor::from_slice(values, &[values.len()], device)
}

/// Indices whose count varies from batch to batch, with zeros after them up to the size that suits the device.
pub(crate) fn padded_index_tensor(values: impl IntoIterator<Item = usize>, device: Device) -> Result<Tensor> {
    index_tensor(&padded(values.into_iter().map(|value| value as i64), 0, device), device)
}

/// Token ids, with `filler` after them up to the size that suits the device.
pub(crate) fn padded_ids(ids: &[u32], filler: i64, device: Device) -> Vec<i64> {
    padded(ids.iter().map(|&id| id.into()), filler, device)
}

fn padded(values: impl Iterator<Item = i64>, filler: i64, device: Device) -> Vec<i64> {
    let mut values: Vec<i64> = values.collect();
    values.resize(padded_size(values.len(), device), filler);
    values
}
