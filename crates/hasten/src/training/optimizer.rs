//! Update rules and their settings. `update.rs` applies them.

use crate::{Result, refuse};

/// Adam with decoupled weight decay, as `torch.optim.AdamW`.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    lr: f64,
    pub(crate) betas: (f64, f64),
    pub(crate) epsilon: f64,
    pub(crate) weight_decay: f64,
}

impl AdamW {
    /// With PyTorch's betas (0.9, 0.999) and epsilon (1e-8), and no weight decay.
    pub fn new(lr: f64) -> Self {
        Self { lr, betas: (0.9, 0.999), epsilon: 1e-8, weight_decay: 0.0 }
    }

    /// How slowly the means of the gradient and of its square forget.
    #[must_use]
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: (first, second), ..self }
    }

    /// What keeps the denominator from zero.
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Shrinks every trained parameter by this times the learning rate in each step.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

/// Stochastic gradient descent, as `torch.optim.SGD`.
#[derive(Clone, Copy, Debug)]
pub struct Sgd {
    lr: f64,
    pub(crate) momentum: f64,
    pub(crate) weight_decay: f64,
}

impl Sgd {
    /// With no momentum and no weight decay.
    pub fn new(lr: f64) -> Self {
        Self { lr, momentum: 0.0, weight_decay: 0.0 }
    }

    /// The share of the last update that carries into the next.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Adds this times each trained parameter to its gradient.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

/// An update rule with its settings.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Optimizer {
    /// See [`AdamW`].
    AdamW(AdamW),
    /// See [`Sgd`].
    Sgd(Sgd),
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

impl Optimizer {
    /// How many tensors of its own size the rule keeps for each trained parameter.
    pub fn state_copies(&self) -> usize {
        match self {
            Self::AdamW(_) => 2,
            Self::Sgd(rule) => usize::from(rule.momentum != 0.0),
        }
    }

    /// The rule's name, and those of its [copies](Self::state_copies), as checkpoints have them.
    pub(crate) fn names(&self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::AdamW(_) => ("adamw", &["mean", "square"]),
            Self::Sgd(_) if self.state_copies() > 0 => ("sgd with momentum", &["velocity"]),
            Self::Sgd(_) => ("sgd", &[]),
        }
    }

    pub(crate) fn without_weight_decay(self) -> Self {
        match self {
            Self::AdamW(rule) => rule.weight_decay(0.0).into(),
            Self::Sgd(rule) => rule.weight_decay(0.0).into(),
        }
    }

    pub(crate) fn describe(&self) -> String {
        match self {
            Self::AdamW(AdamW { lr, betas, epsilon, weight_decay }) => {
                format!(
                    "lr {lr:e}, betas {} and {}, epsilon {epsilon:e}, weight decay {weight_decay}",
                    betas.0, betas.1
                )
            }
            Self::Sgd(Sgd { lr, momentum, weight_decay }) => {
                format!("lr {lr:e}, momentum {momentum}, weight decay {weight_decay}")
            }
        }
    }

    pub(crate) fn peak_lr(&self) -> f64 {
        match self {
            Self::AdamW(AdamW { lr, .. }) | Self::Sgd(Sgd { lr, .. }) => *lr,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        const ANY: f64 = f64::INFINITY;
        let settings = match *self {
            Self::AdamW(AdamW { lr, betas, epsilon, weight_decay }) => vec![
                ("the learning rate", lr, ANY),
                ("weight decay", weight_decay, ANY),
                ("epsilon", epsilon, ANY),
                ("the first beta", betas.0, 1.0),
                ("the second beta", betas.1, 1.0),
            ],
            Self::Sgd(Sgd { lr, momentum, weight_decay }) => {
                vec![("the learning rate", lr, ANY), ("weight decay", weight_decay, ANY), ("momentum", momentum, 1.0)]
            }
        };
        match settings.into_iter().find(|(_, value, limit)| !(0.0..*limit).contains(value)) {
            Some((name, value, limit)) => refuse!("{name} must be at least 0 and below {limit}, not {value}"),
            None => Ok(()),
        }
    }
}
