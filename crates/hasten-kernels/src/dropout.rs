//! Dropout whose mask is a hash of the seed and the place, so that backward computes it again and nothing stores it.

use pulp::Simd;

use crate::rows::{Row, for_rows};
use crate::simd::{Lanes, steps, with_simd};
use crate::{Matrix, MatrixMut, Threads};

/// One mask.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    seed: u64,
    /// An element whose hash is below this is dropped.
    threshold: u32,
    factor: f32,
}

/// The mask of one row.
#[derive(Clone, Copy)]
pub(crate) struct RowMask(Dropout, [u32; 2]);

impl Dropout {
    /// It zeroes each element with probability `rate`, which is below 1, and scales up the rest.
    pub fn new(rate: f64, seed: u64) -> Self {
        Self { seed, threshold: (rate * 2_f64.powi(32)) as u32, factor: (1.0 - rate).recip() as f32 }
    }

    /// Multiplies by the mask, which is also what backward does to the gradient.
    pub fn apply(self, threads: Threads, input: Matrix, output: MatrixMut) {
        for_rows(threads, ([input], [output]), 0, |Row { index, inputs: [input], outputs: [output], .. }| {
            let mask = self.row(index);
            with_simd!(|simd| for at in steps(simd, input.len()) {
                (Lanes::load(simd, input, at) * mask.lanes(simd, at)).store(output, at);
            });
        });
    }

    /// Its keys are SplitMix64's output at that place.
    #[inline(always)]
    pub(crate) fn row(self, row: usize) -> RowMask {
        let mut bits = self.seed.wrapping_add((row as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15));
        for (shift, multiplier) in [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1)] {
            bits = (bits ^ bits >> shift).wrapping_mul(multiplier);
        }
        RowMask(self, [bits as u32, (bits >> 32) as u32])
    }
}

impl RowMask {
    /// The factors of the columns from `at`: MurmurHash3's finaliser, with a key before each round.
    #[inline(always)]
    pub(crate) fn lanes<S: Simd>(self, simd: S, at: usize) -> Lanes<S> {
        const OFFSETS: [u32; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
        let Self(Dropout { threshold, factor, .. }, keys) = self;
        let offsets = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&OFFSETS[..S::U32_LANES]));
        let mut bits = simd.mul_u32s(simd.add_u32s(offsets, simd.splat_u32s(at as u32)), simd.splat_u32s(0x9E37_79B9));
        for (key, shift, multiplier) in [(keys[0], 16, 0x85EB_CA6B), (keys[1], 13, 0xC2B2_AE35)] {
            bits = simd.add_u32s(bits, simd.splat_u32s(key));
            bits = simd.xor_u32s(bits, simd.wrapping_dyn_shr_u32s(bits, simd.splat_u32s(shift)));
            bits = simd.mul_u32s(bits, simd.splat_u32s(multiplier));
        }
        let is_dropped = simd.less_than_u32s(bits, simd.splat_u32s(threshold));
        Lanes(simd, simd.select_f32s(is_dropped, simd.splat_f32s(0.0), simd.splat_f32s(factor)))
    }
}
