//! Dynamic loss scaling, as PyTorch's `GradScaler`, which keeps fp16 gradients between underflow and overflow.
//!
//! See Micikevicius et al., 2018, "Mixed Precision Training".

use std::cell::Cell;

/// The loss is a sum, so this is PyTorch's usual 65536 on the mean of 512 tokens.
const FIRST: f64 = 128.0;

/// How a loss scale changes. The names and the defaults are those of PyTorch's `GradScaler`.
#[derive(Clone, Copy, Debug)]
pub struct ScaleRule {
    /// The factor after a run of steps without an overflow.
    pub growth_factor: f64,
    /// The factor after an overflow.
    pub backoff_factor: f64,
    /// The length of that run.
    pub growth_interval: usize,
}

impl Default for ScaleRule {
    fn default() -> Self {
        Self { growth_factor: 2.0, backoff_factor: 0.5, growth_interval: 2000 }
    }
}

thread_local! {
    /// Like autocast, it holds for one forward pass.
    static CURRENT: Cell<Option<f64>> = const { Cell::new(None) };
}

/// The factor that backward will bring to the forward pass under way, if any.
pub(crate) fn current() -> Option<f64> {
    CURRENT.get()
}

pub(crate) fn with_current<T>(scale: Option<LossScale>, forward: impl FnOnce() -> T) -> T {
    let outer = CURRENT.replace(scale.map(|scale| scale.factor));
    let outcome = forward();
    CURRENT.set(outer);
    outcome
}

/// A factor on the loss that halves on each overflow, and doubles after a long run without one.
#[derive(Clone, Copy, Debug, serde::Deserialize, serde::Serialize)]
pub(crate) struct LossScale {
    pub(crate) factor: f64,
    pub(crate) skips_in_a_row: usize,
    clean_steps: usize,
}

impl LossScale {
    pub(crate) fn new() -> Self {
        Self::starting_at(FIRST)
    }

    pub(crate) fn starting_at(factor: f64) -> Self {
        Self { factor, skips_in_a_row: 0, clean_steps: 0 }
    }

    pub(crate) fn record(&mut self, overflowed: bool) {
        self.record_with(ScaleRule::default(), overflowed);
    }

    pub(crate) fn record_with(&mut self, rule: ScaleRule, overflowed: bool) {
        if overflowed {
            self.factor *= rule.backoff_factor;
            self.skips_in_a_row += 1;
            self.clean_steps = 0;
            return;
        }
        self.skips_in_a_row = 0;
        self.clean_steps += 1;
        if self.clean_steps >= rule.growth_interval {
            self.factor *= rule.growth_factor;
            self.clean_steps = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_doubles_only_after_an_unbroken_run() {
        let mut scale = LossScale::new();
        let mut after = |clean_steps: usize, overflows: usize| {
            (0..clean_steps).for_each(|_| scale.record(false));
            (0..overflows).for_each(|_| scale.record(true));
            scale.factor as u32
        };
        assert_eq!([after(1999, 1), after(1999, 0), after(1, 0), after(2000, 2)], [64, 64, 128, 64]);
    }
}
