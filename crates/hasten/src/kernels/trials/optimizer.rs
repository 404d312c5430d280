//! The trials of the forms that end a step.

use super::Trial;
use crate::kernels::Form;
use crate::ops::partial_norms::{partial_norms, total_norm};
use crate::ops::stochastic_rounding::{Noise, update_bf16};
use crate::ops::update::{copy_each, update};
use crate::optim::rule::{ParamTensors, UpdateArgs};
use crate::{AdamW, DType, Optimizer, Result, Tensor};

impl Trial {
    fn tensors(&self) -> Result<Vec<Tensor>> {
        [&[8][..], &[3, 5], &[self.by_size(40, 70_000)]].into_iter().map(|shape| self.random(shape)).collect()
    }

    pub(super) fn norms(&self) -> Result<f64> {
        let tensors = self.tensors()?;
        self.compare(&[], || Ok(vec![total_norm(&[partial_norms(&tensors)?])?]))
    }

    pub(super) fn update(&self) -> Result<f64> {
        let grad_scale = Tensor::full(&[], 4.0, DType::F32, self.device)?;
        let args = UpdateArgs { lr: 0.1, step: 3, decays: true, grad_scale: &grad_scale };
        let mut max_distance = 0.0_f64;
        for optimizer in Optimizer::trial_cases() {
            let has_form = match self.form {
                Form::FusedUpdate => optimizer.rule().as_fused().is_some(),
                Form::AdamWUpdate => matches!(optimizer, Optimizer::AdamW(_)),
                _ => true,
            };
            if !has_form {
                continue;
            }
            let mut start = Vec::new();
            for param in self.tensors()? {
                let grad = self.random(&param.shape())?;
                let state = (0..optimizer.state_copies()).map(|_| self.random(&param.shape())?.abs());
                start.push(ParamTensors { grad, state: state.collect::<Result<_>>()?, param });
            }
            let distance = self.compare(&[], || {
                let tensors = start.iter().map(|initial| initial.map(Tensor::copy)).collect::<Result<Vec<_>>>()?;
                update(&optimizer, &tensors, &args)?;
                Ok(tensors.into_iter().flat_map(|updated| [vec![updated.param], updated.state].concat()).collect())
            })?;
            max_distance = max_distance.max(distance);
        }
        if self.form == Form::ForeachUpdate {
            let sources = self.tensors()?;
            // To bf16 and back, as an update of bf16 weights copies.
            let distance = self.compare(&[], || self.copy_as(&self.copy_as(&sources, DType::BF16)?, DType::F32))?;
            max_distance = max_distance.max(distance);
        }
        Ok(max_distance)
    }

    /// It compares what an update changes, because that is small beside the weights.
    pub(super) fn rounded_update(&self) -> Result<f64> {
        let optimizer = AdamW::new(0.1).betas(0.8, 0.9).weight_decay(0.5).into();
        let grad_scale = Tensor::full(&[], 4.0, DType::F32, self.device)?;
        let args = UpdateArgs { lr: 0.1, step: 3, decays: true, grad_scale: &grad_scale };
        let params = self.tensors()?;
        let noise = Noise::draw(params.iter().map(Tensor::numel).sum(), self.device, 0)?;
        let mut max_distance = 0.0_f64;
        for grad_dtype in [DType::BF16, DType::F32] {
            let mut start = Vec::new();
            for param in &params {
                let shape = param.shape();
                let state = vec![self.random(&shape)?, self.random(&shape)?.abs()?];
                start.push(ParamTensors { param: param.clone(), grad: self.random_in(&shape, grad_dtype)?, state });
            }
            let distance = self.compare(&[], || {
                let tensors = start.iter().map(|initial| initial.map(Tensor::copy)).collect::<Result<Vec<_>>>()?;
                update_bf16(&optimizer, &tensors, &args, &noise)?;
                let mut changes = [Vec::new(), Vec::new(), Vec::new()];
                for (before, after) in start.iter().zip(&tensors) {
                    changes[0].push(after.param.sub(&before.param)?.flatten(0, -1)?);
                    changes[1].push(after.state[0].sub(&before.state[0])?.flatten(0, -1)?);
                    changes[2].push(after.state[1].sub(&before.state[1])?.flatten(0, -1)?);
                }
                changes.iter().map(|parts| Tensor::cat(parts, 0)).collect()
            })?;
            max_distance = max_distance.max(distance);
        }
        Ok(max_distance)
    }

    fn copy_as(&self, sources: &[Tensor], dtype: DType) -> Result<Vec<Tensor>> {
        let zeros = |source: &Tensor| Tensor::full(&source.shape(), 0.0, dtype, self.device);
        let destinations = sources.iter().map(zeros).collect::<Result<Vec<_>>>()?;
        copy_each(&destinations, sources)?;
        Ok(destinations)
    }
}
