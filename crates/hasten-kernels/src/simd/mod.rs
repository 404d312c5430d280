//! The choice of an instruction set, and what the kernels need of one beyond `pulp`.

mod lanes;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

use pulp::{Arch, Simd};

pub(crate) use self::lanes::{Lanes, dot, vector_starts};

/// The side of the squares that [`Isa::transpose`] takes.
pub(crate) const SQUARE: usize = 8;

/// Each conversion reads one vector's worth from the start of `bytes`. The defaults are left to the compiler.
pub(crate) trait Isa: Simd {
    #[inline(always)]
    fn upcast_bf16(self, bytes: &[u8]) -> Self::f32s {
        by_lane::<Self, 2>(bytes, |pair| f32::from_bits(u32::from(u16::from_ne_bytes(pair)) << 16))
    }

    #[inline(always)]
    fn upcast_f16(self, bytes: &[u8]) -> Self::f32s {
        by_lane::<Self, 2>(bytes, |pair| half::f16::from_ne_bytes(pair).to_f32())
    }

    #[inline(always)]
    fn upcast_i8(self, bytes: &[u8]) -> Self::f32s {
        by_lane::<Self, 1>(bytes, |[code]| f32::from(code as i8))
    }

    /// The table's entries for the high or the low half of each byte.
    #[inline(always)]
    fn look_up(self, bytes: &[u8], is_high: bool, table: &[f32; 16]) -> Self::f32s {
        by_lane::<Self, 1>(bytes, |[codes]| table[usize::from(if is_high { codes >> 4 } else { codes & 15 })])
    }

    /// The first and the second bf16 number of each word.
    #[inline(always)]
    fn split_bf16_pairs(self, words: Self::f32s) -> [Self::f32s; 2] {
        let bits = self.transmute_u32s_f32s(words);
        let firsts = self.wrapping_dyn_shl_u32s(bits, self.splat_u32s(16));
        let seconds = self.and_u32s(bits, self.splat_u32s(0xFFFF_0000));
        [self.transmute_f32s_u32s(firsts), self.transmute_f32s_u32s(seconds)]
    }

    /// Adds to each sum both products of a word of `left` and of `right`, each of which holds two bf16 numbers.
    ///
    /// # Safety
    /// [`has_bf16_dot`] is true.
    #[inline(always)]
    unsafe fn dot_bf16(self, left: Self::f32s, right: Self::f32s, sums: Self::f32s) -> Self::f32s {
        self.emulate_dot_bf16(left, right, sums)
    }

    #[inline(always)]
    fn emulate_dot_bf16(self, left: Self::f32s, right: Self::f32s, sums: Self::f32s) -> Self::f32s {
        let [left_firsts, left_seconds] = self.split_bf16_pairs(left);
        let [right_firsts, right_seconds] = self.split_bf16_pairs(right);
        self.mul_add_e_f32s(left_firsts, right_firsts, self.mul_add_e_f32s(left_seconds, right_seconds, sums))
    }

    #[inline(always)]
    fn transpose(self, rows: [[f32; SQUARE]; SQUARE]) -> [[f32; SQUARE]; SQUARE] {
        std::array::from_fn(|column| rows.map(|row| row[column]))
    }
}

impl Isa for pulp::Scalar {}
#[cfg(target_arch = "aarch64")]
impl Isa for pulp::aarch64::Neon {}

#[inline(always)]
fn by_lane<S: Simd, const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f32) -> S::f32s {
    let mut vector: [S::f32s; 1] = bytemuck::Zeroable::zeroed();
    for (lane, code) in bytemuck::cast_slice_mut(&mut vector).iter_mut().zip(bytes[..N * S::F32_LANES].as_chunks().0) {
        *lane = convert(*code);
    }
    vector[0]
}

/// Asks for a cache line ahead of its use. Any address will do.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch(address.cast());
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// A way to read a matrix from memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "no other processor has been timed"))]
pub(crate) enum ReadOrder {
    /// Several streams that lie far apart, which the hardware prefetcher follows.
    Streams,
    /// The same, each with [`prefetch`].
    PrefetchedStreams,
    /// One stream, with [`prefetch`].
    Sequential,
}

/// The way in which one core of this processor gets the most from memory.
pub(crate) fn read_order() -> ReadOrder {
    #[cfg(target_arch = "x86_64")]
    return *x86::READ_ORDER;
    #[cfg(not(target_arch = "x86_64"))]
    ReadOrder::Streams
}

pub(crate) fn arch() -> Arch {
    static CHOSEN: LazyLock<Arch> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        return x86::choose(std::env::var("ATEN_CPU_CAPABILITY").ok().as_deref());
        #[cfg(not(target_arch = "x86_64"))]
        Arch::new()
    });
    *CHOSEN
}

/// Whether the kernels have vector instructions here. Without them they are right, but slow.
///
/// As in PyTorch, `ATEN_CPU_CAPABILITY` set to `avx2` or `default` holds an x86 processor to older instructions.
pub fn is_vectorised() -> bool {
    !matches!(arch(), Arch::Scalar)
}

/// Whether the kernels have an instruction here that multiplies bf16 numbers, two for each float's place.
pub fn has_bf16_dot() -> bool {
    #[cfg(target_arch = "x86_64")]
    return matches!(arch(), Arch::V4(_)) && is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Makes a closure one that is called once. Any other would be called through a shim that need not be inlined.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) fn once<T, F: FnOnce() -> T>(body: F) -> F {
    body
}

/// Compiles an expression once for each instruction set, and evaluates it with the processor's.
///
/// Unlike `pulp`'s dispatch it enables F16C, and its functions have their kernel's name in a profile.
macro_rules! with_simd {
    (|$simd:ident| $body:expr) => {
        match $crate::simd::arch() {
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V4($simd) => with_simd!(avx512, "avx512f,avx512bw,avx512cd,avx512dq,avx512vl", $body),
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V3($simd) => with_simd!(avx2, "avx2,fma,f16c", $body),
            #[cfg(target_arch = "aarch64")]
            pulp::Arch::Neon($simd) => $body,
            _ => {
                let $simd = pulp::Scalar;
                $body
            }
        }
    };
    ($name:ident, $features:literal, $body:expr) => {{
        #[target_feature(enable = $features)]
        fn $name<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        let body = $crate::simd::once(
            #[inline(always)]
            || $body,
        );
        // SAFETY: `arch` found these features.
        unsafe { $name(body) }
    }};
}
pub(crate) use with_simd;
