//! AdamW whose two moments take a byte each. `codes.rs` says how they are stored.

use hasten_torch::operator;

use super::codes::{MAX_GRADIENT, MIN_GRADIENT};
use super::rule::{UpdateArgs, UpdateRule};
use crate::{AdamW, DType, Result, Tensor};

/// [`AdamW`] with two bytes of state for each trained number, where that has eight.
///
/// Each update is computed in 32 bits. The moments are then rounded up or down at random, each element by itself.
///
/// ```
/// use hasten::{AdamW, AdamW8bit, DType, Optimizer};
///
/// let optimizer: Optimizer = AdamW8bit::new(1e-4).betas(0.9, 0.95).weight_decay(0.01).into();
/// assert_eq!(optimizer.state_bytes(DType::F32), 2);
/// assert_eq!(Optimizer::from(AdamW::new(1e-4)).state_bytes(DType::F32), 8);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct AdamW8bit(AdamW);

impl AdamW8bit {
    /// With PyTorch's betas (0.9, 0.999) and epsilon (1e-8), and no weight decay.
    pub fn new(lr: f64) -> Self {
        Self(AdamW::new(lr))
    }

    /// As [`AdamW::betas`].
    #[must_use]
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self(self.0.betas(beta1, beta2))
    }

    /// As [`AdamW::epsilon`]. One below 2⁻⁴⁴ counts as that, which is the smallest gradient that the state can hold.
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self(self.0.epsilon(epsilon))
    }

    /// As [`AdamW::weight_decay`].
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self(self.0.weight_decay(weight_decay))
    }

    pub(crate) fn factors(&self, args: &UpdateArgs) -> Factors {
        let adamw = self.0.factors(args);
        Factors {
            decay: adamw.decay,
            grad_share: newest_share(adamw.beta1, args.step),
            square_share: newest_share(adamw.beta2, args.step),
            epsilon: adamw.epsilon.max(MIN_GRADIENT),
            lr: args.lr,
        }
    }
}

/// With the same settings.
impl From<AdamW> for AdamW8bit {
    fn from(settings: AdamW) -> Self {
        Self(settings)
    }
}

/// The numbers of one update.
pub(crate) struct Factors {
    /// What weight decay multiplies a parameter by.
    pub(crate) decay: f64,
    /// The gradient's share of the new `exp_avg`.
    pub(crate) grad_share: f64,
    /// Its square's share of the new `exp_avg_sq`.
    pub(crate) square_share: f64,
    pub(crate) epsilon: f64,
    pub(crate) lr: f64,
}

/// The newest term's share of a running mean that is kept with its bias correction applied. It is 1 at the first step.
fn newest_share(beta: f64, step: usize) -> f64 {
    (1.0 - beta) / (1.0 - beta.powf(step as f64))
}

impl UpdateRule for AdamW8bit {
    fn name(&self) -> &'static str {
        "adamw-8bit"
    }

    fn state_names(&self) -> &'static [&'static str] {
        &["mean_code", "square_code"]
    }

    fn state_dtypes(&self, _: DType) -> Vec<DType> {
        vec![DType::I8, DType::U8]
    }

    fn describe(&self) -> String {
        self.0.describe()
    }

    fn check(&self) -> Result<()> {
        self.0.check()
    }

    fn base_lr(&self) -> f64 {
        self.0.base_lr()
    }

    /// `state` is the decoded moments. They are bias-corrected, so that the codes' range is the same at every step.
    fn single_tensor_step(&self, param: &Tensor, grad: &Tensor, state: &[Tensor], args: &UpdateArgs) -> Result<()> {
        let exp_avg = &state[0];
        let exp_avg_sq = &state[1];
        let Factors { decay, grad_share, square_share, epsilon, lr } = self.factors(args);
        // Beyond the codes' range, `exp_avg_sq` would stop growing and `exp_avg` would not.
        operator!("aten::clamp_", grad, -MAX_GRADIENT, MAX_GRADIENT)?;

        // No `lerp` or `addcmul`: a device may fuse their arithmetic, and one last bit can decide a code.
        exp_avg.scale_(1.0 - grad_share)?;
        exp_avg.add_(&grad.scale(grad_share)?)?;
        exp_avg_sq.scale_(1.0 - square_share)?;
        exp_avg_sq.add_(&grad.square()?.scale(square_share)?)?;

        let denom = exp_avg_sq.sqrt()?.add_scalar(epsilon)?;
        param.scale_(decay)?;
        param.add_(&exp_avg.div(&denom)?.scale(-lr)?)
    }
}
