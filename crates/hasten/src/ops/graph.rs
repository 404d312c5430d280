//! Joining a result that was computed outside the graph to it.

use std::cell::OnceCell;
use std::rc::Rc;

use hasten_torch::{attach_backward, grad_enabled};

use crate::{Result, Tensor, refuse};

const CHANGED: &str = "a tensor that backward needs has been changed in place since the forward pass";

/// Tensors that backward will read, with the versions that they had in the forward pass.
pub(crate) struct Saved(Vec<(Tensor, u32)>);

impl Saved {
    pub(crate) fn new<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        Self(tensors.into_iter().map(|tensor| (tensor.clone(), tensor.version())).collect())
    }

    pub(crate) fn check_unchanged(&self) -> Result<()> {
        if self.0.iter().any(|(tensor, version)| tensor.version() != *version) {
            refuse!("{CHANGED}");
        }
        Ok(())
    }
}

/// Makes `output` a function of `inputs` in the graph. `backward` gets `kept` and the output's gradient.
pub(crate) fn node<const N: usize>(
    inputs: &[&Tensor],
    output: Tensor,
    kept: [&Tensor; N],
    backward: impl FnOnce([Tensor; N], Tensor) -> Result<Vec<Option<Tensor>>> + 'static,
) -> Result<Tensor> {
    if !grad_enabled()? || !inputs.iter().any(|input| input.requires_grad()) {
        return Ok(output);
    }
    let inputs: Vec<_> = inputs.iter().copied().cloned().collect();
    let (count, versions, kept) = (inputs.len(), kept.map(Tensor::version), kept.map(Tensor::clone));
    let mut outputs = attach_backward(&inputs, &[output], move |mut upstream| {
        if kept.each_ref().map(Tensor::version) != versions {
            refuse!("{CHANGED}");
        }
        upstream.remove(0).map_or_else(|| Ok(vec![None; count]), |upstream| backward(kept, upstream))
    })?;
    Ok(outputs.remove(0))
}

/// As [`node`], when `kept` has the output. The result shares that one's memory, but counts its changes apart.
pub(crate) fn node_keeping_output<const N: usize>(
    inputs: &[&Tensor],
    output: Tensor,
    kept: [&Tensor; N],
    backward: impl FnOnce([Tensor; N], Tensor) -> Result<Vec<Option<Tensor>>> + 'static,
) -> Result<Tensor> {
    let watched = Rc::new(OnceCell::<(Tensor, u32)>::new());
    let at_backward = Rc::clone(&watched);
    let result = node(inputs, output, kept, move |kept, upstream| {
        if at_backward.get().is_some_and(|(result, version)| result.version() != *version) {
            refuse!("{CHANGED}");
        }
        backward(kept, upstream)
    })?;
    // Detached, or the graph would own itself.
    let _ = watched.set((result.detach()?, result.version()));
    Ok(result)
}
