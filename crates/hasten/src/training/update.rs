//! Applying an update rule to a run's weights, in pieces where it needs temporary tensors.

use std::collections::BTreeMap;

use hasten_plan::derive_seed;

use super::slot::Slot;
use crate::kernels::{self, Case, Form, Verdict};
use crate::ops::update::{Lists, Operands, UpdateArgs, update};
use crate::parallel::layout::Layout;
use crate::precision::rounding::Noise;
use crate::{DType, Device, Optimizer, Parameter, Result, Tensor};

/// What needs temporary tensors goes in pieces of this many elements, so that an update needs almost no memory.
const PIECE: usize = 4 << 20;
/// On an accelerator, pieces share their launches in groups of up to this many elements.
const GROUP: usize = 4 * PIECE;

/// An update rule with its state.
pub(crate) struct Updater {
    pub(crate) optimizer: Optimizer,
    pub(crate) slots: Vec<Slot>,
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

impl Updater {
    pub(crate) fn new(
        optimizer: Optimizer,
        parameters: impl Iterator<Item = Parameter>,
        layout: &Layout,
        rounding_seed: u64,
    ) -> Result<Self> {
        let slots = parameters.map(|each| Slot::new(each, layout, optimizer.state_copies())).collect::<Result<_>>()?;
        let device = layout.optimizer_device();
        Ok(Self { optimizer, slots, device, rounding_seed })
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
        let is_fused = has_fused_kernels(self.device)?;
        // By the number of updates that they have had, which nearly always is one number, and whether they decay.
        let mut wholes = BTreeMap::<(usize, bool), Vec<Operands>>::new();
        let mut pieces = BTreeMap::<(usize, bool), Vec<Operands>>::new();
        for (index, gradient) in gradients {
            let slot = &self.slots[*index];
            slot.updates.set(slot.updates.get() + 1);
            if slot.range.is_empty() {
                continue;
            }
            let operands =
                Operands { value: slot.value.clone(), gradient: gradient.clone(), state: slot.state.clone() };
            let kind = (slot.updates.get(), slot.decays.get());
            if is_fused && operands.value.dtype() == DType::F32 {
                wholes.entry(kind).or_default().push(operands);
            } else {
                pieces.entry(kind).or_default().extend(in_pieces(&operands)?);
            }
        }
        let args = |(step, decays): (usize, bool)| {
            let optimizer = if decays { self.optimizer } else { self.optimizer.without_weight_decay() };
            UpdateArgs { optimizer, lr: stride.lr, step, divisor: &stride.divisor }
        };
        for (kind, operands) in wholes {
            update(&operands, &args(kind))?;
        }
        for (kind, pieces) in pieces {
            for group in self.groups(&pieces) {
                match &stride.noise {
                    Some(noise) if group[0].value.dtype() == DType::BF16 => update_rounded(group, &args(kind), noise)?,
                    _ => update(group, &args(kind))?,
                }
            }
        }
        Ok(())
    }

    /// Runs of pieces of one type. The host gains nothing from fewer calls, and works on each where it lies.
    fn groups<'a>(&self, pieces: &'a [Operands]) -> Vec<&'a [Operands]> {
        let capacity = if self.device != Device::CPU && kernels::are_on() { GROUP } else { 0 };
        let mut groups = Vec::new();
        let (mut start, mut elements) = (0, 0);
        for (index, piece) in pieces.iter().enumerate() {
            let is_alike = piece.value.dtype() == pieces[start].value.dtype();
            if index > start && (elements + piece.value.numel() > capacity || !is_alike) {
                groups.push(&pieces[start..index]);
                (start, elements) = (index, 0);
            }
            elements += piece.value.numel();
        }
        groups.push(&pieces[start..]);
        groups
    }
}

fn in_pieces(operands: &Operands) -> Result<Vec<Operands>> {
    let length = operands.value.numel();
    let flat = operands.map(|tensor| tensor.reshape(&[length]))?;
    let piece = |start: usize| flat.map(|tensor| tensor.narrow(0, start, PIECE.min(length - start)));
    (0..length).step_by(PIECE).map(piece).collect()
}

/// Updates bf16 pieces as one 32-bit tensor, and rounds the result at random.
fn update_rounded(pieces: &[Operands], args: &UpdateArgs, noise: &Noise) -> Result<()> {
    let stored = Lists::of(pieces);
    let widen = |parts: &[Tensor]| match parts {
        [only] => only.to_dtype(DType::F32),
        _ => Tensor::cat(parts, 0)?.to_dtype(DType::F32),
    };
    let state = stored.state.iter().map(|parts| widen(parts)).collect::<Result<_>>()?;
    let wide = Operands { value: widen(&stored.values)?, gradient: widen(&stored.gradients)?, state };
    update(std::slice::from_ref(&wide), args)?;

    let noise = noise.for_parts(&stored.values)?;
    noise.round_into(&stored.values, &wide.value)?;
    // The state too: a mean that keeps 0.999 of itself would otherwise never fall.
    stored.state.iter().zip(&wide.state).try_for_each(|(parts, wide)| noise.round_into(parts, wide))
}

/// Whether the device has PyTorch's fused optimizers, and they have passed their trial.
pub(crate) fn has_fused_kernels(device: Device) -> Result<bool> {
    let case = Case { form: Form::FusedUpdate, dtype: DType::F32, attention: None };
    Ok(matches!(kernels::verdict(case, device)?, Verdict::Passed(_)))
}
