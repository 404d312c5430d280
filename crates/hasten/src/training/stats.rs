//! A step's figures: what each rank reports, and what they come to for the whole batch.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::parallel::grad_sync::RankReport;
use crate::{Dataset, Run};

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
    /// The mean of each of the losses' [metrics](crate::Loss::with_metric) that had any terms.
    pub metrics: BTreeMap<String, f64>,
}

/// Named means whose sums and counts come in parts.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Means(BTreeMap<String, (f64, usize)>);

impl Means {
    /// Adds a sum of `count` terms.
    pub fn add(&mut self, name: &str, sum: f64, count: usize) {
        let total = self.0.entry(name.to_owned()).or_default();
        *total = (total.0 + sum, total.1 + count);
    }

    /// Adds all of another's sums.
    pub fn merge(&mut self, other: &Self) {
        for (name, &(sum, count)) in &other.0 {
            self.add(name, sum, count);
        }
    }

    /// Each mean that has any terms.
    pub fn values(&self) -> BTreeMap<String, f64> {
        let counted = self.0.iter().filter(|(_, (_, count))| *count > 0);
        counted.map(|(name, (sum, count))| (name.clone(), sum / *count as f64)).collect()
    }
}

/// How much work one rank did in a step.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct Counts {
    /// The terms in its losses.
    pub(super) terms: usize,
    pub(super) examples: usize,
    pub(super) tokens: usize,
    pub(super) micro_batches: usize,
    pub(super) retries: usize,
}

/// What one rank tells the others at the end of a step.
#[derive(Deserialize, Serialize)]
pub(super) struct RankStats {
    pub(super) loss_sum: f32,
    /// The norm of the part of the summed gradient that this rank owns.
    pub(super) grad_norm: f32,
    /// How many trained parameters its stage has.
    pub(super) parameters: usize,
    pub(super) counts: Counts,
    pub(super) metrics: Means,
}

pub(super) type Report = RankReport<RankStats>;

/// The gradient of the mean loss, as far as clipping and the update need to know it.
pub(super) struct MeanGradient {
    /// What the summed gradients must be divided by to give it: the count of terms, times any loss scale.
    pub(super) divisor: f64,
    pub(super) norm: f64,
}

/// The norm of a whole, from the norms of its parts.
pub(super) fn combined_norm(norms: impl Iterator<Item = f32>) -> f64 {
    norms.map(|norm| f64::from(norm).powi(2)).sum::<f64>().sqrt()
}

impl<D: Dataset> Run<D> {
    /// One rank's figures for each replica. Its other ranks have the same loss and counts, or none.
    fn per_replica<'a>(&self, reports: &'a [Report]) -> impl Iterator<Item = &'a RankStats> + use<'a, D> {
        let shape = self.parallel().mesh.shape;
        reports.iter().enumerate().filter(move |(rank, _)| shape.reports_loss(*rank)).map(|(_, report)| &report.stats)
    }

    /// The reports of this rank's stage, whose ranks number their parameters as it does.
    pub(super) fn ranks_of_own_stage<'a>(&self, reports: &'a [Report]) -> &'a [Report] {
        let mesh = &self.parallel().mesh;
        let per_stage = reports.len() / mesh.stages();
        &reports[mesh.stage() * per_stage..][..per_stage]
    }

    /// The step's figures over all the ranks, before anything is known of its update.
    pub(super) fn summarize(&self, reports: &[Report]) -> Step {
        let counts = || self.per_replica(reports).map(|stats| stats.counts);
        let count: usize = counts().map(|counts| counts.terms).sum();
        let loss_sum: f64 = self.per_replica(reports).map(|stats| f64::from(stats.loss_sum)).sum();
        let mut metrics = Means::default();
        for stats in self.per_replica(reports) {
            metrics.merge(&stats.metrics);
        }
        Step {
            number: self.progress.steps_done + 1,
            loss: if count == 0 { 0.0 } else { loss_sum / count as f64 },
            count,
            grad_norm: 0.0,
            lr: self.lr(),
            seconds: 0.0,
            skipped: false,
            loss_scale: self.loss_scale_factor(),
            micro_batches: counts().map(|counts| counts.micro_batches).max().unwrap_or(0),
            retries: counts().map(|counts| counts.retries).max().unwrap_or(0),
            examples: counts().map(|counts| counts.examples).sum(),
            tokens: counts().map(|counts| counts.tokens).sum(),
            metrics: metrics.values(),
        }
    }

    /// From the reports of the ranks whose gradients were summed together.
    pub(super) fn mean_gradient(&self, reports: &[Report]) -> MeanGradient {
        let count: usize = self.per_replica(reports).map(|stats| stats.counts.terms).sum();
        let divisor = count.max(1) as f64 * self.loss_scale_factor().unwrap_or(1.0);
        let norm = combined_norm(reports.iter().map(|report| report.stats.grad_norm)) / divisor;
        MeanGradient { divisor, norm }
    }
}
