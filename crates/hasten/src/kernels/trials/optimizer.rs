//! The trials of the forms that end a step.

use super::Trial;
use crate::kernels::Form;
use crate::ops::partial_norms::{partial_norms, total_norm};
use crate::ops::update::{Operands, UpdateArgs, copy_each, update};
use crate::{AdamW, DType, Optimizer, Result, Sgd, Tensor};

impl Trial {
    fn tensors(&self) -> Result<Vec<Tensor>> {
        [&[8][..], &[3, 5], &[self.pick(40, 70_000)]].into_iter().map(|shape| self.random(shape)).collect()
    }

    pub(super) fn norms(&self) -> Result<f64> {
        let tensors = self.tensors()?;
        self.compare(&[], || Ok(vec![total_norm(&[partial_norms(&tensors)?])?]))
    }

    pub(super) fn update(&self) -> Result<f64> {
        let rules: [Optimizer; 3] = [
            AdamW::new(0.1).weight_decay(0.5).into(),
            Sgd::new(0.1).momentum(0.9).weight_decay(0.5).into(),
            Sgd::new(0.1).into(),
        ];
        let divisor = Tensor::full(&[], 4.0, DType::F32, self.device)?;
        let mut farthest = 0.0_f64;
        for optimizer in rules {
            let mut start = Vec::new();
            for value in self.tensors()? {
                let state = (0..optimizer.state_copies()).map(|_| self.random(&value.shape())?.abs());
                start.push(Operands {
                    gradient: self.random(&value.shape())?,
                    state: state.collect::<Result<_>>()?,
                    value,
                });
            }
            let distance = self.compare(&[], || {
                let operands = start.iter().map(|each| each.map(Tensor::copy)).collect::<Result<Vec<_>>>()?;
                update(&operands, &UpdateArgs { optimizer, lr: 0.1, step: 3, divisor: &divisor })?;
                Ok(operands.into_iter().flat_map(|each| [vec![each.value], each.state].concat()).collect())
            })?;
            farthest = farthest.max(distance);
        }
        if self.form == Form::ForeachUpdate {
            let sources = self.tensors()?;
            farthest = farthest.max(self.compare(&[], || {
                // To bf16 and back, as an update of bf16 weights copies.
                let copy = |sources: &[Tensor], dtype: DType| {
                    let zeros = |source: &Tensor| Tensor::full(&source.shape(), 0.0, dtype, self.device);
                    let destinations = sources.iter().map(zeros).collect::<Result<Vec<_>>>()?;
                    copy_each(&destinations, sources).map(|()| destinations)
                };
                copy(&copy(&sources, DType::BF16)?, DType::F32)
            })?);
        }
        Ok(farthest)
    }
}
