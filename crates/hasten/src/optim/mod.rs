//! The optimizers. Each has a file with its settings and its step, as in `torch.optim`.

mod adamw;
mod adamw_8bit;
pub(crate) mod codes;
pub(crate) mod rule;
mod sgd;

pub use self::adamw::AdamW;
pub use self::adamw_8bit::AdamW8bit;
use self::rule::UpdateRule;
pub use self::sgd::Sgd;
use crate::DType;

/// An update rule with its settings.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Optimizer {
    /// See [`AdamW`].
    AdamW(AdamW),
    /// See [`AdamW8bit`].
    AdamW8bit(AdamW8bit),
    /// See [`Sgd`].
    Sgd(Sgd),
}

impl Optimizer {
    /// How many tensors of its own shape the rule keeps for each trained parameter.
    pub fn state_copies(&self) -> usize {
        self.rule().state_names().len()
    }

    /// The bytes of state for each element of a trained parameter of this type.
    pub fn state_bytes(&self, param_dtype: DType) -> usize {
        self.rule().state_dtypes(param_dtype).into_iter().map(DType::size).sum()
    }

    pub(crate) fn rule(&self) -> &dyn UpdateRule {
        match self {
            Self::AdamW(rule) => rule,
            Self::AdamW8bit(rule) => rule,
            Self::Sgd(rule) => rule,
        }
    }

    /// One optimizer for each path through the rules whose state is floats. A device's fast steps are tried on these.
    pub(crate) fn trial_cases() -> Vec<Self> {
        vec![
            AdamW::new(0.1).weight_decay(0.5).into(),
            Sgd::new(0.1).momentum(0.9).weight_decay(0.5).into(),
            Sgd::new(0.1).into(),
        ]
    }
}

impl From<AdamW> for Optimizer {
    fn from(rule: AdamW) -> Self {
        Self::AdamW(rule)
    }
}

impl From<AdamW8bit> for Optimizer {
    fn from(rule: AdamW8bit) -> Self {
        Self::AdamW8bit(rule)
    }
}

impl From<Sgd> for Optimizer {
    fn from(rule: Sgd) -> Self {
        Self::Sgd(rule)
    }
}
