//! What every architecture trains on.

use hasten::{Device, Result, Tensor};

/// Token ids: what the model is given, and what it learns to produce. Neither may be empty.
///
/// An encoder-decoder model encodes `source`. A causal model reads `source` and then `target` as one text, so to
/// train on all of a text, make its first token the source.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Example {
    /// The tokens that are given.
    pub source: Vec<u32>,
    /// The tokens that are trained.
    pub target: Vec<u32>,
}

impl Example {
    /// An example from its two parts.
    pub fn new(source: Vec<u32>, target: Vec<u32>) -> Self {
        Self { source, target }
    }

    /// The tokens of both parts.
    pub fn tokens(&self) -> usize {
        self.source.len() + self.target.len()
    }

    /// The target tokens that are also inputs: nothing is predicted from the last.
    pub(crate) fn target_inputs(&self) -> &[u32] {
        self.target.split_last().map_or(&[], |(_, inputs)| inputs)
    }
}

/// A vector of indices on a device.
pub(crate) fn indices(values: impl IntoIterator<Item = usize>, device: Device) -> Result<Tensor> {
    let values: Vec<i64> = values.into_iter().map(|value| value as i64).collect();
    Tensor::from_slice(&values, &[values.len()], device)
}

/// Token ids end to end on a device.
pub(crate) fn pack<'a>(ids: impl IntoIterator<Item = &'a u32>, device: Device) -> Result<Tensor> {
    indices(ids.into_iter().map(|&id| id as usize), device)
}
