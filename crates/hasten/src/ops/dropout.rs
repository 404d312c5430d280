//! Dropout. Each use draws from the run's generator, so a unit that runs again repeats its masks.

use hasten_torch::without_autocast;

use crate::{DType, Pass, Result, Tensor, kernels, refuse};

/// Whether this rate drops anything in this pass.
pub(crate) fn drops(pass: &Pass, rate: f64) -> Result<bool> {
    if !(0.0..1.0).contains(&rate) {
        refuse!("a dropout rate must be at least 0 and below 1, not {rate}");
    }
    Ok(pass.is_training() && rate != 0.0)
}

pub(crate) fn dropout(pass: &Pass, input: &Tensor, rate: f64) -> Result<Tensor> {
    if !drops(pass, rate)? {
        return Ok(input.clone());
    }
    if let Some(output) = kernels::of(input.device()).dropout(input, rate, pass.generator())? {
        return Ok(output);
    }
    let mask = Tensor::empty(&input.shape(), input.dtype(), input.device())?;
    mask.bernoulli_(1.0 - rate, pass.generator())?;
    if input.dtype() != DType::F32 {
        // In 16 bits the factor would be rounded, and so bias every element alike.
        return input.mul(&mask)?.scale(1.0 / (1.0 - rate));
    }
    mask.scale_(1.0 / (1.0 - rate))?;
    without_autocast(pass.device(), || input.mul(&mask))
}
