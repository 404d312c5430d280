//! The ways in which numbers are stored, and conversions to and from 32 bits.

use half::slice::HalfFloatSliceExt;

use crate::simd::{Isa, Lanes, vector_starts, with_simd};

/// The columns that are decoded together, and that share a scale if they are quantised.
pub(crate) const BLOCK: usize = 64;

/// A type of float.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// The upper half of an `F32`.
    Bf16,
    /// IEEE half precision.
    F16,
}

/// How a row is stored. A quantised one is blocks of 64 columns, each beginning with its scale as a little-endian `f32`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// As floats in the host's byte order.
    Float(Float),
    /// A block has 64 signed codes.
    Int8,
    /// A block has 32 bytes of codes for this table. Byte `j` has column `j` in its low half, and `j + 32` in its high.
    Table4(&'static [f32; 16]),
}

impl From<Float> for Format {
    fn from(float: Float) -> Self {
        Self::Float(float)
    }
}

/// A format whose decoding is compiled into the loop that reads it.
pub(crate) trait Codec: Copy {
    /// The size of a block.
    const BYTES: usize;

    /// A block's columns from `at`.
    fn decode<S: Isa>(self, simd: S, block: &[u8], at: usize) -> Lanes<S>;

    /// One of a block's vectors, with its columns in the order that is quickest to decode.
    #[inline(always)]
    fn decode_arranged<S: Isa>(self, simd: S, block: &[u8], vector: usize) -> Lanes<S> {
        self.decode(simd, block, vector * S::F32_LANES)
    }

    /// Orders the other operand of a dot product so that it has each such vector's columns together.
    #[inline(always)]
    fn arrange(self, _values: &mut [f32; BLOCK]) {}

    /// Where a vector's columns then start.
    #[inline(always)]
    fn arranged_start<S: Isa>(vector: usize) -> usize {
        vector * S::F32_LANES
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Bf16;

/// A vector of words gives its even columns with one shift, and its odd ones with one mask.
impl Codec for Bf16 {
    const BYTES: usize = 2 * BLOCK;

    #[inline(always)]
    fn decode<S: Isa>(self, simd: S, block: &[u8], at: usize) -> Lanes<S> {
        Lanes(simd, simd.upcast_bf16(&block[2 * at..]))
    }

    #[inline(always)]
    fn decode_arranged<S: Isa>(self, simd: S, block: &[u8], vector: usize) -> Lanes<S> {
        let words = F32.decode(simd, block, vector / 2 * S::F32_LANES);
        Lanes(simd, simd.split_bf16_pairs(words.1)[vector % 2])
    }

    #[inline(always)]
    fn arrange(self, values: &mut [f32; BLOCK]) {
        let in_order = *values;
        let (evens, odds) = values.split_at_mut(BLOCK / 2);
        for ((even, odd), pair) in evens.iter_mut().zip(odds).zip(in_order.as_chunks::<2>().0) {
            [*even, *odd] = *pair;
        }
    }

    #[inline(always)]
    fn arranged_start<S: Isa>(vector: usize) -> usize {
        vector % 2 * (BLOCK / 2) + vector / 2 * S::F32_LANES
    }
}

macro_rules! codecs {
    ($($name:ident $(($field:ty))?, $bytes:expr, |$this:ident, $simd:ident, $block:ident, $at:ident| $lanes:expr;)*) => {$(
        #[derive(Clone, Copy)]
        pub(crate) struct $name $((pub(crate) $field))?;

        impl Codec for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            fn decode<S: Isa>($this, $simd: S, $block: &[u8], $at: usize) -> Lanes<S> {
                $lanes
            }
        }
    )*};
}

codecs! {
    F32, 4 * BLOCK, |self, simd, block, at| Lanes(simd, bytemuck::pod_read_unaligned(&block[4 * at..][..4 * S::F32_LANES]));
    F16, 2 * BLOCK, |self, simd, block, at| Lanes(simd, simd.upcast_f16(&block[2 * at..]));
    Int8, 4 + BLOCK, |self, simd, block, at| Lanes(simd, simd.upcast_i8(&block[4 + at..])) * scale_of(block);
    Table4(&'static [f32; 16]), 4 + BLOCK / 2, |self, simd, block, at| {
        Lanes(simd, simd.look_up(&block[4 + at % (BLOCK / 2)..], at >= BLOCK / 2, self.0)) * scale_of(block)
    };
}

#[inline(always)]
fn scale_of(block: &[u8]) -> f32 {
    f32::from_le_bytes([block[0], block[1], block[2], block[3]])
}

/// Compiles an expression once for each format.
macro_rules! with_codec {
    ($format:expr, |$codec:ident| $body:expr) => {
        match $format {
            $crate::Format::Float($crate::Float::F32) => (|$codec| $body)($crate::format::F32),
            $crate::Format::Float($crate::Float::Bf16) => (|$codec| $body)($crate::format::Bf16),
            $crate::Format::Float($crate::Float::F16) => (|$codec| $body)($crate::format::F16),
            $crate::Format::Int8 => (|$codec| $body)($crate::format::Int8),
            $crate::Format::Table4(table) => (|$codec| $body)($crate::format::Table4(table)),
        }
    };
}
pub(crate) use with_codec;

/// The floats after a row's last whole block, padded with zeros.
#[inline(always)]
pub(crate) fn padded(rest: &[u8]) -> [u8; F32::BYTES] {
    let mut block = [0; F32::BYTES];
    block[..rest.len()].copy_from_slice(rest);
    block
}

impl Format {
    /// The fewest columns that can be read by themselves, and their size.
    #[inline(always)]
    pub(crate) fn unit(self) -> (usize, usize) {
        match self {
            Self::Float(float) => (1, float.bytes()),
            Self::Int8 => (BLOCK, Int8::BYTES),
            Self::Table4(_) => (BLOCK, Table4::BYTES),
        }
    }

    /// Upcasts or dequantises a row into `values`, which has room for whole blocks. What follows the row is arbitrary.
    pub(crate) fn upcast(self, bytes: &[u8], values: &mut [f32]) {
        with_codec!(self, |codec| with_simd!(|simd| upcast(simd, codec, bytes, values)));
    }
}

#[inline(always)]
fn upcast<S: Isa, C: Codec>(simd: S, codec: C, bytes: &[u8], values: &mut [f32]) {
    let blocks = bytes.chunks_exact(C::BYTES);
    let values = values.as_chunks_mut::<BLOCK>().0;
    // Only floats can end within a block.
    let rest = blocks.remainder();
    let rest_columns = (rest.len() * BLOCK).div_ceil(C::BYTES);
    if rest_columns.is_multiple_of(S::F32_LANES) {
        for at in vector_starts(simd, rest_columns) {
            codec.decode(simd, rest, at).store(&mut values[blocks.len()], at);
        }
    } else {
        upcast_block(simd, codec, &padded(rest), &mut values[blocks.len()]);
    }
    for (block, values) in blocks.zip(values) {
        upcast_block(simd, codec, block, values);
    }
}

#[inline(always)]
fn upcast_block<S: Isa>(simd: S, codec: impl Codec, block: &[u8], values: &mut [f32; BLOCK]) {
    for vector in 0..BLOCK / S::F32_LANES {
        codec.decode(simd, block, vector * S::F32_LANES).store(values, vector * S::F32_LANES);
    }
}

/// Rounds to the nearest, with ties to even.
#[inline(always)]
fn nearest_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7FC0 } else { (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 }
}

impl Float {
    #[inline(always)]
    pub(crate) fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    pub(crate) fn downcast(self, values: &[f32], bytes: &mut [u8]) {
        match self {
            Self::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
            Self::F16 => bytemuck::cast_slice_mut::<_, half::f16>(bytes).convert_from_f32_slice(values),
            Self::Bf16 => with_simd!(|_simd| {
                for (pair, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
                    *pair = (nearest_bf16(*value) as u16).to_ne_bytes();
                }
            }),
        }
    }

    /// Leaves the values as they would be after being stored in this type.
    pub(crate) fn round(self, values: &mut [f32]) {
        match self {
            Self::F32 => {}
            Self::Bf16 => with_simd!(|_simd| {
                for value in values.iter_mut() {
                    *value = f32::from_bits(nearest_bf16(*value) << 16);
                }
            }),
            Self::F16 => {
                for block in values.chunks_mut(BLOCK) {
                    let halves = &mut [half::f16::ZERO; BLOCK][..block.len()];
                    halves.convert_from_f32_slice(block);
                    halves.convert_to_f32_slice(block);
                }
            }
        }
    }
}
