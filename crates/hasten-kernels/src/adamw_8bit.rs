//! One step of AdamW on moments of a byte each. `optim/codes.rs` in the crate `hasten` defines the codes.

use bytemuck::Pod;

use crate::simd::with_simd;
use crate::{Float, Threads};

const ELEMENTS_PER_TASK: usize = 32 << 10;
/// The elements that are skipped together if they have never had a gradient, as most of an embedding table has not.
const STRETCH: usize = 256;

const MAX_GRADIENT: f32 = 32_768.0;
const SQUARE_NOISE_BITS: i32 = 21;
const COARSE_BITS: i32 = 3;
const MIN_SQUARE: i32 = bits_of_power(-88);
const MAX_SQUARE: i32 = bits_of_power(30);
const FINE_START: i32 = bits_of_power(-56);
const FINE_END: i32 = bits_of_power(0);
const FINE_START_CODE: i32 = (FINE_START - MIN_SQUARE) >> (SQUARE_NOISE_BITS + COARSE_BITS);
const FINE_CODES: i32 = (FINE_END - FINE_START) >> SQUARE_NOISE_BITS;
const MEAN_NOISE_BITS: i32 = 19;
const RATIO_OFFSET: f32 = 0.0625;
const ZERO_RATIO: i32 = bits_of_power(-4);
const MAX_RATIO_CODE: i32 = 127;

const fn bits_of_power(exponent: i32) -> i32 {
    (exponent + 127) << 23
}

/// A type that weights and gradients are stored in: `f32`, or `u16` for the bits of a bf16.
trait StoredFloat: Pod + Send + Sync {
    fn upcast(self) -> f32;

    /// Rounds up or down by 16 random bits, if the type is the narrower.
    fn round(value: f32, noise: i32) -> Self;
}

impl StoredFloat for f32 {
    #[inline(always)]
    fn upcast(self) -> f32 {
        self
    }

    #[inline(always)]
    fn round(value: f32, _: i32) -> Self {
        value
    }
}

impl StoredFloat for u16 {
    #[inline(always)]
    fn upcast(self) -> f32 {
        f32::from_bits(u32::from(self) << 16)
    }

    #[inline(always)]
    fn round(value: f32, noise: i32) -> Self {
        // The carry would turn a NaN whose bits are all ones into a zero.
        if value.is_nan() { 0x7FC0 } else { ((to_bits(value) + noise) >> 16) as u16 }
    }
}

/// Where the elements of a step lie in the whole weight: they are a stretch of a slice, which is runs with gaps between.
#[derive(Clone, Copy, Debug)]
pub struct Positions {
    /// The index of the first element in the slice.
    pub start: usize,
    /// The position of the slice's first element.
    pub offset: usize,
    /// The length of a run.
    pub run: usize,
    /// The elements between two runs.
    pub gap: usize,
}

/// The numbers of one update.
#[derive(Clone, Copy, Debug)]
pub struct AdamW8bit {
    /// What each gradient is divided by.
    pub grad_scale: f32,
    /// What weight decay multiplies a parameter by.
    pub decay: f32,
    /// The old `exp_avg`'s share of the new one, and the gradient's.
    pub mean_shares: [f32; 2],
    /// The old `exp_avg_sq`'s share of the new one, and the squared gradient's.
    pub square_shares: [f32; 2],
    /// `ε`, which is not zero.
    pub epsilon: f32,
    /// The learning rate.
    pub lr: f32,
}

impl AdamW8bit {
    /// Updates a parameter and its codes of `exp_avg` and `exp_avg_sq`, from its gradient and the noise.
    ///
    /// `floats` are the types of the parameter and the gradient: fp32 or bf16, and the gradient's not the narrower.
    /// The noise is three rows of `i32`s: for `exp_avg`, `exp_avg_sq` and the parameter. An element takes the column of
    /// its position, modulo their length.
    pub fn step(
        &self,
        threads: Threads,
        floats: [Float; 2],
        positions: Positions,
        read: [&[u8]; 2],
        updated: [&mut [u8]; 3],
    ) {
        match floats {
            [Float::F32, Float::F32] => self.step_in::<f32, f32>(threads, positions, read, updated),
            [Float::Bf16, Float::F32] => self.step_in::<u16, f32>(threads, positions, read, updated),
            [Float::Bf16, Float::Bf16] => self.step_in::<u16, u16>(threads, positions, read, updated),
            _ => panic!("the types of an update: {floats:?}"),
        }
    }

    fn step_in<P: StoredFloat, G: StoredFloat>(
        &self,
        threads: Threads,
        positions: Positions,
        [grad, noise]: [&[u8]; 2],
        [param, mean_codes, square_codes]: [&mut [u8]; 3],
    ) {
        let grad: &[G] = bytemuck::cast_slice(grad);
        let noise: &[i32] = bytemuck::cast_slice(noise);
        let param: &mut [P] = bytemuck::cast_slice_mut(param);
        let lengths = [param.len(), mean_codes.len(), square_codes.len()];
        assert_eq!(lengths, [grad.len(); 3], "the lengths of an update");

        let codes = mean_codes.chunks_mut(ELEMENTS_PER_TASK).zip(square_codes.chunks_mut(ELEMENTS_PER_TASK));
        let tasks = param.chunks_mut(ELEMENTS_PER_TASK).zip(grad.chunks(ELEMENTS_PER_TASK)).zip(codes).enumerate();
        // A single task wakes no other thread.
        let threads = threads.for_cycles(grad.len().saturating_sub(ELEMENTS_PER_TASK));
        threads.for_each(tasks, |(task, ((param, grad), codes)), (): &mut ()| {
            let positions = Positions { start: positions.start + task * ELEMENTS_PER_TASK, ..positions };
            with_simd!(|_simd| self.step_task(positions, noise, param, grad, codes.into()));
        });
    }

    /// Cuts a task into stretches whose noise lies together.
    #[inline(always)]
    fn step_task<P: StoredFloat, G: StoredFloat>(
        &self,
        Positions { start, offset, run, gap }: Positions,
        noise: &[i32],
        param: &mut [P],
        grad: &[G],
        [mean_codes, square_codes]: [&mut [u8]; 2],
    ) {
        let period = noise.len() / 3;
        let mut done = 0;
        while done < grad.len() {
            let index = start + done;
            let column = (offset + index + index / run * gap) % period;
            let length = STRETCH.min(grad.len() - done).min(period - column).min(run - index % run);
            let stretch = done..done + length;
            let noise = [&noise[column..], &noise[period + column..], &noise[2 * period + column..]];
            let codes = [&mut mean_codes[stretch.clone()], &mut square_codes[stretch.clone()]];
            self.step_stretch(noise, &mut param[stretch.clone()], &grad[stretch], codes);
            done += length;
        }
    }

    #[inline(always)]
    #[allow(clippy::float_cmp, reason = "only a factor of exactly one changes nothing")]
    fn step_stretch<P: StoredFloat, G: StoredFloat>(
        &self,
        [mean_noise, square_noise, param_noise]: [&[i32]; 3],
        param: &mut [P],
        grad: &[G],
        [mean_codes, square_codes]: [&mut [u8]; 2],
    ) {
        let zeros_change_nothing = self.decay == 1.0 && self.grad_scale.abs() > 0.0;
        if zeros_change_nothing && is_zero(square_codes) && is_zero(mean_codes) && is_zero(bytemuck::cast_slice(grad)) {
            return;
        }
        let codes = mean_codes.iter_mut().zip(square_codes);
        let noise = mean_noise.iter().zip(square_noise).zip(param_noise);
        for (((param, grad), (mean_code, square_code)), noise) in param.iter_mut().zip(grad).zip(codes).zip(noise) {
            let ((mean_noise, square_noise), param_noise) = noise;
            let exp_avg_sq = decode_square(i32::from(*square_code));
            let exp_avg = decode_ratio(i32::from(mean_code.cast_signed())) * exp_avg_sq.sqrt();

            let grad = (grad.upcast() / self.grad_scale).clamp(-MAX_GRADIENT, MAX_GRADIENT);
            let exp_avg = exp_avg * self.mean_shares[0] + grad * self.mean_shares[1];
            let exp_avg_sq = exp_avg_sq * self.square_shares[0] + grad * grad * self.square_shares[1];
            let change = exp_avg / (exp_avg_sq.sqrt() + self.epsilon) * self.lr;
            *param = P::round(param.upcast() * self.decay - change, *param_noise);

            let new_square_code = encode_square(exp_avg_sq, *square_noise);
            *square_code = new_square_code as u8;
            *mean_code = encode_ratio(exp_avg / decode_square(new_square_code).sqrt(), *mean_noise) as u8;
        }
    }
}

#[inline(always)]
fn to_bits(value: f32) -> i32 {
    value.to_bits().cast_signed()
}

#[inline(always)]
fn from_bits(bits: i32) -> f32 {
    f32::from_bits(bits.cast_unsigned())
}

#[inline(always)]
fn encode_square(exp_avg_sq: f32, noise: i32) -> i32 {
    let bits = to_bits(exp_avg_sq).clamp(MIN_SQUARE, MAX_SQUARE);
    let fine_part = bits.clamp(FINE_START, FINE_END) - FINE_START;
    let coarse_part = (bits - MIN_SQUARE - fine_part) >> COARSE_BITS;
    (coarse_part + fine_part + noise) >> SQUARE_NOISE_BITS
}

#[inline(always)]
fn decode_square(code: i32) -> f32 {
    let fine_steps = (code - FINE_START_CODE).clamp(0, FINE_CODES);
    let steps = ((code - fine_steps) << COARSE_BITS) + fine_steps;
    from_bits(MIN_SQUARE + (steps << SQUARE_NOISE_BITS))
}

#[inline(always)]
fn encode_ratio(ratio: f32, noise: i32) -> i32 {
    let bits = to_bits(ratio.abs() + RATIO_OFFSET) - ZERO_RATIO;
    let magnitude = ((bits + noise) >> MEAN_NOISE_BITS).clamp(0, MAX_RATIO_CODE);
    if ratio < 0.0 { -magnitude } else { magnitude }
}

#[inline(always)]
fn decode_ratio(code: i32) -> f32 {
    let magnitude = from_bits(ZERO_RATIO + (code.abs() << MEAN_NOISE_BITS)) - RATIO_OFFSET;
    if code < 0 { -magnitude } else { magnitude }
}

/// It reads on past the first byte that is not zero, so that it is vectorised.
#[inline(always)]
fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |bits, byte| bits | byte) == 0
}
