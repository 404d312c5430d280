//! What goes into a step, and what comes out.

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

/// What one step did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// Its number, from 1.
    pub number: usize,
    /// The mean loss, before the update.
    pub loss: f64,
    /// The terms that the mean is over. With none, the loss is 0 and nothing was updated.
    pub count: usize,
    /// The norm of the mean loss's gradient, before clipping.
    pub grad_norm: f64,
    /// The learning rate of the update.
    pub lr: f64,
    /// The wall time since the step began.
    pub seconds: f64,
    /// Whether fp16 overflowed, so that nothing was updated and the schedule stood still. The loss or the norm is
    /// then not finite.
    pub skipped: bool,
    /// In fp16, the factor on the loss's sum.
    pub loss_scale: Option<f64>,
    /// The backward passes that it added up, in the process that had the most.
    pub micro_batches: usize,
    /// How often it ran out of memory, and began again with smaller micro-batches.
    pub retries: usize,
    /// The examples that [`Run::step`](crate::Run::step) was given, in all the replicas together.
    pub examples: usize,
    /// Their tokens, if the [`Loader`](crate::Loader) was told how to count them.
    pub tokens: usize,
}
