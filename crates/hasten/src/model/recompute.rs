//! Activation checkpointing: a unit keeps only its inputs, and runs again when backward reaches it.

use hasten_torch::{attach_backward, autocast_dtype, backward, grad_enabled, with_autocast, with_grad};

use super::pass::{Body, Wrapper};
use crate::{DType, Pass, Result, Tensor, Unit};

pub(crate) struct Recompute;

impl Wrapper for Recompute {
    fn around(&self, pass: &Pass, _: &Unit, inputs: &[Tensor], body: Body) -> Result<Vec<Tensor>> {
        if !grad_enabled()? {
            return body(inputs);
        }
        let (random_state, autocast) = (pass.generator().state()?, autocast_dtype(pass.device())?);
        let cursor = pass.masks.cursor.get();
        let leaves = inputs.iter().map(as_leaf).collect::<Result<Vec<_>>>()?;
        let outputs = with_grad(false, || body(inputs))?;

        // With frozen embeddings no input needs a gradient, yet backward must reach the unit for its parameters.
        let anchor = Tensor::empty(&[0], DType::F32, pass.device())?;
        anchor.set_requires_grad(true)?;
        let pass = pass.clone();
        attach_backward(&[inputs, &[anchor]].concat(), &outputs, move |output_gradients| {
            let later_state = pass.generator().state()?;
            pass.generator().set_state(&random_state)?;
            let later_cursor = pass.masks.cursor.replace(cursor);
            let outputs = with_grad(true, || with_autocast(pass.device(), autocast, || body(&leaves)));
            pass.masks.cursor.set(later_cursor);
            pass.generator().set_state(&later_state)?;

            let (outputs, gradients): (Vec<_>, Vec<_>) = (outputs?.into_iter().zip(output_gradients))
                .filter_map(|(output, gradient)| output.requires_grad().then_some(output).zip(gradient))
                .unzip();
            if !outputs.is_empty() {
                backward(&outputs, &gradients)?;
            }
            leaves.iter().map(Tensor::grad).chain([Ok(None)]).collect()
        })
    }
}

fn as_leaf(input: &Tensor) -> Result<Tensor> {
    let leaf = input.detach()?;
    leaf.set_requires_grad(input.requires_grad())?;
    Ok(leaf)
}
