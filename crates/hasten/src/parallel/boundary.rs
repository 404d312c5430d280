//! Telling the engine when a unit's run begins and ends, in the forward pass and in backward.
//!
//! Two nodes join the graph. One is on the unit's outputs, so backward reaches it first. The other is made before the
//! unit runs. On one thread autograd takes the newest ready node first, so it reaches that one after all of the unit's.

use std::rc::Rc;

use hasten_torch::{attach_backward, grad_enabled};

use super::reducer::Reducer;
use super::residence::Residence;
use crate::model::pass::{Body, Wrapper};
use crate::{DType, Device, Pass, Result, Tensor, Unit};

#[derive(Clone)]
pub(crate) struct Boundary {
    pub(crate) residence: Rc<Residence>,
    pub(crate) reducer: Option<Rc<Reducer>>,
}

impl Boundary {
    /// Ends a pass, also one that failed.
    pub(crate) fn clear(&self) -> Result<()> {
        self.reducer.iter().for_each(|reducer| reducer.forget_runs());
        self.residence.clear()
    }

    fn mark_end_of_backward(&self, unit: &Unit) -> Result<Tensor> {
        let anchor = Tensor::empty(&[0], DType::F32, Device::CPU)?;
        let mark = anchor.detach()?;
        anchor.set_requires_grad(true)?;
        let (this, unit) = (self.clone(), unit.clone());
        let mut marks = attach_backward(&[anchor], &[mark], move |_| {
            this.residence.leave(&unit)?;
            this.reducer.iter().try_for_each(|reducer| reducer.finish_run(&unit))?;
            Ok(vec![None])
        })?;
        Ok(marks.remove(0))
    }
}

impl Wrapper for Boundary {
    fn around(&self, _: &Pass, unit: &Unit, inputs: &[Tensor], body: Body) -> Result<Vec<Tensor>> {
        if self.reducer.is_none() && !unit.comes_and_goes() && !unit.next().is_some_and(|next| next.comes_and_goes()) {
            return body(inputs);
        }
        let mark = grad_enabled()?.then(|| self.mark_end_of_backward(unit)).transpose()?;
        self.residence.enter(unit, unit.next())?;
        let outputs = body(inputs);
        self.residence.leave(unit)?;
        let mut outputs = outputs?;

        let tracked: Vec<Tensor> = outputs.iter().filter(|output| output.requires_grad()).cloned().collect();
        let Some(mark) = mark.filter(|_| !tracked.is_empty()) else { return Ok(outputs) };
        self.reducer.iter().for_each(|reducer| reducer.expect_run(unit));
        let before = self.residence.follow(unit);
        let (this, unit) = (self.clone(), unit.clone());
        let attached = attach_backward(&[&tracked[..], &[mark]].concat(), &tracked, move |gradients| {
            this.residence.enter(&unit, before)?;
            Ok(gradients.into_iter().chain([None]).collect())
        })?;
        outputs
            .iter_mut()
            .filter(|output| output.requires_grad())
            .zip(attached)
            .for_each(|(output, new)| *output = new);
        Ok(outputs)
    }
}
