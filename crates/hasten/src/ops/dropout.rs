//! Dropout. Each use draws from the run's generator, so a unit that runs again repeats its masks.

use hasten_kernels::Dropout;
use hasten_torch::{operator, without_autocast};

use super::host::{Operand, empty_like, node, run, takes};
use crate::{DType, Device, Pass, Result, Tensor, refuse};

/// Whether this rate drops anything in this pass.
pub(super) fn drops(pass: &Pass, rate: f64) -> Result<bool> {
    if !(0.0..1.0).contains(&rate) {
        refuse!("a dropout rate must be at least 0 and below 1, not {rate}");
    }
    Ok(pass.is_training() && rate != 0.0)
}

/// A new mask for a CPU kernel.
pub(super) fn draw_mask(pass: &Pass, rate: f64) -> Result<Dropout> {
    let seed = Tensor::empty(&[1], DType::I64, Device::CPU)?;
    operator!("aten::random_", seed, pass.generator())?;
    Ok(Dropout::new(rate, seed.to_vec::<i64>()?[0] as u64))
}

pub(crate) fn dropout(pass: &Pass, input: &Tensor, rate: f64) -> Result<Tensor> {
    if !drops(pass, rate)? {
        return Ok(input.clone());
    }
    if takes([input]) {
        let mask = draw_mask(pass, rate)?;
        return node(&[input], masked(input, mask)?, [], move |[], upstream| Ok(vec![Some(masked(&upstream, mask)?)]));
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

fn masked(input: &Tensor, mask: Dropout) -> Result<Tensor> {
    let output = empty_like(input)?;
    run([&Operand::rows(input)?], [&Operand::rows(&output)?], |threads, [input], [output]| {
        mask.apply(threads, input, output);
    })?;
    Ok(output)
}
