//! A backward pass that the program runs. After it, each optimizer parameter's gradient is the mean over the ranks.

use hasten_torch::operator;

use super::HostedModel;
use super::reduction::HostedReduction;
use crate::{Parameter, Result, Sharding, Tensor, refuse};

/// What the gradients since the last update are the gradients of.
#[derive(Clone, Copy)]
pub(super) enum LossWeights {
    /// Losses without weights.
    Unweighted,
    /// The sum of weighted losses, whose weights on this rank come to this.
    Sum(f64),
    /// The weighted mean: the sum has been divided by this.
    Mean(f64),
}

impl LossWeights {
    fn total(self) -> Option<f64> {
        match self {
            Self::Unweighted => None,
            Self::Sum(total) | Self::Mean(total) => Some(total),
        }
    }
}

impl HostedModel {
    /// Call it before a pass adds to any gradient. The loss has been multiplied by `weight`, if it has one.
    ///
    /// Gradients travel if `synchronizes`, and always if they are sharded.
    pub fn begin_backward(&mut self, synchronizes: bool, weight: Option<f64>) -> Result<()> {
        self.follow_freezing()?;
        match weight {
            Some(weight) => self.add_weight(weight)?,
            None => self.loss_weights = LossWeights::Unweighted,
        }
        match &mut self.reduction {
            Some(reduction) => reduction.begin(synchronizes),
            None => Ok(()),
        }
    }

    /// Says that a parameter has its gradient.
    pub fn finish_parameter(&self, parameter: usize) -> Result<()> {
        match &self.reduction {
            Some(reduction) => reduction.finish_parameter(parameter),
            None => Ok(()),
        }
    }

    /// Says that a backward pass will visit a block that has just run.
    pub fn expect_block(&self, block: usize) -> Result<()> {
        let unit = self.block(block)?;
        if let Some(reduction) = &self.reduction {
            reduction.reducer.expect_backward(unit);
        }
        Ok(())
    }

    /// Says that backward is through with one run of a block.
    pub fn finish_block(&self, block: usize) -> Result<()> {
        let unit = self.block(block)?;
        self.fsdp.reshard(unit)?;
        if let Some(reduction) = &self.reduction {
            reduction.reducer.finish_backward(unit)?;
        }
        Ok(())
    }

    /// Ends a pass. If it is the last before an update, gradients of weighted losses become those of their mean.
    pub fn end_backward(&mut self, is_last: bool) -> Result<()> {
        let weight = self.receive_gradients();
        self.abandon_backward()?;
        if let Some(weight) = weight?
            && is_last
            && weight > 0.0
        {
            self.scale_gradients(weight.recip())?;
            self.loss_weights = LossWeights::Mean(weight);
        }
        Ok(())
    }

    /// Ends a pass that failed. Gradients that had left are lost.
    pub fn abandon_backward(&mut self) -> Result<()> {
        if let Some(reduction) = &mut self.reduction {
            reduction.reset();
        }
        self.fsdp.reshard_all()
    }

    /// Frees the gradients of the parameters, and of the tensors that the optimizer updates.
    pub fn clear_gradients(&self) -> Result<()> {
        for tensor in self.tensors_with_grads() {
            tensor.clear_grad()?;
        }
        Ok(())
    }

    /// Adds the ranks' mean gradients to the optimizer's parameters, if this pass reduced any. Gives the losses' weight.
    fn receive_gradients(&mut self) -> Result<Option<f64>> {
        let own_weight = self.loss_weights.total();
        let dp = &self.parallel.mesh.dp;
        let Some(reduction) = &mut self.reduction else { return Ok(own_weight) };
        let Some(reduced) = reduction.finish(dp, own_weight)? else { return Ok(own_weight) };

        let (positions, grads): (Vec<_>, Vec<_>) = reduced.sums.into_iter().unzip();
        scale_all(&grads, (dp.size() as f64).recip())?;
        for (position, grad) in positions.into_iter().zip(grads) {
            let param = &self.optimizer_params[position];
            let grad = grad.reshape(&param.shape())?;
            match param.grad()? {
                Some(earlier) => earlier.add_(&grad)?,
                None => param.set_grad(&grad)?,
            }
        }
        Ok(reduced.mean_weight)
    }

    fn add_weight(&mut self, weight: f64) -> Result<()> {
        if !weight.is_finite() || weight < 0.0 {
            refuse!("backward's weight is {weight}, and must be a count of 0 or more");
        }
        let earlier = match self.loss_weights {
            LossWeights::Unweighted => 0.0,
            // The program has cleared the gradients itself.
            _ if !self.has_gradients()? => 0.0,
            LossWeights::Sum(total) => total,
            LossWeights::Mean(total) => {
                self.scale_gradients(total)?;
                total
            }
        };
        self.loss_weights = LossWeights::Sum(earlier + weight);
        Ok(())
    }

    fn tensors_with_grads(&self) -> impl Iterator<Item = Tensor> {
        self.optimizer_params.iter().cloned().chain(self.parameters.iter().map(Parameter::tensor))
    }

    fn has_gradients(&self) -> Result<bool> {
        for tensor in self.tensors_with_grads() {
            if tensor.grad()?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn scale_gradients(&self, factor: f64) -> Result<()> {
        let mut grads = Vec::new();
        for param in &self.optimizer_params {
            grads.extend(param.grad()?);
        }
        scale_all(&grads, factor)
    }

    /// A program may freeze and thaw parameters as it goes, unless they are sharded.
    fn follow_freezing(&mut self) -> Result<()> {
        let mut is_trainable = Vec::new();
        for (parameter, optimizer_param) in self.parameters.iter().zip(&self.optimizer_params) {
            // The program sees a block's shard, and not the tensor that the forward pass reads.
            let is_sharded = parameter.shard().is_some();
            is_trainable.push(if is_sharded { optimizer_param.requires_grad() } else { parameter.is_trainable() });
        }
        let Some(changed) = is_trainable.iter().zip(&self.was_trainable).position(|(now, before)| now != before) else {
            return Ok(());
        };
        if self.parallel.sharding != Sharding::None {
            refuse!(
                "requires_grad of {} has changed since the model was sharded. Set it before prepare.",
                self.parameters[changed].name()
            );
        }
        self.reduction = HostedReduction::new(&self.parallel, &self.parameters, &self.units)?;
        self.was_trainable = is_trainable;
        Ok(())
    }
}

fn scale_all(tensors: &[Tensor], factor: f64) -> Result<()> {
    if !tensors.is_empty() {
        operator!("aten::_foreach_mul_.Scalar", tensors, factor)?;
    }
    Ok(())
}
