//! Updating each weight as soon as backward has its gradient, so that the gradients never all exist at once.

use std::cell::RefCell;
use std::rc::Rc;

use super::update::{Stride, Updater};
use crate::ops::partial_norms::partial_norms;
use crate::{Parameters, Result, Tensor, refuse};

pub(super) struct InBackward {
    updater: Rc<Updater>,
    pass: RefCell<Option<Sweep>>,
}

/// The backward pass under way.
struct Sweep {
    /// `None` in a rehearsal, which only frees the gradients.
    stride: Option<Stride>,
    /// For each slot, those of its gradient once it is updated.
    norms: Vec<Option<Tensor>>,
}

impl InBackward {
    /// With `recomputes`, each unit has a backward pass of its own, so the parameters that they share must wait.
    pub(super) fn attach(updater: &Rc<Updater>, parameters: &Parameters, recomputes: bool) -> Result<Rc<Self>> {
        let this = Rc::new(Self { updater: Rc::clone(updater), pass: RefCell::new(None) });
        let shared = parameters.units()[0].parameters().iter().filter(|each| recomputes && each.is_trainable()).count();
        for (index, slot) in updater.slots.iter().enumerate().skip(shared) {
            let this = Rc::downgrade(&this);
            slot.parameter
                .on_gradient(move |gradient| this.upgrade().map_or(Ok(()), |this| this.take(index, gradient)))?;
        }
        Ok(this)
    }

    /// Runs `backward`, and updates every weight that gets a gradient. Gives the gradients' partial norms.
    pub(super) fn sweep(&self, stride: Option<Stride>, backward: impl FnOnce() -> Result<()>) -> Result<Vec<Tensor>> {
        self.pass.replace(Some(Sweep { stride, norms: vec![None; self.updater.slots.len()] }));
        let outcome = backward().and_then(|()| {
            let mut slots = self.updater.slots.iter().enumerate();
            slots.try_for_each(|(index, slot)| {
                slot.parameter.tensor().grad()?.map_or(Ok(()), |gradient| self.take(index, &gradient))
            })
        });
        let norms = self.pass.take().into_iter().flat_map(|sweep| sweep.norms).flatten().collect();
        outcome.map(|()| norms)
    }

    fn take(&self, index: usize, gradient: &Tensor) -> Result<()> {
        let mut pass = self.pass.borrow_mut();
        let Some(Sweep { stride, norms }) = pass.as_mut() else { return Ok(()) };
        let parameter = &self.updater.slots[index].parameter;
        if norms[index].replace(partial_norms(std::slice::from_ref(gradient))?).is_some() {
            refuse!(
                "{} got a second gradient after the optimizer in backward had updated it. Make a parameter that \
                 several units use in the root unit.",
                parameter.name()
            );
        }
        stride.iter().try_for_each(|stride| self.updater.apply(&[(index, gradient.clone())], stride))?;
        parameter.tensor().clear_grad()
    }
}
