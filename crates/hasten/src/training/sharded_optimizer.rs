//! `optimizer.step()` on this rank's parts of the weights, in chunks where it needs temporary tensors.

use std::collections::BTreeMap;

use hasten_plan::derive_seed;

use super::param_state::ParamState;
use crate::ops::stochastic_rounding::{Noise, update_bf16};
use crate::ops::update::{chunk_groups, update};
use crate::ops::update_8bit::{CodedParam, NoiseTable, Positions, update_8bit};
use crate::optim::rule::{ParamTensors, UpdateArgs, UpdateRule};
use crate::parallel_config::ParallelConfig;
use crate::{AdamW8bit, DType, Device, Group, Optimizer, Parameter, Result, Tensor, kernels};

/// An optimizer with its state.
pub(super) struct ShardedOptimizer {
    optimizer: Optimizer,
    /// One for each trained parameter.
    pub(super) params: Vec<ParamState>,
    device: Device,
    tp: Group,
    rounding_seed: u64,
}

/// What all the updates of one step share.
pub(super) struct StepArgs {
    lr: f64,
    grad_scale: Tensor,
    rounding: Rounding,
}

/// What a step rounds stochastically, with its noise.
enum Rounding {
    Nothing,
    /// Weights that are kept in bf16, and their state.
    Bf16(Noise),
    /// The codes of 8-bit AdamW, and any weights in bf16.
    Codes(AdamW8bit, NoiseTable),
}

/// Parameters that one call can update together. Nearly always, all have had the same number of updates.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ParamGroup {
    step: usize,
    decays: bool,
    /// The bits of a float, since those can be ordered.
    lr_ratio: u64,
    is_bf16: bool,
}

impl ParamGroup {
    fn update_args(self, args: &StepArgs) -> UpdateArgs<'_> {
        let lr = args.lr * f64::from_bits(self.lr_ratio);
        UpdateArgs { lr, step: self.step, decays: self.decays, grad_scale: &args.grad_scale }
    }
}

impl ShardedOptimizer {
    pub(super) fn new(
        optimizer: Optimizer,
        trainable: &[Parameter],
        parallel: &ParallelConfig,
        rounding_seed: u64,
    ) -> Result<Self> {
        let mut params = Vec::new();
        for parameter in trainable {
            params.push(ParamState::new(parameter.clone(), parallel, Some(&optimizer))?);
        }
        Ok(Self { optimizer, params, device: parallel.optimizer_device(), tp: parallel.mesh.tp.clone(), rounding_seed })
    }

    pub(super) fn rule(&self) -> &dyn UpdateRule {
        self.optimizer.rule()
    }

    /// Whether the state is 8-bit codes, and not floats.
    pub(super) fn has_coded_state(&self) -> bool {
        matches!(self.optimizer, Optimizer::AdamW8bit(_))
    }

    /// Updates the parameters at these indices with their gradients, each divided by `grad_scale`. It may change those.
    pub(super) fn step(&self, grads: &[(usize, Tensor)], steps_done: usize, lr: f64, grad_scale: f64) -> Result<()> {
        if grads.is_empty() {
            return Ok(());
        }
        self.apply(grads, &self.step_args(steps_done, lr, grad_scale)?)
    }

    pub(super) fn step_args(&self, steps_done: usize, lr: f64, grad_scale: f64) -> Result<StepArgs> {
        let bf16_values = self.params.iter().map(|param| &param.value).filter(|value| value.dtype() == DType::BF16);
        let seed = derive_seed(self.rounding_seed, steps_done as u64);
        let rounding = if let Optimizer::AdamW8bit(rule) = self.optimizer {
            Rounding::Codes(rule, NoiseTable::draw(seed, self.device)?)
        } else if let Some(largest) = bf16_values.map(Tensor::numel).max() {
            Rounding::Bf16(Noise::draw(largest, self.device, seed)?)
        } else {
            Rounding::Nothing
        };
        Ok(StepArgs { lr, grad_scale: Tensor::full(&[], grad_scale, DType::F32, self.device)?, rounding })
    }

    /// As [`Self::step`], which the optimizer in backward makes in many calls.
    pub(super) fn apply(&self, grads: &[(usize, Tensor)], args: &StepArgs) -> Result<()> {
        // A fused kernel needs no temporaries, so it takes fp32 parameters whole.
        let is_fused = self.rule().as_fused().is_some() && kernels::has_fused_optimizers(self.device)?;
        let mut groups = BTreeMap::<ParamGroup, Vec<(ParamTensors, Positions)>>::new();
        for (index, grad) in grads {
            let param = &self.params[*index];
            param.step.set(param.step.get() + 1);
            if param.range.is_empty() {
                continue;
            }
            let group = ParamGroup {
                step: param.step.get(),
                decays: param.decays.get(),
                lr_ratio: param.lr_ratio.get().to_bits(),
                is_bf16: param.value.dtype() == DType::BF16,
            };
            let tensors = ParamTensors { param: param.value.clone(), grad: grad.clone(), state: param.state.clone() };
            groups.entry(group).or_default().push((tensors, param.positions(&self.tp)));
        }

        for (group, members) in groups {
            let update_args = group.update_args(args);
            if let Rounding::Codes(rule, noise) = &args.rounding {
                let params: Vec<_> =
                    members.into_iter().map(|(tensors, positions)| CodedParam { tensors, positions }).collect();
                update_8bit(rule, &params, &update_args, noise)?;
                continue;
            }
            let tensors: Vec<_> = members.into_iter().map(|(tensors, _)| tensors).collect();
            if group.is_bf16
                && let Rounding::Bf16(noise) = &args.rounding
            {
                update_bf16(&self.optimizer, &tensors, &update_args, noise)?;
            } else if is_fused && tensors.iter().all(|each| each.param.dtype() == DType::F32) {
                update(&self.optimizer, &tensors, &update_args)?;
            } else {
                for chunks in chunk_groups(&tensors)? {
                    update(&self.optimizer, &chunks, &update_args)?;
                }
            }
        }
        Ok(())
    }
}
