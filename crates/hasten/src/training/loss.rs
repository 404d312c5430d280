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
}

impl Loss {
    /// A scalar that sums `count` terms.
    pub fn new(sum: Tensor, count: usize) -> Self {
        Self { sum, count }
    }
}
