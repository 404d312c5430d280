//! Joining a result that was computed outside the autograd graph to it, as a `torch.autograd.Function` does.

use std::cell::OnceCell;
use std::rc::Rc;

use hasten_torch::{attach_backward, backward, grad_enabled, with_grad, without_autocast};

use crate::{Result, Tensor, bug};

const CHANGED: &str = "a tensor that backward needs has been changed in place since the forward pass";

/// Tensors that backward will read, with the versions that they had in the forward pass.
pub(crate) struct SavedTensors(Vec<(Tensor, u32)>);

impl SavedTensors {
    pub(crate) fn new<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        Self(tensors.into_iter().map(|tensor| (tensor.clone(), tensor.version())).collect())
    }

    pub(crate) fn check_unchanged(&self) -> Result<()> {
        if self.0.iter().any(|(tensor, version)| tensor.version() != *version) {
            bug!("{CHANGED}");
        }
        Ok(())
    }
}

/// Makes `output` a function of `inputs` in the graph.
///
/// `backward` gets the `saved` tensors and `grad_output`, and returns a gradient or `None` for each input.
pub(crate) fn with_backward<const N: usize>(
    inputs: &[&Tensor],
    output: Tensor,
    saved: [&Tensor; N],
    backward: impl FnOnce([Tensor; N], Tensor) -> Result<Vec<Option<Tensor>>> + 'static,
) -> Result<Tensor> {
    if !grad_enabled()? || !inputs.iter().any(|input| input.requires_grad()) {
        return Ok(output);
    }
    let inputs: Vec<_> = inputs.iter().copied().cloned().collect();
    let num_inputs = inputs.len();
    let versions = saved.map(Tensor::version);
    let saved = saved.map(Tensor::clone);
    let mut outputs = attach_backward(&inputs, &[output], move |mut grad_outputs| {
        if saved.each_ref().map(Tensor::version) != versions {
            bug!("{CHANGED}");
        }
        match grad_outputs.remove(0) {
            Some(grad_output) => backward(saved, grad_output),
            None => Ok(vec![None; num_inputs]),
        }
    })?;
    Ok(outputs.remove(0))
}

/// As [`with_backward`], when `saved` has the output. The result shares the output's memory but has a version counter
/// of its own, so that is checked too.
pub(crate) fn with_backward_saving_output<const N: usize>(
    inputs: &[&Tensor],
    output: Tensor,
    saved: [&Tensor; N],
    backward: impl FnOnce([Tensor; N], Tensor) -> Result<Vec<Option<Tensor>>> + 'static,
) -> Result<Tensor> {
    let watched = Rc::new(OnceCell::<(Tensor, u32)>::new());
    let watched_in_backward = Rc::clone(&watched);
    let result = with_backward(inputs, output, saved, move |saved, grad_output| {
        if watched_in_backward.get().is_some_and(|(result, version)| result.version() != *version) {
            bug!("{CHANGED}");
        }
        backward(saved, grad_output)
    })?;
    // Detached, or the graph would own itself.
    let _ = watched.set((result.detach()?, result.version()));
    Ok(result)
}

/// `body(inputs)` outside autocast, keeping only the inputs. Backward runs `body` again, as `torch.utils.checkpoint` does.
///
/// Each tensor that needs a gradient must be among `inputs`, and `body` must draw nothing at random.
pub(crate) fn recomputed(inputs: &[&Tensor], body: impl Fn(&[Tensor]) -> Result<Tensor> + 'static) -> Result<Tensor> {
    let device = inputs[0].device();
    let saved = SavedTensors::new(inputs.iter().copied());
    let owned_inputs: Vec<_> = inputs.iter().copied().cloned().collect();
    let output = with_grad(false, || without_autocast(device, || body(&owned_inputs)))?;
    with_backward(inputs, output, [], move |[], grad_output| {
        saved.check_unchanged()?;
        let mut leaves = Vec::new();
        for input in &owned_inputs {
            let leaf = input.detach()?;
            leaf.set_requires_grad(input.requires_grad())?;
            leaves.push(leaf);
        }
        without_autocast(device, || backward(&[with_grad(true, || body(&leaves))?], &[grad_output]))?;
        leaves.iter().map(Tensor::grad).collect()
    })
}
