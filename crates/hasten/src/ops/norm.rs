//! RMSNorm, alone and after a residual connection.

use crate::{DType, Result, Tensor, kernels};

/// As [`Tensor::rms_norm`].
pub fn rms_norm(input: &Tensor, weight: &Tensor, epsilon: f64) -> Result<Tensor> {
    let args = NormArgs { weight: weight.clone(), epsilon, is_zero_centered: false, output_dtype: input.dtype() };
    Ok(add_rms_norm(input, None, &args)?.output)
}

/// An RMSNorm's weight and settings.
#[derive(Clone)]
pub struct NormArgs {
    pub(crate) weight: Tensor,
    pub(crate) epsilon: f64,
    /// Whether the weight is stored less one.
    pub(crate) is_zero_centered: bool,
    pub(crate) output_dtype: DType,
}

/// What a norm on the residual stream gives.
pub struct Normed {
    /// The stream, with any branch added. Go on from this, and not from the input, or backward makes one more pass.
    pub residual: Tensor,
    /// Its norm.
    pub output: Tensor,
}

impl NormArgs {
    pub(crate) fn weight_offset(&self) -> f64 {
        if self.is_zero_centered { 1.0 } else { 0.0 }
    }

    /// The type whose rounding the result has.
    pub(crate) fn narrowest_dtype(&self, input: &Tensor) -> DType {
        if input.dtype() == DType::F32 { self.output_dtype } else { input.dtype() }
    }
}

/// `input + branch`, and its norm.
pub(crate) fn add_rms_norm(input: &Tensor, branch: Option<&Tensor>, args: &NormArgs) -> Result<Normed> {
    // The kernels read a branch in the output's type, and keep the sum in the input's.
    if let Some(branch) = branch
        && (branch.dtype() != args.output_dtype || ![DType::F32, branch.dtype()].contains(&input.dtype()))
    {
        return add_rms_norm(&input.add(branch)?, None, args);
    }
    if let Some(normed) = kernels::of(input.device()).rms_norm(input, branch, args)? {
        return Ok(normed);
    }
    let residual = match branch {
        Some(branch) => input.add(branch)?,
        None => input.clone(),
    };
    let output = if args.is_zero_centered {
        // In 16 bits, `1 + w` would lose most of a small `w`.
        let scale = args.weight.to_dtype(DType::F32)?.add_scalar(1.0)?;
        residual.to_dtype(DType::F32)?.rms_norm(&scale, args.epsilon)?
    } else {
        let dtype = if residual.dtype() == args.weight.dtype() { residual.dtype() } else { DType::F32 };
        residual.to_dtype(dtype)?.rms_norm(&args.weight.to_dtype(dtype)?, args.epsilon)?
    };
    Ok(Normed { residual, output: output.to_dtype(args.output_dtype)? })
}
