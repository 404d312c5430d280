//! The GEMM microkernel: a tile of sums that stays in registers.

use super::product::Product;
use crate::simd::{Isa, prefetch};

pub(super) const ROWS: usize = 6;
/// How many rows of the right operand ahead to prefetch.
const PREFETCH_ROWS: usize = 8;

/// The columns of a whole tile, whose sums take three quarters of the registers.
pub(super) const fn columns<S: Isa>() -> usize {
    S::F32_LANES * if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// `output = addend + scale left right`, for at most [`ROWS`] by [`columns`]. The depth and the strides count words.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub(super) shape: [usize; 2],
    pub(super) depth: usize,
    /// Each operand is its first float and its row stride. `left` also has a column stride.
    pub(super) left: (*const f32, [usize; 2]),
    pub(super) right: (*const f32, usize),
    pub(super) scale: f32,
    pub(super) addend: Option<(*const f32, usize)>,
    pub(super) output: (*mut f32, usize),
}

impl Tile {
    /// # Safety
    /// Each pointer reaches its whole operand, and each row of `right` can be read to the end of its last vector.
    #[inline(always)]
    pub(super) unsafe fn compute<S: Isa, P: Product>(&self, simd: S) {
        // SAFETY: the sizes cover the tile's, and the caller promises the rest.
        unsafe {
            match self.shape[1].div_ceil(S::F32_LANES) {
                1 => self.of_width::<S, P, 1>(simd),
                3 if columns::<S>() > 2 * S::F32_LANES => self.of_width::<S, P, 3>(simd),
                4 if columns::<S>() > 2 * S::F32_LANES => self.of_width::<S, P, 4>(simd),
                _ => self.of_width::<S, P, 2>(simd),
            }
        }
    }

    #[inline(always)]
    unsafe fn of_width<S: Isa, P: Product, const VECTORS: usize>(&self, simd: S) {
        // Each size is a function of its own, so that the compiler has every register for its loop.
        macro_rules! by_rows {
            ($($rows:literal)*) => {
                match self.shape[0] {
                    // SAFETY: as the caller promises.
                    $($rows => out_of_line(simd, #[inline(always)] || unsafe { self.of_size::<S, P, $rows, VECTORS>(simd) }),)*
                    _ => unreachable!("a tile has from one to six rows"),
                }
            };
        }
        by_rows!(1 2 3 4 5 6);
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "these loops are unrolled into registers")]
    unsafe fn of_size<S: Isa, P: Product, const HEIGHT: usize, const VECTORS: usize>(&self, simd: S) {
        let Self { left: (mut left, [row_step, depth_step]), right: (mut right, right_step), output, .. } = *self;
        for row in 0..HEIGHT {
            for line in 0..(VECTORS * S::F32_LANES).div_ceil(16) {
                prefetch(output.0.wrapping_add(row * output.1 + 16 * line));
            }
        }
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; HEIGHT];
        for _ in 0..self.depth {
            for line in 0..VECTORS * S::F32_LANES / 16 {
                prefetch(right.wrapping_add(PREFETCH_ROWS * right_step + 16 * line));
            }
            // SAFETY: both pointers are at one of the `depth` places that the caller promises.
            unsafe {
                let factors = right.cast::<[S::f32s; VECTORS]>().read_unaligned();
                for row in 0..HEIGHT {
                    let value = simd.splat_f32s(*left.add(row * row_step));
                    for vector in 0..VECTORS {
                        sums[row][vector] = P::mul_add(simd, value, factors[vector], sums[row][vector]);
                    }
                }
            }
            left = left.wrapping_add(depth_step);
            right = right.wrapping_add(right_step);
        }

        let scale = simd.splat_f32s(self.scale);
        let zero = simd.splat_f32s(0.0);
        let last_vector_mask = simd.mask_between_m32s(0, (self.shape[1] - (VECTORS - 1) * S::F32_LANES) as u32);
        let is_whole = self.shape[1] == VECTORS * S::F32_LANES;
        for row in 0..HEIGHT {
            for vector in 0..VECTORS {
                let at = vector * S::F32_LANES;
                let is_masked = vector + 1 == VECTORS && !is_whole;
                // SAFETY: the mask keeps the last vector within the tile's columns.
                unsafe {
                    let addend = match self.addend {
                        None => zero,
                        Some((addend, step)) if is_masked => {
                            simd.mask_load_ptr_f32s(last_vector_mask, addend.add(row * step + at))
                        }
                        Some((addend, step)) => addend.add(row * step + at).cast::<S::f32s>().read_unaligned(),
                    };
                    let place = output.0.add(row * output.1 + at);
                    let value = simd.mul_add_e_f32s(sums[row][vector], scale, addend);
                    if is_masked {
                        simd.mask_store_ptr_f32s(last_vector_mask, place, value);
                    } else {
                        place.cast::<S::f32s>().write_unaligned(value);
                    }
                }
            }
        }
    }
}

/// Runs `body` as a function of its own, with the processor's vector features.
#[inline(never)]
fn out_of_line<S: Isa>(simd: S, body: impl FnOnce()) {
    simd.vectorize(body);
}
