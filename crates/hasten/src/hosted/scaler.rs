//! PyTorch's `GradScaler`: fp16's loss scale, around an optimizer that is not the engine's.

use hasten_torch::operator;

use crate::precision::loss_scale::{LossScale, ScaleRule};
use crate::{DType, Group, Result, Tensor, refuse};

/// A factor on the loss. It changes only at the next backward pass, so that several optimizers can share one.
pub struct Scaler {
    scale: LossScale,
    rule: ScaleRule,
    /// Whether any update since the last backward pass overflowed, if there was one.
    overflowed: Option<bool>,
}

impl Scaler {
    /// One that starts at `init_scale`.
    pub fn new(init_scale: f64, rule: ScaleRule) -> Result<Self> {
        let ScaleRule { growth_factor, backoff_factor, growth_interval } = rule;
        let is_valid = init_scale > 0.0 && growth_factor > 1.0 && backoff_factor > 0.0 && backoff_factor < 1.0;
        if !is_valid || growth_interval == 0 {
            refuse!(
                "the loss scale needs init_scale and growth_interval above 0, growth_factor above 1 and backoff_factor \
                 between 0 and 1. They are {init_scale}, {growth_interval}, {growth_factor} and {backoff_factor}."
            );
        }
        Ok(Self { scale: LossScale::starting_at(init_scale), rule, overflowed: None })
    }

    /// What the next backward pass will multiply its loss by.
    pub fn factor(&self) -> f64 {
        self.next_scale().factor
    }

    /// Gives the factor of a backward pass that is about to begin.
    pub fn begin_backward(&mut self) -> f64 {
        self.scale = self.next_scale();
        self.overflowed = None;
        self.scale.factor
    }

    /// Divides gradients by the factor, and says whether all are finite, on the other ranks of `group` too.
    pub fn unscale(&self, gradients: &[Tensor], group: &Group) -> Result<bool> {
        let mut is_finite = true;
        for neighbours in gradients.chunk_by(|first, second| first.device() == second.device()) {
            let full = |value| Tensor::full(&[1], value, DType::F32, neighbours[0].device());
            let found_inf = full(0.0)?;
            let inv_scale = full(self.scale.factor.recip())?;
            operator!("aten::_amp_foreach_non_finite_check_and_unscale_", neighbours, found_inf, inv_scale)?;
            is_finite &= found_inf.item()? == 0.0;
        }
        Ok(!group.all_gather_object("the check for an overflow", &is_finite)?.contains(&false))
    }

    /// Notes an update, or one that was skipped.
    pub fn record(&mut self, overflowed: bool) {
        self.overflowed = Some(overflowed || self.overflowed == Some(true));
    }

    /// Its state, for a checkpoint.
    pub fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string(&self.next_scale()).map_err(std::io::Error::from)?)
    }

    /// From [`Self::to_json`].
    pub fn load_json(&mut self, text: &str) -> Result<()> {
        self.scale = serde_json::from_str(text).or_else(|error| refuse!("the saved loss scale is not one: {error}"))?;
        self.overflowed = None;
        Ok(())
    }

    fn next_scale(&self) -> LossScale {
        let mut scale = self.scale;
        if let Some(overflowed) = self.overflowed {
            scale.record_with(self.rule, overflowed);
        }
        scale
    }
}
