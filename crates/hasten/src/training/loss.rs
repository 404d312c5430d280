//! What a model gives a step.

use crate::Tensor;

/// What a model returns for a micro-batch: a sum, and how many tokens or examples it is over.
///
/// The step divides by the count of the whole batch, which a mean for each part would not allow.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loss {
    /// A scalar.
    pub sum: Tensor,
    /// The terms in it.
    pub count: usize,
    /// Other figures of the micro-batch, which [`Step::metrics`](crate::Step::metrics) gives for the whole batch.
    pub metrics: Vec<Metric>,
}

/// A named sum beside the loss. It stays on the device until the step reads the loss.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Metric {
    /// Sums of one name are added up.
    pub name: &'static str,
    /// A scalar.
    pub sum: Tensor,
    /// The terms in it.
    pub count: usize,
}

impl Loss {
    /// A scalar that sums `count` terms.
    pub fn new(sum: Tensor, count: usize) -> Self {
        Self { sum, count, metrics: Vec::new() }
    }

    /// Adds a metric: a scalar that sums `count` terms.
    #[must_use]
    pub fn with_metric(mut self, name: &'static str, sum: Tensor, count: usize) -> Self {
        self.metrics.push(Metric { name, sum, count });
        self
    }
}
