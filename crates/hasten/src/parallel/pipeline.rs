//! Pipeline parallelism: activations go to the next stage, and their gradients come back.
//!
//! Every stage runs the same closure on the same examples, and so knows the shapes that it will get. The model skips the
//! layers that are elsewhere. The order of the passes is in `training/step.rs`.

use std::cell::RefCell;

use hasten_torch::{backward, grad_enabled, without_autocast};

use crate::distributed::Work;
use crate::model::pass::Readers;
use crate::{DType, Device, Group, Pass, Result, Tensor};

const ACTIVATIONS: &str = "a stage's activations";
const GRADIENTS: &str = "a stage's gradients";

#[doc(hidden)]
impl Pass {
    /// Whether the model is cut into a pipeline.
    pub fn has_stages(&self) -> bool {
        self.mesh.stages() > 1
    }

    /// Whether this process has the model's first layers.
    pub fn is_first_stage(&self) -> bool {
        self.mesh.stage() == 0
    }

    /// Whether it has the last ones.
    pub fn is_last_stage(&self) -> bool {
        self.mesh.is_last_stage()
    }

    /// What the stage before has sent, in these shapes.
    pub fn receive_from_previous_stage(&self, shapes: &[Vec<usize>]) -> Result<Vec<Tensor>> {
        let group = &self.mesh.pipeline;
        let previous = group.rank() - 1;
        if self.is_training() {
            let sites = group.receive_into(&Tensor::empty(&[1], DType::I64, Device::CPU)?, previous, ACTIVATIONS)?;
            self.masks.skip_to_site(sites.to_vec::<i64>()?[0] as u64);
        }
        let mut inputs = Vec::new();
        for shape in shapes {
            let buffer = Tensor::empty(shape, self.stream_dtype, self.device())?;
            inputs.push(group.receive_into(&buffer, previous, ACTIVATIONS)?);
        }
        if grad_enabled()? {
            for input in &inputs {
                input.set_requires_grad(true)?;
            }
            self.boundary.inputs.borrow_mut().extend(inputs.iter().cloned());
        }
        Ok(inputs)
    }

    /// Starts sending this stage's outputs. Backward will begin from them.
    pub fn send_to_next_stage(&self, outputs: &[Tensor]) -> Result<()> {
        let mut message = Vec::new();
        if self.is_training() {
            // The next stage numbers its dropout masks on from here, as one process would.
            message.push(Tensor::from_slice(&[self.masks.sites_so_far() as i64], &[1], Device::CPU)?);
        }
        for output in outputs {
            let output = output.to_dtype(self.stream_dtype)?;
            message.push(output.detach()?.contiguous()?);
            if grad_enabled()? {
                self.boundary.outputs.borrow_mut().push(output);
            }
        }
        let group = &self.mesh.pipeline;
        send(group, group.rank() + 1, &message, &self.outbox.activations, ACTIVATIONS)
    }

    /// Gives every stage the last one's tensor, with no gradient. The others pass one of its shape and type.
    pub fn broadcast_from_last_stage(&self, tensor: &Tensor) -> Result<Tensor> {
        let group = &self.mesh.pipeline;
        if group.size() == 1 {
            return Ok(tensor.clone());
        }
        let buffer = tensor.detach()?.contiguous()?;
        without_autocast(tensor.device(), || {
            group.broadcast_async(&buffer, group.size() - 1, "the model's results")?.wait()
        })
    }

    /// As [`Self::broadcast_from_last_stage`] where the program may read the result on any stage. In a step, or in
    /// [`evaluate_all`](crate::Accelerator::evaluate_all), only the last stage's counts, and the others need not wait for it.
    pub fn result_of_last_stage(&self, tensor: &Tensor) -> Result<Tensor> {
        match self.readers {
            Readers::EveryStage => self.broadcast_from_last_stage(tensor),
            Readers::LastStage => Ok(tensor.clone()),
        }
    }
}

impl Pass {
    /// Runs backward from this stage's outputs, with the gradients that the next stage sends.
    pub(crate) fn backward_from_next_stage(&self) -> Result<()> {
        let group = &self.mesh.pipeline_backward;
        let mut roots = Vec::new();
        let mut grads = Vec::new();
        for output in self.boundary.outputs.take() {
            let buffer = Tensor::empty(&output.shape(), output.dtype(), output.device())?;
            let grad = group.receive_into(&buffer, group.rank() + 1, GRADIENTS)?;
            if output.requires_grad() {
                roots.push(output);
                grads.push(grad);
            }
        }
        if roots.is_empty() { Ok(()) } else { backward(&roots, &grads) }
    }

    /// After backward, starts sending the gradients of this stage's inputs.
    pub(crate) fn send_gradients_to_previous_stage(&self) -> Result<()> {
        if self.is_first_stage() {
            return Ok(());
        }
        let mut grads = Vec::new();
        for input in self.boundary.inputs.take() {
            grads.push(match input.grad()? {
                Some(grad) => grad.contiguous()?,
                None => input.zeros_like()?,
            });
        }
        let group = &self.mesh.pipeline_backward;
        send(group, group.rank() - 1, &grads, &self.outbox.gradients, GRADIENTS)
    }

    pub(crate) fn wait_for_sends(&self) -> Result<()> {
        wait_for_all(&self.outbox.activations)?;
        wait_for_all(&self.outbox.gradients)
    }

    /// After a failure, when the other stages may never receive them.
    pub(crate) fn abandon_sends(&self) {
        self.outbox.activations.take();
        self.outbox.gradients.take();
    }
}

/// Waits for the message before this one, so that a stage which is ahead holds only one.
fn send(group: &Group, to: usize, message: &[Tensor], pending: &RefCell<Vec<Work>>, of: &str) -> Result<()> {
    wait_for_all(pending)?;
    for tensor in message {
        pending.borrow_mut().push(group.send_async(tensor, to, of)?);
    }
    Ok(())
}

fn wait_for_all(pending: &RefCell<Vec<Work>>) -> Result<()> {
    for work in pending.take() {
        work.wait()?;
    }
    Ok(())
}
