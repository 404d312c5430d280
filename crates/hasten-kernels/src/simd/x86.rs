//! AVX2 and AVX-512. A value of `V3` or `V4` proves that the processor has them.

#[allow(clippy::wildcard_imports, reason = "they are all intrinsics")]
use std::arch::x86_64::*;
use std::sync::LazyLock;

use bytemuck::{cast, pod_read_unaligned};
use pulp::Arch;
use pulp::x86::{V3, V4};

use super::{Isa, ReadOrder, SQUARE};

/// As measured on a Xeon, on Zen 3 and on Zen 5, which Zen 4 is taken to resemble. SSE4a tells AMD's processors from Intel's.
pub(super) static READ_ORDER: LazyLock<ReadOrder> = LazyLock::new(|| {
    if !is_x86_feature_detected!("sse4a") {
        ReadOrder::PrefetchedStreams
    } else if is_x86_feature_detected!("avx512f") {
        ReadOrder::Sequential
    } else {
        ReadOrder::Streams
    }
});

pub(super) fn choose(ceiling: Option<&str>) -> Arch {
    match ceiling {
        _ if !is_x86_feature_detected!("f16c") => Arch::Scalar,
        Some("default") => Arch::Scalar,
        Some("avx2") => V3::try_new().map_or(Arch::Scalar, Arch::V3),
        _ => Arch::new(),
    }
}

#[inline(always)]
pub(super) fn prefetch(address: *const i8) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address) }
}

impl Isa for V3 {
    #[inline(always)]
    fn upcast_bf16(self, bytes: &[u8]) -> Self::f32s {
        // SAFETY: `self` proves AVX2.
        cast(unsafe { _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(pod_read_unaligned(&bytes[..16]))) })
    }

    #[inline(always)]
    fn upcast_f16(self, bytes: &[u8]) -> Self::f32s {
        // SAFETY: `choose` gives a `V3` only with F16C.
        cast(unsafe { _mm256_cvtph_ps(pod_read_unaligned(&bytes[..16])) })
    }

    #[inline(always)]
    fn upcast_i8(self, bytes: &[u8]) -> Self::f32s {
        // SAFETY: `self` proves AVX2.
        cast(unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(pod_read_unaligned(&bytes[..8])))) })
    }

    #[inline(always)]
    fn look_up(self, bytes: &[u8], is_high: bool, table: &[f32; 16]) -> Self::f32s {
        let [lower, upper]: [__m256; 2] = cast(*table);
        // SAFETY: `self` proves AVX2.
        unsafe {
            let pairs = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(pod_read_unaligned(&bytes[..8])));
            let codes = if is_high { _mm256_srli_epi32::<4>(pairs) } else { pairs };
            // A permutation reads three bits of a code, and a blend reads the sign.
            let is_upper = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes));
            cast(_mm256_blendv_ps(
                _mm256_permutevar8x32_ps(lower, codes),
                _mm256_permutevar8x32_ps(upper, codes),
                is_upper,
            ))
        }
    }

    #[inline(always)]
    fn transpose(self, rows: [[f32; SQUARE]; SQUARE]) -> [[f32; SQUARE]; SQUARE] {
        let rows: [__m256; SQUARE] = cast(rows);
        let mut fours = rows;
        let mut columns = rows;
        // SAFETY: `self` proves AVX2.
        unsafe {
            for at in [0, 4] {
                let first = [_mm256_unpacklo_ps(rows[at], rows[at + 1]), _mm256_unpackhi_ps(rows[at], rows[at + 1])];
                let second =
                    [_mm256_unpacklo_ps(rows[at + 2], rows[at + 3]), _mm256_unpackhi_ps(rows[at + 2], rows[at + 3])];
                for half in 0..2 {
                    fours[at + 2 * half] = _mm256_shuffle_ps::<0x44>(first[half], second[half]);
                    fours[at + 2 * half + 1] = _mm256_shuffle_ps::<0xEE>(first[half], second[half]);
                }
            }
            for at in 0..4 {
                columns[at] = _mm256_permute2f128_ps::<0x20>(fours[at], fours[at + 4]);
                columns[at + 4] = _mm256_permute2f128_ps::<0x31>(fours[at], fours[at + 4]);
            }
        }
        cast(columns)
    }
}

/// In assembly, because the intrinsic would be inlined only into a third copy of each kernel, compiled for its feature.
///
/// # Safety
/// The processor has AVX512-BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn vdpbf16ps(mut sums: __m512, left: __m512, right: __m512) -> __m512 {
    // SAFETY: as the caller promises. It touches only these registers.
    unsafe {
        std::arch::asm!(
            "vdpbf16ps {sums}, {left}, {right}",
            sums = inout(zmm_reg) sums,
            left = in(zmm_reg) left,
            right = in(zmm_reg) right,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Isa for V4 {
    #[inline(always)]
    unsafe fn dot_bf16(self, left: Self::f32s, right: Self::f32s, sums: Self::f32s) -> Self::f32s {
        // SAFETY: as the caller promises.
        cast(unsafe { vdpbf16ps(cast(sums), cast(left), cast(right)) })
    }

    #[inline(always)]
    fn upcast_bf16(self, bytes: &[u8]) -> Self::f32s {
        // SAFETY: `self` proves AVX-512.
        cast(unsafe { _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(pod_read_unaligned(&bytes[..32]))) })
    }

    #[inline(always)]
    fn upcast_f16(self, bytes: &[u8]) -> Self::f32s {
        // SAFETY: `self` proves AVX-512.
        cast(unsafe { _mm512_cvtph_ps(pod_read_unaligned(&bytes[..32])) })
    }

    #[inline(always)]
    fn upcast_i8(self, bytes: &[u8]) -> Self::f32s {
        // SAFETY: `self` proves AVX-512.
        cast(unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(pod_read_unaligned(&bytes[..16]))) })
    }

    #[inline(always)]
    fn look_up(self, bytes: &[u8], is_high: bool, table: &[f32; 16]) -> Self::f32s {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            let pairs = _mm512_cvtepu8_epi32(pod_read_unaligned(&bytes[..16]));
            cast(_mm512_permutexvar_ps(if is_high { _mm512_srli_epi32::<4>(pairs) } else { pairs }, cast(*table)))
        }
    }

    #[inline(always)]
    fn transpose(self, rows: [[f32; SQUARE]; SQUARE]) -> [[f32; SQUARE]; SQUARE] {
        V3::transpose(*self, rows)
    }
}
