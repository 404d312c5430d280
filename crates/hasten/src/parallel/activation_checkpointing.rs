//! Activation checkpointing: a unit keeps only its inputs, and runs again when backward reaches it.
//!
//! See Chen et al., 2016, "Training Deep Nets with Sublinear Memory Cost". Like PyTorch's reentrant `checkpoint`, the
//! recomputation has a backward pass of its own.

use hasten_torch::{attach_backward, autocast_dtype, backward, grad_enabled, with_autocast, with_grad};

use crate::model::dropout_mask::Cursor;
use crate::model::pass::{Body, Wrapper};
use crate::{DType, Pass, Result, Tensor, Unit};

pub(crate) struct ActivationCheckpointing;

/// All that decides a unit's random draws.
struct RngState {
    generator: Vec<u8>,
    dropout_cursor: Cursor,
}

impl RngState {
    fn of(pass: &Pass) -> Result<Self> {
        Ok(Self { generator: pass.generator().state()?, dropout_cursor: pass.masks.cursor.get() })
    }

    fn restore(&self, pass: &Pass) -> Result<()> {
        pass.masks.cursor.set(self.dropout_cursor);
        pass.generator().set_state(&self.generator)
    }
}

impl Wrapper for ActivationCheckpointing {
    fn around(&self, pass: &Pass, _: &Unit, inputs: &[Tensor], body: Body) -> Result<Vec<Tensor>> {
        if !grad_enabled()? {
            return body(inputs);
        }
        let forward_rng = RngState::of(pass)?;
        let autocast = autocast_dtype(pass.device())?;
        let detached_inputs = inputs.iter().map(as_leaf).collect::<Result<Vec<_>>>()?;
        let outputs = with_grad(false, || body(inputs))?;

        // With frozen embeddings no input needs a gradient, yet backward must reach the unit for its parameters.
        let anchor = Tensor::empty(&[0], DType::F32, pass.device())?;
        anchor.set_requires_grad(true)?;
        let pass = pass.clone();
        attach_backward(&[inputs, &[anchor]].concat(), &outputs, move |grad_outputs| {
            let current_rng = RngState::of(&pass)?;
            forward_rng.restore(&pass)?;
            let recomputed = with_grad(true, || with_autocast(pass.device(), autocast, || body(&detached_inputs)));
            current_rng.restore(&pass)?;
            backward_through(recomputed?, grad_outputs)?;

            let mut grad_inputs = detached_inputs.iter().map(Tensor::grad).collect::<Result<Vec<_>>>()?;
            let grad_anchor = None;
            grad_inputs.push(grad_anchor);
            Ok(grad_inputs)
        })
    }
}

/// Runs backward from those outputs that are in the graph and have a gradient.
fn backward_through(outputs: Vec<Tensor>, grad_outputs: Vec<Option<Tensor>>) -> Result<()> {
    let mut roots = Vec::new();
    let mut grads = Vec::new();
    for (output, grad) in outputs.into_iter().zip(grad_outputs) {
        if output.requires_grad()
            && let Some(grad) = grad
        {
            roots.push(output);
            grads.push(grad);
        }
    }
    if roots.is_empty() { Ok(()) } else { backward(&roots, &grads) }
}

fn as_leaf(input: &Tensor) -> Result<Tensor> {
    let leaf = input.detach()?;
    leaf.set_requires_grad(input.requires_grad())?;
    Ok(leaf)
}
