//! The hooks before and after a unit's run, in forward and in backward, which unshard weights and send gradients.
//!
//! Two nodes join the graph. One is on the unit's outputs, so backward reaches it first. The other is made before the
//! unit runs. On one thread autograd takes the newest ready node first, so it reaches that one after all of the unit's.
//!
//! ```text
//! pre-backward (unshard) ──> the unit's own nodes ──> the unit before
//!            └─────────────> post-backward (reshard, send buckets): the oldest node, so it runs last of these
//! ```

use std::rc::Rc;

use hasten_torch::{attach_backward, grad_enabled};

use super::fsdp::Fsdp;
use super::reducer::{ExpectedBackwards, Reducer};
use crate::model::pass::{Body, Wrapper};
use crate::parallel_config::ParallelConfig;
use crate::{DType, Device, Pass, Result, Tensor, Unit};

#[derive(Clone)]
pub(crate) struct UnitHooks {
    fsdp: Rc<Fsdp>,
    /// `None` if no gradients are reduced, as in one process or in evaluation.
    reducer: Option<Rc<Reducer>>,
}

impl Wrapper for UnitHooks {
    fn around(&self, _: &Pass, unit: &Unit, inputs: &[Tensor], body: Body) -> Result<Vec<Tensor>> {
        let next = unit.next();
        let has_work =
            self.reducer.is_some() || unit.needs_unsharding() || next.as_ref().is_some_and(Unit::needs_unsharding);
        if !has_work {
            return body(inputs);
        }
        let post_backward = if grad_enabled()? { Some(self.register_post_backward(unit)?) } else { None };

        self.fsdp.unshard(unit, next.as_ref())?;
        let outputs = body(inputs);
        self.fsdp.reshard(unit)?;

        match post_backward {
            Some(post_backward) => self.register_pre_backward(unit, outputs?, post_backward),
            None => outputs,
        }
    }
}

impl UnitHooks {
    pub(crate) fn new(parallel: &ParallelConfig, reducer: Option<Rc<Reducer>>) -> Self {
        Self { fsdp: Rc::new(Fsdp::new(parallel)), reducer }
    }

    /// Ends a pass, also one that failed.
    pub(crate) fn end_pass(&self) -> Result<()> {
        if let Some(reducer) = &self.reducer {
            reducer.replace_expected_backwards(ExpectedBackwards::default());
        }
        self.fsdp.reshard_all()
    }

    /// Ends a forward pass, and gives what its backward pass needs. In a pipeline other micro-batches run between them.
    pub(crate) fn end_forward(&self) -> Result<ExpectedBackwards> {
        self.fsdp.reshard_all()?;
        let Some(reducer) = &self.reducer else { return Ok(ExpectedBackwards::default()) };
        Ok(reducer.replace_expected_backwards(ExpectedBackwards::default()))
    }

    pub(crate) fn begin_backward(&self, expected: ExpectedBackwards) {
        if let Some(reducer) = &self.reducer {
            reducer.replace_expected_backwards(expected);
        }
    }

    /// Makes the node that runs when backward is through with the unit, and gives an empty tensor that leads to it.
    fn register_post_backward(&self, unit: &Unit) -> Result<Tensor> {
        let anchor = Tensor::empty(&[0], DType::F32, Device::CPU)?;
        let output = anchor.detach()?;
        anchor.set_requires_grad(true)?;
        let hooks = self.clone();
        let unit = unit.clone();
        let mut attached = attach_backward(&[anchor], &[output], move |_| {
            hooks.fsdp.reshard(&unit)?;
            if let Some(reducer) = &hooks.reducer {
                reducer.finish_backward(&unit)?;
            }
            Ok(vec![None])
        })?;
        Ok(attached.remove(0))
    }

    /// Puts the node that runs before the unit's backward on its outputs. That node also leads to `post_backward`.
    fn register_pre_backward(
        &self,
        unit: &Unit,
        mut outputs: Vec<Tensor>,
        post_backward: Tensor,
    ) -> Result<Vec<Tensor>> {
        let differentiable: Vec<Tensor> = outputs.iter().filter(|output| output.requires_grad()).cloned().collect();
        if differentiable.is_empty() {
            return Ok(outputs);
        }
        if let Some(reducer) = &self.reducer {
            reducer.expect_backward(unit);
        }
        let next_in_backward = self.fsdp.record_forward(unit);
        let fsdp = Rc::clone(&self.fsdp);
        let unit = unit.clone();
        let node_inputs = [&differentiable[..], &[post_backward]].concat();
        let attached = attach_backward(&node_inputs, &differentiable, move |mut grads| {
            fsdp.unshard(&unit, next_in_backward.as_ref())?;
            let grad_post_backward = None;
            grads.push(grad_post_backward);
            Ok(grads)
        })?;
        for (output, replacement) in outputs.iter_mut().filter(|output| output.requires_grad()).zip(attached) {
            *output = replacement;
        }
        Ok(outputs)
    }
}
