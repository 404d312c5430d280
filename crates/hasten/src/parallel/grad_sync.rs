//! The end of a step's gradient reduction. Rust's step and Python's backward pass both finish here.
//!
//! The [`Reducer`] has sent its buckets during backward. Two things are still unknown to each rank: which parameters no
//! rank used, and whether a gradient grew on any rank after its bucket had left. One all-gather of small reports settles
//! both, and carries the caller's own figures too. If a gradient came late, all ranks reduce once more and report again.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::reducer::Reducer;
use crate::{Group, Parameter, Result};

/// What one rank tells the others.
#[derive(Deserialize, Serialize)]
pub(crate) struct RankReport<T> {
    /// The caller's own figures, such as the loss.
    pub(crate) stats: T,
    /// The trained parameters that the rank had no gradient for, by index and in order.
    unused: Vec<usize>,
    has_late_grads: bool,
}

impl<T> RankReport<T> {
    pub(crate) fn count_unused(&self) -> usize {
        self.unused.len()
    }
}

/// Where a rank's gradients are.
#[derive(Clone, Copy)]
pub(crate) enum GradSource<'a> {
    /// In the reducer. `count` is the number of terms in this rank's loss.
    Reducer { reducer: &'a Reducer, count: usize },
    /// On these trained parameters, since nothing is reduced: in one replica, or under Local SGD.
    Local(&'a [Parameter]),
}

/// Sends whatever gradients have not yet been sent, and gives each rank's report. Every rank of `group` must call it.
///
/// `measure` gives this rank's figures, and is called again after each further reduction. `stage` names the collective.
pub(crate) fn finish_grad_sync<T: Serialize + DeserializeOwned>(
    group: &Group,
    stage: &str,
    source: GradSource,
    mut measure: impl FnMut() -> Result<T>,
) -> Result<Vec<RankReport<T>>> {
    let (reducer, count) = match source {
        GradSource::Reducer { reducer, count } => (reducer, count),
        GradSource::Local(parameters) => {
            let report = RankReport { stats: measure()?, unused: without_grads(parameters)?, has_late_grads: false };
            return group.all_gather_object(stage, &report);
        }
    };
    if reducer.owes_reduction() {
        reducer.reduce_now(count)?;
    }
    loop {
        let report = RankReport {
            stats: measure()?,
            unused: reducer.unused_parameters(),
            has_late_grads: !reducer.unsent_grads()?.is_empty(),
        };
        let reports = group.all_gather_object(stage, &report)?;
        if !reports.iter().any(|report| report.has_late_grads) {
            return Ok(reports);
        }
        reducer.reduce_now(count)?;
    }
}

/// Whether any of these ranks had a gradient for the trained parameter at `index`. If none did, it is not updated.
pub(crate) fn is_used<T>(reports: &[RankReport<T>], index: usize) -> bool {
    reports.iter().any(|report| report.unused.binary_search(&index).is_err())
}

fn without_grads(parameters: &[Parameter]) -> Result<Vec<usize>> {
    let mut indices = Vec::new();
    for (index, parameter) in parameters.iter().enumerate() {
        if parameter.tensor().grad()?.is_none() {
            indices.push(index);
        }
    }
    Ok(indices)
}
