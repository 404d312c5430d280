//! The optimizers. Each has a file with its settings and its step, as in `torch.optim`.

mod adamw;
pub(crate) mod rule;
mod sgd;

pub use self::adamw::AdamW;
use self::rule::UpdateRule;
pub use self::sgd::Sgd;

/// An update rule with its settings.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Optimizer {
    /// See [`AdamW`].
    AdamW(AdamW),
    /// See [`Sgd`].
    Sgd(Sgd),
}

impl Optimizer {
    /// How many tensors of its own size the rule keeps for each trained parameter.
    pub fn state_copies(&self) -> usize {
        self.rule().state_names().len()
    }

    pub(crate) fn rule(&self) -> &dyn UpdateRule {
        match self {
            Self::AdamW(rule) => rule,
            Self::Sgd(rule) => rule,
        }
    }

    /// One optimizer for each path through the rules. A device's fast steps are tried on these before they are used.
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

impl From<Sgd> for Optimizer {
    fn from(rule: Sgd) -> Self {
        Self::Sgd(rule)
    }
}
