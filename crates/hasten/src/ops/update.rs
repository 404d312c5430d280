//! One step of an update rule, on 32-bit tensors.

use hasten_torch::operator;

use crate::{AdamW, Optimizer, Result, Sgd, Tensor, kernels};

/// A weight, its gradient and its state, or the same piece of each.
pub(crate) struct Operands {
    pub(crate) value: Tensor,
    pub(crate) gradient: Tensor,
    pub(crate) state: Vec<Tensor>,
}

/// Several weights' operands, as PyTorch's operators on many tensors take them.
pub(crate) struct Lists {
    pub(crate) values: Vec<Tensor>,
    pub(crate) gradients: Vec<Tensor>,
    /// A list for each of the rule's kinds of state.
    pub(crate) state: Vec<Vec<Tensor>>,
}

pub(crate) struct UpdateArgs<'a> {
    pub(crate) optimizer: Optimizer,
    pub(crate) lr: f64,
    /// The updates that these weights have had, this one too.
    pub(crate) step: usize,
    /// Each gradient is divided by this on the way, which saves a pass.
    pub(crate) divisor: &'a Tensor,
}

impl Operands {
    pub(crate) fn map(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let state = self.state.iter().map(&change).collect::<Result<_>>()?;
        Ok(Self { value: change(&self.value)?, gradient: change(&self.gradient)?, state })
    }
}

impl Lists {
    pub(crate) fn of(operands: &[Operands]) -> Self {
        let kinds = operands.first().map_or(0, |first| first.state.len());
        Self {
            values: operands.iter().map(|each| each.value.clone()).collect(),
            gradients: operands.iter().map(|each| each.gradient.clone()).collect(),
            state: (0..kinds).map(|kind| operands.iter().map(|each| each.state[kind].clone()).collect()).collect(),
        }
    }
}

impl UpdateArgs<'_> {
    /// What divides one of Adam's running means, which start at zero.
    pub(crate) fn bias_correction(&self, beta: f64) -> f64 {
        1.0 - beta.powf(self.step as f64)
    }
}

/// Updates each weight and its state. It may spoil the gradients.
pub(crate) fn update(operands: &[Operands], args: &UpdateArgs) -> Result<()> {
    if kernels::of(args.divisor.device()).update(operands, args)? {
        return Ok(());
    }
    operands.iter().try_for_each(|each| plain(each, args))
}

fn plain(Operands { value, gradient, state }: &Operands, args: &UpdateArgs) -> Result<()> {
    let lr = args.lr;
    let gradient = gradient.div(args.divisor)?;
    match args.optimizer {
        Optimizer::AdamW(AdamW { betas: (beta1, beta2), epsilon, weight_decay, .. }) => {
            let (exp_avg, exp_avg_sq) = (&state[0], &state[1]);
            value.scale_(1.0 - lr * weight_decay)?;
            operator!("aten::lerp_.Scalar", exp_avg, gradient, 1.0 - beta1)?;
            exp_avg_sq.scale_(beta2)?;
            operator!("aten::addcmul_", exp_avg_sq, gradient, gradient, 1.0 - beta2)?;
            let denominator =
                exp_avg_sq.sqrt()?.scale(args.bias_correction(beta2).sqrt().recip())?.add_scalar(epsilon)?;
            operator!("aten::addcdiv_", value, exp_avg, denominator, -lr / args.bias_correction(beta1))?;
        }
        Optimizer::Sgd(Sgd { momentum, weight_decay, .. }) => {
            operator!("aten::add_.Tensor", gradient, value, weight_decay)?;
            if let Some(velocity) = state.first() {
                velocity.scale_(momentum)?;
                velocity.add_(&gradient)?;
            }
            operator!("aten::add_.Tensor", value, state.first().unwrap_or(&gradient), -lr)?;
        }
    }
    Ok(())
}

/// Copies each source to its destination, which may have another type.
pub(crate) fn copy_each(destinations: &[Tensor], sources: &[Tensor]) -> Result<()> {
    let Some(first) = destinations.first() else { return Ok(()) };
    if kernels::of(first.device()).copy_each(destinations, sources)? {
        return Ok(());
    }
    destinations.iter().zip(sources).try_for_each(|(destination, source)| destination.copy_(source))
}
