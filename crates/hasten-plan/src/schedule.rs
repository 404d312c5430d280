//! The learning rate over a run.

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decay {
    /// The rate stays at its peak.
    #[default]
    Constant,
    /// Along a line that reaches zero when the run ends.
    Linear,
    /// Along half a cosine that reaches zero when the run ends.
    Cosine,
}

/// A linear warm-up from zero, then a decay. The values are those of transformers' schedules.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Schedule {
    decay: Decay,
    warmup_steps: usize,
    has_quadratic_warmup: bool,
    min_lr_ratio: f64,
    curve: Option<Curve>,
}

/// What DeepSpeed's schedules have beyond transformers'. Rates are shares of the peak.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Curve {
    pub is_logarithmic: bool,
    pub first_rate: f64,
    pub last_rate: f64,
    /// The schedule's length, in place of the run's.
    pub total_steps: Option<usize>,
}

// Its rates are read from JSON, which has no NaN.
impl Eq for Curve {}

// Its floor is never NaN.
impl Eq for Schedule {}

impl Schedule {
    /// A schedule that peaks after `warmup_steps` updates.
    pub fn new(decay: Decay, warmup_steps: usize) -> Self {
        Self { decay, warmup_steps, has_quadratic_warmup: false, min_lr_ratio: 0.0, curve: None }
    }

    /// Has the decay end at this share of the peak, from 0 to 1, and not at zero.
    #[must_use]
    pub fn with_min_lr_ratio(self, ratio: f64) -> Self {
        Self { min_lr_ratio: if ratio > 0.0 { ratio.min(1.0) } else { 0.0 }, ..self }
    }

    /// Has the warm-up rise with the square of the updates, and not along a line.
    #[must_use]
    pub fn with_quadratic_warmup(self, has_quadratic_warmup: bool) -> Self {
        Self { has_quadratic_warmup, ..self }
    }

    /// The schedule as DeepSpeed computes it.
    #[doc(hidden)]
    #[must_use]
    pub fn with_curve(self, curve: Option<Curve>) -> Self {
        Self { curve, ..self }
    }

    /// The share of the peak rate for the update that follows `updates` earlier ones, in a run of `total`.
    pub fn factor(&self, updates: usize, total: usize) -> f64 {
        if let Some(curve) = self.curve {
            return self.deepspeed_factor(curve, updates, curve.total_steps.unwrap_or(total));
        }
        if updates < self.warmup_steps {
            let share = updates as f64 / self.warmup_steps as f64;
            return if self.has_quadratic_warmup { share * share } else { share };
        }
        let span = total.saturating_sub(self.warmup_steps).max(1);
        let progress = ((updates - self.warmup_steps) as f64 / span as f64).min(1.0);
        let decayed = match self.decay {
            Decay::Constant => return 1.0,
            Decay::Linear => 1.0 - progress,
            Decay::Cosine => f64::midpoint(1.0, (std::f64::consts::PI * progress).cos()),
        };
        self.min_lr_ratio + (1.0 - self.min_lr_ratio) * decayed
    }

    fn deepspeed_factor(&self, curve: Curve, updates: usize, total: usize) -> f64 {
        let rescale = |low: f64, fraction: f64| low + (1.0 - low) * fraction;
        // DeepSpeed's engine steps the schedule after the update, so the first update comes before its start.
        let Some(step) = updates.checked_sub(1) else {
            return if self.decay == Decay::Cosine { 0.0 } else { curve.first_rate };
        };
        let warmup_steps = self.warmup_steps.max(2);
        if step < warmup_steps {
            let step = step as f64;
            let end = warmup_steps as f64;
            return rescale(curve.first_rate, if curve.is_logarithmic { step.ln_1p() / end.ln() } else { step / end });
        }
        let decay = Self::new(self.decay, warmup_steps);
        rescale(curve.last_rate, decay.factor(step + usize::from(self.decay == Decay::Cosine), total))
    }
}

impl std::fmt::Display for Schedule {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let decay = format!("{:?}", self.decay).to_lowercase();
        let origin = if self.curve.is_some() { ", as in DeepSpeed" } else { "" };
        let shape = if self.has_quadratic_warmup { "quadratic " } else { "" };
        write!(formatter, "{decay} after {} steps of {shape}warm-up{origin}", self.warmup_steps)?;
        if self.min_lr_ratio > 0.0 {
            write!(formatter, ", down to {} of the peak", self.min_lr_ratio)?;
        }
        Ok(())
    }
}
