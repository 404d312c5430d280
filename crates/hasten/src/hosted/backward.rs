//! A backward pass that the program runs. After it, each optimizer parameter's gradient is the mean over the ranks.

use hasten_torch::operator;
use serde::{Deserialize, Serialize};

use super::HostedModel;
use super::reduction::{HostedReduction, PassKind};
use crate::{Parameter, Result, Sharding, Tensor, refuse};

/// What the program says about a backward pass.
#[derive(Clone, Copy, Debug)]
pub struct BackwardPass {
    /// Whether gradients travel. Sharded ones always do.
    pub synchronizes: bool,
    /// What the loss has been multiplied by, if it has a weight.
    pub weight: Option<f64>,
    /// Whether `Accelerator.backward` makes it, and not `Tensor.backward`.
    pub is_accelerators: bool,
    /// Whether the other ranks may be in another kind of pass, as under `join_uneven_inputs`.
    pub may_be_uneven: bool,
}

/// What the gradients since the last update are the gradients of.
#[derive(Clone, Copy, Deserialize, Serialize)]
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
    /// Call it before a pass adds to any gradient. It says whether the pass will reduce them.
    pub fn begin_backward(&mut self, pass: BackwardPass) -> Result<bool> {
        self.follow_freezing()?;
        match pass.weight {
            Some(weight) => self.add_weight(weight)?,
            None => self.loss_weights = LossWeights::Unweighted,
        }
        let Some(reduction) = &mut self.reduction else { return Ok(false) };
        if !reduction.reducer.reduces_in_backward(pass.synchronizes) {
            self.unreduce_gradients()?;
            return Ok(false);
        }
        let kind = PassKind { follows_update: self.has_updated, is_accelerators: pass.is_accelerators };
        reduction.begin(if pass.may_be_uneven { PassKind::default() } else { kind })?;
        // After uneven passes, only some ranks will step. All must still agree at the next one.
        self.has_updated = pass.may_be_uneven;
        Ok(true)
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
        // The program cannot see these, and so could not clear them.
        for parameter in self.parameters.iter().filter(|parameter| !parameter.is_resident()) {
            parameter.tensor().clear_grad()?;
        }
        self.fsdp.reshard_all()
    }

    /// The weights of the losses since the last update, for a state that is saved within one.
    pub fn loss_weights_json(&self) -> Result<String> {
        Ok(serde_json::to_string(&self.loss_weights).map_err(std::io::Error::from)?)
    }

    /// From [`Self::loss_weights_json`].
    pub fn load_loss_weights_json(&mut self, text: &str) -> Result<()> {
        self.loss_weights = serde_json::from_str(text)
            .or_else(|error| refuse!("the saved weights of the losses are wrong: {error}"))?;
        Ok(())
    }

    /// Turns reduced shards back into whole gradients whose mean over the ranks they are, with no communication.
    ///
    /// A pass that reduces nothing adds to the whole gradient, and the program must find all of it in one place.
    fn unreduce_gradients(&self) -> Result<()> {
        if !self.parallel.sharding.shards_optimizer() {
            return Ok(());
        }
        for (parameter, shard) in self.parameters.iter().zip(&self.optimizer_params) {
            if !parameter.is_trainable() {
                continue;
            }
            let Some(reduced) = shard.grad()? else { continue };
            let tensor = parameter.tensor();
            let range = self.parallel.owned_range(tensor.numel());
            let whole = Tensor::full(&[tensor.numel()], 0.0, tensor.dtype(), tensor.device())?;
            whole
                .narrow(0, range.start, range.len())?
                .copy_(&reduced.scale(self.parallel.mesh.reduce.size() as f64)?)?;
            tensor.set_grad(&whole.reshape(&tensor.shape())?)?;
            shard.clear_grad()?;
        }
        Ok(())
    }

    /// Adds the ranks' mean gradients to the optimizer's parameters, if this pass reduced any. Gives the losses' weight.
    fn receive_gradients(&mut self) -> Result<Option<f64>> {
        let own_weight = self.loss_weights.total();
        let dp = &self.parallel.mesh.reduce;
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
        let is_trainable: Vec<_> = self.program_params.iter().map(Tensor::requires_grad).collect();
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
