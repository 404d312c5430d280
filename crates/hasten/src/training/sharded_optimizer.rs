//! `optimizer.step()` on this rank's parts of the weights, in chunks where it needs temporary tensors.

use std::collections::BTreeMap;

use hasten_plan::derive_seed;

use super::param_state::ParamState;
use super::stochastic_rounding::Noise;
use crate::ops::update::update;
use crate::optim::rule::{ParamTensors, TensorLists, UpdateArgs, UpdateRule};
use crate::parallel_config::ParallelConfig;
use crate::{DType, Device, Optimizer, Parameter, Result, Tensor, kernels};

/// What needs temporary tensors goes in chunks of this many elements, so that an update needs almost no memory.
const CHUNK_ELEMENTS: usize = 4 << 20;
/// On an accelerator, chunks share their launches in groups of up to this many elements.
const LAUNCH_ELEMENTS: usize = 4 * CHUNK_ELEMENTS;

/// An optimizer with its state.
pub(super) struct ShardedOptimizer {
    optimizer: Optimizer,
    /// One for each trained parameter.
    pub(super) params: Vec<ParamState>,
    device: Device,
    rounding_seed: u64,
}

/// What all the updates of one step share.
pub(super) struct StepArgs {
    lr: f64,
    grad_scale: Tensor,
    /// For stochastic rounding, if any weight is kept in bf16.
    noise: Option<Noise>,
}

/// Parameters that one call can update together. Nearly always, all have had the same number of updates.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ParamGroup {
    step: usize,
    decays: bool,
}

impl ParamGroup {
    fn update_args(self, args: &StepArgs) -> UpdateArgs<'_> {
        UpdateArgs { lr: args.lr, step: self.step, decays: self.decays, grad_scale: &args.grad_scale }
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
            params.push(ParamState::new(parameter.clone(), parallel, optimizer.state_copies())?);
        }
        Ok(Self { optimizer, params, device: parallel.optimizer_device(), rounding_seed })
    }

    pub(super) fn rule(&self) -> &dyn UpdateRule {
        self.optimizer.rule()
    }

    /// Updates the parameters at these indices with their gradients, each divided by `grad_scale`. It overwrites those.
    pub(super) fn step(&self, grads: &[(usize, Tensor)], steps_done: usize, lr: f64, grad_scale: f64) -> Result<()> {
        if grads.is_empty() {
            return Ok(());
        }
        self.apply(grads, &self.step_args(steps_done, lr, grad_scale)?)
    }

    pub(super) fn step_args(&self, steps_done: usize, lr: f64, grad_scale: f64) -> Result<StepArgs> {
        let bf16_values = self.params.iter().map(|param| &param.value).filter(|value| value.dtype() == DType::BF16);
        let mut noise = None;
        if let Some(largest) = bf16_values.map(Tensor::numel).max() {
            let seed = derive_seed(self.rounding_seed, steps_done as u64);
            noise = Some(Noise::draw(largest.min(CHUNK_ELEMENTS), self.device, seed)?);
        }
        Ok(StepArgs { lr, grad_scale: Tensor::full(&[], grad_scale, DType::F32, self.device)?, noise })
    }

    /// As [`Self::step`], which the optimizer in backward makes in many calls.
    pub(super) fn apply(&self, grads: &[(usize, Tensor)], args: &StepArgs) -> Result<()> {
        // A fused kernel needs no temporaries, so it takes fp32 parameters whole.
        let is_fused = self.rule().as_fused().is_some() && kernels::has_fused_optimizers(self.device)?;
        let mut whole = BTreeMap::<ParamGroup, Vec<ParamTensors>>::new();
        let mut chunked = BTreeMap::<ParamGroup, Vec<ParamTensors>>::new();
        for (index, grad) in grads {
            let param = &self.params[*index];
            param.step.set(param.step.get() + 1);
            if param.range.is_empty() {
                continue;
            }
            let group = ParamGroup { step: param.step.get(), decays: param.decays.get() };
            let tensors = ParamTensors { param: param.value.clone(), grad: grad.clone(), state: param.state.clone() };
            if is_fused && param.value.dtype() == DType::F32 {
                whole.entry(group).or_default().push(tensors);
            } else {
                chunked.entry(group).or_default().extend(into_chunks(&tensors)?);
            }
        }

        for (group, tensors) in whole {
            update(&self.optimizer, &tensors, &group.update_args(args))?;
        }
        for (group, chunks) in chunked {
            for launch in self.launches(&chunks) {
                match &args.noise {
                    Some(noise) if launch[0].param.dtype() == DType::BF16 => {
                        self.update_bf16(launch, &group.update_args(args), noise)?;
                    }
                    _ => update(&self.optimizer, launch, &group.update_args(args))?,
                }
            }
        }
        Ok(())
    }

    /// Runs of chunks of one type. The host gains nothing from fewer calls, and works on each chunk where it lies.
    fn launches<'a>(&self, chunks: &'a [ParamTensors]) -> Vec<&'a [ParamTensors]> {
        let capacity = if self.device != Device::CPU && kernels::are_on() { LAUNCH_ELEMENTS } else { 0 };
        let mut launches = Vec::new();
        let mut start = 0;
        let mut elements = 0;
        for (index, chunk) in chunks.iter().enumerate() {
            let fits = chunk.param.dtype() == chunks[start].param.dtype() && elements + chunk.param.numel() <= capacity;
            if index > start && !fits {
                launches.push(&chunks[start..index]);
                start = index;
                elements = 0;
            }
            elements += chunk.param.numel();
        }
        launches.push(&chunks[start..]);
        launches
    }

    /// Updates bf16 chunks as one 32-bit tensor, and rounds the result back stochastically.
    fn update_bf16(&self, chunks: &[ParamTensors], args: &UpdateArgs, noise: &Noise) -> Result<()> {
        let stored = TensorLists::of(chunks);
        let state = stored.state.iter().map(|parts| cat_as_fp32(parts)).collect::<Result<_>>()?;
        let fp32 = ParamTensors { param: cat_as_fp32(&stored.params)?, grad: cat_as_fp32(&stored.grads)?, state };
        update(&self.optimizer, std::slice::from_ref(&fp32), args)?;

        let noise = noise.for_parts(&stored.params)?;
        noise.round_into(&stored.params, &fp32.param)?;
        // The state too: an `exp_avg_sq` that keeps 0.999 of itself would otherwise never fall.
        for (parts, updated) in stored.state.iter().zip(&fp32.state) {
            noise.round_into(parts, updated)?;
        }
        Ok(())
    }
}

fn into_chunks(tensors: &ParamTensors) -> Result<Vec<ParamTensors>> {
    let numel = tensors.param.numel();
    let flat = tensors.map(|tensor| tensor.reshape(&[numel]))?;
    let mut chunks = Vec::new();
    for start in (0..numel).step_by(CHUNK_ELEMENTS) {
        chunks.push(flat.map(|tensor| tensor.narrow(0, start, CHUNK_ELEMENTS.min(numel - start)))?);
    }
    Ok(chunks)
}

fn cat_as_fp32(parts: &[Tensor]) -> Result<Tensor> {
    match parts {
        [only] => only.to_dtype(DType::F32),
        _ => Tensor::cat(parts, 0)?.to_dtype(DType::F32),
    }
}
