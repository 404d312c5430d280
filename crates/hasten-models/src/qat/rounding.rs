//! Fake quantisation: rounding to a format's values while staying in floats, with a straight-through gradient.
//!
//! Each function takes groups along the last dimension, and has torchao's operators in torchao's order and types. That
//! matters, because a group's largest element may lie halfway between two integers, where its last bit decides.

use hasten::torch::operator;
use hasten::{DType, Result, Tensor};

const FP4_MAX: f64 = 6.0;

/// From -128 to 127, with a scale and a zero point that span the group and zero. The scale is at least `eps`.
pub(super) fn int8_asymmetric(groups: &Tensor, eps: f64) -> Result<Tensor> {
    let values = groups.detach()?;
    let min = operator!("aten::clamp_max", amin(&values)?, 0.0)?.remove(0);
    let max = clamp_min(&amax(&values)?, 0.0)?;
    let scale = clamp_min(&divide(&max.sub(&min)?, 255.0)?, eps)?;
    let zero_point = round(&min.div(&scale)?)?.scale(-1.0)?.add_scalar(-128.0)?;
    let zero_point = clamp(&zero_point, -128.0, 127.0)?;
    fake_quantize_affine(groups, &scale, &zero_point, [-128.0, 127.0])
}

/// From -8 to 7, with a scale that takes the largest magnitude to 7.5.
pub(super) fn int4_symmetric(groups: &Tensor) -> Result<Tensor> {
    let max_abs = amax(&groups.detach()?.abs()?)?;
    let scale = clamp_min(&divide(&max_abs, 7.5)?, smallest_normal(groups.dtype()))?;
    fake_quantize_affine(groups, &scale, &scale.zeros_like()?, [-8.0, 7.0])
}

/// Sixteen evenly spaced values from the group's least to its greatest. Those two also get the scale's gradient.
pub(super) fn int4_asymmetric(groups: &Tensor) -> Result<Tensor> {
    let values = groups.to_dtype(DType::F32)?;
    let max = amax(&values)?;
    let min = amin(&values)?;
    let scale = divide(&clamp_min(&max.sub(&min)?, 1e-6)?, 15.0)?;
    let zero_point = min.add(&scale.scale(8.0)?)?;
    let codes = clamp(&round(&values.sub(&min)?.div(&scale)?)?, 0.0, 15.0)?;
    codes.add_scalar(-8.0)?.mul(&scale)?.add(&zero_point)?.to_dtype(groups.dtype())
}

/// E2M1 floats, times the least power of two with which none overflows (Rouhani et al., 2023, "Microscaling Data
/// Formats for Deep Learning").
pub(super) fn mxfp4(groups: &Tensor) -> Result<Tensor> {
    let values = groups.detach()?.to_dtype(DType::F32)?;
    let exponent = operator!("aten::ceil", log2(&divide(&amax(&values.abs()?)?, FP4_MAX)?)?)?.remove(0);
    let scale = exp2(&clamp(&exponent, -126.0, 127.0)?)?;
    let scaled = clamp(&values.div(&scale)?, -FP4_MAX, FP4_MAX)?;
    // E2M1's values are 0.5 apart below 2, 1 apart below 4, and then 2.
    let binade = operator!("aten::floor", log2(&clamp_min(&scaled.abs()?, 1.0)?)?)?.remove(0);
    let spacing = exp2(&binade.add_scalar(-1.0)?)?;
    let rounded = round(&scaled.div(&spacing)?)?.mul(&spacing)?.mul(&scale)?;
    straight_through(groups, &rounded.to_dtype(groups.dtype())?)
}

pub(super) fn smallest_normal(dtype: DType) -> f64 {
    if dtype == DType::F16 { 2_f64.powi(-14) } else { f32::MIN_POSITIVE.into() }
}

/// An element that is clamped gets no gradient.
fn fake_quantize_affine(groups: &Tensor, scale: &Tensor, zero_point: &Tensor, [min, max]: [f64; 2]) -> Result<Tensor> {
    let dtype = groups.dtype();
    let scale = scale.to_dtype(DType::F32)?;
    let reciprocal = operator!("aten::reciprocal", scale)?.remove(0);
    let codes = clamp(&round(&groups.mul(&reciprocal)?)?.add(zero_point)?, min, max)?;
    // Backward takes the gradient of the codes, which the scale makes too small for fp16.
    let codes = if dtype == DType::F16 { codes } else { codes.to_dtype(dtype)? };
    codes.sub(zero_point)?.mul(&scale)?.to_dtype(dtype)
}

/// The value of `rounded`, with the gradient of `exact` (Bengio et al., 2013, "Estimating or Propagating Gradients
/// Through Stochastic Neurons").
fn straight_through(exact: &Tensor, rounded: &Tensor) -> Result<Tensor> {
    if !exact.requires_grad() {
        return Ok(rounded.clone());
    }
    rounded.add(&exact.sub(&exact.detach()?)?)
}

/// To the nearest integer, and a tie to the even one.
fn round(values: &Tensor) -> Result<Tensor> {
    straight_through(values, &operator!("aten::round", values.detach()?)?[0])
}

fn amax(groups: &Tensor) -> Result<Tensor> {
    Ok(operator!("aten::amax", groups, [-1_i64], true)?.remove(0))
}

fn amin(groups: &Tensor) -> Result<Tensor> {
    Ok(operator!("aten::amin", groups, [-1_i64], true)?.remove(0))
}

fn clamp(values: &Tensor, min: f64, max: f64) -> Result<Tensor> {
    Ok(operator!("aten::clamp", values, min, max)?.remove(0))
}

fn clamp_min(values: &Tensor, min: f64) -> Result<Tensor> {
    Ok(operator!("aten::clamp_min", values, min)?.remove(0))
}

fn divide(values: &Tensor, divisor: f64) -> Result<Tensor> {
    Ok(operator!("aten::div.Scalar", values, divisor)?.remove(0))
}

fn log2(values: &Tensor) -> Result<Tensor> {
    Ok(operator!("aten::log2", values)?.remove(0))
}

fn exp2(values: &Tensor) -> Result<Tensor> {
    Ok(operator!("aten::exp2", values)?.remove(0))
}
