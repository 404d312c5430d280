//! The instruction at the heart of a matmul. Its operands are 32-bit words, and its sums are in 32 bits.

use crate::simd::Isa;

pub(super) trait Product {
    /// The steps of the inner dimension that a word holds.
    const DEPTH: usize;

    fn mul_add<S: Isa>(simd: S, left: S::f32s, right: S::f32s, sums: S::f32s) -> S::f32s;
}

/// A word is a float.
pub(super) struct Fp32;

impl Product for Fp32 {
    const DEPTH: usize = 1;

    #[inline(always)]
    fn mul_add<S: Isa>(simd: S, left: S::f32s, right: S::f32s, sums: S::f32s) -> S::f32s {
        simd.mul_add_e_f32s(left, right, sums)
    }
}

/// A word is two bf16 numbers, and one instruction adds both products. It needs [`has_bf16_dot`](crate::has_bf16_dot).
pub(super) struct Bf16Pairs;

impl Product for Bf16Pairs {
    const DEPTH: usize = 2;

    #[inline(always)]
    fn mul_add<S: Isa>(simd: S, left: S::f32s, right: S::f32s, sums: S::f32s) -> S::f32s {
        // SAFETY: `Matmul::is_in_pairs` has found the instruction.
        unsafe { simd.dot_bf16(left, right, sums) }
    }
}

/// As [`Bf16Pairs`], in the instructions of any processor, so that all the code around that one is tested on any.
#[cfg(test)]
pub(super) struct EmulatedPairs;

#[cfg(test)]
impl Product for EmulatedPairs {
    const DEPTH: usize = 2;

    #[inline(always)]
    fn mul_add<S: Isa>(simd: S, left: S::f32s, right: S::f32s, sums: S::f32s) -> S::f32s {
        simd.emulate_dot_bf16(left, right, sums)
    }
}
