//! The learning rate over a run.

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decay {
    /// It stays at its peak.
    #[default]
    Constant,
    /// Along a line that reaches zero when the run ends.
    Linear,
    /// Along half a cosine that reaches zero when the run ends.
    Cosine,
}

/// A linear warm-up from zero, then a decay. The values are those of transformers' schedules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    decay: Decay,
    warmup_steps: usize,
}

impl Schedule {
    /// A schedule that peaks after `warmup_steps` updates.
    pub fn new(decay: Decay, warmup_steps: usize) -> Self {
        Self { decay, warmup_steps }
    }

    /// The share of the peak rate for the update that follows `updates` earlier ones, in a run of `total`.
    pub fn factor(&self, updates: usize, total: usize) -> f64 {
        if updates < self.warmup_steps {
            return updates as f64 / self.warmup_steps as f64;
        }
        let span = total.saturating_sub(self.warmup_steps).max(1);
        let progress = ((updates - self.warmup_steps) as f64 / span as f64).min(1.0);
        match self.decay {
            Decay::Constant => 1.0,
            Decay::Linear => 1.0 - progress,
            Decay::Cosine => f64::midpoint(1.0, (std::f64::consts::PI * progress).cos()),
        }
    }
}
