//! A vector of floats with the usual operators.

use std::ops::{Add, Div, Mul, Sub};

use pulp::Simd;

#[derive(Clone, Copy)]
pub(crate) struct Lanes<S: Simd>(pub(crate) S, pub(crate) S::f32s);

/// Where each vector of a slice of this length starts. The last may be partial.
#[inline(always)]
pub(crate) fn vector_starts<S: Simd>(_: S, length: usize) -> impl Iterator<Item = usize> {
    (0..length).step_by(S::F32_LANES)
}

#[inline(always)]
pub(crate) fn dot<S: Simd>(simd: S, first: &[f32], second: &[f32]) -> f32 {
    let mut sum = Lanes::splat(simd, 0.0);
    for at in vector_starts(simd, first.len()) {
        sum = Lanes::load(simd, first, at).mul_add(Lanes::load(simd, second, at), sum);
    }
    sum.sum()
}

macro_rules! operators {
    ($($operator:ident $method:ident $instruction:ident),*) => {$(
        impl<S: Simd> $operator for Lanes<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$instruction(self.1, other.1))
            }
        }

        impl<S: Simd> $operator<f32> for Lanes<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(Self::splat(self.0, other))
            }
        }
    )*};
}

operators!(Add add add_f32s, Sub sub sub_f32s, Mul mul mul_f32s, Div div div_f32s);

impl<S: Simd> Lanes<S> {
    #[inline(always)]
    pub(crate) fn splat(simd: S, value: f32) -> Self {
        Self(simd, simd.splat_f32s(value))
    }

    /// Lanes past the end of the slice are zero.
    #[inline(always)]
    pub(crate) fn load(simd: S, values: &[f32], at: usize) -> Self {
        match values.get(at..at + S::F32_LANES) {
            Some(whole) => Self(simd, bytemuck::pod_read_unaligned(bytemuck::cast_slice(whole))),
            None => Self(simd, simd.partial_load_f32s(&values[at..])),
        }
    }

    /// Lanes past the end of the slice are `filler`.
    #[inline(always)]
    pub(crate) fn load_or(simd: S, values: &[f32], at: usize, filler: f32) -> Self {
        let loaded = Self::load(simd, values, at);
        if at + S::F32_LANES <= values.len() {
            return loaded;
        }
        let is_inside = simd.mask_between_m32s(0, (values.len() - at) as u32).mask();
        Self(simd, simd.select_f32s(is_inside, loaded.1, simd.splat_f32s(filler)))
    }

    /// Lanes past the end of the slice are dropped.
    #[inline(always)]
    pub(crate) fn store(self, values: &mut [f32], at: usize) {
        match values.get_mut(at..at + S::F32_LANES) {
            Some(whole) => whole.copy_from_slice(bytemuck::cast_slice(&[self.1])),
            None => self.0.partial_store_f32s(&mut values[at..], self.1),
        }
    }

    #[inline(always)]
    pub(crate) fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(self.0, self.0.mul_add_e_f32s(self.1, factor.1, term.1))
    }

    #[inline(always)]
    pub(crate) fn abs(self) -> Self {
        Self(self.0, self.0.abs_f32s(self.1))
    }

    #[inline(always)]
    pub(crate) fn max(self, other: Self) -> Self {
        Self(self.0, self.0.max_f32s(self.1, other.1))
    }

    #[inline(always)]
    pub(crate) fn sum(self) -> f32 {
        self.0.reduce_sum_f32s(self.1)
    }

    /// The maximum of the values and `floor`.
    #[inline(always)]
    pub(crate) fn max_of(simd: S, values: &[f32], floor: f32) -> f32 {
        let mut maxima = Self::splat(simd, floor);
        for at in vector_starts(simd, values.len()) {
            maxima = maxima.max(Self::load_or(simd, values, at, floor));
        }
        simd.reduce_max_f32s(maxima.1)
    }

    /// `below` where this is below `limit`, and elsewhere `other`.
    #[inline(always)]
    pub(crate) fn select_below(self, limit: f32, below: Self, other: Self) -> Self {
        let simd = self.0;
        Self(simd, simd.select_f32s(simd.less_than_f32s(self.1, simd.splat_f32s(limit)), below.1, other.1))
    }

    /// With the highest power's coefficient first.
    #[inline(always)]
    pub(crate) fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut sum = Self::splat(self.0, coefficients[0]);
        for coefficient in &coefficients[1..] {
            sum = sum.mul_add(self, Self::splat(self.0, *coefficient));
        }
        sum
    }

    /// For arguments up to 88. Results below e⁻⁶⁰ are zero: they change no sum, and subnormal ones slow matmuls down.
    #[inline(always)]
    pub(crate) fn exp(self) -> Self {
        // Adding it rounds to a whole number, and leaves that number's biased exponent in the lowest bits.
        const SHIFTER: f32 = 12_582_912.0 + 127.0;
        const LN_2_HEAD: f32 = 355.0 / 512.0;
        const LN_2_TAIL: f32 = (std::f64::consts::LN_2 - LN_2_HEAD as f64) as f32;
        const TAYLOR: [f32; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
        let simd = self.0;
        let shifted = self.polynomial([std::f32::consts::LOG2_E, SHIFTER]);
        let whole = shifted - SHIFTER;
        let rest = whole.mul_add(Self::splat(simd, -LN_2_TAIL), whole.mul_add(Self::splat(simd, -LN_2_HEAD), self));
        let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(shifted.1), simd.splat_u32s(23));
        let value = rest.polynomial(TAYLOR) * Self(simd, simd.transmute_f32s_u32s(power));
        self.select_below(-60.0, Self::splat(simd, 0.0), value)
    }

    /// `cap tanh(self / cap)`.
    #[inline(always)]
    pub(crate) fn softcap(self, cap: f32) -> Self {
        const TAYLOR: [f32; 5] = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
        let ratio = self * cap.recip();
        // Near zero, the quotient below would lose digits.
        let near_zero = self * (ratio * ratio).polynomial(TAYLOR);
        let exp = (ratio.abs() * -2.0).exp();
        let magnitude = exp.polynomial([-cap, cap]) / (exp + 1.0);
        ratio.abs().select_below(0.25, near_zero, self.select_below(0.0, magnitude * -1.0, magnitude))
    }

    /// The derivative of [`Self::softcap`], from its result.
    #[inline(always)]
    pub(crate) fn softcap_slope(self, cap: f32) -> Self {
        let tanh = self * cap.recip();
        (tanh * tanh).polynomial([-1.0, 1.0])
    }
}
