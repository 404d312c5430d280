//! How 8-bit AdamW stores its moments. An element's two bytes need no scale, so a weight may be cut anywhere.
//!
//! The bits of a positive float, read as an integer, are nearly its logarithm, and are linear within an octave. So a
//! code is the upper bits of that integer, and noise that is added to the lower bits first rounds it without bias.
//!
//! - `exp_avg_sq` has four codes for each octave from 2⁻⁵⁶ to 1, and one for every two octaves out to 2⁻⁸⁸ and 2³⁰.
//! - `exp_avg` is stored as its ratio to the root of the stored `exp_avg_sq`, which is a few units at most whatever the
//!   size of the gradients. Its code is the sign, and 16 steps for each octave of `|ratio| + 1/16`.
//!
//! These numbers are part of the checkpoint format. The CPU's and CUDA's kernels have them too.

use hasten_torch::operator;

use crate::{DType, Result, Tensor};

/// 2⁻⁴⁴, the root of the smallest `exp_avg_sq`.
pub(crate) const MIN_GRADIENT: f64 = 1.0 / (1_u64 << 44) as f64;
/// 2¹⁵, the root of the largest.
pub(crate) const MAX_GRADIENT: f64 = 32_768.0;

/// The bits of a float that a code of `exp_avg_sq` drops, in the fine range.
pub(crate) const SQUARE_NOISE_BITS: i64 = 21;
/// Outside that range it drops this many more.
const COARSE_BITS: i64 = 3;
const MIN_SQUARE: i64 = bits_of_power(-88);
const MAX_SQUARE: i64 = bits_of_power(30);
const FINE_START: i64 = bits_of_power(-56);
const FINE_END: i64 = bits_of_power(0);
const FINE_START_CODE: i64 = (FINE_START - MIN_SQUARE) >> (SQUARE_NOISE_BITS + COARSE_BITS);
const FINE_CODES: i64 = (FINE_END - FINE_START) >> SQUARE_NOISE_BITS;

/// The bits of a float that a code of `exp_avg` drops.
pub(crate) const MEAN_NOISE_BITS: i64 = 19;
/// Added to a ratio's magnitude, so that zero has a code and the steps near it are even.
const RATIO_OFFSET: f64 = 0.0625;
const ZERO_RATIO: i64 = bits_of_power(-4);
const MAX_RATIO_CODE: i64 = 127;

/// The bits of a power of two in fp32.
const fn bits_of_power(exponent: i64) -> i64 {
    (exponent + 127) << 23
}

/// `exp_avg` and `exp_avg_sq` in fp32, from their codes.
pub(crate) fn decode([mean_codes, square_codes]: [&Tensor; 2]) -> Result<[Tensor; 2]> {
    let exp_avg_sq = decode_square(&square_codes.to_dtype(DType::I32)?)?;
    let exp_avg = decode_ratio(mean_codes)?.mul(&exp_avg_sq.sqrt()?)?;
    Ok([exp_avg, exp_avg_sq])
}

/// The codes of `exp_avg` and `exp_avg_sq`. Each one's noise is 32-bit integers of as many random bits as it drops.
pub(crate) fn encode(
    [exp_avg, exp_avg_sq]: [&Tensor; 2],
    [mean_noise, square_noise]: [&Tensor; 2],
) -> Result<[Tensor; 2]> {
    let square_codes = encode_square(exp_avg_sq, square_noise)?;
    // By the rounded value, so that its error does not also become `exp_avg`'s.
    let ratio = exp_avg.div(&decode_square(&square_codes)?.sqrt()?)?;
    Ok([encode_ratio(&ratio, mean_noise)?, square_codes.to_dtype(DType::U8)?])
}

/// The nearest codes, for a rounding that happens once.
pub(crate) fn encode_nearest(moments: [&Tensor; 2]) -> Result<[Tensor; 2]> {
    let half = |bits: i64| Tensor::full(&[], f64::from(1 << (bits - 1)), DType::I32, moments[0].device());
    encode(moments, [&half(MEAN_NOISE_BITS)?, &half(SQUARE_NOISE_BITS)?])
}

fn encode_square(exp_avg_sq: &Tensor, noise: &Tensor) -> Result<Tensor> {
    let bits = clamp(&exp_avg_sq.reinterpret(DType::I32)?, MIN_SQUARE, MAX_SQUARE)?;
    let fine_part = clamp(&bits, FINE_START, FINE_END)?;
    add_(&fine_part, -FINE_START)?;
    add_(&bits, -MIN_SQUARE)?;
    let codes = shift_right(&bits.sub(&fine_part)?, COARSE_BITS)?;
    codes.add_(&fine_part)?;
    codes.add_(noise)?;
    shift_right(&codes, SQUARE_NOISE_BITS)
}

/// From codes in 32-bit integers.
fn decode_square(codes: &Tensor) -> Result<Tensor> {
    let fine_steps = clamp(codes, FINE_START_CODE, FINE_START_CODE + FINE_CODES)?;
    add_(&fine_steps, -FINE_START_CODE)?;
    let bits = codes.sub(&fine_steps)?;
    multiply_(&bits, 1 << COARSE_BITS)?;
    bits.add_(&fine_steps)?;
    multiply_(&bits, 1 << SQUARE_NOISE_BITS)?;
    add_(&bits, MIN_SQUARE)?;
    bits.reinterpret(DType::F32)
}

fn encode_ratio(ratio: &Tensor, noise: &Tensor) -> Result<Tensor> {
    let bits = ratio.abs()?.add_scalar(RATIO_OFFSET)?.reinterpret(DType::I32)?;
    add_(&bits, -ZERO_RATIO)?;
    bits.add_(noise)?;
    let magnitudes = clamp(&shift_right(&bits, MEAN_NOISE_BITS)?, 0, MAX_RATIO_CODE)?;
    magnitudes.to_dtype(DType::F32)?.mul(&sign(ratio)?)?.to_dtype(DType::I8)
}

fn decode_ratio(codes: &Tensor) -> Result<Tensor> {
    let codes = codes.to_dtype(DType::F32)?;
    let bits = codes.abs()?.to_dtype(DType::I32)?;
    multiply_(&bits, 1 << MEAN_NOISE_BITS)?;
    add_(&bits, ZERO_RATIO)?;
    bits.reinterpret(DType::F32)?.add_scalar(-RATIO_OFFSET)?.mul(&sign(&codes)?)
}

fn sign(values: &Tensor) -> Result<Tensor> {
    Ok(operator!("aten::sign", values)?.remove(0))
}

fn clamp(integers: &Tensor, low: i64, high: i64) -> Result<Tensor> {
    Ok(operator!("aten::clamp", integers, low, high)?.remove(0))
}

fn shift_right(integers: &Tensor, bits: i64) -> Result<Tensor> {
    Ok(operator!("aten::bitwise_right_shift.Tensor_Scalar", integers, bits)?.remove(0))
}

fn add_(integers: &Tensor, term: i64) -> Result<()> {
    operator!("aten::add_.Scalar", integers, term)?;
    Ok(())
}

fn multiply_(integers: &Tensor, factor: i64) -> Result<()> {
    operator!("aten::mul_.Scalar", integers, factor)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    fn vector<T: hasten_torch::Element>(values: &[T]) -> Tensor {
        Tensor::from_slice(values, &[values.len()], Device::CPU).unwrap()
    }

    /// The moments as they are after being stored with each of 4096 evenly spread noises.
    fn stored(exp_avg: f64, exp_avg_sq: f64) -> [Vec<f64>; 2] {
        let noise = |bits: i64, stride: i32| {
            vector(&(0..4096).map(|at| (at * stride % 4096) << (bits - 12)).collect::<Vec<i32>>())
        };
        let moments = [exp_avg, exp_avg_sq].map(|value| vector(&[value as f32; 4096]));
        let codes = encode(moments.each_ref(), [&noise(MEAN_NOISE_BITS, 1567), &noise(SQUARE_NOISE_BITS, 1)]).unwrap();
        decode(codes.each_ref()).unwrap().map(|moment| moment.to_vec().unwrap())
    }

    #[test]
    fn the_codes_mean_what_the_checkpoint_format_says() {
        let mean_codes = vector(&[0, 1, -16, 64, 127, -127]).to_dtype(DType::I8).unwrap();
        let moments = decode([&mean_codes, &vector(&[0_u8, 16, 232, 240, 240, 255])]).unwrap();
        let [exp_avg, exp_avg_sq] = moments.map(|moment| moment.to_vec::<f64>().unwrap());
        assert_eq!(exp_avg_sq, [MIN_GRADIENT.powi(2), 2_f64.powi(-56), 0.25, 1.0, 1.0, MAX_GRADIENT.powi(2)]);
        assert_eq!(exp_avg, [0.0, 2_f64.powi(-36), -0.031_25, 0.9375, 15.4375, -15.4375 * MAX_GRADIENT]);
    }

    #[test]
    fn every_pair_of_codes_comes_back_from_its_values() {
        let pairs = (-127..=127).flat_map(|mean| (0..=255).map(move |square| (mean, square)));
        let (means, squares): (Vec<i32>, Vec<u8>) = pairs.unzip();
        let moments = decode([&vector(&means).to_dtype(DType::I8).unwrap(), &vector(&squares)]).unwrap();
        let [mean_codes, square_codes] = encode_nearest(moments.each_ref()).unwrap();
        assert!(mean_codes.to_vec::<i32>().unwrap() == means);
        assert!(square_codes.to_vec::<u8>().unwrap() == squares);
    }

    #[test]
    fn rounding_keeps_the_mean() {
        for (exp_avg, exp_avg_sq) in [(0.1, 0.3), (-2.3e-5, 1.1e-10), (1e-9, 7e-15), (0.003, 1.7e-6)] {
            let means = stored(exp_avg, exp_avg_sq).map(|values| values.iter().sum::<f64>() / 4096.0);
            assert!((means[0] - exp_avg).abs() < 1e-4 * exp_avg_sq.sqrt(), "{means:?} for {exp_avg}");
            assert!((means[1] / exp_avg_sq - 1.0).abs() < 1e-4, "{means:?} for {exp_avg_sq}");
        }
    }

    #[test]
    fn what_is_beyond_the_codes_becomes_the_last_one() {
        let [exp_avg, exp_avg_sq] = stored(0.0, 0.0);
        assert!(exp_avg == vec![0.0; 4096] && exp_avg_sq == vec![MIN_GRADIENT.powi(2); 4096]);
        let [exp_avg, exp_avg_sq] = stored(f64::NEG_INFINITY, f64::INFINITY);
        assert!(exp_avg == vec![-15.4375 * MAX_GRADIENT; 4096] && exp_avg_sq == vec![MAX_GRADIENT.powi(2); 4096]);
    }
}
