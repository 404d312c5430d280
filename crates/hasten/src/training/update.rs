//! Applying an update rule: with PyTorch's fused kernels where they work, and else by its plain definition.

use hasten_plan::derive_seed;
use hasten_torch::operator;

use super::slot::Slot;
use crate::parallel::layout::Layout;
use crate::precision::rounding::Noise;
use crate::{AdamW, DType, Device, Optimizer, Parameter, Result, Sgd, Tensor};

/// What needs temporary tensors goes in pieces of this many elements, so that an update needs almost no memory.
const PIECE: usize = 4 << 20;

/// An update rule with its state.
pub(crate) struct Updater {
    pub(crate) optimizer: Optimizer,
    pub(crate) slots: Vec<Slot>,
    is_fused: bool,
    device: Device,
    rounding_seed: u64,
}

/// What all the updates of one step share.
pub(crate) struct Stride {
    lr: f64,
    /// The kernels divide each gradient by this as they go, which saves a pass.
    divisor: Tensor,
    noise: Option<Noise>,
}

/// A weight, its gradient and its state, or the same piece of each.
struct Operands {
    value: Tensor,
    gradient: Tensor,
    state: Vec<Tensor>,
}

impl Updater {
    pub(crate) fn new(
        optimizer: Optimizer,
        parameters: impl Iterator<Item = Parameter>,
        layout: &Layout,
        is_fused: bool,
        rounding_seed: u64,
    ) -> Result<Self> {
        let slots = parameters.map(|each| Slot::new(each, layout, optimizer.state_copies())).collect::<Result<_>>()?;
        let device = layout.optimizer_device();
        Ok(Self { optimizer, slots, is_fused: is_fused || device == Device::CPU, device, rounding_seed })
    }

    pub(crate) fn stride(&self, step: usize, lr: f64, divisor: f64) -> Result<Stride> {
        let narrow = self.slots.iter().map(|slot| &slot.value).filter(|value| value.dtype() == DType::BF16);
        let draw =
            |length: usize| Noise::draw(length.min(PIECE), self.device, derive_seed(self.rounding_seed, step as u64));
        let noise = narrow.map(Tensor::numel).max().map(draw).transpose()?;
        Ok(Stride { lr, divisor: Tensor::full(&[], divisor, DType::F32, self.device)?, noise })
    }

    /// Updates slots, given by position, with their gradients, which it spoils.
    pub(crate) fn apply(&self, gradients: &[(usize, Tensor)], stride: &Stride) -> Result<()> {
        let mut whole = Vec::new();
        for (index, gradient) in gradients {
            let slot = &self.slots[*index];
            slot.updates.set(slot.updates.get() + 1);
            if slot.range.is_empty() {
                continue;
            }
            let operands =
                Operands { value: slot.value.clone(), gradient: gradient.clone(), state: slot.state.clone() };
            if self.is_fused && operands.value.dtype() == DType::F32 {
                whole.push((slot.updates.get(), operands));
            } else {
                self.apply_in_pieces(&operands, slot.updates.get(), stride)?;
            }
        }
        whole.sort_by_key(|(updates, _)| *updates);
        for alike in whole.chunk_by(|first, second| first.0 == second.0) {
            fused(self.optimizer, &alike.iter().map(|(_, operands)| operands).collect::<Vec<_>>(), alike[0].0, stride)?;
        }
        Ok(())
    }

    fn apply_in_pieces(&self, operands: &Operands, updates: usize, stride: &Stride) -> Result<()> {
        let length = operands.value.numel();
        let flat = operands.map(|tensor| tensor.reshape(&[length]))?;
        for start in (0..length).step_by(PIECE) {
            let stored = flat.map(|tensor| tensor.narrow(0, start, PIECE.min(length - start)))?;
            let wide = stored.map(|tensor| tensor.to_dtype(DType::F32))?;
            if self.is_fused {
                fused(self.optimizer, &[&wide], updates, stride)?;
            } else {
                plain(self.optimizer, &wide, updates, stride)?;
            }
            if let Some(noise) = stride.noise.as_ref().filter(|_| stored.value.dtype() == DType::BF16) {
                // The state too: a mean that keeps 0.999 of itself would otherwise never fall.
                let mut pairs = stored.state.iter().zip(&wide.state).chain([(&stored.value, &wide.value)]);
                pairs.try_for_each(|(stored, wide)| noise.round_into(stored, wide))?;
            }
        }
        Ok(())
    }
}

impl Operands {
    fn map(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let state = self.state.iter().map(&change).collect::<Result<_>>()?;
        Ok(Self { value: change(&self.value)?, gradient: change(&self.gradient)?, state })
    }
}

/// `updates` counts this one too.
fn plain(optimizer: Optimizer, operands: &Operands, updates: usize, stride: &Stride) -> Result<()> {
    let (Operands { value, state, .. }, lr) = (operands, stride.lr);
    let gradient = operands.gradient.div(&stride.divisor)?;
    match optimizer {
        Optimizer::AdamW(AdamW { betas: (beta1, beta2), epsilon, weight_decay, .. }) => {
            let (mean, square) = (&state[0], &state[1]);
            let warmth = |beta: f64| 1.0 - beta.powf(updates as f64);
            value.scale_(1.0 - lr * weight_decay)?;
            operator!("aten::lerp_.Scalar", mean, gradient, 1.0 - beta1)?;
            square.scale_(beta2)?;
            operator!("aten::addcmul_", square, gradient, gradient, 1.0 - beta2)?;
            let spread = square.sqrt()?.scale(warmth(beta2).sqrt().recip())?.add_scalar(epsilon)?;
            operator!("aten::addcdiv_", value, mean, spread, -lr / warmth(beta1))?;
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

fn fused(optimizer: Optimizer, operands: &[&Operands], updates: usize, stride: &Stride) -> Result<()> {
    let Stride { lr, divisor, .. } = stride;
    let values: Vec<_> = operands.iter().map(|each| each.value.clone()).collect();
    let gradients: Vec<_> = operands.iter().map(|each| each.gradient.clone()).collect();
    let state = |index: usize| operands.iter().filter_map(|each| each.state.get(index).cloned()).collect::<Vec<_>>();
    match optimizer {
        Optimizer::AdamW(AdamW { betas: (beta1, beta2), epsilon, weight_decay, .. }) => {
            let steps = vec![Tensor::full(&[], updates as f64, DType::F32, divisor.device())?; values.len()];
            let (maxima, amsgrad, maximize) = (Vec::<Tensor>::new(), false, false);
            operator!(
                "aten::_fused_adamw_",
                values,
                gradients,
                state(0),
                state(1),
                maxima,
                steps,
                lr,
                beta1,
                beta2,
                weight_decay,
                epsilon,
                amsgrad,
                maximize,
                divisor
            )?;
        }
        Optimizer::Sgd(Sgd { momentum, weight_decay, .. }) => {
            // Without dampening, momentum that starts at zero needs no special first step.
            let (dampening, nesterov, maximize, is_first_step) = (0.0, false, false, false);
            operator!(
                "aten::_fused_sgd_",
                values,
                gradients,
                state(0),
                weight_decay,
                momentum,
                lr,
                dampening,
                nesterov,
                maximize,
                is_first_step,
                divisor
            )?;
        }
    }
    Ok(())
}

/// Whether the device has the fused kernels, and they give what the plain definitions do.
pub(crate) fn has_fused_kernels(device: Device) -> bool {
    let agree = |optimizer: Optimizer| -> Result<bool> {
        let stride = Stride { lr: 0.1, divisor: Tensor::full(&[], 4.0, DType::F32, device)?, noise: None };
        let full = |value| Tensor::full(&[8], value, DType::F32, device);
        let state = (0..optimizer.state_copies()).map(|_| full(0.5)).collect::<Result<_>>()?;
        let first = Operands { value: full(1.0)?, gradient: full(8.0)?, state };
        let second = first.map(Tensor::copy)?;
        fused(optimizer, &[&first], 3, &stride)?;
        plain(optimizer, &second, 3, &stride)?;
        Ok(first.value.sub(&second.value)?.abs()?.max()?.item()? < 1e-6)
    };
    let rules = [AdamW::new(0.1).weight_decay(0.1).into(), Sgd::new(0.1).momentum(0.9).weight_decay(0.1).into()];
    rules.into_iter().all(|rule| agree(rule).unwrap_or(false))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_plain_definitions_agree_with_pytorchs_kernels() {
        assert!(super::has_fused_kernels(crate::Device::CPU));
    }
}
